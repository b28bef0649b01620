"""Arguments that cost a kernel nothing to receive.

numba unpacks each array of each call, which for a push would take longer than the work. A `Struct`
packs its fields once, and a kernel gets only its address.
"""

import functools
import inspect
import numbers
import struct
import typing
from typing import Annotated, Any, Self, dataclass_transform

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np.numpy_support import as_dtype

_WORD = ir.IntType(64)
_FIELD_WORDS = 2  # a value, or an array's address and length


class _ObjectType(types.Integer):
    """A Python object as an argument. The kernel sees its address."""


Object = Annotated[Any, _ObjectType("object_address", 64, True)]
#: An `Object` whose bytes the kernel takes with `data_of`: a C-contiguous array of any shape.
Contiguous = Annotated[Any, _ObjectType("array_address", 64, True)]
#: A tuple of those.
ContiguousEach = Annotated[Any, _ObjectType("arrays_address", 64, True)]


class _StructType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(name)


def numba_type(annotation: Any) -> Any:
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    plain = {int: numba.int64, float: numba.float64, bool: numba.int64}
    return plain.get(annotation) or annotation.numba_type


_dtype_of = functools.cache(as_dtype)


def check(owner: str, name: str, kind: Any, value: Any) -> None:
    """Raise unless machine code that expects the numba type `kind` can be given `value`."""
    if isinstance(kind, types.Array):
        dtype = _dtype_of(kind.dtype)
        if _is_contiguous(value) and value.ndim == kind.ndim and value.dtype == dtype:
            return
        right, rule = False, f"a contiguous {kind.ndim}-d array of {dtype}"
    elif isinstance(kind, _StructType):
        right, rule = getattr(value, "numba_type", None) is kind, f"a {kind.name}"
    elif not isinstance(kind, _ObjectType):
        wanted = numbers.Real if isinstance(kind, types.Float) else numbers.Integral
        right, rule = isinstance(value, (int, wanted, np.bool_)), f"a number that {kind.name} holds"
    elif kind is numba_type(Contiguous):
        right, rule = _is_contiguous(value), "a contiguous array"
    elif kind is numba_type(ContiguousEach):
        right = isinstance(value, tuple) and all(map(_is_contiguous, value))
        rule = "a tuple of contiguous arrays"
    else:
        return
    if not right:
        came = f"a {type(value).__name__}"
        if isinstance(value, np.ndarray):
            came = f"an array of {value.dtype}, of shape {value.shape} and strides {value.strides}"
        raise TypeError(f"{name!r} of {owner} must be {rule}, but is {came}.")


def _is_contiguous(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.flags.c_contiguous


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Struct(bytearray):
    """Named numbers, arrays with one axis, and other structs, which it keeps alive.

    A field of type `Any` is only kept. The fields never change. Kernels write only into the arrays.
    """

    numba_type: typing.ClassVar[_StructType]

    def __init_subclass__(cls) -> None:
        fields = {
            name: numba_type(kind)
            for name, kind in inspect.get_annotations(cls).items()
            if kind is not Any
        }
        cls.numba_type = _StructType(cls.__name__, fields)

    def __init__(self, **values: Any) -> None:
        fields = self.numba_type.fields.items()
        for name, kind in fields:
            check(type(self).__name__, name, kind, values[name])
        super().__init__(b"".join(_pack(kind, values[name]) for name, kind in fields))
        vars(self).update(values)

    @property
    def address(self) -> int:
        return np.frombuffer(self, np.uint8).ctypes.data

    def but(self, **changes: Any) -> Self:
        """A copy with other values in some fields."""
        return type(self)(**vars(self) | changes)


def _pack(kind: Any, value: Any) -> bytes:
    if isinstance(kind, _StructType):
        value = np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray):
        return struct.pack("=Qq", value.ctypes.data, len(value))
    return struct.pack("=dq" if kind == numba.float64 else "=qq", value, 0)


register_model(_ObjectType)(models.IntegerModel)
register_model(_StructType)(models.OpaqueModel)


@unbox(_ObjectType)
def _unbox_object(kind: Any, value: Any, c: Any) -> Any:
    return NativeValue(c.builder.ptrtoint(value, _WORD))


@unbox(_StructType)
def _unbox_struct(kind: Any, value: Any, c: Any) -> Any:
    signature = ir.FunctionType(cgutils.voidptr_t, [value.type])
    contents = cgutils.get_or_insert_function(c.builder.module, signature, "PyByteArray_AsString")
    return NativeValue(c.builder.call(contents, [value]))


@infer_getattr
class _Fields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, kind: Any, name: str) -> Any:  # type: ignore[override]
        return kind.fields.get(name)


@lower_getattr_generic(_StructType)
def _read_field(context: Any, builder: Any, kind: Any, address: Any, name: str) -> Any:
    def word(index: int, as_type: Any) -> Any:
        place = _WORD(8 * (_FIELD_WORDS * list(kind.fields).index(name) + index))
        value = builder.load(builder.bitcast(builder.gep(address, [place]), as_type.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    field = kind.fields[name]
    if not isinstance(field, types.Array):
        return word(0, context.get_value_type(field))
    array = context.make_array(field)(context, builder)
    size = _WORD(context.get_abi_sizeof(context.get_data_type(field.dtype)))
    data, shape = word(0, array.data.type), [word(1, _WORD)]
    context.populate_array(
        array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None
    )
    return array._getvalue()  # noqa: SLF001 (numba's way to finish a value)
