"""The only file that extends numba: a cheap way to pass several arrays, copies, and a prefetch."""

import functools
import inspect
import typing
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv.castgraph import Conversion
from numba.core.typing.templates import AttributeTemplate

_WORD = ir.IntType(64)
_from_dtype = functools.cache(numba.from_dtype)
Item = TypeVar("Item", bound="Bundle")


class _BundleType(types.Type):
    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if other == numba.int64 else None  # a handle


def numba_type(annotation: Any) -> Any:
    """That of a number, a `Bundle`, `Bundles[…]`, or an array that is `Annotated` with its own."""
    if typing.get_origin(annotation) is Bundles:
        return numba_type(*typing.get_args(annotation))[::1]
    if typing.get_origin(annotation) is typing.Annotated:
        return typing.get_args(annotation)[1]
    numbers = {int: numba.int64, bool: numba.int64, float: numba.float64}
    return numbers.get(annotation) or annotation.numba_type


@dataclass_transform(kw_only_default=True)
class Bundle:
    """Named integers, contiguous arrays with one axis, and other bundles, as one argument.

    numba spends 0.2 µs on each array that it is passed, and a push needs dozens. So a bundle keeps
    its fields alive, and notes in a table where they are. Hold it, and pass a kernel its `handle`.
    A field of type `Any` is for Python alone.
    """

    numba_type: ClassVar[_BundleType]

    def __init_subclass__(cls) -> None:
        annotations = inspect.get_annotations(cls).items()
        fields = {name: numba_type(kind) for name, kind in annotations if kind is not Any}
        cls.numba_type = _BundleType(f"{cls.__module__}.{cls.__name__}", fields)

    def __init__(self, **fields: Any) -> None:
        table = np.array([self._words(name, fields[name]) for name in self.numba_type.fields], "i8")
        self.handle: int
        self._table: Any
        vars(self).update(fields, handle=table.ctypes.data, _table=table)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.numba_type.fields:
            place, words = list(self.numba_type.fields).index(name), self._words(name, value)
            vars(self)[name], self._table[place] = value, words
        else:
            vars(self)[name] = value

    def but(self, **changes: Any) -> Self:
        """A copy with other values in some fields."""
        return type(self)(**vars(self) | changes)

    def _words(self, name: str, value: Any) -> tuple[int, int]:
        kind = self.numba_type.fields[name]
        if isinstance(value, Bundles):
            return value.handles.ctypes.data, len(value)
        if isinstance(value, np.ndarray):
            is_flat = value.ndim == 1 and value.flags.c_contiguous and value.dtype.isnative
            if is_flat and _from_dtype(value.dtype) is getattr(kind, "dtype", None):
                return value.ctypes.data, len(value)
        elif getattr(value, "numba_type", numba.int64) is kind:
            return getattr(value, "handle", value), 0
        raise TypeError(f"{name!r} of {type(self).__name__} must be {kind}, but is {value!r}.")


class Bundles(list[Item]):
    """A field of bundles of one class. Its items can be replaced, but it keeps its length."""

    def __init__(self, items: Iterable[Item]) -> None:
        super().__init__(items)
        self.handles = np.array([item.handle for item in self], np.int64)

    def replace(self, place: int, item: Item) -> None:
        self[place], self.handles[place] = item, item.handle


extending.register_model(_BundleType)(extending.models.OpaqueModel)


@extending.unbox(_BundleType)
def _unbox_handle(kind: Any, handle: Any, c: Any) -> Any:
    return extending.NativeValue(c.pyapi.long_as_voidptr(handle))


@extending.infer_getattr
class _Fields(AttributeTemplate):
    key = _BundleType

    def generic_resolve(self, kind: Any, name: str) -> Any:  # type: ignore[override]
        return kind.fields.get(name)


@extending.lower_getattr_generic(_BundleType)
def _read_field(context: Any, builder: Any, kind: Any, table: Any, name: str) -> Any:
    def word(number: int, as_type: Any) -> Any:
        offset = _WORD(16 * list(kind.fields).index(name) + 8 * number)
        value = builder.load(builder.bitcast(builder.gep(table, [offset]), as_type.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # while a kernel runs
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
    return array._getvalue()  # noqa: SLF001 (as in numba's own guide to extending it)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, count: Any) -> Any:
    """To `count` items from `index` on. With NUMBA_BOUNDSCHECK=1, they must be in the array."""
    fields = context.make_array(kind)(context, builder, array)
    if count is not None and context.enable_boundscheck:
        ends = [index, builder.add(index, count)]
        outside = builder.or_(*(builder.icmp_unsigned(">", x, fields.nitems) for x in ends))
        with builder.if_then(outside):
            context.call_conv.return_user_exc(builder, IndexError, ("a copy is out of bounds",))
    return builder.gep(fields.data, [index])


def _move(typing_context: Any, target: Any, to: Any, source: Any, at: Any, size: Any) -> Any:
    """`target[to : to + size] = source[at : at + size]`, for bytes that do not overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        written = _pointer(context, builder, target, args[0], args[1], args[4])
        read = _pointer(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memcpy(builder, written, read, args[4], 1)

    return types.void(target, numba.int64, source, numba.int64, numba.int64), generate


def _load(typing_context: Any, source: Any, at: Any, kind: Any) -> Any:
    """The number of this kind that begins at byte `at`, which need not be aligned."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = context.get_value_type(signature.return_type)
        size = _WORD(context.get_abi_sizeof(number))
        pointer = _pointer(context, builder, source, args[0], args[1], size)
        return builder.load(builder.bitcast(pointer, number.as_pointer()), align=1)

    return kind.instance_type(source, numba.int64, kind), generate


def _store(typing_context: Any, target: Any, to: Any, number: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size = _WORD(context.get_abi_sizeof(args[2].type))
        pointer = _pointer(context, builder, target, args[0], args[1], size)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(target, numba.int64, number), generate


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask for `array[index]` to be brought into cache. Any index is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, i32 = cgutils.voidptr_t, ir.IntType(32)
        pointer = builder.bitcast(_pointer(context, builder, array, args[0], args[1], None), byte)
        kind = ir.FunctionType(ir.VoidType(), [byte, i32, i32, i32])
        to_read, to_keep, data = i32(0), i32(3), i32(1)
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        builder.call(function, [pointer, to_read, to_keep, data])

    return types.void(array, numba.int64), generate


# Kernels call them without the typing context, which a type checker could not know.
move: Any = extending.intrinsic(_move)
load: Any = extending.intrinsic(_load)
store: Any = extending.intrinsic(_store)
prefetch: Any = extending.intrinsic(_prefetch)
