"""Importing this makes `Batch` and `Ragged` pytrees of torch and of JAX. It imports neither."""

import importlib

from .._util.imports import when_imported
from ..batch import Batch
from ..kernels.native import tensors
from ..ragged import Ragged, trusted

_PARTS = ("values", "offsets")


def _register_with_torch() -> None:
    tensors.torch_has_pytrees.require()  # `when_imported` logs that, and goes on
    pytree = tensors.pytree()
    pytree.register_pytree_node(
        Batch,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, names: Batch(dict(zip(names, values, strict=True))),
        serialized_type_name="trajectories.Batch",
        flatten_with_keys_fn=lambda batch: (
            [(pytree.MappingKey(name), value) for name, value in batch.items()],
            list(batch),
        ),
    )
    pytree.register_pytree_node(
        Ragged,
        lambda ragged: ([ragged.values, ragged.offsets], None),
        lambda parts, _: trusted(*parts),
        serialized_type_name="trajectories.Ragged",
        flatten_with_keys_fn=lambda ragged: (
            [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in _PARTS],
            None,
        ),
    )


def _register_with_jax() -> None:
    pytree = importlib.import_module("jax.tree_util")  # so that type checkers need not read JAX
    pytree.register_pytree_with_keys(
        Batch,
        lambda batch: ([(pytree.DictKey(name), x) for name, x in batch.items()], tuple(batch)),
        lambda names, values: Batch(zip(names, values, strict=True)),
        lambda batch: (vars(batch).values(), tuple(batch)),
    )
    pytree.register_pytree_with_keys(
        Ragged,
        lambda ragged: ([(pytree.GetAttrKey(x), getattr(ragged, x)) for x in _PARTS], None),
        lambda _, parts: trusted(*parts),
    )


when_imported("torch", _register_with_torch)
when_imported("jax", _register_with_jax)
