"""An n-step double DQN on Gymnasium's CartPole: `python -m trajectories.examples.dqn`."""

import copy
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import trajectories as tj

GAMMA = 0.995
LEARNING_RATE = 1e-3  # falls to 0 over the run
BATCH_SIZE = 128
UPDATES_PER_STEP = 0.5
WARM_UP = 1_000  # steps before the first update
TARGET_EVERY = 100  # updates
FINAL_EPSILON, EXPLORATION_STEPS = 0.1, 5_000
EVALUATE_EVERY = 2_500  # steps
SOLVED = {"CartPole-v1": 495.0}  # training stops once evaluations average this


class Agent:
    """A Q-network, its target copy, and the double-DQN update."""

    def __init__(self, inputs: int, actions: int, to_device: tj.ToDevice) -> None:
        self.q = nn.Sequential(
            nn.Linear(inputs, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, actions),
        ).to(to_device.device)
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)
        self.to_device = to_device
        self.updates = 0

    @torch.no_grad()
    def act(self, states: Any) -> Any:
        """The greedy action for one state, or for each of many."""
        return self.q(self.to_device.observation(states)).argmax(-1)

    def learn(self, batch: tj.Batch) -> None:
        with torch.no_grad():
            best = self.q(batch.next_state).argmax(-1, keepdim=True)
            future = self.target(batch.next_state).gather(1, best)[:, 0]
            # `discount` already knows how long each window is, and whether to bootstrap.
            target = batch.reward + batch.discount * future
        value = self.q(batch.state).gather(1, batch.action[:, None])[:, 0]
        tj.check_same_shape(value, target)
        self.optimizer.zero_grad()
        nn.functional.huber_loss(value, target).backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.q.state_dict())


def evaluate(agent: Agent, env_id: str, episodes: int, seed: int) -> float:
    """The greedy policy's mean return over fresh episodes, played side by side."""
    envs = gym.make_vec(env_id, episodes, vectorization_mode="sync")
    states, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        states, rewards, terminated, truncated, _ = envs.step(tj.to_numpy(agent.act(states)))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def train(
    agent: Agent, env: Any, trajectory: tj.Trajectory, steps: int, seed: int
) -> tuple[dict[int, float], dict[int, float]]:
    """Returns the training episodes' returns and the evaluations, each by step."""
    rng = np.random.default_rng(seed)
    episodes, evaluations, total = {}, {}, 0.0
    state, _ = env.reset(seed=seed)
    with tqdm(range(1, steps + 1), unit="step", mininterval=0.5) as progress:
        for step in progress:
            epsilon = max(FINAL_EPSILON, 1 - (1 - FINAL_EPSILON) * step / EXPLORATION_STEPS)
            explore = rng.random() < epsilon
            action = tj.to_int(rng.integers(env.action_space.n) if explore else agent.act(state))
            next_state, reward, terminated, truncated, _ = env.step(action)
            trajectory.push(
                state=state,
                action=action,
                reward=reward,
                next_state=next_state,
                terminated=terminated,
                truncated=truncated,
            )
            state, total = next_state, total + reward
            if terminated or truncated:
                episodes[step] = total
                state, total = env.reset()[0], 0.0

            agent.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            for batch in trajectory:
                agent.learn(batch)

            if step % EVALUATE_EVERY == 0:
                evaluations[step] = evaluate(agent, env.spec.id, 30, int(rng.integers(2**31)))
                progress.set_postfix(greedy=evaluations[step])
                if evaluations[step] >= SOLVED.get(env.spec.id, np.inf):
                    break
    return episodes, evaluations


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--env", default="CartPole-v1", help="vector states, discrete actions")
    parser.add_argument("--steps", type=int, default=50_000, help="the most steps to train for")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--n", type=int, default=3, help="steps in a return")
    parser.add_argument("--device", default="auto", help="a torch device")
    parser.add_argument("--plot", type=Path, default="dqn.png", help="where the curve goes")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, but got {args.steps}.")
    env: Any = gym.make(args.env)
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    if not discrete or len(env.observation_space.shape or ()) != 1:
        parser.error(f"{args.env} does not have vector states and discrete actions.")
    args.plot.parent.mkdir(parents=True, exist_ok=True)

    to_device = tj.ToDevice(args.device, dtype=torch.float32)
    trajectory = tj.Trajectory(
        tj.CircularTraces(100_000),
        tj.NStepBatchSampler(n=args.n, gamma=GAMMA, batch_size=BATCH_SIZE, seed=args.seed),
        tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP),
        to_device,
    )
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    agent = Agent(env.observation_space.shape[0], int(env.action_space.n), to_device)
    episodes, evaluations = train(agent, env, trajectory, args.steps, args.seed)

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="environment steps", ylabel="return")
    axes.plot(list(episodes), list(episodes.values()), ".", alpha=0.4, label="training episodes")
    axes.plot(list(evaluations), list(evaluations.values()), "o-", label="greedy evaluation")
    axes.legend()
    figure.savefig(args.plot)
    print(f"learning curve: {args.plot}")
    print(f"greedy mean return: {evaluate(agent, args.env, 100, 2**31 + 100 * args.seed):.1f}")


if __name__ == "__main__":
    main()
