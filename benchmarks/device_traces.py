"""Traces on a device with 4,096 environments, beside a buffer like FastTD3's and TorchRL's."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import trajectories as tj

from . import tables
from .contenders.on_device import GAMMA, LikeFastTD3, N, Ours, Step, TorchRL
from .timing import OURS, Run, environment, repeated

ENVS, STATE, ACTION = 4096, 96, 24
BATCH, ROWS, EPISODE = 32_768, 128, 64
BUFFERS = {OURS: Ours, "a buffer written as FastTD3's is": LikeFastTD3, "TorchRL": TorchRL}


def steps(device: Any) -> Iterator[Step]:
    """A state's first number and the reward count its episode's steps. Episodes end by turns."""
    states = torch.rand((EPISODE, ENVS, STATE), device=device)
    times = (torch.arange(EPISODE)[:, None] + torch.arange(ENVS)).to(device) % EPISODE
    states[..., 0] = times
    later = states.roll(-1, 0)
    later[..., 0] = times + 1
    shared = {"action": torch.rand((ENVS, ACTION), device=device), "terminated": times[0] < 0}
    return itertools.cycle(
        shared | {"state": x, "next_state": y, "reward": t.float(), "truncated": t == EPISODE - 1}
        for x, y, t in zip(states, later, times, strict=True)
    )


def filled(buffer: Any, source: Iterator[Step]) -> Any:
    for step in itertools.islice(source, ROWS + N):
        buffer.push(step)
    state, reward, after = tj.to_numpy(buffer.sample())
    time, length = state[:, 0], after[:, 0] - state[:, 0]
    assert (len(time), length.min(), length.max()) == (BATCH, 1, N), "wrong windows"
    assert np.allclose(reward, sum(GAMMA**i * (time + i) * (i < length) for i in range(N)))
    return buffer


def finished(run: Run, device: Any) -> Run:
    """With the device's own time."""
    return run if device.type == "cpu" else lambda: (run(), torch.accelerator.synchronize(device))


def against_others(device: Any) -> None:
    runs, nbytes = {}, {}
    for name, kind in BUFFERS.items():
        try:
            buffer = filled(kind(ENVS, ROWS, BATCH, device), source := steps(device))
        except ImportError as error:
            print(f"{name} is absent: {error}", file=sys.stderr)
            continue
        nbytes[name] = buffer.nbytes
        runs[name] = finished(lambda x=buffer, y=source: (x.push(next(y)), x.sample()), device)
    timings, rows = repeated(runs, rounds=5, seconds=0.1), []
    for name in runs:
        lead = tables.ABSENT if name == OURS else tables.times(timings.ratio(name, OURS))
        rows.append([name, f"{timings.time(name) / 1e3:.1f}", f"{nbytes[name] / 1e6:,.0f}", lead])
    print(tables.markdown(["a push and a batch", "ms", "MB", "our lead"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = tj.ToDevice(parser.parse_args().device).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {torch.get_num_threads()} torch threads, {environment('torch', 'torchrl')}\n")
    against_others(device)


if __name__ == "__main__":
    main()
