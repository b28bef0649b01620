"""A Rainbow-style agent on vectorised Atari: `python -m trajectories.examples.atari`.

It has prioritized replay, 3-step returns, double Q-learning and a dueling network. It explores
ε-greedily and learns mean values: Rainbow's noisy layers and distributions are left out.
"""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

import ale_py
import numpy as np
import torch
from torch import nn, optim
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.gymnasium import Record

GAMMA, N, STACK = 0.99, 3, 4
LEARNING_RATE = 1e-4
BATCH_SIZE = 32
UPDATES_PER_STEP = 0.25
TARGET_EVERY = 2_000  # updates
ALPHA, FIRST_BETA = 0.5, 0.4  # beta rises to 1 over the run
FINAL_EPSILON, EXPLORATION = 0.01, 0.1  # epsilon falls over this share of the run
STICKY_ACTIONS = 0.25


class Network(nn.Module):
    """The convolutions of DQN, under a dueling head."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        self.torso = nn.Sequential(
            nn.Conv2d(STACK, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 512),
            nn.ReLU(),
        )
        self.value, self.advantage = nn.Linear(512, 1), nn.Linear(512, actions)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        features = self.torso(frames)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


class Agent:
    """A Q-network, its target copy, and the weighted double-DQN update."""

    def __init__(self, actions: int, device: torch.device, transform: tj.Transform) -> None:
        self.q = Network(actions).to(device)
        self.target = copy.deepcopy(self.q)
        self.optimizer = optim.Adam(self.q.parameters(), LEARNING_RATE, eps=1.5e-4, fused=True)
        self.transform = transform
        self.updates = 0

    @torch.no_grad()
    def act(self, states: Any) -> Any:
        """The greedy action for each stack of frames."""
        return tj.to_numpy(self.q(self.transform.observation(states)).argmax(-1))

    def learn(self, batch: tj.Batch) -> torch.Tensor:
        """One update. Returns each sample's error."""
        with torch.no_grad():
            best = self.q(batch.next_state).argmax(-1, keepdim=True)
            future = self.target(batch.next_state).gather(1, best)[:, 0]
            target = batch.reward + batch.discount * future
        value = self.q(batch.state).gather(1, batch.action[:, None])[:, 0]
        tj.check_same_shape(value, target)
        self.optimizer.zero_grad()
        (batch.weight * nn.functional.huber_loss(value, target, reduction="none")).mean().backward()
        nn.utils.clip_grad_norm_(self.q.parameters(), 10.0)
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.q.state_dict())
        return target - value.detach()


def train(agent: Agent, envs: Any, trajectory: tj.Trajectory, steps: int, seed: int) -> list[float]:
    """Returns the finished episodes' returns, which are sums of clipped rewards."""
    traces = trajectory.traces
    assert isinstance(traces, tj.CircularPrioritizedTraces)
    rng = np.random.default_rng(seed)
    returns: list[float] = []
    totals = np.zeros(envs.num_envs)
    states, _ = envs.reset(seed=int(rng.integers(2**30)))
    with tqdm(total=steps, unit="step", mininterval=0.5) as progress:
        while (step := trajectory.controller.inserted) < steps:
            epsilon = max(FINAL_EPSILON, 1 - step / (EXPLORATION * steps))
            explore = rng.random(envs.num_envs) < epsilon
            random = rng.integers(envs.single_action_space.n, size=envs.num_envs)
            actions = np.where(explore, random, agent.act(states))
            states, rewards, terminated, truncated, _ = envs.step(actions)

            totals += rewards
            if (ended := terminated | truncated).any():
                returns += totals[ended].tolist()
                totals[ended] = 0
                progress.set_postfix(recent_return=np.mean(returns[-20:]))

            traces.beta = FIRST_BETA + (1 - FIRST_BETA) * step / steps
            for batch in trajectory:
                traces.update_priorities(batch.key, agent.learn(batch))
            progress.update(min(trajectory.controller.inserted, steps) - step)
    return returns


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--game", default="pong", help="a ROM of ale-py, such as ms_pacman")
    parser.add_argument("--steps", type=int, default=2_000_000, help="of all environments together")
    parser.add_argument("--envs", type=int, default=8, help="environments side by side")
    parser.add_argument("--capacity", type=int, default=1_000_000, help="frames")
    parser.add_argument("--raw", action="store_true", help="store them uncompressed, 7 kB each")
    parser.add_argument("--warm-up", type=int, default=20_000, help="steps before the first update")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()

    try:
        for flag, least in {"steps": 1, "envs": 1, "capacity": STACK * args.envs}.items():
            if (value := getattr(args, flag)) < least:
                raise ValueError(f"--{flag} must be at least {least}, but got {value}.")
        if args.game not in ale_py.roms.get_all_rom_ids():
            raise ValueError(f"--game must be a ROM of ale-py, such as pong, but got {args.game}.")
        to_device = tj.ToDevice(args.device)
        transform = tj.Compose(to_device, tj.ScaleImage())  # frames reach the device as bytes
        traces = tj.CircularPrioritizedTraces(
            args.capacity, alpha=ALPHA, num_envs=args.envs, compressed=() if args.raw else "state"
        )
        trajectory = tj.Trajectory(
            traces,
            tj.NStepBatchSampler(
                n=N, gamma=GAMMA, batch_size=BATCH_SIZE, stack=STACK, padding="zero", seed=args.seed
            ),
            tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=args.warm_up),
            transform,
        )
    except ValueError as error:
        parser.error(str(error))

    # The agent acts on ale-py's zero-padded stacks, while each frame is stored once.
    atari = ale_py.AtariVectorEnv(
        args.game, args.envs, stack_num=STACK, repeat_action_probability=STICKY_ACTIONS
    )
    envs = Record(atari, trajectory, stacked=True)
    torch.manual_seed(args.seed)
    agent = Agent(int(envs.single_action_space.n), to_device.device, transform)
    returns = train(agent, envs, trajectory, args.steps, args.seed)
    envs.close()
    print(f"updates: {agent.updates}")
    print(f"episodes: {len(returns)}")
    if recent := returns[-20:]:
        print(f"mean clipped return of the last {len(recent)}: {np.mean(recent):.1f}")


if __name__ == "__main__":
    main()
