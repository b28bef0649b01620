"""All that knows a layout or a private name of CPython, numpy, torch or numba, with its probes.

Each shortcut here says what it assumes, probes that once, and has a plain way round or a clear
error. It holds a reference to whatever it reads, for as long as it reads it.
"""

from .internals import numba_is_familiar

numba_is_familiar.require()  # the other modules use those names as they are imported
