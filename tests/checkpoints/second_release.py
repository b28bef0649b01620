"""What the second release added to `releases.py`, and the batches that its seeds gave.

`python -m tests.checkpoints.second_release FOLDER`, run on that release, wrote its fixtures.
"""

import functools
import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import gymnasium as gym
import numpy as np

import trajectories as tj
from trajectories.integrations.sb3 import ReplayBuffer

from . import releases
from .releases import plain, recording

ENDS, STRATEGIES = ("inside", "pad", "cross"), ("future", "final", "episode")
PIXELS = [("state", "pixels"), ("next_state", "pixels")]


def distance(achieved, desired, steps):
    return -np.abs(achieved - desired).sum(-1)


def reached(achieved, desired, steps):
    return (achieved == desired).all(-1)


def observed(counter):
    pixels = (np.arange(36).reshape(6, 6) == (counter % 36)[..., None, None]) * np.uint8(200)
    goal = np.stack([counter, counter // 3], -1).astype(np.float32)
    return {"pixels": pixels, "achieved_goal": goal, "desired_goal": goal * 0 - 1}


def feed(into, times, start=0):
    """Episodes with goals, images and text that end in every way. A third stream lags."""
    traces = getattr(into, "traces", into)
    streams = np.arange(traces.num_envs) if traces.num_envs else np.int64(0)
    for t in range(start, start + times):
        counter, phase = 1000 * streams + t, t + 5 * streams
        options = {"where": (streams < 2) | (t < 20)} if traces.num_envs else {}
        if isinstance(traces, tj.CircularPrioritizedTraces):
            options["priority"] = phase % 4 + 1.0
        into.push(
            state=observed(counter),
            action=counter,
            reward=counter / 4,
            task=np.array(["push", "ключ"])[phase % 2],
            next_state=observed(counter + 1),
            terminated=phase % 29 == 10,
            truncated=phase % 29 == 23,
            **options,
        )
        if t == 33:
            into.end_episode()
    return into


def traces(prioritized=False, num_envs=None, rows=40, compressed=False, times=50):
    kind = tj.CircularPrioritizedTraces if prioritized else tj.CircularTraces
    goal = tj.Trace((2,), "float32")
    state = {"pixels": tj.Trace((6, 6), "uint8"), "achieved_goal": goal, "desired_goal": goal}
    schema = {"state": state, "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    schema["task"] = tj.Trace((), "U4")
    options = {"num_envs": num_envs, "compressed": PIXELS[:1] if compressed else ()}
    return feed(kind(rows and rows * (num_envs or 1), schema, **options), times)


STORES = {
    "filling": {"rows": 100},
    "wrapped": {},
    "unbounded": {"rows": None, "num_envs": 2},
    "streams": {"num_envs": 3},
    "compressed": {"compressed": True},
    "priorities": {"prioritized": True},
    "priorities_filling": {"prioritized": True, "rows": 100, "num_envs": 3},
    "priorities_compressed": {"prioritized": True, "num_envs": 3, "compressed": True},
}


def samplers():
    sequence = functools.partial(tj.SequenceSampler, n=3, batch_size=6, seed=6)
    goals = functools.partial(tj.HindsightSampler, batch_size=8, reward=distance, seed=7)
    if hasattr(tj.Trajectory, "update_priorities"):  # that release kept the flags by default
        goals = functools.partial(goals, terminated="stored")
    return (
        releases.samplers()
        | {
            "plain": tj.BatchSampler(batch_size=70, seed=8),
            "nstep_stacks": tj.NStepBatchSampler(n=2, gamma=0.5, batch_size=5, stack=3, seed=9),
            "ragged_stacks": tj.MultiStepSampler(n=4, batch_size=3, stack=2, seed=10),
            "whole_episodes": tj.EpisodesSampler(batch_size=3, seed=11),
            "sequence_stacks": sequence(stack=2, padding="zero", once="action"),
            "goals_that_end": goals(share=0.5, terminated=reached),
        }
        | {ends: sequence(ends=ends) for ends in ENDS}
        | {f"{ends}_burn_in": sequence(ends=ends, burn_in=2) for ends in ENDS}
        | {strategy: goals(strategy=strategy) for strategy in STRATEGIES}
    )


def augmentations():
    return {
        "shift": tj.RandomShift(2, names=PIXELS, seed=1),
        "random_crop": tj.RandomCrop(4, names=PIXELS, seed=2),
    }


def every_sampler():
    return tj.MetaSampler(**{k: x for k, x in samplers().items() if k not in own_samplers()})


def own_samplers():
    return {k: x for k, x in samplers().items() if isinstance(x, tj.HindsightSampler)}


def own_parts(name):
    """What `load` needs again, since a checkpoint holds no code."""
    if name == "hindsight":
        return {"sampler": tj.MetaSampler(**own_samplers())}
    return releases.own_parts() if name == "own_code" else {}


def trajectory(sampler, controller, **options):
    transform = tj.Compose(tj.RandomShift(1, names=PIXELS[:1], seed=0), tj.Normalize("reward"))
    run = feed(tj.Trajectory(traces(times=0, **options), sampler, controller, transform), 50)
    next(iter(run))
    return run


def savable():
    steps, episodes = tj.InsertSampleRatioController, tj.EpisodeSampleRatioController
    return (
        releases.savable()
        | {f"goals_{name}": traces(**options) for name, options in STORES.items()}
        | {
            "sequences": trajectory(every_sampler(), steps(0.1, 7), compressed=True, num_envs=3),
            "hindsight": trajectory(own_parts("hindsight")["sampler"], episodes(2, 2)),
        }
    )


def stacking_buffer():
    space = gym.spaces.Box(0, 255, (2, 4, 4), np.uint8)
    return add_stacks(ReplayBuffer(8, space, gym.spaces.Discrete(3), "cpu", stack=2), range(11))


def add_stacks(buffer, times):
    for t in times:
        state, after = (np.uint8([[i, i + 1]]).repeat(16).reshape(1, 2, 4, 4) for i in (t, t + 1))
        buffer.add(state, after, np.array([t % 3]), np.array([t]), np.array([False]), [{}])
    return buffer


def picklable():
    def stacked():
        return gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)

    pair = gym.vector.SyncVectorEnv([stacked] * 2, autoreset_mode="SameStep")
    pair.env_fns = []
    shared = tj.CircularTraces(50, num_envs=2)
    used = {f"goals_{name}": sampler for name, sampler in samplers().items()}
    for sampler in used.values():
        sampler.sample(traces())
    return (
        releases.picklable()
        | savable()
        | used
        | {
            "stream": traces(num_envs=3).stream(1),
            "trajectory_stream": trajectory(every_sampler(), None, num_envs=3).stream(1),
            "sequence_batch": samplers()["pad_burn_in"].sample(traces()),
            "step_controller": tj.InsertSampleRatioController(0.25, 3),
            "episode_controller": tj.EpisodeSampleRatioController(2),
            "async_controller": tj.AsyncInsertSampleRatioController(0.5, slack=9),
            "record_same_step": recording(pair, tj.CircularTraces(50, num_envs=2), stacked=True),
            "record_stream": (recording(gym.make("CartPole-v1"), shared.stream(1))[0], shared),
            "sb3_stacks": stacking_buffer(),
        }
    )


def use(thing, name):
    """Use `thing` further, and return what it gives."""
    if name.startswith("goals_") and isinstance(thing, tj.CircularTraces):
        return repr(thing), tj.MetaSampler(**samplers()).sample(feed(thing, 4, 50))
    if name.startswith("goals_"):
        return repr(thing), thing.sample(traces()), thing.sample(traces(True, 3))
    if name in ("sequences", "hindsight"):
        return len(list(feed(thing, 9, 50))), thing.sample()
    if name in ("stream", "trajectory_stream"):
        step = {"action": 1, "reward": 2, "task": "pull", "next_state": observed(np.int64(7))}
        thing.push(state=observed(np.int64(1050)), **step)
        return every_sampler().sample(getattr(thing.owner, "traces", thing.owner))
    if name.endswith("_controller"):
        run = tj.Trajectory(traces(times=0), tj.BatchSampler(batch_size=1, seed=0), thing)
        return next(iter(feed(run, 11))), repr(thing)
    if name == "record_same_step":
        for _ in range(40):  # past an episode's end, though not as far as a second
            thing[0].step(np.array([0, 1]))
            if thing[1]["terminated"].any():
                break
        return thing[1]["state"], thing[1]["next_state"], thing[1]["terminated"]
    return releases.use(add_stacks(thing, [11, 12]) if name == "sb3_stacks" else thing)


def digest(value):
    """Of the names, dtypes, shapes and values, whatever the order of the names."""

    def parts(node):
        if isinstance(node, Mapping):
            return [(key, parts(node[key])) for key in sorted(node)]
        if isinstance(node, list):
            return [parts(child) for child in node]
        return node.dtype.str, node.shape, node.tolist()

    return hashlib.sha256(repr(parts(plain(value))).encode()).hexdigest()[:8]


def digests(store):
    """Of each sampler's and each random transform's batches, around pushes and new priorities."""
    stored, drawing, changing = traces(**STORES[store]), samplers(), augmentations()
    batches = {name: [] for name in drawing | changing}
    for start in (50, 53, 56):
        for name, sampler in drawing.items():
            batches[name].append(sampler.sample(stored))
        for name, transform in changing.items():
            for source in ("plain", "nstep_stacks", "pad_burn_in"):
                batches[name].append(transform(batches[source][-1]))
        if isinstance(stored, tj.CircularPrioritizedTraces):
            stored.update_priorities(batches["nstep"][-1].key, np.full(5, 7.0))
        feed(stored, 3, start)
    return {name: digest(each) for name, each in batches.items()}


def write(folder):
    releases.write(folder, picklable(), savable(), use)
    lines = [f"{json.dumps(store)}: {json.dumps(digests(store))}" for store in STORES]
    (folder / "digests.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.checkpoints import second_release  # so that the pickles name this module

    second_release.write(Path(sys.argv[1]))
