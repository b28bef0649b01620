"""`python -m trajectories compile` builds every kernel, so that no later call has to."""

import importlib
import pkgutil
import tempfile
import time

from .. import kernels
from ..kernels import jit


def run() -> None:
    begin = time.perf_counter()
    for module in pkgutil.iter_modules(kernels.__path__):
        importlib.import_module(f"{kernels.__name__}.{module.name}")
    jit.cache_folder().mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=jit.cache_folder()).close()  # or the work would be lost
    for build in jit.BUILDERS:
        build()
    seconds = time.perf_counter() - begin
    print(f"{len(jit.BUILDERS)} kernels are in {jit.cache_folder()}, after {seconds:.0f} s.")
