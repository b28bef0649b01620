"""One object of every public class, and what follows from each when it is used further.

`python -m tests.checkpoints.releases FOLDER`, run on a release, writes that release's fixtures.
They are never written again.
"""

import functools
import pickle
import sys
import zipfile
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch.utils.data import DataLoader

import trajectories as tj
from trajectories.integrations.gymnasium import Record, Transformed
from trajectories.integrations.sb3 import ReplayBuffer
from trajectories.integrations.torch import TrajectoryDataset
from trajectories.testing import Episode

from .common import feed, filled

PIXELS = [("state", "pixels")]
IMAGES = np.random.default_rng(0).integers(256, size=(3, 6, 6), dtype=np.uint8)


class Halve(tj.Transform):
    def apply(self, array):
        return array / 2


class Own(tj.NStepBatchSampler):
    calls = 0

    def sample(self, traces):
        self.calls += 1
        return tj.Batch(super().sample(traces), calls=self.calls)

    def state_dict(self):
        return self.calls

    def load_state_dict(self, state):
        self.calls = state


def own_parts():
    return {
        "sampler": tj.MetaSampler(own=Own(n=2, gamma=0.5, batch_size=3, seed=1)),
        "transform": tj.Compose(Halve(names="reward"), tj.Normalize("reward")),
    }


def samplers():
    return {
        "single": tj.BatchSampler(batch_size=5, stack=2, padding="zero", seed=1),
        "nstep": tj.NStepBatchSampler(n=3, gamma=0.9, batch_size=5, seed=2),
        "ragged": tj.MultiStepSampler(n=3, batch_size=4, names=["state", "reward"], seed=3),
        "episodes": tj.EpisodesSampler(batch_size=2, partial=True, seed=4),
        "every_episode": tj.EpisodesSampler(),
        "many": tj.MultiBatchSampler(tj.BatchSampler(batch_size=2, seed=5), 2),
    }


def transforms():
    normalize = tj.Normalize(clip=2.0, out_names="normal")
    normalize.update(IMAGES)
    return {
        "crop": tj.Crop(4, top=-1, pad=True),
        "center": tj.CenterCrop(3),
        "random_crop": tj.RandomCrop(4, seed=1),
        "shift": tj.RandomShift(2, seed=2),
        "scale": tj.ScaleImage(),
        "cast": tj.Cast("int16", names="state"),
        "normalize": normalize,
        "device": tj.ToDevice("cpu", "float32"),
        "own": Halve(),
    }


def trajectory(controller=None, traces=None):
    transform = tj.Compose(
        tj.RandomShift(1, names=PIXELS, seed=0), tj.Normalize("reward"), tj.ToDevice("cpu")
    )
    traces = filled(times=0) if traces is None else traces
    return feed(tj.Trajectory(traces, tj.MetaSampler(**samplers()), controller, transform), 17)


def uniform(capacity, **options):
    traces = tj.CircularTraces(capacity, **options)
    time = np.arange(40).reshape(-1, *[2] * ("num_envs" in options))
    steps = {"state": time, "action": -time, "reward": time, "terminated": time % 7 == 6}
    steps |= {f"next_{x}": np.roll(steps[x], -1, 0) for x in traces.shifted}
    traces.extend(**steps)
    return traces


def recording(env, traces, **options):
    env = Record(env, traces, **options)
    env.reset(seed=0)
    env.action_space.seed(0)
    return env, traces


def replay_buffer():
    space = gym.spaces.Box(0, 99, (2,))
    buffer = ReplayBuffer(8, space, gym.spaces.Discrete(3), "cpu", n_steps=2, gamma=0.5)
    for t in range(11):
        state = np.full((1, 2), t, np.float32)
        buffer.add(state, state + 1, np.array([t % 3]), np.array([t]), np.array([t == 6]), [{}])
    return buffer


def savable():
    cleared = uniform(9)
    cleared.clear()
    cleared.push(state=1, action=2, reward=3, next_state=4)
    return {
        "empty": tj.CircularTraces(5),
        "declared": tj.CircularPrioritizedTraces(5, {"state": tj.Trace((), "int64")}),
        "uniform": uniform(9),
        "sarsa": uniform(16, num_envs=2, shifted=("state", "action")),
        "unbounded": uniform(None),
        "cleared": cleared,
        "prioritized": filled(),
        "by_steps": trajectory(tj.InsertSampleRatioController(Fraction(1, 9), 4)),
        "by_episodes": trajectory(tj.EpisodeSampleRatioController(0.3), filled(None, 0)),
        "blocking": trajectory(tj.AsyncInsertSampleRatioController(0.1, slack=99, timeout=9)),
        "own_code": feed(tj.Trajectory(filled(times=0), **own_parts()), 17),
    }


def picklable():
    stacked = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)
    vector = gym.vector.SyncVectorEnv([functools.partial(gym.make, "CartPole-v1")] * 2)
    things = savable() | samplers() | transforms()
    return things | {
        "meta": tj.MetaSampler(**samplers()),
        "compose": tj.Compose(*list(transforms().values())[2:5]),
        "module": tj.RandomShift(1, seed=0).as_module(),
        "batch": tj.MultiStepSampler(n=2, batch_size=3, seed=0).sample(filled()),
        "trace": tj.Trace((2, 3), "uint8"),
        "episode": Episode([{"state": 1}], "cut"),
        "errors": [getattr(tj, x)("why") for x in ("SchemaError", "NotEnoughData")]
        + [getattr(tj, x)("why") for x in ("BoundaryWarning", "TrajectoryClosed")]
        + [tj.CheckpointError("why")],
        "dataset": TrajectoryDataset(trajectory(), batches=2),
        "record": recording(gym.make("CartPole-v1"), tj.CircularTraces(50)),
        "record_stacks": recording(stacked, tj.CircularTraces(50), stacked=True),
        "record_vector": recording(vector, tj.CircularTraces(50, num_envs=2)),
        "transformed": Transformed(gym.make("CartPole-v1"), tj.Cast("float16", names="state")),
        "sb3": replay_buffer(),
    }


def use(thing):
    """Use `thing` further, and return what it gives."""
    if isinstance(thing, tj.Trajectory):
        feed(thing, 6, 17)
        return repr(thing), next(iter(thing)), thing.sample(), repr(thing.controller)
    if isinstance(thing, tj.CircularTraces):
        every = tj.MetaSampler(**samplers())
        del every.samplers["every_episode"]
        return repr(thing), every.sample(thing) if len(thing) else None
    if isinstance(thing, tj.Transform | torch.nn.Module):
        return repr(thing), thing({"state": IMAGES})
    if isinstance(thing, ReplayBuffer):
        np.random.seed(0)  # noqa: NPY002
        return thing.sample(5)
    if hasattr(thing, "sample"):
        return repr(thing), thing.sample(filled()), thing.sample(uniform(20))
    if isinstance(thing, TrajectoryDataset):
        generator = torch.Generator().manual_seed(0)
        options = {"generator": generator, "multiprocessing_context": "fork"}
        return list(DataLoader(thing, batch_size=None, num_workers=2, **options))
    if isinstance(thing, Transformed):
        return thing.reset(seed=0)[0], thing.step(1)[0]
    if isinstance(thing, tuple):
        env, traces = thing
        for _ in range(3):
            env.step(env.action_space.sample())
        return traces["state"], traces["action"], traces["next_state"]
    return thing if isinstance(thing, tj.Batch) else repr(thing)


def plain(value):
    """`value` in lists, dicts and arrays, which name nothing of the package when pickled."""
    if isinstance(value, tj.Ragged):
        return plain([value.values, value.offsets])
    if isinstance(value, Mapping):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, tuple | list):
        return [plain(child) for child in value]
    if isinstance(value, str) or value is None:
        return np.frombuffer(str(value).encode(), np.uint8)
    return np.array(tj.to_numpy(value))


def write(folder, pickled, saved, further):
    with zipfile.ZipFile(folder / "pickles.zip", "x", zipfile.ZIP_DEFLATED) as archive:
        for name, thing in pickled.items():
            use(thing) if name in samplers() | transforms() else None
            archive.writestr(name, pickle.dumps(thing))
            archive.writestr(f"{name}.follows", pickle.dumps(plain(further(thing, name))))
    for name, thing in saved.items():
        thing.save(folder / f"{name}.safetensors")


if __name__ == "__main__":
    from tests.checkpoints import releases  # so that the pickles name this module, not __main__

    things = releases.picklable(), releases.savable()
    releases.write(Path(sys.argv[1]), *things, lambda thing, name: releases.use(thing))
