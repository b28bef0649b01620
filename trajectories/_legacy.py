"""The module paths that released pickles name, for the classes that have moved since."""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

from .samplers.windows import BatchSampler, MultiStepSampler, NStepBatchSampler
from .traces.storage.schema import Trace
from .transforms.cast import Cast

_MOVED: dict[str, Any] = {
    "samplers.multistep": MultiStepSampler,
    "samplers.nstep": NStepBatchSampler,
    "samplers.single": BatchSampler,
    "traces.reader": namedtuple("Request", "form size names stack zero_padding weighted"),
    "traces.schema": Trace,
    "transforms.dtypes": Cast,
    "transforms.normalize": namedtuple("Moments", "steps mean variance"),
}

for _path, _thing in _MOVED.items():
    _name = f"{__package__}.{_path}"
    setattr(sys.modules.setdefault(_name, ModuleType(_name)), _thing.__name__, _thing)
