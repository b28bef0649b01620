"""Episode boundaries: a verdict on any buffer, and strategies for tests of your own."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np

from .._util import checks
from .._util.extras import needs
from .oracle import FAULTS, Chain, History, Sample, describe
from .strategies import Episode, episode_streams, filled_traces, lockstep_streams

with needs("testing"):
    import hypothesis
    from hypothesis import strategies as st

__all__ = ["Episode", "check_buffer", "episode_streams", "filled_traces", "lockstep_streams"]

SEED, HISTORIES = 0, 300

Replay = Callable[[list[dict[str, Any]], int], Mapping[str, Any] | None]


def check_buffer(
    replay: Replay,
    *,
    n: int = 1,
    gamma: float = 0.99,
    num_envs: int | None = None,
    shape: tuple[int, ...] = (4,),
    dtype: Any = "float32",
    stack: int | None = None,
    skip: str | Iterable[str] = (),
) -> None:
    """Raise an `AssertionError`, with the smallest history, if a buffer gives a wrong target.

    `replay(steps, capacity)` puts the steps into a fresh buffer and samples it. Each step is a dict
    of `state`, `action` (0 or 1), `reward`, `next_state`, `terminated` and `truncated`. It returns
    a dict of `state`, `reward`, `next_state` and `discount`, or None if it has nothing to give yet.
    Those may be tensors, and scalars may be `(B, 1)`. A sample is right if
    `reward + discount * value(next_state)` is the target of 1 to `n` steps of one episode.

    With `num_envs`, at most 16, a step has every stream on axis 0. With `stack`, steps have single
    frames, and sampled states have them on axis 1, oldest first. `skip` names faults to let pass:
    "window", "termination", "truncation", "discount", "stack" or "lost".

    A step is called lost only after very many draws. So a `replay` that draws the same at every
    call must return a few hundred samples, or that fault goes unseen.
    """
    if not callable(replay):
        raise TypeError(f"replay must be a function of (steps, capacity), but got {replay!r}.")
    n, gamma = checks.integer("n", n), checks.number("gamma", gamma, high=1)
    streams = 1 if num_envs is None else checks.integer("num_envs", num_envs, most=16)
    frames = 1 if stack is None else checks.integer("stack", stack)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    if not skipped <= FAULTS.keys():
        raise ValueError(f"skip takes some of {', '.join(FAULTS)}, but got {skip!r}.")
    blank = np.zeros(shape, dtype)
    if blank.dtype.kind not in "iuf" or not blank.size:
        raise ValueError(f"a state must hold numbers, but got shape {shape} of {blank.dtype}.")

    # Every state needs a number of its own, and a step can bring two states.
    largest = 2 ** np.finfo(dtype).nmant if blank.dtype.kind == "f" else np.iinfo(dtype).max
    least = n + frames + 1
    most = min(3 * least + 5, int(largest) // (2 * streams), 999)
    if most <= least:
        raise ValueError(
            f"n and stack need histories of over {least} steps, but {streams} streams of "
            f"{blank.dtype} allow {most}. Check with a smaller n or num_envs, or a wider dtype."
        )
    subject, roomy = _Subject(replay, blank, num_envs, stack), most * (frames + 1) + least
    errors: dict[str, Exception | None] = {}

    def error_of(case: tuple[list[list[Episode]], int]) -> Exception | None:
        """Each case is tried once, since Hypothesis needs the same answer every time."""
        episodes, rows = case
        history = History(_numbered(episodes), n, gamma, frames, roomy=rows == roomy)
        shown = history.drawing(rows * streams)
        if shown not in errors:
            try:
                report = subject.judge(history, rows * streams, skipped)
                errors[shown] = AssertionError(f"{report}\n\n{shown}") if report else None
            except Exception as error:
                error.add_note(shown)
                errors[shown] = error
        return errors[shown]

    capacities = st.just(roomy) | st.integers(least, max(least, most // 2))
    cases = st.tuples(lockstep_streams(num_envs=streams, max_steps=most), capacities)
    phases = hypothesis.Phase.generate, hypothesis.Phase.shrink
    settings = hypothesis.settings(
        max_examples=HISTORIES, phases=phases, database=None, deadline=None
    )
    try:
        smallest = hypothesis.find(
            cases, lambda x: error_of(x) is not None, settings=settings, random=random.Random(SEED)
        )
    except hypothesis.errors.NoSuchExample:
        if subject.answered:
            return
        raise ValueError(
            f"replay gave no sample for any history, of up to {most} steps, so nothing was "
            "checked. Return the batch, and turn any warm-up off."
        ) from None
    raise cast(Exception, error_of(smallest))


def _numbered(streams: list[list[Episode]]) -> list[list[Chain]]:
    chains: list[list[Chain]] = []
    first = 1
    for episodes in streams:
        chains.append([])
        for episode in episodes:
            states, last = range(first, first + len(episode.steps) + 1), episode.steps[-1]
            chains[-1].append(Chain(states, last["terminated"], last["truncated"]))
            first = states.stop
    return chains


class _Subject:
    """The user's `replay`, with the oracle's numbers turned into arrays and back."""

    def __init__(self, replay: Replay, blank: Any, num_envs: int | None, stack: int | None) -> None:
        self.replay, self.blank, self.num_envs, self.stack = replay, blank, num_envs, stack
        self.answered = False

    def steps(self, history: History) -> list[dict[str, Any]]:
        table = [[step for chain in chains for step in chain.steps()] for chains in history.streams]
        numbers, terminated, truncated = np.array(table).T  # each as [time, stream]
        state = np.add.outer(numbers, self.blank)
        columns = {
            "state": state.astype(self.blank.dtype),
            "action": numbers % 2,
            "reward": numbers.astype(np.float32),
            "next_state": (state + 1).astype(self.blank.dtype),
            "terminated": terminated == 1,
            "truncated": truncated == 1,
        }
        if self.num_envs is None:
            columns = {k: x[:, 0] if x.ndim > 2 else x[:, 0].tolist() for k, x in columns.items()}
        return [
            dict(zip(columns, step, strict=True)) for step in zip(*columns.values(), strict=True)
        ]

    def samples(self, batch: Any) -> list[Sample]:
        if batch is None:
            return []
        if not isinstance(batch, Mapping) or any(name not in batch for name in Sample._fields):
            came = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
            fields = ", ".join(Sample._fields)
            raise TypeError(f"replay must return None or a dict of {fields}, but got {came}.")
        columns: list[Any] = []
        for name in Sample._fields:
            value = batch[name]
            array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value, float)
            size = len(columns[0]) if columns else len(np.atleast_1d(array))
            if not size:
                return []
            shape: tuple[int, ...] = (size,)
            if name.endswith("state"):
                shape += (self.stack, *self.blank.shape) if self.stack else self.blank.shape
            if array.shape not in (shape, (*shape, 1)):
                raise ValueError(
                    f"replay's {name!r} must have shape {shape}, but has {array.shape}."
                )
            if name.endswith("state"):
                frames = array.reshape(size, self.stack or 1, -1)
                whole = (frames == frames[..., :1]).all(axis=-1)
                columns.append(list(map(tuple, np.where(whole, frames[..., 0], np.nan).tolist())))
            else:
                columns.append(array.ravel().tolist())
        self.answered = True
        return list(map(Sample, *columns))

    def judge(self, history: History, capacity: int, skipped: set[str]) -> str | None:
        """A report of the first fault. It samples again while a step may be undrawn by chance."""
        starts: list[float] = []
        batches = set()
        while len(starts) < history.enough_draws():
            samples = self.samples(self.replay(self.steps(history), capacity))
            for sample in sorted(set(samples)):
                if not any(frame in history.chains for frame in sample.state):
                    raise ValueError(
                        f"replay gave a state that was never pushed: {describe(sample)}. Return "
                        "states as they were given, and only from rows that have been written."
                    )
                for fault in history.faults(sample):
                    if fault not in skipped:
                        return history.report(fault, sample.state[-1], sample)
            if not history.roomy or "lost" in skipped or tuple(samples) in batches:
                return None
            batches.add(tuple(samples))
            starts += [sample.state[-1] for sample in samples]
            if not (missing := history.undrawn(set(starts))):
                return None
        return history.report("lost", missing[0], None)
