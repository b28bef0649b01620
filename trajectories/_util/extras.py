"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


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
