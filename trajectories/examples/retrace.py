"""Retrace Q-learning on Gymnasium's CartPole: `python -m trajectories.examples.retrace`."""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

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


class Agent:
    """A Q-network, its target copy, and the Retrace update."""

    def __init__(self, device: torch.device) -> None:
        self.q = Network().to(device)
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)
        self.device = device
        self.updates = 0

    @torch.no_grad()
    def values(self, states: Any) -> torch.Tensor:
        return self.q(tj.to_torch(states, device=self.device)).cpu()

    def learn(self, batch: tj.Batch) -> None:
        # The networks see the steps of all windows as one flat batch, with no padding.
        state, next_state = batch.state.values, batch.next_state.values
        action = batch.action.values[:, None]
        values = self.q(state)
        with torch.no_grad():
            policy = epsilon_greedy(values, TARGET_EPSILON)
            next_policy = epsilon_greedy(self.q(next_state), TARGET_EPSILON)
            targets = retrace(
                batch,
                q=self.target(state).gather(1, action)[:, 0],
                next_values=(next_policy * self.target(next_state)).sum(-1),
                ratios=policy.gather(1, action)[:, 0] / batch.probability.values,
                gamma=GAMMA,
                lam=LAMBDA,
            )
        taken = values.gather(1, action)[:, 0]
        tj.check_same_shape(taken, targets)
        self.optimizer.zero_grad()
        nn.functional.mse_loss(taken, targets.values).backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.q.state_dict())


def evaluate(agent: Agent, episodes: int, seed: int) -> float:
    """The greedy policy's mean return over fresh episodes, played side by side."""
    envs = gym.make_vec(ENV, episodes)
    states, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        actions = tj.to_numpy(agent.values(states).argmax(-1))
        states, rewards, terminated, truncated, _ = envs.step(actions)
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def train(agent: Agent, trajectory: tj.Trajectory, steps: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    env = Record(gym.make(ENV), trajectory)
    state, _ = env.reset(seed=seed)
    with tqdm(range(1, steps + 1), unit="step", mininterval=0.5) as progress:
        for step in progress:
            epsilon = max(FINAL_EPSILON, 1 - (1 - FINAL_EPSILON) * step / EXPLORATION_STEPS)
            policy = epsilon_greedy(agent.values(state), epsilon)
            action = tj.to_int(torch.multinomial(policy, 1))
            # Retrace corrects for the policy that acted, so its probability is stored too.
            state, _, terminated, truncated, _ = env.step(action, probability=policy[action])
            if terminated or truncated:
                state, _ = env.reset()

            agent.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            for batch in trajectory:
                agent.learn(batch)

            if step % EVALUATE_EVERY == 0:
                score = evaluate(agent, 30, int(rng.integers(2**31)))
                progress.set_postfix(greedy=score)
                if score >= SOLVED:
                    break


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=30_000, help="the most steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--n", type=int, default=8, help="steps in a window")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()

    try:
        if args.steps < 1:
            raise ValueError(f"--steps must be positive, but got {args.steps}.")
        to_device = tj.ToDevice(args.device)
        trajectory = tj.Trajectory(
            tj.CircularTraces(100_000),
            tj.MultiStepSampler(n=args.n, batch_size=BATCH_SIZE, seed=args.seed),
            tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP),
            to_device,
        )
    except ValueError as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    agent = Agent(to_device.device)
    train(agent, trajectory, args.steps, args.seed)
    print(f"steps: {trajectory.controller.inserted}")
    print(f"greedy mean return: {evaluate(agent, 100, 2**31 + args.seed):.1f}")


if __name__ == "__main__":
    main()
