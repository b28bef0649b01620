"""What the integrations need of traces beyond their public names. None of it is promised to users.

`into` is whatever takes pushes: traces, something that has them as `traces`, a stream of either, or
anything else with `push`, `end_episode`, `schema` and `num_envs`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._util.trees import Path, children, plain
from ..checkpoints.container import stamp_of as stamp_of
from ..errors import SchemaError
from ..kernels import images
from ..kernels.threads import share_each as share_each
from .actors.rows import Sender
from .circular import CircularTraces
from .circular import store_of as store_of
from .circular import writer_of as writer_of
from .prioritized import convert_update as convert_update
from .reading.plans import check_stacks as check_stacks
from .storage import memory
from .storage.column import Codes as Codes
from .storage.external import External as External
from .storage.index import check_priorities as check_priorities
from .storage.schema import FLAGS, Leaf, Trace, check_name, check_transitions
from .storage.schema import twin_path as twin_path
from .stream import Stream
from .stream import owner_of as owner_of
from .writing.inference import infer
from .writing.inference import text_of as text_of
from .writing.packers import Packer, pack_parts
from .writing.values import Lead, as_tensor, convert, joined, parts_of
from .writing.values import Mask as Mask
from .writing.values import numbers as numbers


def traces_of(into: Any) -> Any:
    """The traces behind `into`, or else itself."""
    owner = owner_of(into)
    return getattr(owner, "traces", owner)


def declare(into: Any, known: dict[str, Any], values: Mapping[str, Any], lead: Lead) -> None:
    """Fix the schema, unless it is fixed: the `known` traces, and those that `values` imply."""
    inferred = infer({"state": np.zeros(lead), **values}, ("state",), lead).traces
    store_of(traces_of(into)).declare(known | {name: inferred[name] for name in values})


def copier(node: Any, path: Path, lead: Lead, device: Any = None) -> Callable[..., Any]:
    """`copy(value, where=None)` gives the structure, shapes and dtypes of `node`, as a push would.

    As in Gymnasium's spaces, a list or an array may stand for a tuple, and a bare number for an
    array of one. With a `device`, all but text becomes a tensor there.
    """
    if isinstance(node, Trace):
        return _Copier(path, node, lead, device).copied
    parts = {key: copier(x, (*path, key), lead, device) for key, x in children(node).items()}

    def copy(value: Any, where: Mask = None) -> Any:
        given = zip(parts, parts_of(value, node, path, lenient=True), strict=True)
        return plain(node, {key: parts[key](part, where) for key, part in given})

    return copy


def exact_copy(value: Any, node: Any, path: Path, lead: Lead) -> Any:
    return copier(node, path, lead)(value)


class _Copier(Packer):
    """It is part of no write, so its methods get the mask in place of one."""

    def __init__(self, path: Path, trace: Trace, lead: Lead, device: Any) -> None:
        super().__init__(path, trace)
        self._device = None if trace.dtype.kind == "U" else device
        self.reshape(lead)

    def copied(self, value: Any, where: Mask = None) -> Any:
        if self._device is not None:
            return self.converted(value, where).clone()
        if self.copy is None:  # it is too large to be copied twice
            return self.converted(value, where).copy()
        pack_parts([(0, self)], [value], where)
        return self.copy.copy()[()]

    def pack(self, value: Any, where: Any) -> None:
        self.copy[()] = self.converted(value, where)

    def converted(self, value: Any, where: Any) -> Any:
        trace, path, lead = self.trace, self.path, self.lead
        if trace.dtype.kind != "U":
            tensor = None if self._device is None else joined(value)
            value = numbers(value, path) if tensor is None else tensor
            if value.shape == lead and math.prod(trace.shape) == 1:
                value = value.reshape(lead + trace.shape)
        if self._device is None:
            return convert(value, trace, path, lead, where)
        return as_tensor(value, trace, path, lead, self._device, lambda: where)


def check_priority(into: Any, priority: Any, lead: Lead, where: Mask) -> Any:
    """A copy of a push's `priority=`, or as far as is known here the error that the push gives."""
    values = convert(priority, Trace((), "float64"), ("priority",), lead).copy()
    if isinstance(traces := traces_of(into), CircularTraces):
        check_priorities(store_of(traces).priorities, values, where)
    elif isinstance(into, Sender):
        check_priorities(into.form.priorities, values, where)
    return values


def expect_stacks(into: Any, depth: int, paddings: list[str]) -> None:
    """From now on, refuse a sampler that would stack the states in another way."""
    if isinstance(traces := traces_of(into), CircularTraces):
        store_of(traces).show_stacks(depth, paddings)
    elif isinstance(into, Sender):
        into.show_stacks(depth, paddings)


def join_stacks(into: Any, where: Mask) -> None:
    """Let the stacks of the next episodes in `where` reach back into those that have just ended."""
    traces, owner = traces_of(into), owner_of(into)
    if not (isinstance(owner, CircularTraces) or hasattr(owner, "controller")):
        raise ValueError(
            "this environment keeps its stack from one episode to the next, which a client "
            "cannot record one frame at a time. Leave stacked out."
        )
    check_transitions(traces.shifted, "a stack that goes on after a lost life")
    writer = writer_of(traces)
    if isinstance(into, Stream):
        writer = writer.of(into.index)
    writer.join_stacks(where)


def steps_written(traces: CircularTraces) -> int:
    """How many steps have ever gone in. A checkpoint keeps the count."""
    streams = store_of(traces).ring.index.streams
    return int((streams["end"] - streams["episodes"]).sum())


def expect_kill() -> None:
    """From now on, let the system remove this process's row files, since it cannot at its end."""
    memory.ends_by_kill = True


def is_reserved(name: str) -> bool:
    """Whether a trace of one's own cannot have this name."""
    try:
        check_name(name)
    except SchemaError:
        return True
    return name in (*FLAGS, "next_state")


def require_memory(traces: CircularTraces, schema: Any, rows: int, purpose: str, cure: str) -> None:
    """Raise now unless they can take so many rows of their own schema, or else of this one."""
    store = store_of(traces)
    store.check_writable()
    stored = (store.schema or store.schema_of(schema)).leaves
    if not store.directory and not (traces.capacity and store.schema):
        nbytes = sum(_likely_bytes(leaf) for leaf in stored)
        memory.require(nbytes * min(rows, traces.capacity or rows), purpose, cure)


def _likely_bytes(leaf: Leaf) -> int:
    """It is hopeful, so that what might fit is not refused."""
    if leaf.trace.dtype.kind == "U":
        return 4 * math.prod(leaf.trace.shape)
    return leaf.width // 30 if leaf.compressed else leaf.width


def to_planes(picture: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """Copy a picture of shape (H, W, 3) into a contiguous array of shape (3, H, W)."""
    images.to_planes(picture.ravel(), out.reshape(-1))
