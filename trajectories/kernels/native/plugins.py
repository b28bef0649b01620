"""Kernels that another calls by address, so that only those who use them wait for the compiler."""

import functools
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from ..threads import aside
from .jit import entry


@functools.cache
def address_of(kernel: Any) -> int:
    """Where the machine code of a kernel begins. It must return an int."""

    def find() -> int:  # an OrderedDict would turn a Ctrl-C in here into a KeyError
        [compiled] = kernel.overloads.values()
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    entry(kernel)
    return aside(find)


@intrinsic
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kinds, convention = list(arguments), context.call_conv
        pointer = convention.get_function_type(types.int64, kinds).as_pointer()
        function, values = (
            builder.inttoptr(args[0], pointer),
            cgutils.unpack_tuple(builder, args[1]),
        )
        status, result = convention.call_function(builder, function, types.int64, kinds, values)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return types.int64(types.int64, arguments), generate


#: `call(address, arguments)`, with a tuple that matches that kernel's annotations. A struct is
#: passed as its address, so an int may stand for one.
call: Any = _call
