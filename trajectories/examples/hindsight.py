"""Hindsight DQN on the bit-flipping task: `python -m trajectories.examples.hindsight`.

The task is from "Hindsight Experience Replay" (Andrychowicz et al., 2017). An action flips one
bit, and every step costs 1 until all the bits match a goal. With 20 bits, chance almost never
gets there, but every episode shows how to reach the patterns that it did pass through.
"""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from tqdm import tqdm

import trajectories as tj

ENVS = 32  # played side by side
GAMMA = 0.9
LEARNING_RATE = 5e-3  # falls to 0 over the run
BATCH_SIZE = 256
UPDATES_PER_STEP = 1 / 16
WARM_UP = 1_000  # steps before the first update
TARGET_EVERY = 20  # updates
EPSILON = 0.1
RELABELLED = 0.8  # the share of a batch that gets a new goal

Bits = NDArray[np.bool_]
State = dict[str, Bits]


# The environment and the sampler both call these two. Only the sampler passes `steps`.
def reached(achieved: Bits, desired: Bits, steps: tj.Batch | None = None) -> Any:
    return (achieved == desired).all(-1)


def reward(achieved: Bits, desired: Bits, steps: tj.Batch | None = None) -> Any:
    return np.where(reached(achieved, desired), 0.0, -1.0)


class BitFlipping:
    """Many games at once. Each has as many steps as bits, which is enough for any goal."""

    def __init__(self, envs: int, bits: int, rng: np.random.Generator) -> None:
        self.bits, self.rng = bits, rng
        self.achieved, self.desired = np.zeros((2, envs, bits), bool)
        self.age = np.zeros(envs, int)

    def observe(self) -> State:
        return {"achieved_goal": self.achieved.copy(), "desired_goal": self.desired.copy()}

    def reset(self, which: Bits) -> State:
        """Gives some of the games new bits, and a goal that differs from them."""
        self.age[which] = 0
        while which.any():
            shape = (2, int(which.sum()), self.bits)
            self.achieved[which], self.desired[which] = self.rng.random(shape) < 0.5
            which = which & reached(self.achieved, self.desired)
        return self.observe()

    def step(self, actions: NDArray[np.int64]) -> tuple[State, NDArray[np.float64], Bits, Bits]:
        """The next states, the rewards, and which games are terminated and truncated."""
        self.achieved[np.arange(len(actions)), actions] ^= True
        self.age += 1
        goals = self.achieved, self.desired
        return self.observe(), reward(*goals), reached(*goals), self.age >= self.bits


class Network(nn.Module):
    """A dueling Q-network that sees the bits and the goal."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU())
        self.value, self.advantage = nn.Linear(256, 1), nn.Linear(256, bits)

    def forward(self, state: dict[str, torch.Tensor]) -> torch.Tensor:
        bits = torch.cat([state["achieved_goal"], state["desired_goal"]], -1)
        features = self.torso(bits.float() - 0.5)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


class Agent:
    """A Q-network, its target copy, and the double-DQN update. It knows nothing of hindsight."""

    def __init__(self, bits: int, to_device: tj.ToDevice) -> None:
        self.q = Network(bits).to(to_device.device)
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)
        self.to_device = to_device
        self.updates = 0

    @torch.no_grad()
    def act(self, state: State) -> NDArray[np.int64]:
        return tj.to_numpy(self.q(self.to_device.observation(state)).argmax(-1))

    def learn(self, batch: tj.Batch) -> None:
        with torch.no_grad():
            best = self.q(batch.next_state).argmax(-1, keepdim=True)
            next_value = self.target(batch.next_state).gather(1, best)[:, 0]
            target = batch.reward + GAMMA * ~batch.terminated * next_value
        value = self.q(batch.state).gather(1, batch.action[:, None])[:, 0]
        tj.check_same_shape(value, target)
        self.optimizer.zero_grad()
        nn.functional.mse_loss(value, target).backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.q.state_dict())


def evaluate(agent: Agent, bits: int, goals: int, rng: np.random.Generator) -> float:
    """The share of fresh goals that the greedy policy reaches in time."""
    envs = BitFlipping(goals, bits, rng)
    state, solved = envs.reset(np.ones(goals, bool)), np.zeros(goals, bool)
    for _ in range(bits):
        state, _, terminated, _ = envs.step(agent.act(state))
        solved |= terminated
    return float(solved.mean())


def train(
    agent: Agent, trajectory: tj.Trajectory, bits: int, steps: int, rng: np.random.Generator
) -> None:
    envs = BitFlipping(ENVS, bits, rng)
    state = envs.reset(np.ones(ENVS, bool))
    for step in tqdm(range(0, steps, ENVS), unit="step", unit_scale=ENVS, mininterval=0.5):
        explore = rng.random(ENVS) < EPSILON
        action = np.where(explore, rng.integers(bits, size=ENVS), agent.act(state))
        next_state, rewards, terminated, truncated = envs.step(action)
        # Steps are stored once, with the goal that was asked for. The sampler swaps in others.
        trajectory.push(
            state=state,
            action=action,
            reward=rewards,
            next_state=next_state,
            terminated=terminated,
            truncated=truncated,
        )
        state = envs.reset(terminated | truncated)

        agent.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        for batch in trajectory:
            agent.learn(batch)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--bits", type=int, default=20, help="in a goal")
    parser.add_argument("--steps", type=int, default=50_000, help="of all games together")
    parser.add_argument("--no-hindsight", action="store_true", help="replay goals as they were")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()

    try:
        for flag, value in {"--bits": args.bits, "--steps": args.steps}.items():
            if value < 1:
                raise ValueError(f"{flag} must be positive, but got {value}.")
        to_device = tj.ToDevice(args.device)
        trajectory = tj.Trajectory(
            tj.CircularTraces(100_000, num_envs=ENVS),
            tj.HindsightSampler(
                batch_size=BATCH_SIZE,
                reward=reward,
                terminated=reached,  # a step that reaches its new goal must not bootstrap
                share=0.0 if args.no_hindsight else RELABELLED,
                seed=args.seed,
            ),
            tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP),
            to_device,
        )
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    agent, rng = Agent(args.bits, to_device), np.random.default_rng(args.seed)
    train(agent, trajectory, args.bits, args.steps, rng)
    print(f"goals reached: {evaluate(agent, args.bits, 1_000, rng):.1%}")


if __name__ == "__main__":
    main()
