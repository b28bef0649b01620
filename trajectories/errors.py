"""The package's own errors and warnings."""

import re
import sys
import warnings

_INSIDE = re.compile(r"trajectories\.(?!examples)")


class SchemaError(ValueError):
    """A step, a schema or a trace name breaks the rules. Nothing was changed."""


class NotEnoughData(LookupError):
    """A sampler found nothing that it could draw."""


class BoundaryWarning(UserWarning):
    """A step was stored as given, but it suggests a mistake at the end of an episode."""


class TrajectoryClosed(RuntimeError):
    """A push came to, or was waiting in, a closed trajectory with a blocking controller."""


class CheckpointError(ValueError):
    """A file could not be loaded. The message names it and the cause."""


def warn(message: str, category: type[Warning] = BoundaryWarning) -> None:
    """Warn at the user's own line, however deep in the package this is called."""
    frame, level = sys._getframe(1), 2  # noqa: SLF001 (Python's own, and documented)
    while frame.f_back and _INSIDE.match(frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)
