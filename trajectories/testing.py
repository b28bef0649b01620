"""Hypothesis strategies for episode streams, to test a sampler of your own at every boundary.

Steps say where they came from, so that a wrong row reads at a glance. Step 4 of episode 2 of
stream 1 has `state` 1_002_004 and `next_state` 1_002_005; its `reward` equals its `state`.
"""

from dataclasses import dataclass
from typing import Any, Literal

from ._util import checks
from ._util.extras import needs
from .traces.circular import CircularTraces

with needs("testing"):
    from hypothesis import strategies as st

__all__ = ["Episode", "episode_streams", "filled_traces"]


@dataclass(frozen=True)
class Episode:
    """Consecutive steps of one stream, each as the arguments of a push, and what ended them."""

    steps: list[dict[str, Any]]
    end: Literal["terminated", "truncated", "cut", "open"]

    def __repr__(self) -> str:
        return f"Episode({len(self.steps)} steps from {self.steps[0]['state']:_}, {self.end})"


def episode_streams(
    *, max_streams: int = 3, max_episodes: int = 4, max_steps: int = 6
) -> st.SearchStrategy[list[list[Episode]]]:
    """Lists of streams, each a list of episodes of which only the last may be open.

    Streams may be empty, but not all of them.
    """
    checks.integer("max_streams", max_streams, most=16)  # so that float32 holds every reward
    checks.integer("max_episodes", max_episodes, most=999)
    checks.integer("max_steps", max_steps, most=999)
    episode = st.tuples(
        st.integers(1, max_steps), st.sampled_from(["terminated", "truncated", "cut"])
    )
    stream = st.tuples(st.lists(episode, max_size=max_episodes), st.booleans())
    shapes = st.lists(stream, min_size=1, max_size=max_streams)
    return shapes.map(lambda all_: [_stream(i, *one) for i, one in enumerate(all_)]).filter(any)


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
                "terminated": t == length - 1 and end == "terminated",
                "truncated": t == length - 1 and end == "truncated",
            }
            for t in range(length)
        ]
        episodes.append(Episode(steps, end))
    return episodes


def filled_traces(
    *, max_streams: int = 3, max_episodes: int = 4, max_steps: int = 6
) -> st.SearchStrategy[tuple[CircularTraces, list[Episode]]]:
    """Traces, often wrapped around, with the episodes that they still hold.

    The episodes come in the order of `traces[name]`, without their overwritten steps.
    """
    streams = episode_streams(
        max_streams=max_streams, max_episodes=max_episodes, max_steps=max_steps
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
