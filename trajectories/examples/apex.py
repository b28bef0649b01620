"""Ape-X on CartPole, over a private Ray cluster: `python -m trajectories.examples.apex`."""

import copy
import tempfile
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.ray import Client, ShardedReplay, local_cluster

ENV, SOLVED = "CartPole-v1", 495.0  # training stops once an evaluation averages this
SCHEMA = {"state": tj.Trace(4), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
GAMMA = 0.995
LEARNING_RATE = 1e-3  # falls to 0 over the run
BATCH_SIZE = 128
TARGET_EVERY = 50  # updates
ROUND_STEPS, ROUND_UPDATES = 250, 250  # an actor's steps and the learner's updates, side by side

Weights = list[Any]  # of the Q-network, as numpy arrays, which is all that an actor needs


def q_values(weights: Weights, states: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return np.maximum(np.maximum(states @ w1.T + b1, 0) @ w2.T + b2, 0) @ w3.T + b3


class Actor:
    """Plays with an epsilon of its own, and gives each step its first priority."""

    def __init__(self, client: Client, epsilon: float, seed: int) -> None:
        self.client, self.epsilon = client, epsilon
        self.env, self.rng = gym.make(ENV), np.random.default_rng(seed)
        self.state, _ = self.env.reset(seed=seed)

    def play(self, weights: Weights) -> None:
        for _ in range(ROUND_STEPS):
            values = q_values(weights, self.state)
            explore = self.rng.random() < self.epsilon
            action = self.rng.integers(2) if explore else values.argmax()
            next_state, reward, terminated, truncated, _ = self.env.step(action)
            target = reward + GAMMA * (not terminated) * q_values(weights, next_state).max()
            self.client.push(
                state=self.state,
                action=action,
                reward=reward,
                next_state=next_state,
                terminated=terminated,
                truncated=truncated,
                priority=target - values[action],
            )
            self.state = self.env.reset()[0] if terminated or truncated else next_state
        self.client.flush()  # now, since the learner's first round needs these steps


class Learner:
    """A Q-network, its target copy, and the weighted double-DQN update."""

    def __init__(self, device: torch.device) -> None:
        self.q = nn.Sequential(
            nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        ).to(device)
        self.target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters(), LEARNING_RATE, fused=True)
        self.updates = 0

    def weights(self) -> Weights:
        return [parameter.numpy(force=True).copy() for parameter in self.q.parameters()]

    def learn(self, batch: tj.Batch) -> torch.Tensor:
        """One update. Returns the errors, which are the steps' new priorities."""
        with torch.no_grad():
            best = self.q(batch.next_state).argmax(-1, keepdim=True)
            future = self.target(batch.next_state).gather(1, best)[:, 0]
            target = batch.reward + batch.discount * future
        value = self.q(batch.state).gather(1, batch.action[:, None])[:, 0]
        self.optimizer.zero_grad()
        (batch.weight * nn.functional.huber_loss(value, target, reduction="none")).mean().backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.q.state_dict())
        return target - value


def evaluate(weights: Weights, episodes: int, seed: int) -> float:
    """The greedy policy's mean return over fresh episodes, played side by side."""
    envs = gym.make_vec(ENV, episodes)
    states, _ = envs.reset(seed=seed)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        states, rewards, terminated, truncated, _ = envs.step(q_values(weights, states).argmax(-1))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return float(returns.mean())


def train(
    directory: str, actors: int, shards: int, rounds: int, seed: int, device: str = "cpu"
) -> Weights:
    import ray  # only now: `local_cluster` has to be the first to import it

    torch.manual_seed(seed)
    to_device = tj.ToDevice(device)
    learner = Learner(to_device.device)
    traces = tj.CircularPrioritizedTraces(50_000, SCHEMA, num_envs=-(-actors // shards))
    sampler = tj.NStepBatchSampler(n=3, gamma=GAMMA, batch_size=BATCH_SIZE, seed=seed)
    with (
        ShardedReplay(traces, sampler, shards=shards, directory=directory) as replay,
        tqdm(range(rounds), unit="round") as progress,
    ):
        remote: Any = ray.remote(num_cpus=0)(Actor)  # so that they fit on any machine
        players = [
            remote.remote(replay.client(), epsilon, seed * actors + i)
            for i, epsilon in enumerate(np.geomspace(0.4, 0.05, actors))
        ]
        ray.get([player.play.remote(learner.weights()) for player in players])
        for done in progress:
            playing = [player.play.remote(learner.weights()) for player in players]
            learner.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / rounds)
            for _ in range(ROUND_UPDATES):
                batch = replay.sample()
                replay.update_priorities(batch.key, learner.learn(to_device(batch)))
            ray.get(playing)
            score = evaluate(learner.weights(), 30, seed * rounds + done)
            progress.set_postfix(greedy=score, stored=len(replay))
            if score >= SOLVED:
                break
    return learner.weights()


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--actors", type=int, default=2, help="processes that play")
    parser.add_argument("--shards", type=int, default=2, help="processes that store steps")
    parser.add_argument("--rounds", type=int, default=60, help="the most rounds to train for")
    parser.add_argument("--seed", type=int, default=0, help="timing makes runs differ even so")
    parser.add_argument("--device", default="auto", help="the learner's torch device")
    args = parser.parse_args()
    for name, least in {"actors": 1, "shards": 1, "rounds": 1, "seed": 0}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, but got {getattr(args, name)}.")
    try:
        tj.ToDevice(args.device)  # before the cluster starts
    except ValueError as error:
        parser.error(str(error))

    torch.set_num_threads(1)  # the network is too small for more to help
    with tempfile.TemporaryDirectory() as directory, local_cluster():
        weights = train(directory, args.actors, args.shards, args.rounds, args.seed, args.device)
    print(f"greedy mean return: {evaluate(weights, 100, 2**31 + args.seed):.1f}")


if __name__ == "__main__":
    main()
