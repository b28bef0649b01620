"""Times ToDevice against `.to(device)` per trace, and a training step with and without prefetch."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import trajectories as tj


def seconds(call: Callable[[], Any], device: torch.device, count: int) -> float:
    """One call's share of a run of `count`, the device's work included: the median of 5 runs."""
    runs = []
    for _ in range(6):
        begin = time.perf_counter()
        for _ in range(count):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        runs.append((time.perf_counter() - begin) / count)
    return statistics.median(runs[1:])


def filled(shape: tuple[int, ...], dtype: str) -> tj.CircularTraces:
    states = np.random.default_rng(0).integers(256, size=(2001, *shape), dtype="u1").astype(dtype)
    traces = tj.CircularTraces(2000)
    traces.extend(state=states[:-1], next_state=states[1:], action=[0] * 2000, reward=[1] * 2000)
    return traces


def per_trace(batch: tj.Batch, device: torch.device) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(x).to(device) for name, x in batch.items()}


def transfer(
    name: str, traces: tj.CircularTraces, sampler: tj.BatchSampler, device: torch.device, count: int
) -> None:
    """A batch that is there already, and then one that is sampled for a first stage."""
    batch, to_device = sampler.sample(traces), tj.ToDevice(device)
    pairs = {
        name: (lambda: to_device(batch), lambda: per_trace(batch, device)),
        f"{name}, with the sampling": (
            tj.Trajectory(traces, sampler, transform=to_device).sample,
            lambda: per_trace(sampler.sample(traces), device),
        ),
    }
    best = None
    if device.type == "cuda":
        nbytes = sum(x.nbytes for x in batch.values())
        pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
        best = seconds(lambda: pinned.to(device, non_blocking=True), device, count)
    for title, calls in pairs.items():
        ours, plain = (seconds(call, device, count) for call in calls)
        print(
            f"{title}: ToDevice {ours * 1e6:.1f} µs, per trace {plain * 1e6:.1f} µs "
            f"({plain / ours:.1f}×)" + (f", {best / ours:.0%} of pinned bandwidth" if best else "")
        )


def training(traces: tj.CircularTraces, device: torch.device, prefetch: int) -> float:
    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Flatten(), nn.Linear(6400, 1))
    optimizer = torch.optim.Adam(net.to(device).parameters())
    sampler = tj.BatchSampler(batch_size=32, stack=4, seed=0)
    stages = tj.ToDevice(device), tj.RandomShift(seed=0)  # on the CPU, shifting first is quicker
    transform = tj.Compose(*stages[:: -1 if device.type == "cpu" else 1], tj.ScaleImage())
    with tj.Trajectory(traces, sampler, transform=transform, prefetch=prefetch) as trajectory:
        trajectory.controller.inserted = 10**9
        batches = iter(trajectory)

        def step() -> None:
            batch = next(batches)
            with torch.no_grad():
                target = batch.reward + 0.99 * net(batch.next_state)[:, 0]
            optimizer.zero_grad()
            (net(batch.state)[:, 0] - target).square().mean().backward()
            optimizer.step()

        return seconds(step, device, 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = tj.ToDevice(parser.parse_args().device).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, torch {torch.__version__}, {torch.get_num_threads()} torch threads")
    vectors, frames = filled((17,), "float32"), filled((84, 84), "uint8")
    transfer("256 vectors", vectors, tj.BatchSampler(batch_size=256), device, 2000)
    transfer("256 stacks", frames, tj.BatchSampler(batch_size=256, stack=4), device, 50)
    for prefetch in (0, 2):
        step = training(frames, device, prefetch)
        print(f"training step, prefetch={prefetch}: {step * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
