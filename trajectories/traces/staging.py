"""The quick way in: find a step's values where they lie, and convert only those that need it.

It gives the kernel exactly what `convert` would, or gives up. It never explains: after any error
the push goes the general way, which does.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..kernels.jit import entry
from ..kernels.objects import locate
from ..kernels.tables import DTYPES, EXPECTED, KINDS
from ..nested import Path, leaves
from .convert import Lead, convert
from .schema import FLAGS, Schema, Trace

KIND_ADDRESSES = np.array([id(kind) for kind in KINDS], np.int64)


class Staging:
    """Fills `sources`: the address and the size of each leaf of `schema.step`, in order."""

    def __init__(self, schema: Schema, lead: Lead) -> None:
        self._lead, self._count = lead, len(schema.step)
        self._no_flag = np.zeros(lead, bool)
        self._structured = [(k, v) for k, v in schema.step.items() if not isinstance(v, Trace)]
        #: Keeps alive what `sources` points at. The caller clears it, since it may be gigabytes.
        self.alive: Any = None
        self._leaves = []
        table = []
        for path, trace in leaves(schema.step):
            key, shape = path if len(path) > 1 else path[0], lead + trace.shape
            # A scalar's model is the start of eight bytes, so that any number can be put there.
            model = (
                np.zeros(shape, trace.dtype) if shape else np.ndarray((), trace.dtype, bytearray(8))
            )
            self._leaves.append((key, model, trace, path))
            scalar = 0 if shape else id(trace.dtype.type)
            dtype = DTYPES.index(trace.dtype)
            table.append((id(key), id(model), scalar, model.nbytes, dtype, *_integers(trace.dtype)))
        self.expected = np.array(table, EXPECTED)
        self._locate = entry(locate)
        self.sources = np.zeros((len(table), 2), np.int64)

    def put(self, step: dict[Any, Any], times: int) -> bool:
        """Whether `sources` now points at all of `step`: a push, or an extend of `times` > 0."""
        if len(step) != self._count:
            no_flag = np.zeros((times, *self._lead), bool) if times else self._no_flag
            step = self.alive = dict.fromkeys(FLAGS, no_flag) | step
            if len(step) != self._count:
                return False
        try:
            if self._structured:
                step = self.alive = step.copy()
                for name, node in self._structured:
                    _flatten(node, step[name], (name,), step)
            index = self._locate(id(step), times, self.expected, KIND_ADDRESSES, self.sources, 0)
            while index >= 0 and not times:
                key, model, trace, path = self._leaves[index]
                model[...] = convert(step[key], trace, path, self._lead)
                index = self._locate(
                    id(step), 0, self.expected, KIND_ADDRESSES, self.sources, index + 1
                )
        except (KeyError, TypeError, ValueError):
            return False
        return index < 0


def _integers(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The range of the integers that a dtype surely holds."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
    return (0, 1) if dtype.kind == "b" else (-(2**53), 2**53)


def _flatten(node: Any, value: Any, path: Path, out: dict[Any, Any]) -> None:
    """Put each leaf of a structured value under its path. Raises if the structure is wrong."""
    if type(node) is dict:
        if not (type(value) is dict or isinstance(value, Mapping)) or value.keys() != node.keys():
            raise KeyError
        for key, child in node.items():
            _flatten(child, value[key], (*path, key), out)
    elif type(node) is tuple:
        if not isinstance(value, tuple):
            raise TypeError
        for index, (child, item) in enumerate(zip(node, value, strict=True)):
            _flatten(child, item, (*path, index), out)
    else:
        out[path] = value
