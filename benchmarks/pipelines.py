"""Whole pipelines beside the best that each peer offers: `python -m benchmarks.pipelines`.

A call stores one step of every environment, and gives a batch that a learner can use: torch
tensors, or JAX arrays from flashbax.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import peers, ratios, tables, work
from .peers import OURS, PEERS
from .timing import environment, repeated
from .work import ENVS, EPISODE, STACK, Steps


class Pipeline(NamedTuple):
    """`check` gets the steps, the indices of some samples, and their states and next states."""

    work: str
    size: int
    steps: Callable[[], Steps]
    check: Callable[[Steps, Any, Any, Any], None]


def float64_vectors() -> Steps:
    steps = work.vectors()
    return work.chained(3 + 5 * steps.state.astype(np.float64), steps.action, steps.terminated)


def check_normalized(steps: Steps, index: Any, state: Any, next_state: Any) -> None:
    mean, deviation = work.moments(steps.state)
    for found, raw in ((state, steps.state), (next_state, steps.next_state)):
        assert found.dtype == np.float32, f"states are {found.dtype}"
        assert np.allclose(found, (raw[index] - mean) / deviation, atol=1e-3), "wrong state"


def check_shifted(steps: Steps, index: Any, state: Any, next_state: Any) -> None:
    rows = index[:, None] + np.arange(1 - STACK, 1)
    places = work.check_crops(state, work.edged(steps.state[rows]))
    next_places = work.check_crops(next_state, work.edged(steps.next_state[rows]))
    assert places != next_places, "states and next states share their shifts"


def check_unchanged(steps: Steps, index: Any, state: Any, next_state: Any) -> None:
    assert np.array_equal(state, steps.state[index]), "wrong state"
    assert np.array_equal(next_state, steps.next_state[index]), "wrong next state"


PIPELINES = {
    "SAC: float64 observations, normalized, batch of 256": Pipeline(
        "sac", 256, float64_vectors, check_normalized
    ),
    "DrQ: 256 stacks of 4×84×84, shifted": Pipeline(
        "drq", 256, lambda: work.frames(30_000), check_shifted
    ),
    "4,096 environments, batch of 32,768": Pipeline(
        "parallel", 32_768, lambda: work.vectors(ENVS * EPISODE), check_unchanged
    ),
}


def check(pipeline: Pipeline, steps: Steps, result: tuple[Any, Any, Any]) -> None:
    """Some peers leave episode ends to the user, so only samples away from one are judged."""
    state, next_state, reward = (np.asarray(array) for array in result)
    index = reward.ravel().astype(int)
    assert len(index) == pipeline.size, f"{len(index)} samples, not {pipeline.size}"
    assert len(set(index)) > pipeline.size // 2, "the draws are not spread"
    inside = (index % EPISODE >= 2 * STACK) & (index % EPISODE < EPISODE - 1)
    pipeline.check(steps, index[inside], state[inside], next_state[inside])


def measure(pipeline: Pipeline, runs: int) -> list[str]:
    steps, functions = work.numbered(pipeline.steps()), {}
    for name, case in peers.cases(pipeline.work, steps, pipeline.size, [OURS, *PEERS]):
        try:
            for _ in range(2):
                check(pipeline, steps, case.read(case.run()))
        except AssertionError as error:
            raise SystemExit(f"{name} gave a wrong batch for {pipeline.work!r}: {error}") from None
        functions[name] = case.run
    timings = repeated(functions, runs)
    cells = [tables.microseconds(timings.get(x)) for x in [OURS, *PEERS]]
    leads = {name: timings.ratio(name, OURS) for name in PEERS if name in functions}
    return [*cells, tables.against_fastest(leads)]


def main() -> None:
    chosen, runs = ratios.command_line(__doc__, PIPELINES)
    print(tables.header(["pipeline (µs a call)", OURS, *PEERS, "against the fastest library"]))
    for title in chosen:
        print(tables.line([title, *measure(PIPELINES[title], runs)]), flush=True)
    print("", environment(*peers.PACKAGES), sep="\n")


if __name__ == "__main__":
    main()
