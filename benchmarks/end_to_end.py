"""The share of the DQN example's time spent in replay: `python -m benchmarks.end_to_end`.

The example's own training loop runs on our trajectory, and then on the peers with the fastest
n-step batches and the fastest push. Pushing, sampling and making tensors count as replay.
The buffers take turns, and each figure is the median over the runs.
"""

import contextlib
import io
import time
from collections.abc import Iterator
from typing import Any

import cpprb
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer

import trajectories as tj
from trajectories.examples import dqn

from . import tables, timing

N = 3  # steps in a return


class Peer:
    """What the example needs of a trajectory."""

    steps = 0

    def push(self, **step: Any) -> None:
        self.add(**step)
        self.steps += 1

    def __iter__(self) -> Iterator[Any]:
        if self.steps >= dqn.WARM_UP and self.steps % round(1 / dqn.UPDATES_PER_STEP) == 0:
            state, action, reward, after, discount = self.sample()
            columns = {"action": action[:, 0], "reward": reward[:, 0], "discount": discount[:, 0]}
            yield tj.Batch(columns, state=state, next_state=after)


class OnCpprb(Peer):
    def __init__(self) -> None:
        fields = {"obs": {"shape": 4}, "next_obs": {"shape": 4}, "act": {"dtype": "int64"}}
        nstep = {"size": N, "gamma": dqn.GAMMA, "rew": "rew", "next": "next_obs"}
        self.buffer = cpprb.ReplayBuffer(100_000, fields | {"rew": {}, "done": {}}, Nstep=nstep)

    def add(self, state, action, reward, next_state, terminated, truncated) -> None:
        self.buffer.add(obs=state, act=action, rew=reward, next_obs=next_state, done=terminated)
        if terminated or truncated:
            self.buffer.on_episode_end()

    def sample(self) -> Any:
        batch = self.buffer.sample(dqn.BATCH_SIZE)
        arrays = [batch[name] for name in ("obs", "act", "rew", "next_obs")]
        return map(torch.from_numpy, [*arrays, dqn.GAMMA**N * (1 - batch["done"])])


class OnSb3(Peer):
    def __init__(self) -> None:
        env = gym.make("CartPole-v1")
        spaces = env.observation_space, env.action_space
        self.buffer = NStepReplayBuffer(100_000, *spaces, "cpu", n_steps=N, gamma=dqn.GAMMA)

    def add(self, state, action, reward, next_state, terminated, truncated) -> None:
        infos = [{"TimeLimit.truncated": truncated and not terminated}]
        self.buffer.add(state, next_state, np.array(action), reward, terminated or truncated, infos)

    def sample(self) -> Any:
        x = self.buffer.sample(dqn.BATCH_SIZE)
        return (
            x.observations,
            x.actions,
            x.rewards,
            x.next_observations,
            (1 - x.dones) * x.discounts,
        )


class Timed:
    def __init__(self, replay: Any) -> None:
        self.replay, self.seconds = replay, 0.0

    def push(self, **step: Any) -> None:
        began = time.perf_counter()
        self.replay.push(**step)
        self.seconds += time.perf_counter() - began

    def __iter__(self) -> Iterator[Any]:
        began = time.perf_counter()
        batches = list(self.replay)
        self.seconds += time.perf_counter() - began
        return iter(batches)


def ours() -> tj.Trajectory:
    return tj.Trajectory(
        tj.CircularTraces(100_000),
        tj.NStepBatchSampler(n=N, gamma=dqn.GAMMA, batch_size=dqn.BATCH_SIZE, seed=0),
        tj.InsertSampleRatioController(dqn.UPDATES_PER_STEP, dqn.WARM_UP),
        tj.ToDevice("cpu"),
    )


def train(replay: Any, steps: int) -> tuple[float, float]:
    """The seconds in replay, and in all."""
    torch.manual_seed(0)
    agent, timed = dqn.Agent(4, 2, tj.ToDevice("cpu")), Timed(replay)
    began = time.perf_counter()
    with contextlib.redirect_stderr(io.StringIO()):
        dqn.train(agent, gym.make("CartPole-v1"), timed, steps, seed=0)
    return timed.seconds, time.perf_counter() - began


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.add_argument("--steps", type=int, default=5_000, help="in each run")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dqn.SOLVED.clear()  # so that each runs every step
    buffers = {"trajectories": ours, "Stable-Baselines3": OnSb3, "cpprb": OnCpprb}
    buffers = {name: buffers[name] for name in timing.chosen(buffers, args.text)}
    for make in buffers.values():
        train(make(), dqn.WARM_UP + 10)  # loads the kernels
    runs = [{x: train(make(), args.steps) for x, make in buffers.items()} for _ in range(args.runs)]
    lines = []
    for name in buffers:
        replay, total = np.array([run[name] for run in runs]).T
        shares = replay / total
        medians = f"{np.median(replay):.2f}", f"{np.median(total):.1f}", f"{np.median(shares):.1%}"
        lines.append([name, *medians, f"{shares.min():.1%} to {shares.max():.1%}"])
    heads = ["buffer", "seconds in replay", "seconds in all", "share", f"over {args.runs} runs"]
    print(tables.markdown(heads, lines))


if __name__ == "__main__":
    main()
