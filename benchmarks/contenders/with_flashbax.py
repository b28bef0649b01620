"""flashbax, jitted on the CPU, with its state donated. It leaves episode ends to the user.

Each case also has a `loop`: the same work many times within one compiled call, which is how
flashbax is meant to run. A user gets that speed only if the environment and the learner are in JAX.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import flashbax as fbx
import jax
import jax.numpy as jnp
import numpy as np

from ..work import ALPHA, BETA, ENVS, EPISODE, GAMMA, SHIFT, STACK, WINDOW, Case, N, Steps, edged

#: Calls in a loop, enough that starting it costs next to nothing.
BATCHES, LARGE_BATCHES, PUSHES = 100, 10, 5 * EPISODE


def timesteps(steps: Steps) -> dict[str, Any]:
    return {
        "obs": steps.state,
        "action": steps.action,
        "reward": steps.reward,
        "done": steps.terminated,
    }


def one_by_one(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return itertools.cycle([{k: v[t] for k, v in data.items()} for t in range(len(data["obs"]))])


def filled(buffer: Any, steps: Steps, rows: int | None = None) -> Any:
    data = jax.tree.map(jnp.asarray, timesteps(steps))
    state = buffer.init(jax.tree.map(lambda x: x[0], data))
    if rows:
        data = jax.tree.map(lambda x: x.reshape(rows, -1, *x.shape[1:]), data)
    return jax.jit(buffer.add, donate_argnums=0)(state, data)


def looped(step: Callable[[Any], tuple[Any, Any]], carry: Any, calls: int) -> tuple[Any, Any]:
    """`step` gives the next carry and a batch. That is carried too, so none is optimized away."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, carry)[1])
    return jax.lax.fori_loop(0, calls, lambda _, both: step(both[0]), (carry, blank))


def sampling(sample: Callable[[Any, Any], Any], state: Any, read: Any, calls: int) -> Case:
    key = jax.random.key(0)

    def draw(state: Any, key: Any) -> Any:
        key, subkey = jax.random.split(key)
        return key, sample(state, subkey)

    def run(compiled: Any) -> Any:
        nonlocal key
        key, batch = compiled(state, key)
        key.block_until_ready()
        return batch

    many = jax.jit(lambda state, key: looped(functools.partial(draw, state), key, calls))
    return Case(functools.partial(run, jax.jit(draw)), read, functools.partial(run, many), calls)


def trajectory_buffer(steps: Steps, size: int, length: int, rows: int = 1) -> tuple[Any, Any]:
    buffer = fbx.make_trajectory_buffer(
        rows,
        size,
        length,
        period=1,
        min_length_time_axis=length,
        max_length_time_axis=len(steps.state) // rows,
    )
    return buffer, filled(buffer, steps, rows)


def windows(
    steps: Steps, size: int, length: int, finish: Callable[[Any], Any], calls: int = BATCHES
) -> Case:
    buffer, state = trajectory_buffer(steps, size, length)
    return sampling(lambda *a: finish(buffer.sample(*a).experience), state, lambda x: x[:3], calls)


def read(batch: Any) -> tuple[Any, Any, Any]:
    first, second = batch.experience.first, batch.experience.second
    return first["obs"], second["obs"], first["reward"]


def push(steps: Steps, size: int) -> Case:
    buffer = fbx.make_flat_buffer(len(steps.state), 1, size)
    state = filled(fbx.make_flat_buffer(len(steps.state), 1, size, add_sequences=True), steps)
    add, source = jax.jit(buffer.add, donate_argnums=0), one_by_one(timesteps(steps.head()))
    on_device = jax.tree.map(jnp.asarray, timesteps(steps.head(PUSHES)))

    @functools.partial(jax.jit, donate_argnums=0)
    def add_each(state: Any, data: Any) -> Any:
        return jax.lax.scan(lambda state, step: (buffer.add(state, step), None), state, data)[0]

    def run() -> None:
        nonlocal state
        state = add(state, next(source))
        state.current_index.block_until_ready()

    def loop() -> None:
        nonlocal state
        state = add_each(state, on_device)
        state.current_index.block_until_ready()

    def read_newest(_: None) -> tuple[Any, Any, Any]:
        rows = np.arange(size) + int(state.current_index) - size - 1
        obs, reward = state.experience["obs"][0], state.experience["reward"][0]
        return obs[rows], obs[rows + 1], reward[rows]

    return Case(run, read_newest, loop, PUSHES)


def uniform(steps: Steps, size: int) -> Case:
    buffer = fbx.make_flat_buffer(len(steps.state), 1, size, add_sequences=True)
    calls = BATCHES if size < 1_000 else LARGE_BATCHES
    return sampling(buffer.sample, filled(buffer, steps), read, calls)


def nstep(steps: Steps, size: int) -> Case:
    def fold(window: Any) -> Any:
        done = window["done"][:, :N]
        alive = done.cumsum(axis=1) - done == 0
        count, rows = alive.sum(axis=1), jnp.arange(size)
        reward = (window["reward"][:, :N] * alive) @ GAMMA ** jnp.arange(N)
        discount = GAMMA**count * ~done[rows, count - 1]
        obs = window["obs"]
        return obs[:, 0], obs[rows, count], reward, window["action"][:, 0], discount

    return windows(steps, size, N + 1, fold)


def prioritized(steps: Steps, size: int) -> Case:
    """From Python, sampling and updating are two calls, since the learner comes between them."""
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

    def draw_and_update(carry: Any) -> Any:
        batch, weight, key = draw(*carry)
        return (buffer.set_priorities(carry[0], batch.indices, errors), key), (batch, weight)

    many = jax.jit(lambda carry: looped(draw_and_update, carry, LARGE_BATCHES), donate_argnums=0)

    def run() -> Any:
        nonlocal state, key
        batch, _weight, key = draw(state, key)
        state = update(state, batch.indices, errors)
        state.current_index.block_until_ready()
        return batch

    def loop() -> Any:
        nonlocal state, key
        (state, key), (batch, _weight) = many((state, key))
        key.block_until_ready()
        return batch

    return Case(run, read, loop, LARGE_BATCHES)


def sequences(steps: Steps, size: int) -> Case:
    """They may cross an episode's end. Next states overlap the states, and are not copied."""
    case = windows(
        steps, size, WINDOW + 1, lambda w: (w["obs"], w["reward"], w["action"], w["done"])
    )
    return case._replace(read=lambda x: (x[0][:, :-1], x[0][:, 1:], x[1][:, :-1]))


def stacks(window: Any) -> tuple[Any, ...]:
    rest = (window[name][:, STACK - 1] for name in ("reward", "action", "done"))
    return window["obs"][:, :-1], window["obs"][:, 1:], *rest


def frames(steps: Steps, size: int) -> Case:
    return windows(steps, size, STACK + 1, stacks, LARGE_BATCHES)


def transitions(window: Any) -> tuple[Any, ...]:
    rest = (window[name][:, 0] for name in ("reward", "action", "done"))
    return window["obs"][:, 0], window["obs"][:, 1], *rest


def pipeline(
    buffer: Any, carry: Any, source: Iterator[Any], finish: Callable[..., tuple[Any, Any]]
) -> Case:
    """A step from numpy is stored, and a batch made, by one compiled call.

    `carry` is the buffer's state and the statistics. `finish(windows, step, statistics, key)`
    gives the batch and the new statistics.
    """
    (state, statistics), key = carry, jax.random.key(0)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: Any, statistics: Any, key: Any, step: Any) -> Any:
        state = buffer.add(state, jax.tree.map(lambda x: x[:, None], step))
        key, for_draws, for_finish = jax.random.split(key, 3)
        window = buffer.sample(state, for_draws).experience
        return state, key, *finish(window, step, statistics, for_finish)

    def run() -> Any:
        nonlocal state, statistics, key
        state, key, batch, statistics = advance(state, statistics, key, next(source))
        key.block_until_ready()
        return batch

    return Case(run, lambda batch: batch[:3])


def sac(steps: Steps, size: int) -> Case:
    def normalize(window: Any, step: Any, statistics: Any, _key: Any) -> Any:
        count, mean, variance = statistics
        count, delta = count + 1, step["obs"][0] - mean
        mean += delta / count
        variance += (delta * (step["obs"][0] - mean) - variance) / count
        obs = (window["obs"] - mean) * jax.lax.rsqrt(variance + 1e-8)
        return transitions(window | {"obs": obs}), (count, mean, variance)

    buffer, state = trajectory_buffer(steps, size, 2)
    statistics = len(steps.state), steps.state.mean(axis=0), steps.state.var(axis=0)
    source = one_by_one(timesteps(steps.head().side_by_side(1)))
    return pipeline(buffer, (state, jax.tree.map(jnp.asarray, statistics)), source, normalize)


def drq(steps: Steps, size: int) -> Case:
    """Frames are stored with their edges padded, so that a shift is one slice."""

    def shift(window: Any, _step: Any, _statistics: None, key: Any) -> Any:
        places = jax.random.randint(key, (2, size, 2), 0, 2 * SHIFT + 1)

        def cut(first: int) -> Any:
            one = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (first, *at), (STACK, 84, 84)))
            return one(window["obs"], places[first])

        return (cut(0), cut(1), *stacks(window)[2:]), None

    steps = steps._replace(state=edged(steps.state[None])[0])
    buffer, state = trajectory_buffer(steps, size, STACK + 1)
    source = one_by_one(timesteps(steps.head().side_by_side(1)))
    return pipeline(buffer, (state, None), source, shift)


def parallel(steps: Steps, size: int) -> Case:
    buffer, state = trajectory_buffer(steps, size, 2, ENVS)
    source = one_by_one(timesteps(steps.side_by_side(ENVS)))
    return pipeline(buffer, (state, None), source, lambda window, *_: (transitions(window), None))
