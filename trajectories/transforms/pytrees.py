"""Importing this makes `Batch` and `Ragged` known to torch's pytrees. It imports torch."""

from torch.utils import _pytree as pytree

from ..batch import Batch
from ..ragged import Ragged, trusted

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
        [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "offsets")],
        None,
    ),
)
