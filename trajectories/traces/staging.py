"""The quick way in for a push: copy each value into a fixed array that the kernel already knows.

It leaves exactly what `convert` would, or gives up. It never explains: after any error the push
goes the general way, which does.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..nested import Path, leaves
from .convert import Lead, convert
from .schema import FLAGS, Schema, Trace

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class Staging:
    """One step's worth of arrays, by path, and the function that fills them."""

    def __init__(self, schema: Schema, lead: Lead) -> None:
        self.arrays: dict[Path, NDArray[Any]] = {}
        self._count = len(schema.step)
        self._no_flags = dict.fromkeys(FLAGS, np.zeros(lead, bool) if lead else False)
        self._structured = [(k, v) for k, v in schema.step.items() if not isinstance(v, Trace)]
        # Each entry: the leaf's key, where it goes, the types that go straight there, the slow way.
        self._vectors: list[Any] = []
        self._floats: list[Any] = []
        self._integers: list[Any] = []
        self._others: list[Any] = []
        for path, trace in leaves(schema.step):
            array = self.arrays[path] = np.zeros(lead + trace.shape, trace.dtype)
            integers = {int, np.int32, np.int64, trace.dtype.type}
            if array.ndim > 1 or trace.dtype == np.float16:  # which memoryview cannot write
                group, types = self._others, {np.ndarray}
            elif array.ndim == 1:
                group, types = self._vectors, {np.ndarray}
            elif trace.dtype.kind == "f":
                group, types = self._floats, integers | {float, np.float32, np.float64}
            else:
                group, types = self._integers, {bool, np.bool_} if trace.dtype == bool else integers
            target = array if group is self._others else array.reshape(-1).data
            slowly: Callable[[Any], None] = functools.partial(
                _put_converted, array, trace, path, lead
            )
            group.append((path if len(path) > 1 else path[0], target, types, slowly))

    def put(self, step: dict[Any, Any]) -> bool:
        """Fill the arrays from `step`, and say whether that went well."""
        if len(step) != self._count:
            step = self._no_flags | step
            if len(step) != self._count:
                return False
        try:
            if self._structured:
                step = step.copy()
                for name, node in self._structured:
                    _flatten(node, step[name], (name,), step)
            for key, view, types, slowly in self._vectors:
                value = step[key]
                if type(value) in types:
                    try:
                        view[:] = value  # a memoryview checks the shape and the dtype itself
                        continue
                    except (ValueError, NotImplementedError):
                        pass
                slowly(value)
            for key, view, types, slowly in self._floats:
                value = step[key]
                if type(value) in types and -_LARGEST_FLOAT < value < _LARGEST_FLOAT:
                    view[0] = value
                else:
                    slowly(value)
            for key, view, types, slowly in self._integers:
                value = step[key]
                if type(value) in types:
                    view[0] = value  # which raises if it is out of range
                else:
                    slowly(value)
            for key, array, types, slowly in self._others:
                value = step[key]
                if type(value) in types and (value.dtype, value.shape) == (
                    array.dtype,
                    array.shape,
                ):
                    array[...] = value
                else:
                    slowly(value)
        except (KeyError, TypeError, ValueError):
            return False
        return True


def _put_converted(array: NDArray[Any], trace: Trace, path: Path, lead: Lead, value: Any) -> None:
    array[...] = convert(value, trace, path, lead)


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
