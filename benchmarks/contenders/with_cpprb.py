"""cpprb. It folds n-step returns when steps are added, and has no sequences."""

from typing import Any

import cpprb
import numpy as np

from ..work import ALPHA, BETA, GAMMA, STACK, Case, N, Steps, stacked, stacks
from . import by_hand

FIELDS = {
    "obs": {"shape": 17},
    "act": {"shape": 6},
    "rew": {},
    "next_obs": {"shape": 17},
    "done": {},
}


def filled(steps: Steps, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    buffer = kind(len(steps.state), FIELDS, **options)
    for episode in steps.episodes():
        # Copies, because it sums n-step rewards in the array that it is given.
        buffer.add(**{name: values.copy() for name, values in zip(FIELDS, episode, strict=True)})
        buffer.on_episode_end()
    return buffer


def read(batch: Any) -> tuple[Any, Any, Any]:
    return batch["obs"], batch["next_obs"], batch["rew"]


def push(steps: Steps, size: int) -> Case:
    buffer, source = filled(steps), steps.one_by_one()

    def run() -> int:
        state, action, reward, next_state, terminated = next(source)
        return buffer.add(obs=state, act=action, rew=reward, next_obs=next_state, done=terminated)

    return Case(run, lambda last: read(buffer._encode_sample(np.arange(size) + last + 1 - size)))


def uniform(steps: Steps, size: int, **options: Any) -> Case:
    buffer = filled(steps, **options)
    return Case(lambda: buffer.sample(size), read)


def nstep(steps: Steps, size: int) -> Case:
    return uniform(steps, size, Nstep={"size": N, "gamma": GAMMA, "rew": "rew", "next": "next_obs"})


def prioritized(steps: Steps, size: int) -> Case:
    buffer = filled(steps, cpprb.PrioritizedReplayBuffer, alpha=ALPHA)
    errors = steps.reward[:size] + np.float32(0.1)

    def run() -> Any:
        batch = buffer.sample(size, beta=BETA)
        buffer.update_priorities(batch["indexes"], errors)
        return batch

    return Case(run, read)


def filled_with_frames(steps: Steps) -> Any:
    observation = {"shape": (84, 84, STACK), "dtype": np.uint8}
    fields = {"obs": observation, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(len(steps.state), fields, next_of="obs", stack_compress="obs")
    for episode in steps.episodes():
        state, after = (np.moveaxis(stack, 1, -1) for stack in stacks(episode))
        buffer.add(
            obs=state,
            act=episode.action,
            rew=episode.reward,
            next_obs=after,
            done=episode.terminated,
        )
        buffer.on_episode_end()
    return buffer


def read_frames(batch: Any) -> tuple[Any, Any, Any]:
    state, after = (np.moveaxis(np.asarray(batch[name]), -1, 1) for name in ("obs", "next_obs"))
    return state, after, batch["rew"]


def frames(steps: Steps, size: int) -> Case:
    buffer = filled_with_frames(steps)
    return Case(lambda: buffer.sample(size), read_frames)


def add(buffer: Any, step: Any) -> None:
    state, action, reward, next_state, terminated = step
    buffer.add(obs=state, act=action, rew=reward, next_obs=next_state, done=terminated)


def sac(steps: Steps, size: int) -> Case:
    buffer, source, moments = filled(steps), steps.one_by_one(), by_hand.Moments(steps.state)

    def run() -> Any:
        add(buffer, step := next(source))
        moments.update(step[0])
        batch = buffer.sample(size)
        moments.normalize(batch["obs"], batch["next_obs"])
        return by_hand.tensors(batch)

    return Case(run, read)


def drq(steps: Steps, size: int) -> Case:
    buffer, episode = filled_with_frames(steps), stacked(steps.head())
    state, after = (np.moveaxis(x, 1, -1).copy() for x in (episode.state, episode.next_state))
    source = episode._replace(state=state, next_state=after).one_by_one()

    def run() -> Any:
        add(buffer, step := next(source))
        if step[-1]:
            buffer.on_episode_end()
        batch = buffer.sample(size)
        for name in ("obs", "next_obs"):
            batch[name] = by_hand.shift(batch[name], channels_last=True)
        return by_hand.tensors(batch)

    return Case(run, read_frames)


def parallel(steps: Steps, size: int) -> Case:
    buffer, source = filled(steps), steps.all_at_once()

    def run() -> Any:
        add(buffer, next(source))
        return by_hand.tensors(buffer.sample(size))

    return Case(run, read)
