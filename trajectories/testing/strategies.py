"""Hypothesis strategies for episode streams, to test a sampler of your own at every boundary.

Steps say where they came from, so that a wrong row reads at a glance. Step 4 of episode 2 of
stream 1 has `state` 1_002_004 and `next_state` 1_002_005; its `reward` equals its `state`.
"""

from dataclasses import dataclass
from typing import Any, Literal

from .._util import checks
from .._util.extras import needs
from ..traces.circular import CircularTraces

with needs("testing"):
    from hypothesis import strategies as st

FLAGS = ["terminated", "truncated", "both"]


@dataclass(frozen=True)
class Episode:
    """Consecutive steps of one stream, each as the arguments of a push, and what ended them.

    The last step of a terminated episode may be `truncated` too.
    """

    steps: list[dict[str, Any]]
    end: Literal["terminated", "truncated", "cut", "open"]

    def __repr__(self) -> str:
        return f"Episode({len(self.steps)} steps from {self.steps[0]['state']:_}, {self.end})"


def episode_streams(
    *, max_streams: int = 3, max_episodes: int = 4, max_steps: int = 6, cuts: bool = True
) -> st.SearchStrategy[list[list[Episode]]]:
    """Lists of streams, each a list of episodes of which only the last may be open.

    Streams may be empty, but not all of them. With `cuts=False`, no episode ends without a flag.
    """
    checks.integer("max_streams", max_streams, most=16)  # so that float32 holds every reward
    checks.integer("max_episodes", max_episodes, most=999)
    checks.integer("max_steps", max_steps, most=999)
    ends = [*FLAGS, "cut"] if checks.flag("cuts", cuts) else FLAGS
    episode = st.tuples(st.integers(1, max_steps), st.sampled_from(ends))
    stream = st.tuples(st.lists(episode, max_size=max_episodes), st.booleans())
    shapes = st.lists(stream, min_size=1, max_size=max_streams)
    return shapes.map(lambda all_: [_stream(i, *one) for i, one in enumerate(all_)]).filter(any)


def lockstep_streams(
    *, num_envs: int = 2, max_steps: int = 20
) -> st.SearchStrategy[list[list[Episode]]]:
    """As `episode_streams`, but as a vector environment gives them, with no cuts.

    There are `num_envs` streams, and all have the same number of steps, at most `max_steps`.
    """
    checks.integer("num_envs", num_envs, most=16)
    checks.integer("max_steps", max_steps, most=999)
    lengths = st.integers(1, 3) | st.integers(1, max_steps // 2 + 1)
    stream = st.lists(st.tuples(lengths, st.sampled_from(FLAGS)), max_size=max_steps)
    return st.builds(_in_lockstep, st.integers(1, max_steps), st.tuples(*[stream] * num_envs))


def _in_lockstep(steps: int, shapes: tuple[list[Any], ...]) -> list[list[Episode]]:
    streams = []
    for index, planned in enumerate(shapes):
        left, kept = steps, []
        for length, end in planned:
            if length <= left:
                kept.append((length, end))
                left -= length
        if left:
            kept.append((left, "open"))
        streams.append(_stream(index, kept, leave_open=False))
    return streams


def _stream(stream: int, shapes: list[Any], leave_open: bool) -> list[Episode]:
    episodes: list[Episode] = []
    for number, (length, ending) in enumerate(shapes):
        end: Any = "open" if leave_open and number == len(shapes) - 1 else ending
        first = 1_000_000 * stream + 1_000 * number
        steps = [
            {
                "state": first + t,
                "action": t,
                "reward": float(first + t),
                "next_state": first + t + 1,
                "terminated": t == length - 1 and end in ("terminated", "both"),
                "truncated": t == length - 1 and end in ("truncated", "both"),
            }
            for t in range(length)
        ]
        episodes.append(Episode(steps, "terminated" if end == "both" else end))
    return episodes


def filled_traces(
    *, max_streams: int = 3, max_episodes: int = 4, max_steps: int = 6, cuts: bool = True
) -> st.SearchStrategy[tuple[CircularTraces, list[Episode]]]:
    """Traces, often wrapped around, with the episodes that they still hold.

    The episodes come in the order of `traces[name]`, without their overwritten steps.
    """
    streams = episode_streams(
        max_streams=max_streams, max_episodes=max_episodes, max_steps=max_steps, cuts=cuts
    )
    return st.builds(_fill, streams, st.integers(1, max_episodes * (max_steps + 1)))


def _fill(streams: list[list[Episode]], share: int) -> tuple[CircularTraces, list[Episode]]:
    count = len(streams)
    traces = CircularTraces(share * count, num_envs=count)
    stored: list[Episode] = []
    for index, episodes in enumerate(streams):
        where = [other == index for other in range(count)]
        for episode in episodes:
            for step in episode.steps:
                traces.push(where=where, **{name: [value] * count for name, value in step.items()})
            if episode.end == "cut":
                traces.end_episode(where)
        rows, kept = share + 1, []
        for episode in reversed(episodes):
            if rows > 1:  # an episode takes one row more than it has steps
                kept.append(Episode(episode.steps[-(rows - 1) :], episode.end))
            rows -= len(episode.steps) + 1
        stored += reversed(kept)
    return traces, stored
