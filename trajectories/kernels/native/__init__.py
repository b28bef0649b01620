"""All that knows a layout or a private name of CPython, numpy, torch or numba, with its probes.

Each shortcut here says what it assumes, probes that once, and has a plain way round or a clear
error. It holds a reference to whatever it reads, for as long as it reads it.
"""
