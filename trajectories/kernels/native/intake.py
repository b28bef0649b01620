"""Describing a step to `find`, by the addresses of its names and of the types that it may meet."""

import ctypes
import sys
from typing import Any

import numpy as np

from ..tables import code_of
from . import casting, objects
from .objects import Intake
from .plugins import address_of
from .probes import probe

_KNOWN = np.array([id(each) for each in objects.KNOWN], np.int64)
_MOST_SCRATCH = 1 << 22  # bytes. numpy converts more than that as quickly
_VIEW_FUNCTION = (
    40  # where version 1 of DLPack's exchange API has `dltensor_from_py_object_no_sync`
)


def make_intake(
    nodes: dict[tuple[Any, ...], Any], kinds: dict[Any, int], lead: tuple[int, ...], **fields: Any
) -> Intake:
    """The intake of `nodes`, by path: dicts, tuples, and arrays' `shape`, `dtype` and `nbytes`.

    `kinds` has the paths of the arrays that are OPTIONAL or ABSENT.
    """
    places, shapes, rows = {path: i for i, path in enumerate(nodes)}, list[int](), []
    for path, node in nodes.items():
        row = dict.fromkeys(objects.VALUE.names or (), 0)
        if path:
            key = id(path[-1]) if isinstance(path[-1], str) else path[-1]
            row |= {"parent": places[path[:-1]], "key": key}
        if isinstance(node, dict | tuple):
            row |= {"kind": objects.DICT if isinstance(node, dict) else objects.TUPLE}
            row |= {"length": len(node)}
        else:
            row |= {"kind": kinds.get(path, objects.ARRAY), "length": len(lead + node.shape)}
            row |= {"shape": len(shapes), "dtype": code_of(node.dtype), "width": node.nbytes}
            row |= {"text": id(node.dtype)} | _range(node.dtype)
            shapes += lead + node.shape
        rows.append(tuple(row.values()))
    streams = (lead or [1])[0]
    return Intake(
        values=np.array(rows, objects.VALUE),
        nodes=nodes,
        shapes=np.array(shapes, np.int64),
        known=_KNOWN,
        axes=len(lead),
        streams=streams,
        step_bytes=sum(getattr(node, "nbytes", 0) for node in nodes.values()) * streams,
        convert=0,
        scratch=np.zeros(0, np.uint8),
        layout=np.zeros(0, np.int64),
        torch=np.zeros(3, np.int64),
        **fields,
    )


def converting(intake: Intake) -> Intake:
    """`intake`, but able to convert other dtypes and layouts, and tensors if torch is there."""
    if not intake.convert:
        needed = _MOST_SCRATCH if intake.many else intake.step_bytes + 8 * len(intake.values)
        scratch, view = np.empty(min(needed, _MOST_SCRATCH), np.uint8), np.zeros(casting.VIEW, "i8")
        intake = intake.but(convert=address_of(casting.convert), scratch=scratch, layout=view)
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is not None and not intake.torch[0] and tensors_are_readable():
        intake.torch[:] = id(tensor), _view_function(tensor), id(tensor.is_neg)
    return intake


@probe("torch describes a tensor to kernels", "Python parses pushed tensors, which is slower")
def tensors_are_readable() -> bool:
    """Whether torch describes a tensor as `casting` reads it. If not, Python parses tensors."""
    import torch

    if not (function := _view_function(torch.Tensor)):
        return False
    tensor = torch.zeros((3, 4), dtype=torch.int16, device="cpu")[1:, ::2]
    view = (ctypes.c_int64 * 6)()
    if ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(function)(tensor, view):
        return False
    data, device, axes_and_dtype, shape, strides, offset = view
    if (data + offset, device, axes_and_dtype) != (tensor.data_ptr(), 1, 2 | 16 << 40 | 1 << 48):
        return False
    return [list((ctypes.c_int64 * 2).from_address(x)) for x in (shape, strides)] == [
        [2, 2],
        [4, 2],
    ]


def _view_function(tensor: Any) -> int:
    """The address of the function that describes a tensor, or 0 if this torch has none."""
    capsule = getattr(tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return 0
    kind = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    major = ctypes.c_uint32.from_address(table).value
    return ctypes.c_int64.from_address(table + _VIEW_FUNCTION).value if major == 1 else 0


def _range(dtype: np.dtype[Any]) -> dict[str, int]:
    """The integers that a dtype surely holds."""
    if dtype.kind in "iu":
        return {"low": int(np.iinfo(dtype).min), "high": min(int(np.iinfo(dtype).max), 2**63 - 1)}
    return {"low": 0, "high": 1} if dtype.kind == "b" else {"low": -(2**53), "high": 2**53}
