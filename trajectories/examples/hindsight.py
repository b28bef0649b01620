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

    def step(self, actions: NDArray[np.int64]) -> dict[str, Any]:
        self.achieved[np.arange(len(actions)), actions] ^= True
        self.age += 1
        return {
            "next_state": self.observe(),
            "reward": reward(self.achieved, self.desired),
            "terminated": reached(self.achieved, self.desired),
            "truncated": self.age >= self.bits,
        }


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


def loss_of(batch: tj.Batch, q: Network, target: Network) -> torch.Tensor:
    """That of double DQN. It knows nothing of hindsight."""
    with torch.no_grad():
        best = q(batch.next_state).argmax(-1, keepdim=True)
        future = target(batch.next_state).gather(1, best)[:, 0]
    value = q(batch.state).gather(1, batch.action[:, None])[:, 0]
    return nn.functional.mse_loss(value, batch.reward + GAMMA * ~batch.terminated * future)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--bits", type=int, default=20, help="in a goal")
    parser.add_argument("--steps", type=int, default=50_000, help="of all games together")
    parser.add_argument("--no-hindsight", action="store_true", help="replay goals as they were")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()
    if min(args.bits, args.steps) < 1:
        parser.error("--bits and --steps must be positive.")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    rng, to_device = np.random.default_rng(args.seed), tj.ToDevice(args.device)
    q = Network(args.bits).to(to_device.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), LEARNING_RATE, fused=True)

    sampler = tj.HindsightSampler(
        batch_size=BATCH_SIZE,
        reward=reward,
        terminated=reached,  # a step that reaches its new goal must not bootstrap
        share=0.0 if args.no_hindsight else RELABELLED,
        seed=args.seed,
    )
    controller = tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP)
    traces = tj.CircularTraces(100_000, num_envs=ENVS)
    trajectory = tj.Trajectory(traces, sampler, controller, to_device)
    envs = BitFlipping(ENVS, args.bits, rng)
    state = envs.reset(np.ones(ENVS, bool))
    for step in tqdm(range(0, args.steps, ENVS), unit="step", unit_scale=ENVS, mininterval=0.5):
        greedy = tj.to_numpy(q(to_device.observation(state)).argmax(-1))
        action = np.where(rng.random(ENVS) < EPSILON, rng.integers(args.bits, size=ENVS), greedy)
        outcome = envs.step(action)
        # Steps are stored once, with the goal that was asked for. The sampler swaps in others.
        trajectory.push(state=state, action=action, **outcome)
        state = envs.reset(outcome["terminated"] | outcome["truncated"])

        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / args.steps)
        for batch in trajectory:
            optimizer.zero_grad()
            loss_of(batch, q, target).backward()
            optimizer.step()
            if controller.sampled % TARGET_EVERY == 0:
                target.load_state_dict(q.state_dict())

    envs, solved = BitFlipping(1_000, args.bits, rng), np.zeros(1_000, bool)
    envs.reset(~solved)
    for _ in range(args.bits):
        greedy = tj.to_numpy(q(to_device.observation(envs.observe())).argmax(-1))
        solved |= envs.step(greedy)["terminated"]
    print(f"goals reached: {solved.mean():.1%}")


if __name__ == "__main__":
    main()
