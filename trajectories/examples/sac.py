"""Soft actor-critic on Gymnasium's Pendulum: `python -m trajectories.examples.sac`."""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser

import gymnasium as gym
import torch
from torch import Tensor, nn, optim
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.gymnasium import Record

ENV, STATES, ACTIONS, TORQUE = "Pendulum-v1", 3, 1, 2.0  # actions lie within ±TORQUE
LENGTH = 200  # steps in an episode
GAMMA = 0.98
LEARNING_RATE = 3e-3
BATCH_SIZE = 128
WARM_UP = 500  # steps before the first update
TAU = 0.02  # how far the target moves towards the critic in an update
TARGET_ENTROPY = -ACTIONS


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def policy(actor: nn.Module, state: Tensor, noise: float = 1.0) -> tuple[Tensor, Tensor]:
    """Squashed Gaussian actions, and their log-probabilities. `noise=0` gives the median."""
    mean, log_std = actor(state).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
    drawn = mean + noise * normal.scale * torch.randn_like(mean)
    squashed = drawn.tanh()
    log_prob = normal.log_prob(drawn) - torch.log(1 - squashed**2 + 1e-6)
    return TORQUE * squashed, log_prob.sum(-1)


def values(critics: nn.ModuleList, state: Tensor, action: Tensor) -> Tensor:
    """Each critic's: [B, 2]. The smaller is less often too high than either."""
    inputs = torch.cat([state, action], -1)
    return torch.cat([critic(inputs) for critic in critics], -1)


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=8_000, help="steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--n", type=int, default=1, help="steps in a return")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, but got {args.steps}.")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are too small for more to help
    to_device = tj.ToDevice(args.device)
    actor = network(STATES, 2 * ACTIONS).to(to_device.device)
    critics = nn.ModuleList(network(STATES + ACTIONS, 1) for _ in range(2)).to(to_device.device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device=to_device.device, requires_grad=True)  # the temperature's
    actor_optimizer = optim.Adam([*actor.parameters(), log_alpha], LEARNING_RATE, fused=True)
    critic_optimizer = optim.Adam(critics.parameters(), LEARNING_RATE, fused=True)

    trajectory = tj.Trajectory(
        tj.CircularTraces(100_000),
        tj.NStepBatchSampler(n=args.n, gamma=GAMMA, batch_size=BATCH_SIZE, seed=args.seed),
        tj.InsertSampleRatioController(ratio=1, threshold=WARM_UP),
        to_device,
    )
    env = Record(gym.make(ENV), trajectory)  # the action's shape and dtype come from its space
    state, _ = env.reset(seed=args.seed)
    for _ in tqdm(range(args.steps), unit="step", mininterval=0.5):
        action, _ = policy(actor, to_device.observation(state))
        state, _, terminated, truncated, _ = env.step(tj.to_numpy(action))
        if terminated or truncated:
            state, _ = env.reset()

        for batch in trajectory:
            with torch.no_grad():
                alpha = log_alpha.exp()
                action, log_prob = policy(actor, batch.next_state)
                future = values(targets, batch.next_state, action).amin(-1) - alpha * log_prob
                # Episodes only run out of time, so `discount` bootstraps at their ends too.
                target = batch.reward + batch.discount * future
            errors = values(critics, batch.state, batch.action) - target[:, None]
            critic_optimizer.zero_grad()
            errors.square().mean().backward()
            critic_optimizer.step()

            action, log_prob = policy(actor, batch.state)
            actor_loss = alpha * log_prob - values(critics, batch.state, action).amin(-1)
            alpha_loss = -log_alpha * (log_prob.detach() + TARGET_ENTROPY)
            actor_optimizer.zero_grad()
            (actor_loss + alpha_loss).mean().backward(inputs=[*actor.parameters(), log_alpha])
            actor_optimizer.step()
            for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
                old.lerp_(new.detach(), TAU)

    envs = gym.make_vec(ENV, 100)  # fresh episodes, side by side and without noise
    state, _ = envs.reset(seed=2**31 + 100 * args.seed)
    total = 0.0
    for _ in range(LENGTH):
        action, _ = policy(actor, to_device.observation(state), noise=0)
        state, rewards, *_ = envs.step(tj.to_numpy(action))
        total += rewards.mean()
    print(f"mean return: {total:.1f}")


if __name__ == "__main__":
    main()
