"""Retrace Q-learning on Gymnasium's CartPole: `python -m trajectories.examples.retrace`."""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.gymnasium import Record
from trajectories.returns import retrace

ENV = "CartPole-v1"
GAMMA, LAMBDA = 0.99, 0.8
LEARNING_RATE = 1e-3  # falls to 0 over the run
BATCH_SIZE = 32  # windows, and every step of a window is learned from
UPDATES_PER_STEP = 0.25
WARM_UP = 1_000  # steps before the first update
TARGET_EVERY = 20  # updates
TARGET_EPSILON = 0.05  # of the policy whose values are learned
FINAL_EPSILON, EXPLORATION_STEPS = 0.1, 5_000  # of the policy that acts
EVALUATE_EVERY = 1_000  # steps
SOLVED = 495.0  # training stops once an evaluation averages this


def epsilon_greedy(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    """The probability of each action."""
    actions = values.shape[-1]
    return (1 - epsilon) * nn.functional.one_hot(values.argmax(-1), actions) + epsilon / actions


class Network(nn.Module):
    """A dueling Q-network, since CartPole's two actions differ little beside a state's value."""

    def __init__(self) -> None:
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.value, self.advantage = nn.Linear(128, 1), nn.Linear(128, 2)
        self.scale = nn.Buffer(torch.tensor([1.0, 1.0, 10.0, 1.0]))  # the pole's angle is small

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        features = self.torso(states * self.scale)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(-1, keepdim=True)


def loss_of(batch: tj.Batch, q: Network, target: Network) -> torch.Tensor:
    # The networks see the steps of all windows as one flat batch, with no padding.
    state, next_state = batch.state.values, batch.next_state.values
    action = batch.action.values[:, None]
    values = q(state)
    with torch.no_grad():
        policy = epsilon_greedy(values, TARGET_EPSILON)
        next_policy = epsilon_greedy(q(next_state), TARGET_EPSILON)
        targets = retrace(
            batch,
            q=target(state).gather(1, action)[:, 0],
            next_values=(next_policy * target(next_state)).sum(-1),
            ratios=policy.gather(1, action)[:, 0] / batch.probability.values,
            gamma=GAMMA,
            lam=LAMBDA,
        )
    return nn.functional.mse_loss(values.gather(1, action)[:, 0], targets.values)


def evaluate(q: Network, to_device: tj.ToDevice, episodes: int, seed: int) -> float:
    """The greedy policy's mean return over fresh episodes, played side by side."""
    envs = gym.make_vec(ENV, episodes)
    states, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions = tj.to_numpy(q(to_device.observation(states)).argmax(-1))
        states, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=30_000, help="the most steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--n", type=int, default=8, help="steps in a window")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, but got {args.steps}.")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    rng, to_device = np.random.default_rng(args.seed), tj.ToDevice(args.device)
    q = Network().to(to_device.device)
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), LEARNING_RATE, fused=True)

    trajectory = tj.Trajectory(
        tj.CircularTraces(100_000),
        tj.MultiStepSampler(n=args.n, batch_size=BATCH_SIZE, seed=args.seed),
        tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP),
        to_device,
    )
    env = Record(gym.make(ENV), trajectory)
    state, _ = env.reset(seed=args.seed)
    for step in tqdm(range(1, args.steps + 1), unit="step", mininterval=0.5):
        epsilon = max(FINAL_EPSILON, 1 - (1 - FINAL_EPSILON) * step / EXPLORATION_STEPS)
        policy = epsilon_greedy(q(to_device.observation(state)).cpu(), epsilon)
        action = tj.to_int(torch.multinomial(policy, 1))
        # Retrace corrects for the policy that acted, so its probability is stored too.
        state, _, terminated, truncated, _ = env.step(action, probability=policy[action])
        if terminated or truncated:
            state, _ = env.reset()

        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / args.steps)
        for batch in trajectory:
            optimizer.zero_grad()
            loss_of(batch, q, target).backward()
            optimizer.step()
            if trajectory.controller.sampled % TARGET_EVERY == 0:
                target.load_state_dict(q.state_dict())
        if step % EVALUATE_EVERY == 0:
            score = evaluate(q, to_device, 30, int(rng.integers(2**31)))
            if score >= SOLVED:
                break

    print(f"steps: {trajectory.controller.inserted}")
    print(f"greedy mean return: {evaluate(q, to_device, 100, 2**31 + args.seed):.1f}")


if __name__ == "__main__":
    main()
