"""Two actor processes that fill one prioritized buffer: `python -m benchmarks.actors`.

Each pushes 8 environments at a time, or 32 such pushes as one extend, as fast as it can. Only steps
that are stored by the end count. The learner is idle, or trains a small network all the while.
TorchRL's buffer has no priorities, since its sum tree does not load beside the CPU build of torch.
"""

import importlib.util
import itertools
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import trajectories as tj

from . import tables
from .timing import OURS, chosen, command_line, environment

ACTORS, ENVS, BATCH, SECONDS = 2, 8, 64, 0.3
STATES = {"17 floats": tj.Trace(17), "84×84 frames": tj.Trace((84, 84), "uint8")}
CAPACITY = {"17 floats": 100_000, "84×84 frames": 16_000}
#: Our least lead over cpprb with pushes, and the most µs that a step may cost the owner.
LEAD = {"17 floats": 5, "84×84 frames": 1.5}
COST = {"17 floats": 0.5, "84×84 frames": 4}

Step = dict[str, Any]


class Ours:
    def __init__(self, state: tj.Trace, capacity: int) -> None:
        schema = {"state": state, "action": tj.Trace((), "int64"), "reward": tj.Trace()}
        self.traces = tj.CircularPrioritizedTraces(capacity, schema, num_envs=ACTORS * ENVS)
        self.trajectory = tj.Trajectory(self.traces, tj.BatchSampler(batch_size=BATCH))
        groups = [range(i * ENVS, (i + 1) * ENVS) for i in range(ACTORS)]
        self.clients = [self.trajectory.client(group) for group in groups]

    def pusher(self, actor: int, step: Step) -> Callable[[], Any]:
        client = self.clients[actor]
        write = client.push if step["reward"].ndim == 1 else client.extend
        return lambda: write(**step)

    def settle(self) -> None:
        len(self.traces)

    def train(self, learn: Callable[[Any], Any]) -> None:
        batch = self.trajectory.sample()
        self.trajectory.update_priorities(batch.key, learn(batch.state))


class Cpprb:
    def __init__(self, state: tj.Trace, capacity: int) -> None:
        import cpprb

        frame = {"shape": state.shape, "dtype": state.dtype}
        fields = {"state": frame, "next_state": dict(frame), "action": {"dtype": np.int64}}
        fields |= {"reward": {}, "terminated": {"dtype": bool}, "truncated": {"dtype": bool}}
        self.buffer = cpprb.MPPrioritizedReplayBuffer(capacity, fields)

    def pusher(self, actor: int, step: Step) -> Callable[[], Any]:
        flat = flattened(step)
        return lambda: self.buffer.add(**flat)

    def settle(self) -> None:
        pass

    def train(self, learn: Callable[[Any], Any]) -> None:
        batch = self.buffer.sample(BATCH)
        self.buffer.update_priorities(batch["indexes"], learn(batch["state"]))


class TorchRL:
    def __init__(self, state: tj.Trace, capacity: int) -> None:
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        logging.getLogger("torchrl").setLevel(logging.WARNING)
        self.buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=BATCH)
        self.pusher(0, step_of(state, ()))()  # the storage must exist before it is shared
        self.buffer.share()

    def pusher(self, actor: int, step: Step) -> Callable[[], Any]:
        from tensordict import TensorDict

        steps = TensorDict(flattened(step), [step["reward"].size])
        return lambda: self.buffer.extend(steps)

    def settle(self) -> None:
        pass

    def train(self, learn: Callable[[Any], Any]) -> None:
        learn(self.buffer.sample()["state"])


PEERS = {"cpprb": Cpprb, "torchrl": TorchRL}


def step_of(state: tj.Trace, times: tuple[int, ...]) -> Step:
    """It follows on from itself."""
    lead = (*times, ENVS)
    step = {name: np.ones(lead + state.shape, state.dtype) for name in ("state", "next_state")}
    step |= {"action": np.ones(lead, np.int64), "reward": np.ones(lead, np.float32)}
    return step | {name: np.zeros(lead, bool) for name in ("terminated", "truncated")}


def flattened(step: Step) -> Step:
    return {k: x.reshape(-1, *x.shape[step["reward"].ndim :]) for k, x in step.items()}


def learner(state: tj.Trace) -> Callable[[Any], Any]:
    """One update of a small network. It gives the errors."""
    width = min(int(np.prod(state.shape)), 256)
    network = torch.nn.Sequential(
        torch.nn.Linear(width, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
    )
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def learn(states: Any) -> Any:
        errors = network(torch.as_tensor(states).flatten(1)[:, :width].float())[:, 0] - 1
        optimizer.zero_grad()
        errors.square().mean().backward()
        optimizer.step()
        return errors.detach().abs().numpy()

    return learn


def race(buffer: Any, step: Step, learn: Any) -> tuple[float, float, float]:
    """Steps a second, updates a second, and the owner's CPU microseconds a step."""
    context, size = multiprocessing.get_context("fork"), step["reward"].size
    counts, stop = context.RawArray("q", 16 * ACTORS), context.RawValue("b")
    places = range(0, 16 * ACTORS, 16)  # a cache line for each

    def pushed() -> int:
        count = sum(counts[place] for place in places)
        buffer.settle()
        return count * size

    def act(actor: int) -> None:
        push, place = buffer.pusher(actor, step), places[actor]
        while not stop.value:
            push()
            counts[place] += 1

    actors = [context.Process(target=act, args=[i], daemon=True) for i in range(ACTORS)]
    for actor in actors:
        actor.start()
    while min(counts[place] for place in places) * size < 2000 and actors[0].is_alive():
        time.sleep(0.02)
    before, updates, began, cpu = pushed(), 0, time.perf_counter(), time.process_time()
    while time.perf_counter() < began + SECONDS:
        if learn is None:
            time.sleep(SECONDS)
        else:
            buffer.train(learn)
            updates += 1
    steps, seconds, cpu = pushed() - before, time.perf_counter() - began, time.process_time() - cpu
    stop.value = True
    for actor in actors:
        actor.join()
    return steps / seconds, updates / seconds, 1e6 * cpu / steps


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    torch.set_num_threads(1)
    kinds = {OURS: Ours} | {k: v for k, v in PEERS.items() if importlib.util.find_spec(k)}
    print(environment(*PEERS))
    print(tables.header(["steps a second (updates a second)", *kinds, "lead over cpprb", "goal"]))
    costs = []
    cases = {
        f"{name}, {'extends of 32' if times else 'pushes'}{', training' * trains}": (
            name,
            times,
            trains,
        )
        for name, trains, times in itertools.product(STATES, [False, True], [(), (32,)])
    }
    titles = chosen(cases, arguments.text)
    for name, group in itertools.groupby(titles, lambda title: cases[title][0]):
        state, learn = STATES[name], learner(STATES[name])
        buffers = {x: kind(state, CAPACITY[name]) for x, kind in kinds.items()}
        for buffer in buffers.values():  # until all its memory has been touched, and is compiled
            for _ in range(2):
                race(buffer, step_of(state, (32,)), learn)
        for title in group:
            _, times, trains = cases[title]
            step = step_of(state, times)
            runs = [
                {x: race(buffer, step, learn if trains else None) for x, buffer in buffers.items()}
                for _ in range(arguments.runs)
            ]
            medians = {x: np.median([run[x] for run in runs], 0) for x in buffers}
            cells = [
                f"{x[0]:,.0f}" + (f" ({x[1]:,.0f})" if trains else "") for x in medians.values()
            ]
            if "cpprb" in kinds:
                lead = statistics.median(run[OURS][0] / run["cpprb"][0] for run in runs)
                goal = None if trains else 1 if times else LEAD[name]
                cells += [tables.times(lead), tables.verdict(lead, least=goal)]
            print(tables.line([title, *cells]), flush=True)
            if not trains:
                cost = medians[OURS][2]
                costs.append(
                    [title, f"{cost:.2f}", tables.verdict(cost, most=COST[name], unit=" µs")]
                )
    print()
    print(tables.markdown(["the owner's CPU time", "µs a step", "goal"], costs))


if __name__ == "__main__":
    main()
