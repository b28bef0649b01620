"""Type variables with a default, which Python itself has from 3.13."""

import typing
from typing import TYPE_CHECKING

__all__ = ["TypeVar"]

if TYPE_CHECKING:  # type checkers bring their own copy of this module
    from typing_extensions import TypeVar
else:

    def TypeVar(name, *, default=None, **options):
        return typing.TypeVar(name, **options)
