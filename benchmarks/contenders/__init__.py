"""One module a library, each set up as its own documentation recommends.

A module has a function `(steps, size) -> Case` for each kind of work that the library offers:
`push`, `uniform`, `nstep`, `prioritized`, `sequences` and `frames`.

`sac`, `drq` and `parallel` are whole pipelines: each call stores a step and gives a batch that a
learner can use. What a library lacks for one comes from `by_hand`.
"""
