"""Our Stable-Baselines3 buffer against its own: `python -m benchmarks.sb3`.

Both get the same steps through `add`, until they are full. Memory is what the process then holds
more, from /proc, so it needs Linux. With `--learn`, SB3's DQN learns CartPole on ours instead.
"""

import argparse
import functools
import itertools
from typing import Any

import numpy as np
from ale_py import AtariVectorEnv
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env

from trajectories.integrations.sb3 import ReplayBuffer

from .memory import in_new_process, resident
from .timing import environment, repeated

EPISODE = 200  # steps
VECTORS = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,))
FRAMES = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6)
#: The spaces, the buffer's size, the environments, n_steps, the batch size and our own keywords.
CASES = {
    "vectors": (VECTORS, 200_000, 1, 1, 256, {}),
    "vectors, 3-step": (VECTORS, 200_000, 1, 3, 256, {}),
    "vectors, 16 envs": (VECTORS, 1_000_000, 16, 1, 256, {}),
    "Pong": (FRAMES, 20_000, 1, 1, 32, {}),
    "Pong, stack": (FRAMES, 20_000, 1, 1, 32, {"stack": 4}),
    "Pong, compressed": (FRAMES, 20_000, 1, 1, 32, {"stack": 4, "compressed": True}),
}


def pong() -> list[Any]:
    """Stacks under random play. They are padded with zeros, as those of `VecFrameStack`."""
    env, actions = (
        AtariVectorEnv("pong", 1),
        np.random.default_rng(0).integers(6, size=(EPISODE, 1)),
    )
    return [env.reset(seed=0)[0], *(env.step(action)[0] for action in actions)]


def episode(observations: Any, actions: Any, envs: int) -> list[tuple[Any, ...]]:
    """The arguments of `add` for each step."""
    noise = (np.stack([observations.sample() for _ in range(envs)]) for _ in range(EPISODE + 1))
    states = pong() if observations is FRAMES[0] else list(noise)
    action, reward = np.stack([actions.sample() for _ in range(envs)]), np.ones(envs, np.float32)
    ends = [t == EPISODE - 1 for t in range(EPISODE)]
    return [
        (*pair, action, reward, np.full(envs, end), [{"TimeLimit.truncated": end}] * envs)
        for pair, end in zip(itertools.pairwise(states), ends, strict=True)
    ]


def compare(case: str) -> dict[str, Any]:
    both, size, envs, n, batch_size, own = CASES[case]
    steps, options = episode(*both, envs), {"n_steps": n, "gamma": 0.99} if n > 1 else {}
    kinds = {
        "SB3": buffers.NStepReplayBuffer if n > 1 else buffers.ReplayBuffer,
        "ours": functools.partial(ReplayBuffer, **own),
    }
    adds, samples, megabytes = {}, {}, {}
    for name, kind in kinds.items():
        small = kind(envs, *both, "cpu", envs, **options)  # loads the kernels
        small.add(*steps[0])
        small.sample(batch_size)

        before = resident()
        buffer, cycle = kind(size, *both, "cpu", envs, **options), itertools.cycle(steps)
        adds[name] = lambda buffer=buffer, cycle=cycle: buffer.add(*next(cycle))
        samples[name] = functools.partial(buffer.sample, batch_size)
        for _ in range(size // envs):
            adds[name]()
        megabytes[name] = (resident() - before) / 1e6
    (add,), (sample,) = repeated(adds, runs=1), repeated(samples, runs=1)
    return {"add, µs": add, "sample, µs": sample, "MB": megabytes}


def learn(seed: int) -> None:
    """Train until ten greedy episodes reach CartPole's threshold of 475, or for 50,000 steps."""
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=ReplayBuffer,
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1_000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    )
    stop = StopTrainingOnRewardThreshold(475)
    check = EvalCallback(make_vec_env("CartPole-v1", 10, seed), stop, None, 10, eval_freq=1_000)
    model.learn(50_000, check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learn", type=int, metavar="SEED", help="train DQN from this seed")
    seed = parser.parse_args().learn
    print(environment("torch", "stable-baselines3"))
    if seed is not None:
        learn(seed)
        return
    for case in CASES:
        for what, values in in_new_process(compare, case).items():
            theirs, ours = values["SB3"], values["ours"]
            print(f"{case:<18}{what:<12}SB3 {theirs:7.1f}  ours {ours:7.1f}  {theirs / ours:4.1f}x")


if __name__ == "__main__":
    main()
