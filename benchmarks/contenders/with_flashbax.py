"""flashbax, jitted on the CPU, with its state donated. It leaves episode ends to the user.

`push_loop` and `sample_loop` do the work many times within one compiled call, which is how flashbax
is meant to run. A user gets that speed only if the environment and the learner are in JAX too.
"""

import functools
from collections.abc import Callable
from typing import Any

import by_hand
import flashbax as fbx
import jax
import jax.numpy as jnp

from trajectories.commands.bench import ALPHA, BETA
from trajectories.commands.harness import StepArrays, Work

donating = functools.partial(jax.jit, donate_argnums=0)


class Uniform:
    """Every batch is cut from windows of its trajectory buffer, as its flat buffer's are."""

    make = staticmethod(fbx.make_trajectory_buffer)

    def __init__(self, work: Work, ahead: int = 1, **options: Any) -> None:
        by_hand.lacks(work)
        self.work, self.start = work, (work.stack or 1) - 1
        length = self.start + ahead + 1
        self.buffer = self.make(
            work.num_envs or 1,
            work.batch_size,
            length,
            period=1,
            min_length_time_axis=length,
            max_length_time_axis=work.rows,
            **options,
        )
        self.state = self.buffer.init({k: x[0, 0] for k, x in self.named(work.steps).items()})
        self.key = jax.random.key(0)
        self.nbytes = sum(x.nbytes for x in jax.tree.leaves(self.state))
        self.add_many, self.add_one = donating(self.buffer.add), donating(self.add)
        self.draw_one = jax.jit(self.draw)

    def named(self, steps: StepArrays) -> StepArrays:
        """As `[time, environment, …]`."""
        by_hand.example(self.work, "state")
        named = {name: steps[name] for name in ("state", "action", "reward")}
        named["done"] = by_hand.done(steps)
        return named if self.work.num_envs else {name: x[:, None] for name, x in named.items()}

    def add(self, state: Any, step: Any) -> Any:
        return self.buffer.add(state, jax.tree.map(lambda x: x[:, None], step))

    def draw(self, state: Any, key: Any) -> Any:
        key, subkey = jax.random.split(key)
        return key, self.cut(self.buffer.sample(state, subkey).experience)

    def states(self, window: Any, ahead: int) -> Any:
        if self.work.stack:
            return window["state"][:, ahead : ahead + self.work.stack]
        return window["state"][:, ahead]

    def cut(self, window: Any) -> tuple[Any, ...]:
        action, reward, done = (window[x][:, self.start] for x in ("action", "reward", "done"))
        return self.states(window, 0), action, reward, self.states(window, 1), done

    def extend(self, steps: StepArrays) -> None:
        by_stream = {name: x.swapaxes(0, 1) for name, x in self.named(steps).items()}
        self.state = self.add_many(self.state, by_stream)

    def prepare(self, steps: StepArrays) -> list[StepArrays]:
        named = self.named(steps)
        return [{name: x[t] for name, x in named.items()} for t in range(len(named["done"]))]

    def push(self, step: StepArrays) -> None:
        self.state = self.add_one(self.state, step)
        self.state.current_index.block_until_ready()

    def sample(self) -> Any:
        self.key, batch = self.draw_one(self.state, self.key)
        self.key.block_until_ready()
        return batch

    def read(self, batch: Any) -> tuple[Any, ...]:
        return batch[:4]

    def push_loop(self, steps: StepArrays) -> Callable[[], None]:
        """A function that pushes all these steps, which are on the device already."""
        on_device = jax.tree.map(jnp.asarray, self.named(steps))
        scan = donating(lambda state, xs: jax.lax.scan(lambda *x: (self.add(*x), None), state, xs))

        def run() -> None:
            self.state = scan(self.state, on_device)[0]
            self.state.current_index.block_until_ready()

        return run

    def step(self, state: Any, key: Any) -> Any:
        return state, *self.draw(state, key)

    def sample_loop(self, calls: int) -> Callable[[], Any]:
        """A function that draws so many batches. Each is carried, so none is optimized away."""

        @donating
        def loop(state: Any, key: Any) -> Any:
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(self.step, state, key)[2])
            return jax.lax.fori_loop(0, calls, lambda _, x: self.step(*x[:2]), (state, key, blank))

        def run() -> Any:
            self.state, self.key, batch = loop(self.state, self.key)
            self.key.block_until_ready()
            return batch

        return run


class NStep(Uniform):
    def __init__(self, work: Work) -> None:
        by_hand.lacks(work, "stack")
        super().__init__(work, work.n)

    def cut(self, window: Any) -> tuple[Any, ...]:
        n, gamma, state = self.work.n, self.work.gamma, window["state"]
        done = window["done"][:, :n]
        alive = done.cumsum(axis=1) - done == 0
        count, rows = alive.sum(axis=1), jnp.arange(len(done))
        reward = (window["reward"][:, :n] * alive) @ gamma ** jnp.arange(n)
        discount = gamma**count * ~done[rows, count - 1]
        return state[:, 0], window["action"][:, 0], reward, state[rows, count], discount


class Sequences(Uniform):
    """They may cross an episode's end. Next states overlap the states, and are not copied."""

    def __init__(self, work: Work) -> None:
        by_hand.lacks(work, "stack")
        super().__init__(work, work.n)

    def cut(self, window: Any) -> Any:
        return window

    def read(self, batch: Any) -> tuple[Any, ...]:
        return *(batch[x][:, :-1] for x in ("state", "action", "reward")), batch["state"][:, 1:]


class Prioritized(Uniform):
    """From Python, sampling and updating are two calls, since the learner comes between them."""

    make = staticmethod(fbx.make_prioritised_trajectory_buffer)

    def __init__(self, work: Work) -> None:
        super().__init__(work, priority_exponent=ALPHA)
        self.errors = jnp.asarray(by_hand.errors(work))
        self.update = donating(self.buffer.set_priorities)

    def draw(self, state: Any, key: Any) -> Any:
        key, subkey = jax.random.split(key)
        drawn = self.buffer.sample(state, subkey)
        weight = (drawn.probabilities.min() / drawn.probabilities) ** BETA
        return key, (*self.cut(drawn.experience), weight, drawn.indices)

    def sample(self) -> Any:
        self.key, batch = self.draw_one(self.state, self.key)
        self.state = self.update(self.state, batch[-1], self.errors)
        self.state.current_index.block_until_ready()
        return batch

    def step(self, state: Any, key: Any) -> Any:
        key, batch = self.draw(state, key)
        return self.buffer.set_priorities(state, batch[-1], self.errors), key, batch


class Parallel(Uniform):
    """A pipeline's step is stored, and its batch made, by one compiled call."""

    def __init__(self, work: Work, statistics: Any = None) -> None:
        super().__init__(work)
        self.statistics, self.advance_one = statistics, donating(self.advance)

    def finish(self, window: Any, step: Any, statistics: Any, key: Any) -> Any:
        """The batch, and the new statistics."""
        return self.cut(window), statistics

    def advance(self, state: Any, statistics: Any, key: Any, step: Any) -> Any:
        state = self.add(state, step)
        key, for_draws, for_finish = jax.random.split(key, 3)
        window = self.buffer.sample(state, for_draws).experience
        return state, key, *self.finish(window, step, statistics, for_finish)

    def push(self, step: StepArrays) -> None:
        self.pending = step

    def sample(self) -> Any:
        result = self.advance_one(self.state, self.statistics, self.key, self.pending)
        self.state, self.key, batch, self.statistics = result
        self.key.block_until_ready()
        return batch


class Sac(Parallel):
    def __init__(self, work: Work) -> None:
        states = work.steps["state"]
        statistics = work.capacity, states.mean(axis=0), states.var(axis=0)
        super().__init__(work, jax.tree.map(jnp.asarray, statistics))

    def finish(self, window: Any, step: Any, statistics: Any, key: Any) -> Any:
        count, mean, variance = statistics
        count, delta = count + 1, step["state"][0] - mean
        mean += delta / count
        variance += (delta * (step["state"][0] - mean) - variance) / count
        states = (window["state"] - mean) * jax.lax.rsqrt(variance + 1e-8)
        return self.cut(window | {"state": states}), (count, mean, variance)


class Drq(Parallel):
    """Frames are stored with their edges padded, so that a shift is one slice."""

    def named(self, steps: StepArrays) -> StepArrays:
        return super().named(steps | {"state": by_hand.edged(steps["state"])})

    def finish(self, window: Any, step: Any, statistics: Any, key: Any) -> Any:
        places = jax.random.randint(key, (2, self.work.batch_size, 2), 0, 2 * by_hand.SHIFT + 1)
        shape = self.work.stack, *self.work.steps["state"].shape[-2:]

        def shifted(ahead: int) -> Any:
            one = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (ahead, *at), shape))
            return one(window["state"], places[ahead])

        _, action, reward, _, done = self.cut(window)
        return (shifted(0), action, reward, shifted(1), done), None
