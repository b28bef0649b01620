"""One module a library, each set up as its own documentation recommends.

A module has a function `(steps, size) -> Case` for each kind of work that the library offers:
`push`, `uniform`, `nstep`, `prioritized`, `windows` and `frames`.
"""
