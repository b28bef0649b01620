"""A Rainbow-style agent on vectorised Atari: `python -m trajectories.examples.atari`.

It has prioritized replay, 3-step returns, double Q-learning and a dueling network. It explores
ε-greedily and learns mean values: Rainbow's noisy layers and distributions are left out.
"""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser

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


def learn(batch: tj.Batch, q: Network, target: Network, optimizer: optim.Adam) -> torch.Tensor:
    """One weighted double-DQN update. Returns each sample's error."""
    with torch.no_grad():
        best = q(batch.next_state).argmax(-1, keepdim=True)
        returns = batch.reward + batch.discount * target(batch.next_state).gather(1, best)[:, 0]
    value = q(batch.state).gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    (batch.weight * nn.functional.huber_loss(value, returns, reduction="none")).mean().backward()
    nn.utils.clip_grad_norm_(q.parameters(), 10.0)
    optimizer.step()
    return returns - value.detach()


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
    for flag, least in {"steps": 1, "envs": 1, "capacity": STACK * args.envs}.items():
        if (value := getattr(args, flag)) < least:
            parser.error(f"--{flag} must be at least {least}, but got {value}.")
    if args.game not in ale_py.roms.get_all_rom_ids():
        parser.error(f"--game must be a ROM of ale-py, such as pong, but got {args.game}.")

    traces = tj.CircularPrioritizedTraces(
        args.capacity, alpha=ALPHA, num_envs=args.envs, compressed=() if args.raw else "state"
    )
    sampler = tj.NStepBatchSampler(
        n=N, gamma=GAMMA, batch_size=BATCH_SIZE, stack=STACK, padding="zero", seed=args.seed
    )
    controller = tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=args.warm_up)
    rng, to_device = np.random.default_rng(args.seed), tj.ToDevice(args.device)
    transform = tj.Compose(to_device, tj.ScaleImage())  # frames reach the device as bytes
    trajectory = tj.Trajectory(traces, sampler, controller, transform)
    # The agent acts on ale-py's zero-padded stacks, while each frame is stored once.
    atari = ale_py.AtariVectorEnv(
        args.game, args.envs, stack_num=STACK, repeat_action_probability=STICKY_ACTIONS
    )
    envs = Record(atari, trajectory, stacked=True)

    torch.manual_seed(args.seed)
    q = Network(int(envs.single_action_space.n)).to(to_device.device)
    target = copy.deepcopy(q)
    optimizer = optim.Adam(q.parameters(), LEARNING_RATE, eps=1.5e-4, fused=True)

    returns, totals = list[float](), np.zeros(args.envs)  # sums of clipped rewards
    states, _ = envs.reset(seed=int(rng.integers(2**30)))
    progress = tqdm(total=args.steps, unit="step", mininterval=0.5)
    while (step := controller.inserted) < args.steps:
        explore = rng.random(args.envs) < max(FINAL_EPSILON, 1 - step / (EXPLORATION * args.steps))
        random = rng.integers(envs.single_action_space.n, size=args.envs)
        with torch.no_grad():
            greedy = tj.to_numpy(q(transform.observation(states)).argmax(-1))
        states, rewards, terminated, truncated, _ = envs.step(np.where(explore, random, greedy))
        totals += rewards
        if (ended := terminated | truncated).any():
            returns += totals[ended].tolist()
            totals[ended] = 0
            progress.set_postfix(recent_return=np.mean(returns[-20:]))

        traces.beta = FIRST_BETA + (1 - FIRST_BETA) * step / args.steps
        for batch in trajectory:
            traces.update_priorities(batch.key, learn(batch, q, target, optimizer))
            if controller.sampled % TARGET_EVERY == 0:
                target.load_state_dict(q.state_dict())
        progress.update(min(controller.inserted, args.steps) - step)
    progress.close()
    envs.close()

    print(f"updates: {controller.sampled}")
    print(f"episodes: {len(returns)}")
    if recent := returns[-20:]:
        print(f"mean clipped return of the last {len(recent)}: {np.mean(recent):.1f}")


if __name__ == "__main__":
    main()
