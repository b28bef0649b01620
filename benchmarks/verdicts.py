"""`check_buffer`'s verdict on each library that is installed: `python -m benchmarks.verdicts`.

docs/checking.md shows the first three adapters. RLlib's buffer needs no Ray cluster.
"""

import argparse
import functools
import importlib.metadata
import logging
import re
import sys
from typing import Any

import numpy as np

import trajectories as tj
from trajectories.testing import check_buffer

from . import tables, timing


def sb3(steps, capacity, n=3, num_envs=2):
    from gymnasium.spaces import Box, Discrete
    from stable_baselines3.common.buffers import NStepReplayBuffer

    buffer = NStepReplayBuffer(capacity, Box(0, 999, (4,)), Discrete(2), "cpu", num_envs, n_steps=n)
    for x in steps:
        done = x["terminated"] | x["truncated"]
        infos = [{"TimeLimit.truncated": cut} for cut in done & ~x["terminated"]]
        buffer.add(x["state"], x["next_state"], x["action"], x["reward"], done, infos)
    state, _, after, dones, reward, discounts = buffer.sample(256)
    discount = (1 - dones) * discounts
    return {"state": state, "reward": reward, "next_state": after, "discount": discount}


def cpprb(steps, capacity, n=3):
    from cpprb import ReplayBuffer

    fields = {"state": {"shape": 4}, "next_state": {"shape": 4}, "reward": {}, "done": {}}
    folding = {"size": n, "gamma": 0.99, "rew": "reward", "next": "next_state"}
    buffer = ReplayBuffer(capacity, fields, Nstep=folding if n > 1 else None)
    for x in steps:
        buffer.add(**x, done=x["terminated"])
        if x["terminated"] or x["truncated"]:
            buffer.on_episode_end()
    if buffer.get_stored_size():
        batch = buffer.sample(256)
        return batch | {"discount": 0.99**n * (1 - batch["done"])}


def torchrl(steps, capacity, n=3):
    from tensordict import from_dict
    from torchrl import data, envs

    storage, folding = data.LazyTensorStorage(capacity), envs.MultiStepTransform(n, 0.99)
    buffer = data.ReplayBuffer(storage=storage, transform=folding)
    for x in steps:
        after = {name: [[x[name]]] for name in ("reward", "terminated", "truncated")}
        after |= {"state": x["next_state"][None], "done": [[x["terminated"] or x["truncated"]]]}
        buffer.extend(from_dict({"state": x["state"][None], "next": after}, batch_size=[1]))
    if len(buffer):
        batch = buffer.sample(256).flatten_keys("_")
        batch["discount"] = batch["gamma"] * ~batch["next_terminated"][:, 0]
        return {**batch, "reward": batch["next_reward"]}


def rllib(steps, capacity, n):
    """The discount is the one that its DQN's loss works out."""
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode
    from ray.rllib.utils.replay_buffers.episode_replay_buffer import EpisodeReplayBuffer

    episodes = []
    for x in steps:
        if not episodes or episodes[-1].is_done:
            episodes.append(SingleAgentEpisode())
            episodes[-1].add_env_reset(x["state"])
        flags = {name: x[name] for name in ("terminated", "truncated")}
        episodes[-1].add_env_step(x["next_state"], x["action"], x["reward"], **flags)
    buffer = EpisodeReplayBuffer(capacity)
    buffer.add(episodes)
    drawn = buffer.sample(64, n_step=n, gamma=0.99, sample_episodes=True)
    lengths = np.array([x.get_extra_model_outputs("n_step", 0) for x in drawn])
    return {
        "state": [x.get_observations(0) for x in drawn],
        "reward": [x.get_rewards(0) for x in drawn],
        "next_state": [x.get_observations(-1) for x in drawn],
        "discount": 0.99**lengths * [not x.is_terminated for x in drawn],
    }


def lerobot(steps, capacity, optimize_memory):
    import torch
    from lerobot.rl.buffer import ReplayBuffer

    buffer = ReplayBuffer(capacity, "cpu", use_drq=False, optimize_memory=optimize_memory)
    for x in steps:
        state, after = ({"x": torch.tensor(x[name][None])} for name in ("state", "next_state"))
        action = torch.tensor([[x["action"]]])
        buffer.add(state, action, x["reward"], after, x["terminated"], x["truncated"])
    if len(buffer) > 1:
        batch = buffer.sample(256)
        states = {name: batch[name]["x"] for name in ("state", "next_state")}
        return states | {"reward": batch["reward"], "discount": 0.99 * (1 - batch["done"])}


def ours(steps, capacity, n, num_envs, stack):
    traces = tj.CircularTraces(capacity, num_envs=num_envs)
    for step in steps:
        traces.push(**step)
    return tj.NStepBatchSampler(n=n, gamma=0.99, batch_size=256, stack=stack).sample(traces)


#: The package, its buffer, the adapter, and the settings of the adapter.
CASES = [
    ("trajectories", "NStepBatchSampler", ours, {"n": 3, "num_envs": 2, "stack": 4}),
    ("stable-baselines3", "NStepReplayBuffer", sb3, {"n": 3, "num_envs": 2}),
    ("cpprb", "ReplayBuffer", cpprb, {"n": 1}),
    ("cpprb", "ReplayBuffer", cpprb, {"n": 3}),
    ("torchrl", "MultiStepTransform", torchrl, {"n": 1}),
    ("torchrl", "MultiStepTransform", torchrl, {"n": 3}),
    ("ray", "EpisodeReplayBuffer", rllib, {"n": 1}),
    ("ray", "EpisodeReplayBuffer", rllib, {"n": 3}),
    ("lerobot", "ReplayBuffer", lerobot, {"optimize_memory": False}),
    ("lerobot", "ReplayBuffer", lerobot, {"optimize_memory": True}),
]


def reports(adapter: Any, settings: dict[str, Any]) -> dict[str, str]:
    """Of every fault, found by skipping those before it."""
    found: dict[str, str] = {}
    shared = {name: x for name, x in settings.items() if name in ("n", "num_envs", "stack")}
    while True:
        try:
            check_buffer(functools.partial(adapter, **settings), skip=found, **shared)
        except AssertionError as error:
            if not (named := re.match(r'fault "(\w+)"', str(error))):
                raise
            found[named[1]] = str(error)
        else:
            return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="*", help="only the packages whose name has one of these")
    parser.add_argument("--reports", action="store_true", help="print each fault's report too")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    wanted = timing.chosen({case[0] for case in CASES}, args.text)
    print("| package | buffer | settings | verdict |\n| --- | --- | --- | --- |")
    for package, buffer, adapter, settings in (case for case in CASES if case[0] in wanted):
        try:
            version = tj.__version__ if adapter is ours else importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            print(f"{package} is not installed.", file=sys.stderr)
            continue
        found = reports(adapter, settings)
        named = ", ".join(f"{name}={value}" for name, value in settings.items())
        verdict = ", ".join(f'`"{fault}"`' for fault in sorted(found)) or "passes"
        print(
            tables.line([f"{package} {version}", f"`{buffer}`", f"`{named}`", verdict]), flush=True
        )
        if args.reports:
            print("", *found.values(), sep="\n\n", end="\n\n", file=sys.stderr)


if __name__ == "__main__":
    main()
