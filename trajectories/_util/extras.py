"""What an installation may lack: an extra, or the default of a type variable before Python 3.13."""

import contextlib
import typing
from collections.abc import Iterator

if typing.TYPE_CHECKING:  # type checkers bring their own copy of this module
    from typing_extensions import TypeVar as TypeVar
else:

    def TypeVar(name, *, default=None, **options):
        return typing.TypeVar(name, **options)


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around the imports of an extra: if one is missing, the error says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs the '{extra}' extra of trajectories: "
            f'in a clone of the project, run pip install ".[{extra}]"',
            name=error.name,
        ) from None
