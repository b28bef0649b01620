"""The names inside numba that this folder builds on. There is no way round them."""

from pkgutil import resolve_name

from .probes import probe

_NAMES = {
    "base:BaseContext": "get_abi_sizeof get_data_type get_value_type make_array populate_array",
    "callconv:CPUCallConv": "call_function get_function_type return_status_propagate",
    "cgutils": "alloca_once get_or_insert_function if_unlikely raw_memcpy raw_memmove unpack_tuple",
    "codegen:JITCodeLibrary": "get_pointer_to_function",
    "compiler:CompileResult": "entry_point fndesc library",
    "config": "BOUNDSCHECK CACHE_DIR DISABLE_JIT NUMBA_NUM_THREADS",
    "cpu:CPUTargetOptions": "_nrt error_model forceinline no_cfunc_wrapper no_cpython_wrapper",
    "funcdesc:FunctionDescriptor": "llvm_func_name",
    "registry:CPUDispatcher": "compile enable_caching get_call_template",
    "types": "CPointer ExternalFunction unliteral",
    "typing.templates": "AttributeTemplate",
}


@probe("numba has the inner names that kernels are built with")
def numba_is_familiar() -> bool:
    owners = ((resolve_name(f"numba.core.{owner}"), names) for owner, names in _NAMES.items())
    return all(hasattr(owner, name) for owner, names in owners for name in names.split())
