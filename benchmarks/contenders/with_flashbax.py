"""flashbax, jitted on the CPU, with its state donated. It leaves episode ends to the user."""

import itertools
from collections.abc import Callable
from typing import Any

import flashbax as fbx
import jax
import jax.numpy as jnp
import numpy as np

from ..work import ALPHA, BETA, GAMMA, STACK, WINDOW, Case, N, Steps


def timesteps(steps: Steps) -> dict[str, Any]:
    return {
        "obs": steps.state,
        "action": steps.action,
        "reward": steps.reward,
        "done": steps.terminated,
    }


def filled(buffer: Any, steps: Steps, rows: bool = False) -> Any:
    data = jax.tree.map(jnp.asarray, timesteps(steps))
    state = buffer.init(jax.tree.map(lambda x: x[0], data))
    add = jax.jit(buffer.add, donate_argnums=0)
    return add(state, jax.tree.map(lambda x: x[None], data) if rows else data)


def sampling(sample: Callable[[Any, Any], Any], state: Any) -> Callable[[], Any]:
    key = jax.random.key(0)

    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, subkey = jax.random.split(key)
        return sample(state, subkey), key

    def run() -> Any:
        nonlocal key
        batch, key = draw(state, key)
        key.block_until_ready()
        return batch

    return run


def sequences(steps: Steps, size: int, length: int, finish: Callable[[Any], Any]) -> Case:
    buffer = fbx.make_trajectory_buffer(
        1,
        size,
        length,
        period=1,
        min_length_time_axis=length,
        max_length_time_axis=len(steps.state),
    )
    state = filled(buffer, steps, rows=True)
    return Case(sampling(lambda *a: finish(buffer.sample(*a).experience), state), lambda x: x[:3])


def read(batch: Any) -> tuple[Any, Any, Any]:
    first, second = batch.experience.first, batch.experience.second
    return first["obs"], second["obs"], first["reward"]


def push(steps: Steps, size: int) -> Case:
    buffer = fbx.make_flat_buffer(len(steps.state), 1, size)
    state = filled(fbx.make_flat_buffer(len(steps.state), 1, size, add_sequences=True), steps)
    add, first = jax.jit(buffer.add, donate_argnums=0), timesteps(next(steps.episodes()))
    source = itertools.cycle(
        [{k: v[t] for k, v in first.items()} for t in range(len(first["obs"]))]
    )

    def run() -> None:
        nonlocal state
        state = add(state, next(source))
        state.current_index.block_until_ready()

    def read_newest(_: None) -> tuple[Any, Any, Any]:
        rows = np.arange(size) + int(state.current_index) - size - 1
        obs, reward = state.experience["obs"][0], state.experience["reward"][0]
        return obs[rows], obs[rows + 1], reward[rows]

    return Case(run, read_newest)


def uniform(steps: Steps, size: int) -> Case:
    buffer = fbx.make_flat_buffer(len(steps.state), 1, size, add_sequences=True)
    return Case(sampling(buffer.sample, filled(buffer, steps)), read)


def nstep(steps: Steps, size: int) -> Case:
    def fold(window: Any) -> Any:
        done = window["done"][:, :N]
        alive = done.cumsum(axis=1) - done == 0
        count, rows = alive.sum(axis=1), jnp.arange(size)
        reward = (window["reward"][:, :N] * alive) @ GAMMA ** jnp.arange(N)
        discount = GAMMA**count * ~done[rows, count - 1]
        obs = window["obs"]
        return obs[:, 0], obs[rows, count], reward, window["action"][:, 0], discount

    return sequences(steps, size, N + 1, fold)


def prioritized(steps: Steps, size: int) -> Case:
    buffer = fbx.make_prioritised_flat_buffer(
        len(steps.state), 1, size, add_sequences=True, priority_exponent=ALPHA
    )
    state, errors = filled(buffer, steps), jnp.asarray(steps.reward[:size] + 0.1)
    update = jax.jit(buffer.set_priorities, donate_argnums=0)
    key = jax.random.key(0)

    @jax.jit
    def draw(state: Any, key: Any) -> Any:
        key, subkey = jax.random.split(key)
        batch = buffer.sample(state, subkey)
        return batch, (batch.probabilities.min() / batch.probabilities) ** BETA, key

    def run() -> Any:
        nonlocal state, key
        batch, _weight, key = draw(state, key)
        state = update(state, batch.indices, errors)
        state.current_index.block_until_ready()
        return batch

    return Case(run, read)


def windows(steps: Steps, size: int) -> Case:
    """Fixed in length, so they may cross an episode's end. Next states overlap the states."""
    case = sequences(
        steps, size, WINDOW + 1, lambda w: (w["obs"], w["reward"], w["action"], w["done"])
    )
    return Case(case.run, lambda x: (x[0][:, :-1], x[0][:, 1:], x[1][:, :-1]))


def frames(steps: Steps, size: int) -> Case:
    def split(window: Any) -> Any:
        rest = (window[name][:, STACK - 1] for name in ("reward", "action", "done"))
        return window["obs"][:, :-1], window["obs"][:, 1:], *rest

    return sequences(steps, size, STACK + 1, split)
