"""Describing a schema to the kernel that finds a step's values."""

import ctypes
import sys
from typing import Any

import numpy as np

from ..._util.trees import Path, walk
from ...kernels.native import casting, objects
from ...kernels.native.objects import Intake
from ...kernels.native.plugins import address_of
from ...kernels.write import LARGE
from ..storage.schema import FLAGS, Schema, Trace, code_of, twin
from .steps import PRIORITY, WHERE
from .values import Lead

_KNOWN = np.array([id(each) for each in objects.KNOWN], np.int64)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def value_indices(schema: Schema) -> dict[Path, int]:
    """The row in `Intake.values` of each part of a step."""
    return {path: index for index, (path, _) in enumerate(_nodes(schema))}


def describe(schema: Schema, lead: Lead, many: bool, prioritized: bool) -> Intake:
    """It holds the addresses of the schema's names and dtypes."""
    nodes, index = _nodes(schema), value_indices(schema)
    values, shapes = np.zeros(len(nodes), objects.VALUE), list[int]()
    optional = {"where": bool(lead), "priority": prioritized} | dict.fromkeys(FLAGS, True)
    for value, (path, node) in zip(values, nodes, strict=True):
        if path:
            value["parent"] = index[path[:-1]]
            value["key"] = id(path[-1]) if isinstance(path[-1], str) else path[-1]
        if not isinstance(node, Trace):
            value["kind"] = objects.DICT if isinstance(node, dict) else objects.TUPLE
            value["length"] = len(node)
            continue
        kinds = {None: objects.ARRAY, True: objects.OPTIONAL, False: objects.ABSENT}
        value["kind"], value["dtype"] = kinds[optional.get(str(path[0]))], code_of(node.dtype)
        value["length"], value["shape"] = len(lead + node.shape), len(shapes)
        value["width"], (value["low"], value["high"]) = node.nbytes, _range(node.dtype)
        shapes += lead + node.shape
    stored, streams = schema.leaves, (lead or [1])[0]
    inputs = [(index[path], index.get((twin(str(path[0])), *path[1:]), 0)) for path, *_ in stored]
    reward = schema.step.get("reward")
    is_number = isinstance(reward, Trace) and not reward.shape and reward.dtype.kind != "U"
    return Intake(
        values=values,
        shapes=np.array(shapes, np.int64),
        known=_KNOWN,
        many=many,
        axes=len(lead),
        streams=streams,
        step_bytes=int(values["width"].sum()) * streams,
        inputs=np.array(inputs, objects.INPUT),
        shifted=sum(leaf.shifted for leaf in stored),
        state=sum(leaf.path[0] == "state" for leaf in stored),
        reward=index[("reward",)] if is_number else -1,
        convert=0,
        scratch=np.zeros(0, np.uint8),
        layout=np.zeros(0, np.int64),
        torch=np.zeros(3, np.int64),
    )


def converting(intake: Intake) -> Intake:
    """`intake`, but able to convert other dtypes and layouts, and tensors if torch is there."""
    if not intake.convert:
        room = LARGE if intake.many else min(intake.step_bytes + 8 * len(intake.values), LARGE)
        scratch, view = np.empty(room, np.uint8), np.zeros(casting.VIEW, np.int64)
        intake = intake.but(convert=address_of(casting.convert), scratch=scratch, layout=view)
    tensor: Any = getattr(sys.modules.get("torch"), "Tensor", None)
    if not intake.torch[0] and hasattr(tensor, "__dlpack_c_exchange_api__"):
        table = _capsule_pointer(tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
        if ctypes.c_uint32.from_address(table).value == 1:  # the major version of that table
            view_function = ctypes.c_int64.from_address(table + 40).value
            intake.torch[:] = id(tensor) if view_function else 0, view_function, id(tensor.is_neg)
    return intake


def _nodes(schema: Schema) -> list[tuple[Path, Any]]:
    nodes: list[tuple[Path, Any]] = [(("where",), WHERE), (("priority",), PRIORITY)]

    def opens(path: Path, node: Any) -> bool:
        nodes.append((path, node))
        return not isinstance(node, Trace)

    walk(lambda *_: None, schema.step, opens=opens)
    return nodes


def _range(dtype: np.dtype[Any]) -> tuple[int, int]:
    """The integers that a dtype surely holds. Text holds none, and is known by its very dtype."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)
    return {"b": (0, 1), "U": (id(dtype), 0)}.get(dtype.kind, (-(2**53), 2**53))
