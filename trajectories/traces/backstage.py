"""What the integrations need of traces beyond their public names. None of it is promised to users.

`into` is whatever takes pushes: traces, something that has them as `traces`, a stream of either, or
anything else with `push`, `end_episode`, `schema` and `num_envs`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._util.trees import Path, leaves
from ..errors import SchemaError
from ..kernels import planes, threads
from .circular import CircularTraces, store_of, writer_of
from .storage import memory
from .storage.column import Codes as Codes
from .storage.external import External as External
from .storage.priorities import check_priorities
from .storage.schema import FLAGS, Leaf, Trace, check_name, check_transitions
from .stream import Stream
from .stream import owner_of as owner_of
from .writing.inference import infer
from .writing.tensors import as_tensor, joined
from .writing.values import Lead, Mask, conform, convert
from .writing.values import numbers as numbers


class Target(NamedTuple):
    """What the pushes of an `into` look like. The last two are None unless it is a trajectory's."""

    schema: dict[str, Any] | None
    num_envs: int | None
    shifted: tuple[str, ...]
    device: Any
    sampler: Any
    transform: Any


def target_of(into: Any) -> Target:
    """`into` as it is now. Anything that is no `into` raises `TypeError`."""
    traces, owner = traces_of(into), owner_of(into)
    if not (hasattr(into, "push") and hasattr(traces, "schema")):
        raise TypeError(
            f"into must be traces, a Trajectory, a stream of either or a client, but got {into!r}."
        )
    return Target(
        schema=traces.schema,
        num_envs=traces.num_envs if owner is into else getattr(into, "num_envs", None),
        shifted=getattr(traces, "shifted", ("state",)),
        device=getattr(traces, "device", None),
        sampler=getattr(owner, "sampler", None),
        transform=getattr(owner, "transform", None),
    )


def traces_of(into: Any) -> Any:
    """The traces behind `into`, or else itself."""
    owner = owner_of(into)
    return getattr(owner, "traces", owner)


def declare(into: Any, known: dict[str, Any], values: Mapping[str, Any], lead: Lead) -> None:
    """Fix the schema, unless it is fixed: the `known` traces, and those that `values` imply."""
    inferred = infer({"state": np.zeros(lead), **values}, ("state",), lead).traces
    store_of(traces_of(into)).declare(known | {name: inferred[name] for name in values})


def exact_copy(
    value: Any, node: Any, path: Path, lead: Lead, where: Mask = None, device: Any = None
) -> Any:
    """A copy of `value` in the structure, shapes and dtypes of `node`, checked as a push would be.

    As in Gymnasium's spaces, a list or an array may stand for a tuple, and a bare number for an
    array of one. With a `device`, all but text becomes a tensor there.
    """

    def copy(value: Any, trace: Trace, path: Path) -> Any:
        if trace.dtype.kind == "U":
            return convert(value, trace, path, lead, where).copy()
        array = None if device is None else joined(value)
        if array is None:
            array = value if type(value) is np.ndarray else numbers(value, path)
        if array.shape == lead and math.prod(trace.shape) == 1:
            array = array.reshape(lead + trace.shape)
        if device is not None:
            return as_tensor(array, trace, path, lead, device, lambda: where).clone()
        if array.dtype != trace.dtype or array.shape != lead + trace.shape:
            array = convert(array, trace, path, lead, where)
        return array.copy()[()]

    return conform(copy, value, node, path, lenient=True)


def check_priority(into: Any, priority: Any, lead: Lead, where: Mask) -> Any:
    """A copy of a push's `priority=`, or as far as is known here the error that the push gives."""
    values = convert(priority, Trace((), "float64"), ("priority",), lead).copy()
    if isinstance(traces := traces_of(into), CircularTraces):
        check_priorities(store_of(traces).priorities, values, where)
    return values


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


def trust_boundaries(traces: CircularTraces) -> None:
    """Neither report cuts nor suspect autoresets: whoever writes into them sees to those."""
    store_of(traces).trust_boundaries()


def newest_keys(traces: CircularTraces) -> NDArray[np.int64]:
    """The key of each stream's last step, if it has one. A later step's is larger."""
    return store_of(traces).newest_keys()


def oldest_keys(traces: CircularTraces, stack: int) -> NDArray[np.int64]:
    """For each stream, a key from which on all its steps surely have their `stack`."""
    return store_of(traces).oldest_keys(stack)


def steps_written(traces: CircularTraces) -> int:
    """How many steps have ever gone in. A checkpoint keeps the count."""
    streams = store_of(traces).ring.index.streams
    return int((streams["end"] - streams["episodes"]).sum())


def eligible_mass(traces: CircularTraces, sampler: Any) -> float:
    """The sum of `masses` over the starts that the sampler can draw."""
    return float(sampler.eligible_mass(store_of(traces)))


def masses(traces: CircularTraces, keys: NDArray[np.int64]) -> NDArray[np.float64]:
    """(|p| + eps)^alpha of these stored steps. Without priorities each has 1."""
    return store_of(traces).masses(keys)


def directory_of(traces: CircularTraces) -> Any:
    """Their `directory=`, as an absolute path, or None."""
    return store_of(traces).directory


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


def rows_given(traces: CircularTraces) -> NDArray[np.int64]:
    """How many rows each stream has taken since it was empty, overwritten ones too."""
    streams = store_of(traces).ring.index.streams
    return streams["end"] - streams["start"]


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


def fix_schema(traces: CircularTraces, schema: Mapping[str, Any]) -> None:
    """Give them exactly this schema. If they have one, only their text gets as wide as there."""
    store_of(traces).declare(schema)
    store_of(traces).widen_text(dict(leaves(schema)))


def share(jobs: Sequence[Callable[[], None]]) -> None:
    """Make these long calls, on several threads."""

    def work(low: int, high: int) -> None:
        for job in jobs[low:high]:
            job()

    threads.share(work, len(jobs), len(jobs) * threads.WORTHWHILE)


def to_planes(picture: NDArray[np.uint8], out: NDArray[np.uint8]) -> None:
    """Copy a picture of shape (H, W, 3) into a contiguous array of shape (3, H, W)."""
    planes.to_planes(picture.ravel(), out.reshape(-1))
