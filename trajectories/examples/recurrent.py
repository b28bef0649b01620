"""Recurrent Q-learning in a maze that needs memory: `python -m trajectories.examples.recurrent`.

As in R2D2 (Kapturowski et al., 2019), every step is stored with the memory that the agent had
then. A sampled sequence starts from that memory, and a burn-in brings it up to date.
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

CORRIDOR, JUNCTIONS = 6, 10  # steps from one sign to the next, and junctions in a maze
ENVS = 16  # played side by side
MEMORY = 32  # numbers in the recurrent state
BURN_IN, LENGTH = 3, 10  # steps of a sequence that only refresh the memory, and that are learned
GAMMA = 0.9
LEARNING_RATE = 3e-3
BATCH_SIZE = 32  # sequences
UPDATES_PER_STEP = 1 / 16
WARM_UP = 500  # steps before the first update
TARGET_EVERY = 25  # updates
EPSILON = 0.1

Flags = NDArray[np.bool_]
Floats = NDArray[np.float32]


class Mazes:
    """Many mazes at once. A sign at the start of each corridor says which way to turn at its end.

        sign . . . . junction sign . . . . junction …

    The correct turn earns 1 and the other ends the episode. Elsewhere, both actions walk on.
    """

    def __init__(self, envs: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.place, self.way = np.zeros((2, envs), int)

    def observe(self) -> Floats:
        """Whether a sign says left, whether one says right, and whether this is a junction."""
        sign, junction = self.place % CORRIDOR == 0, self.place % CORRIDOR == CORRIDOR - 1
        seen = [sign & (self.way == 0), sign & (self.way == 1), junction]
        return np.stack(seen, -1).astype(np.float32)

    def reset(self, which: Flags) -> Floats:
        self.place[which], self.way[which] = 0, self.rng.integers(2, size=which.sum())
        return self.observe()

    def step(self, actions: NDArray[np.int64]) -> dict[str, Any]:
        self.place += 1
        turned, correct = self.place % CORRIDOR == 0, actions == self.way
        ended = turned & ~correct | (self.place == CORRIDOR * JUNCTIONS)
        self.way[turned] = self.rng.integers(2, size=turned.sum())
        self.way[ended] = -1  # no sign follows an episode's end
        reward = (turned & correct).astype(np.float32)
        return {"next_state": self.observe(), "reward": reward, "terminated": ended}


class Network(nn.Module):
    """A GRU with a Q-value for each action."""

    def __init__(self, forgetful: bool) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(3, MEMORY), nn.Linear(MEMORY, 2)
        self.forgetful = forgetful

    def remember(self, state: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        return self.cell(state, torch.zeros_like(memory) if self.forgetful else memory)

    @torch.no_grad()
    def act(self, state: Floats, memory: Floats) -> tuple[Any, Any]:
        """The greedy actions, and the memory for the next step."""
        after = self.remember(*tj.to_torch((state, memory), device=self.head.weight.device))
        return tj.to_numpy(self.head(after).argmax(-1)), tj.to_numpy(after)

    def forward(self, batch: tj.Batch) -> torch.Tensor:
        """Q-values at each sequence's start and after each of its steps: [B, LENGTH + 1, 2]."""
        memory = batch.memory  # [B, MEMORY], as stored with the first valid step
        with torch.no_grad():
            for t in range(BURN_IN):  # places before an episode's first step are not valid
                refreshed = self.remember(batch.state[:, t], memory)
                memory = torch.where(batch.valid[:, t, None], refreshed, memory)
        memories = []
        for state in (batch.state[:, BURN_IN], *batch.next_state[:, BURN_IN:].unbind(1)):
            memory = self.remember(state, memory)
            memories.append(memory)
        return self.head(torch.stack(memories, 1))


def loss_of(batch: tj.Batch, q: Network, target: Network) -> torch.Tensor:
    """That of double DQN, over the steps after the burn-in."""
    action, reward, terminated, valid = (
        batch[name][:, BURN_IN:] for name in ("action", "reward", "terminated", "valid")
    )
    values = q(batch)
    with torch.no_grad():
        best = values[:, 1:].argmax(-1, keepdim=True)
        returns = reward + GAMMA * ~terminated * target(batch)[:, 1:].gather(2, best)[..., 0]
    value = values[:, :-1].gather(2, action[..., None])[..., 0]
    return nn.functional.mse_loss(value[valid], returns[valid])  # not on the padding


def train(q: Network, trajectory: tj.Trajectory, steps: int, rng: np.random.Generator) -> None:
    target = copy.deepcopy(q)
    optimizer = torch.optim.Adam(q.parameters(), LEARNING_RATE, fused=True)
    envs = Mazes(ENVS, rng)
    state, memory = envs.reset(np.ones(ENVS, bool)), np.zeros((ENVS, MEMORY), np.float32)
    for _ in tqdm(range(0, steps, ENVS), unit="step", unit_scale=ENVS, mininterval=0.5):
        greedy, next_memory = q.act(state, memory)
        action = np.where(rng.random(ENVS) < EPSILON, rng.integers(2, size=ENVS), greedy)
        outcome = envs.step(action)
        # The memory is from before the agent saw `state`.
        trajectory.push(state=state, memory=memory, action=action, **outcome)
        state = envs.reset(outcome["terminated"])
        memory = next_memory * ~outcome["terminated"][:, None]
        for batch in trajectory:
            optimizer.zero_grad()
            loss_of(batch, q, target).backward()
            optimizer.step()
            if trajectory.controller.sampled % TARGET_EVERY == 0:
                target.load_state_dict(q.state_dict())


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=16_000, help="of all mazes together")
    parser.add_argument("--no-memory", action="store_true", help="forget after every step")
    parser.add_argument("--seed", type=int, default=0, help="of every random stream")
    parser.add_argument("--device", default="auto", help="a torch device")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be positive, but got {args.steps}.")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    rng, to_device = np.random.default_rng(args.seed), tj.ToDevice(args.device)
    q = Network(args.no_memory).to(to_device.device)
    sampler = tj.SequenceSampler(
        n=LENGTH, burn_in=BURN_IN, ends="pad", once="memory", batch_size=BATCH_SIZE, seed=args.seed
    )
    controller = tj.InsertSampleRatioController(ratio=UPDATES_PER_STEP, threshold=WARM_UP)
    traces = tj.CircularTraces(50_000, num_envs=ENVS)
    train(q, tj.Trajectory(traces, sampler, controller, to_device), args.steps, rng)

    envs, playing, total = Mazes(1_000, rng), np.ones(1_000, bool), 0.0
    envs.reset(playing)
    memory = np.zeros((1_000, MEMORY), np.float32)
    while playing.any():
        action, memory = q.act(envs.observe(), memory)
        outcome = envs.step(action)
        total += (outcome["reward"] * playing).mean()
        playing &= ~outcome["terminated"]
    print(f"greedy mean return: {total:.2f}")


if __name__ == "__main__":
    main()
