"""Experience replay for reinforcement learning: fast, and never wrong at an episode's end."""

from . import _legacy  # noqa: F401
from .batch import Batch, concatenate
from .controllers import (
    AsyncInsertSampleRatioController,
    EpisodeSampleRatioController,
    InsertSampleRatioController,
)
from .errors import BoundaryWarning, CheckpointError, NotEnoughData, SchemaError, TrajectoryClosed
from .loading import load
from .plotting import plot
from .ragged import Ragged
from .samplers.combined import MetaSampler, MultiBatchSampler
from .samplers.hindsight import HindsightSampler
from .samplers.windows import (
    BatchSampler,
    EpisodesSampler,
    MultiStepSampler,
    NStepBatchSampler,
    OffsetSampler,
    SequenceSampler,
)
from .traces.circular import CircularTraces
from .traces.prioritized import CircularPrioritizedTraces
from .traces.storage.jpeg import JPEG
from .traces.storage.schema import Trace
from .trajectory import Trajectory
from .transforms.base import Transform
from .transforms.cast import Cast
from .transforms.compose import Compose
from .transforms.device import ToDevice
from .transforms.image import CenterCrop, Crop, RandomCrop, RandomShift, ScaleImage
from .transforms.normalize import Normalize
from .transforms.values import check_same_shape, to_int, to_numpy, to_torch

__version__ = "0.4.0"

__all__ = [
    "JPEG",
    "AsyncInsertSampleRatioController",
    "Batch",
    "BatchSampler",
    "BoundaryWarning",
    "Cast",
    "CenterCrop",
    "CheckpointError",
    "CircularPrioritizedTraces",
    "CircularTraces",
    "Compose",
    "Crop",
    "EpisodeSampleRatioController",
    "EpisodesSampler",
    "HindsightSampler",
    "InsertSampleRatioController",
    "MetaSampler",
    "MultiBatchSampler",
    "MultiStepSampler",
    "NStepBatchSampler",
    "Normalize",
    "NotEnoughData",
    "OffsetSampler",
    "Ragged",
    "RandomCrop",
    "RandomShift",
    "ScaleImage",
    "SchemaError",
    "SequenceSampler",
    "ToDevice",
    "Trace",
    "Trajectory",
    "TrajectoryClosed",
    "Transform",
    "check_same_shape",
    "concatenate",
    "load",
    "plot",
    "to_int",
    "to_numpy",
    "to_torch",
]
