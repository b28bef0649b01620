"""The package's own errors and warnings."""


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
