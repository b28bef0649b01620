"""Every numba function. Arrays in, arrays out; nothing here imports the rest of the package.

Kernels trust their arguments. Whatever a user supplies is checked before it gets here.
"""
