"""The module paths that released pickles name, for the classes that have moved since."""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

from .samplers import windows
from .traces.storage.schema import Trace
from .transforms import normalize  # noqa: F401 (which only gains a name)
from .transforms.cast import Cast

_MOVED: dict[str, Any] = {
    "integrations.gymnasium.stacks": type("Stacks", (), {}),
    "samplers.episodes": windows.EpisodesSampler,
    "samplers.multistep": windows.MultiStepSampler,
    "samplers.nstep": windows.NStepBatchSampler,
    "samplers.offsets": windows.OffsetSampler,
    "samplers.sequences": windows.SequenceSampler,
    "samplers.single": windows.BatchSampler,
    "traces.reader": namedtuple("Request", "form size names stack zero_padding weighted"),
    "traces.schema": Trace,
    "transforms.dtypes": Cast,
    "transforms.normalize": namedtuple("Moments", "steps mean variance"),
}

for _path, _thing in _MOVED.items():
    _name = f"{__package__}.{_path}"
    setattr(sys.modules.setdefault(_name, ModuleType(_name)), _thing.__name__, _thing)
