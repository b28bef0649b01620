"""Ape-X on CartPole, with actor processes or on Ray: `python -m trajectories.examples.apex`."""

import contextlib
import copy
import multiprocessing
import tempfile
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.ray import ShardedReplay, local_cluster

ENV, SOLVED = "CartPole-v1", 495.0  # training stops once an evaluation averages this
SCHEMA = {"state": tj.Trace(4), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
GAMMA = 0.995
CAPACITY = 50_000
LEARNING_RATE = 1e-3  # falls to 0 over the run
BATCH_SIZE = 128
TARGET_EVERY = 50  # updates
ROUND_STEPS, ROUND_UPDATES = 250, 250  # an actor's steps and the learner's updates, side by side

Weights = list[Any]  # of the Q-network, as numpy arrays, which is all that an actor needs
Play = Callable[[Weights], Callable[[], Any]]  # begins the actors' round, and gives what awaits it


def q_values(weights: Weights, states: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return np.maximum(np.maximum(states @ w1.T + b1, 0) @ w2.T + b2, 0) @ w3.T + b3


class Actor:
    """Plays with an epsilon of its own, and gives each step its first priority."""

    def __init__(self, client: Any, epsilon: float, seed: int) -> None:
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


def serve(learner: Any, client: Any, epsilon: float, seed: int) -> None:
    """An actor process: it plays a round with each set of weights that the learner sends."""
    actor = Actor(client, epsilon, seed)
    with contextlib.suppress(EOFError, ConnectionError, tj.TrajectoryClosed):
        while True:
            actor.play(learner.recv())
            learner.send("played")


@contextlib.contextmanager
def on_processes(sampler: Any, actors: list[tuple[float, int]]) -> Iterator[tuple[Any, Play]]:
    """The learner keeps the steps, and each actor has a client for one of their streams."""

    def play(weights: Weights) -> Callable[[], Any]:
        for pipe in pipes:
            pipe.send(weights)
        return lambda: [pipe.recv() for pipe in pipes]

    traces = tj.CircularPrioritizedTraces(CAPACITY, SCHEMA, num_envs=len(actors))
    context, pipes = multiprocessing.get_context("spawn"), []
    with tj.Trajectory(traces, sampler) as trajectory, contextlib.ExitStack() as stack:
        for stream, actor in enumerate(actors):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, trajectory.client(stream), *actor)).start()
            pipes.append(stack.enter_context(ours))
            theirs.close()
        yield trajectory, play


@contextlib.contextmanager
def on_ray(
    sampler: Any, actors: list[tuple[float, int]], shards: int
) -> Iterator[tuple[Any, Play]]:
    """Shards keep the steps."""
    import ray  # only now: `local_cluster` has to be the first to import it

    class RayActor(Actor):
        def play(self, weights: Weights) -> None:
            super().play(weights)
            self.client.flush()  # now, since the learner's first round needs these steps

    def play(weights: Weights) -> Callable[[], Any]:
        playing = [player.play.remote(weights) for player in players]
        return lambda: ray.get(playing)

    traces = tj.CircularPrioritizedTraces(CAPACITY, SCHEMA, num_envs=-(-len(actors) // shards))
    with (
        tempfile.TemporaryDirectory() as directory,
        ShardedReplay(traces, sampler, shards=shards, directory=directory) as replay,
    ):
        remote: Any = ray.remote(num_cpus=0)(RayActor)  # so that they fit on any machine
        players = [remote.remote(replay.client(), *actor) for actor in actors]
        yield replay, play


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


def train(actors: int, shards: int | None, rounds: int, seed: int, device: str = "cpu") -> Weights:
    """With `shards`, it runs on the Ray cluster that this process is connected to."""
    torch.manual_seed(seed)
    to_device = tj.ToDevice(device)
    learner = Learner(to_device.device)
    sampler = tj.NStepBatchSampler(n=3, gamma=GAMMA, batch_size=BATCH_SIZE, seed=seed)
    each = [(x, seed * actors + i) for i, x in enumerate(np.geomspace(0.4, 0.05, actors))]
    place = on_processes(sampler, each) if shards is None else on_ray(sampler, each, shards)
    with place as (replay, play), tqdm(range(rounds), unit="round") as progress:
        play(learner.weights())()
        for done in progress:
            wait = play(learner.weights())
            learner.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / rounds)
            for _ in range(ROUND_UPDATES):
                batch = replay.sample()
                replay.update_priorities(batch.key, learner.learn(to_device(batch)))
            wait()
            score = evaluate(learner.weights(), 30, seed * rounds + done)
            progress.set_postfix(greedy=score)
            if score >= SOLVED:
                break
    return learner.weights()


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--actors", type=int, default=2, help="processes that play")
    parser.add_argument("--ray", action="store_true", help="run on a private Ray cluster")
    parser.add_argument("--shards", type=int, default=2, help="processes that store steps, on Ray")
    parser.add_argument("--rounds", type=int, default=60, help="the most rounds to train for")
    parser.add_argument("--seed", type=int, default=0, help="timing makes runs differ even so")
    parser.add_argument("--device", default="auto", help="the learner's torch device")
    args = parser.parse_args()
    for name, least in {"actors": 1, "shards": 1, "rounds": 1, "seed": 0}.items():
        if getattr(args, name) < least:
            parser.error(f"--{name} must be at least {least}, but got {getattr(args, name)}.")
    try:
        tj.ToDevice(args.device)  # before any process starts
    except ValueError as error:
        parser.error(str(error))

    torch.set_num_threads(1)  # the network is too small for more to help
    with local_cluster() if args.ray else contextlib.nullcontext():
        shards = args.shards if args.ray else None
        weights = train(args.actors, shards, args.rounds, args.seed, args.device)
    print(f"greedy mean return: {evaluate(weights, 100, 2**31 + args.seed):.1f}")


if __name__ == "__main__":
    main()
