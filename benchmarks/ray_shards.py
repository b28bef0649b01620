"""What sharding over Ray costs, on a private local cluster: `python -m benchmarks.ray_shards`.

One client and one learner, in this process, take turns against two prioritized shards.
"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import trajectories as tj
from trajectories.integrations.ray import ShardedReplay, local_cluster

from .timing import environment

#: A state, the frames in a stack, and the batch size.
WORK = {
    "vectors": (tj.Trace(17), None, 256),
    "frames": (tj.Trace((84, 84), "uint8"), 4, 32),
}
CHUNK, PREFETCH = 256, 16


def seconds(function: Callable[[], Any], count: int) -> float:
    """The median of 5 runs after a warm-up, for each of the `count` things that a run does."""
    times = []
    for _ in range(6):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:]) / count


def measure(directory: str, state: tj.Trace, stack: int | None, size: int) -> dict[str, float]:
    schema = {"state": state, "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    traces = tj.CircularPrioritizedTraces(20_000, schema, num_envs=2)
    sampler = tj.NStepBatchSampler(n=3, gamma=0.99, batch_size=size, stack=stack, seed=0)
    frame, priorities = np.ones(state.shape, state.dtype), np.random.default_rng(0).random(size)

    def push(client: Any, count: int) -> None:
        with client:
            for _ in range(count):
                client.push(state=frame, action=1, reward=1.0, next_state=frame)

    def learn() -> None:
        for _ in range(8 * PREFETCH):
            replay.update_priorities(replay.sample().key, priorities)

    with ShardedReplay(traces, sampler, shards=2, directory=directory, prefetch=PREFETCH) as replay:
        first, second, single = (replay.client(chunk=chunk) for chunk in (CHUNK, CHUNK, 1))
        push(second, 10_000)
        return {
            "call (a chunk of one step)": seconds(functools.partial(push, single, 100), 100),
            "step pushed": seconds(functools.partial(push, first, 16 * CHUNK), 16 * CHUNK),
            f"batch of {size}, with its update": seconds(learn, 8 * PREFETCH),
        }


def main() -> None:
    print(environment("ray"))
    with local_cluster():
        for name, work in WORK.items():
            with tempfile.TemporaryDirectory() as directory:
                for what, each in measure(directory, *work).items():
                    print(f"{name:8}{what:34}{1e6 * each:9,.1f} µs {1 / each:9,.0f} a second")


if __name__ == "__main__":
    main()
