"""Behaviour cloning on a LeRobot dataset: `python -m trajectories.examples.cloning FOLDER`."""

from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

SIZE = (48, 48)  # of every camera
HISTORY = (-1, 0)  # the observations that the policy sees
VALIDATION = 0.2  # the share of the episodes that is held out
LEARNING_RATE = 2e-3
BATCH_SIZE = 64


class Policy(nn.Module):
    """From the last observations to the next actions, all normalized: [B, chunk, actions]."""

    def __init__(self, cameras: list[str], vectors: list[str], batch: tj.Batch) -> None:
        """`batch` gives the shapes."""
        super().__init__()
        self.cameras, self.vectors, self.shape = cameras, vectors, batch.action.shape[1:]
        self.eyes = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(len(HISTORY) * batch.state[name].shape[2], 16, 4, stride=4),
                nn.ReLU(),
                nn.Conv2d(16, 16, 3, stride=2),
                nn.ReLU(),
                nn.Flatten(),
                nn.LazyLinear(16),
            )
            for name in cameras
        )
        self.head = nn.Sequential(nn.LazyLinear(256), nn.ReLU(), nn.Linear(256, self.shape.numel()))

    def forward(self, state: dict[str, torch.Tensor]) -> torch.Tensor:
        pictures = (state[name].flatten(1, 2) / 255 - 0.5 for name in self.cameras)
        features = [eye(x) for eye, x in zip(self.eyes, pictures, strict=True)]
        for name in self.vectors:  # where it is, and how it moves, which is far smaller
            features += [state[name][:, -1:].flatten(1), 5 * state[name].diff(dim=1).flatten(1)]
        return self.head(torch.cat(features, 1)).unflatten(1, self.shape)


def errors(actions: torch.Tensor, batch: tj.Batch) -> torch.Tensor:
    """The absolute error of each action that lies inside its episode."""
    return (actions - batch.action).abs()[batch.valid["action"]]


def split(traces: tj.CircularTraces, seed: int) -> list[tj.CircularTraces]:
    """By episodes, since neighbouring steps are nearly the same."""
    episodes = traces.episodes()
    if len(episodes.key) < 2:
        raise ValueError("the dataset needs two episodes, so that one can be held out.")
    order = np.random.default_rng(seed).permutation(len(episodes.key))
    parts = []
    for chosen in np.split(order, [max(round(VALIDATION * len(order)), 1)]):
        rows = sum(episodes.steps[chosen] + 1)  # with `compressed`, pictures stay in their videos
        parts.append(tj.CircularTraces(rows, compressed=traces.compressed, transitions=False))
        parts[-1].extend_from(traces, episodes=episodes.key[chosen])
    return parts


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", help="a LeRobot dataset")
    parser.add_argument(
        "--no-decode", action="store_true", help="leave the pictures in their videos, at any size"
    )
    parser.add_argument("--epochs", type=int, default=20, help="passes over the training steps")
    parser.add_argument("--chunk", type=int, default=8, help="actions to predict at once")
    parser.add_argument("--seed", type=int, default=0, help="of the split and of the training")
    parser.add_argument("--device", default="auto", help="a torch device")
    parser.add_argument("--plot", default="cloning.png", help="where the curve goes")
    args = parser.parse_args()

    try:
        if min(args.epochs, args.chunk) < 1:
            raise ValueError("--epochs and --chunk must be positive.")
        to_device = tj.ToDevice(args.device, dtype="float32")
        demos = load_dataset(args.folder, size=SIZE, decode=not args.no_decode)
        held_out, traces = split(demos, args.seed)
        del demos
        schema: Any = traces.schema
        states = schema.get("state", {})
        cameras = [name for name, x in states.items() if len(x.shape) == 3 and x.dtype == "uint8"]
        vectors = [name for name, x in states.items() if len(x.shape) < 3 and x.dtype.kind == "f"]
        if "action" not in schema or not cameras + vectors:
            raise ValueError(f"the dataset needs actions and observations, but has {schema}.")
    except (ValueError, OSError, MemoryError) as error:
        parser.error(str(error))

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the network is too small for more to help
    offsets = {"state": HISTORY, "action": range(args.chunk)}
    sampler = tj.OffsetSampler(offsets=offsets, batch_size=BATCH_SIZE, names=(), seed=args.seed)
    # It learns its ranges from the training steps alone.
    names = ["action", *(("state", name) for name in vectors)]
    normalize = tj.Normalize(names, mode="range", restore=True)
    training = tj.Trajectory(traces, sampler, transform=tj.Compose(normalize, to_device))
    first = training.sample()
    policy = Policy(cameras, vectors, first).to(to_device.device)
    policy(first.state)  # which gives the lazy layers their shapes
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)

    def validate(predict: Any) -> float:
        """The mean error over the held-out steps, in the dataset's own units."""
        batches = sampler.epoch(held_out, shuffle=False)
        return torch.cat([errors(predict(x), to_device(x)) for x in batches]).mean().item()

    @torch.no_grad()
    def act(batch: tj.Batch) -> Any:
        return normalize.inverse(policy(to_device(normalize(batch)).state))

    curve = []
    for _ in tqdm(range(args.epochs), unit="epoch"):
        for batch in training.epoch():
            optimizer.zero_grad()
            errors(policy(batch.state), batch).mean().backward()
            optimizer.step()
        schedule.step()
        curve.append(validate(act))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="epoch", ylabel="mean absolute validation error")
    axes.plot(range(1, args.epochs + 1), curve, ".-", label="policy")
    print(f"validation error: {curve[-1]:.4g}")
    if "state" in vectors and states["state"].shape == schema["action"].shape:
        still = validate(lambda batch: to_device(batch).state["state"][:, -1:])
        axes.axhline(still, color="grey", linestyle="--", label="repeating the current position")
        print(f"repeating the current position: {still:.4g}")
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
