"""The quick way in for a push: copy each value into a fixed array that the kernel already knows.

Each leaf's `put` either leaves exactly what `convert` would, or raises. It never explains: after
any error the push goes the general way, which does.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..nested import Path
from .convert import Lead, convert
from .schema import FLAGS, Schema, Trace

Put = Callable[[Any], None]


class Staging:
    """One step's worth of arrays, by path, and the function that fills them."""

    def __init__(self, schema: Schema, lead: Lead) -> None:
        self.arrays: dict[Path, NDArray[Any]] = {}
        self._lead = lead
        self._puts = [(name, self._putter(node, (name,))) for name, node in schema.step.items()]
        self._no_flags = dict.fromkeys(FLAGS, np.zeros(lead, bool) if lead else False)

    def put(self, step: dict[str, Any]) -> bool:
        """Fill the arrays from `step`, and say whether that went well."""
        puts = self._puts
        if len(step) < len(puts):
            step = self._no_flags | step
        try:
            for name, put in puts:
                put(step[name])
        except (KeyError, TypeError, ValueError):
            return False
        return len(step) == len(puts)

    def _putter(self, node: Any, path: Path) -> Put:
        if isinstance(node, Trace):
            array = self.arrays[path] = np.zeros(self._lead + node.shape, node.dtype)

            def put_converted(value: Any) -> None:
                array[...] = convert(value, node, path, self._lead)

            return (_array_putter if array.ndim else _scalar_putter)(array, put_converted)

        kind, keys = (Mapping, node) if isinstance(node, dict) else (tuple, range(len(node)))
        children = [(key, self._putter(node[key], (*path, key))) for key in keys]

        def put(value: Any) -> None:
            if not (type(value) is dict or isinstance(value, kind)) or len(value) != len(children):
                raise TypeError
            for key, put_child in children:
                if kind is Mapping and key not in value:  # a defaultdict would make one up
                    raise KeyError
                put_child(value[key])

        return put


def _array_putter(array: NDArray[Any], put_converted: Put) -> Put:
    shape, dtype, ndarray = array.shape, array.dtype, np.ndarray
    view: Any = array.data

    def put_vector(value: Any) -> None:
        if type(value) is ndarray:
            try:
                view[:] = value  # which checks the shape and the dtype itself
                return
            except (ValueError, NotImplementedError, TypeError):
                pass
        put_converted(value)

    def put(value: Any) -> None:
        if type(value) is ndarray and value.dtype == dtype and value.shape == shape:
            array[...] = value
        else:
            put_converted(value)

    return put_vector if array.ndim == 1 else put


def _scalar_putter(array: NDArray[Any], put_converted: Put) -> Put:
    if array.dtype == np.float16:  # which memoryview cannot write
        return put_converted
    view: Any = array.reshape(1).data
    integers = {int, np.int32, np.int64, array.dtype.type}

    if array.dtype.kind == "f":
        floats, largest = integers | {float, np.float32, np.float64}, float(np.finfo("f4").max)

        def put_float(value: Any) -> None:
            if type(value) in floats and -largest < value < largest:
                view[0] = value
            else:
                put_converted(value)

        return put_float

    exact = {bool, np.bool_} if array.dtype.kind == "b" else integers

    def put(value: Any) -> None:
        if type(value) in exact:
            view[0] = value  # raises if an integer is out of range
        else:
            put_converted(value)

    return put
