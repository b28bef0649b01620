"""Soft actor-critic on Gymnasium's Pendulum: `python -m trajectories.examples.sac`."""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn, optim
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.gymnasium import Record

ENV, STATES, ACTIONS, TORQUE = "Pendulum-v1", 3, 1, 2.0  # actions lie within ±TORQUE
GAMMA = 0.98
LEARNING_RATE = 3e-3
BATCH_SIZE = 128
UPDATES_PER_STEP = 1
WARM_UP = 500  # steps before the first update
TAU = 0.02  # how far the target moves towards the critic in an update
TARGET_ENTROPY = -ACTIONS


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    """A Gaussian policy, squashed into the range of the actions."""

    def __init__(self) -> None:
        super().__init__()
        self.net = network(STATES, 2 * ACTIONS)

    def forward(self, state: torch.Tensor, noise: float = 1.0) -> tuple[torch.Tensor, torch.Tensor]:
        """Actions, and their log-probabilities before scaling. `noise=0` gives the median."""
        mean, log_std = self.net(state).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        drawn = mean + noise * normal.scale * torch.randn_like(mean)
        squashed = drawn.tanh()
        log_prob = normal.log_prob(drawn) - torch.log(1 - squashed**2 + 1e-6)
        return TORQUE * squashed, log_prob.sum(-1)


class Critic(nn.Module):
    """Two Q-networks. The smaller of their values is less often too high than either."""

    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(network(STATES + ACTIONS, 1) for _ in range(2))

    def forward(self, state: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """Both values of each step: [B, 2]."""
        inputs = torch.cat([state, action], -1)
        return torch.cat([net(inputs) for net in self.nets], -1)


class Agent:
    """An actor, a critic with its target copy, a learned temperature, and their updates."""

    def __init__(self, device: torch.device) -> None:
        self.actor, self.critic = Actor().to(device), Critic().to(device)
        self.target = copy.deepcopy(self.critic)
        self.log_alpha = torch.zeros((), device=device, requires_grad=True)
        self.policy = [*self.actor.parameters(), self.log_alpha]
        self.actor_optimizer = optim.Adam(self.policy, LEARNING_RATE, fused=True)
        self.critic_optimizer = optim.Adam(self.critic.parameters(), LEARNING_RATE, fused=True)
        self.device = device

    @torch.no_grad()
    def act(self, states: Any, noise: float = 1.0) -> Any:
        """An action for one state, or for each of many."""
        return tj.to_numpy(self.actor(tj.to_torch(states, device=self.device), noise)[0])

    def learn(self, batch: tj.Batch) -> None:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.actor(batch.next_state)
            next_value = self.target(batch.next_state, action).amin(-1) - alpha * log_prob
            # Pendulum's episodes only run out of time, so `discount` bootstraps at their ends too.
            target = batch.reward + batch.discount * next_value
        self.critic_optimizer.zero_grad()
        (self.critic(batch.state, batch.action) - target[:, None]).square().mean().backward()
        self.critic_optimizer.step()

        action, log_prob = self.actor(batch.state)
        actor_loss = alpha * log_prob - self.critic(batch.state, action).amin(-1)
        alpha_loss = -self.log_alpha * (log_prob.detach() + TARGET_ENTROPY)
        self.actor_optimizer.zero_grad()
        (actor_loss + alpha_loss).mean().backward(inputs=self.policy)
        self.actor_optimizer.step()

        with torch.no_grad():
            for old, new in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                old.lerp_(new, TAU)


def evaluate(agent: Agent, episodes: int, seed: int) -> float:
    """The mean return without noise over fresh episodes, played side by side."""
    envs = gym.make_vec(ENV, episodes)
    states, _ = envs.reset(seed=seed)
    returns, truncated = np.zeros(episodes), np.zeros(episodes, bool)
    while not truncated.any():  # all run out of time together
        states, rewards, _, truncated, _ = envs.step(agent.act(states, noise=0))
        returns += rewards
    return float(returns.mean())


def train(agent: Agent, trajectory: tj.Trajectory, steps: int, seed: int) -> None:
    env = Record(gym.make(ENV), trajectory)  # the action's shape and dtype come from its space
    state, _ = env.reset(seed=seed)
    for _ in tqdm(range(steps), unit="step", mininterval=0.5):
        state, _, terminated, truncated, _ = env.step(agent.act(state))
        if terminated or truncated:
            state, _ = env.reset()
        for batch in trajectory:
            agent.learn(batch)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=8_000, help="steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--n", type=int, default=1, help="steps in a return")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()

    try:
        if args.steps < 1:
            raise ValueError(f"--steps must be positive, but got {args.steps}.")
        to_device = tj.ToDevice(args.device)
        trajectory = tj.Trajectory(
            tj.CircularTraces(100_000),
            tj.NStepBatchSampler(n=args.n, gamma=GAMMA, batch_size=BATCH_SIZE, seed=args.seed),
            tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP),
            to_device,
        )
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are too small for more to help
    agent = Agent(to_device.device)
    train(agent, trajectory, args.steps, args.seed)
    print(f"mean return: {evaluate(agent, 100, 2**31 + 100 * args.seed):.1f}")


if __name__ == "__main__":
    main()
