"""Traces on a device with 4,096 environments, beside a buffer like FastTD3's and TorchRL's."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

import trajectories as tj
from trajectories._util import devices
from trajectories.traces.storage.device import Resident

from . import tables
from .contenders.on_device import GAMMA, LikeFastTD3, N, Ours, Step, TorchRL
from .pairs.endings import ACTION, ENVS, STATE, all_end
from .timing import Run, environment, repeated

BATCH, ROWS, EPISODE = 32_768, 128, 64


def steps(device: Any, state: int = STATE, action: int = ACTION) -> Iterator[Step]:
    """A state's first number and the reward count its episode's steps. Episodes end by turns."""
    states = torch.rand((EPISODE, ENVS, state), device=device)
    times = (torch.arange(EPISODE)[:, None] + torch.arange(ENVS)).to(device) % EPISODE
    states[..., 0] = times
    later = states.roll(-1, 0)
    later[..., 0] = times + 1
    shared = {"action": torch.rand((ENVS, action), device=device), "terminated": times[0] < 0}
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
    for name, kind in {"ours": Ours, "like FastTD3's": LikeFastTD3, "TorchRL": TorchRL}.items():
        try:
            buffer = filled(kind(ENVS, ROWS, BATCH, device), source := steps(device))
        except ImportError as error:
            print(f"{name} is absent: {error}", file=sys.stderr)
            continue
        nbytes[name] = buffer.nbytes
        runs[name] = finished(lambda x=buffer, y=source: (x.push(next(y)), x.sample()), device)  # type: ignore[misc]
    timings, rows = repeated(runs, seconds=0.1), []
    for name in runs:
        rows.append([name, tables.microseconds(timings.time(name)), f"{nbytes[name] / 1e6:,.0f}"])
        lead, share = timings.ratio(name, "ours"), 100 * nbytes["ours"] / nbytes[name]
        rows[-1] += (
            [tables.ABSENT] * 2
            if name == "ours"
            else [
                f"{tables.times(lead)}, {tables.verdict(lead, least=2)}",
                f"{share:.0f}%, {tables.verdict(share, most=60, unit='%')}",
            ]
        )
    print(tables.markdown(["a push and a batch", "µs", "MB", "our lead", "our memory"], rows), "\n")


def on_the_host(device: Any) -> None:
    """On the CPU the indexed reads would run on the host's clock too, so they are left out."""
    ours = filled(Ours(ENVS, ROWS, BATCH, device), steps(device))
    small = filled(Ours(ENVS, ROWS, BATCH, None), steps("cpu", 1, 1))
    with mock.patch.object(devices, "upload", wraps=devices.upload) as upload:
        ours.sample()
    sent = sum(x.nbytes for call in upload.call_args_list for x in call.args[0]) / BATCH
    print(f"bytes a sample that go up: {sent:.0f}, {tables.verdict(sent, most=63, unit='')}")
    without_reads = mock.patch.object(Resident, "take", lambda _, places, empty: places)
    with without_reads if device.type == "cpu" else contextlib.nullcontext():
        timings = repeated({"ours": ours.sample, "small": small.sample})
    ratio = timings.ratio("ours", "small")
    print(
        f"the host's part of a batch: {timings.time('ours'):,.0f} µs, {tables.times(ratio)} a "
        f"batch from host traces of one float a step, {tables.verdict(ratio, most=1.5)}"
    )


def recording(device: Any) -> None:
    pair = (finished(run, device) for run in all_end(tensors=True, device=device))
    timings = repeated(dict(zip(("all", "none"), pair, strict=True)))
    ratio = timings.ratio("all", "none")
    print(
        f"Record's step when every environment ends: {timings.time('all'):,.0f} µs, "
        f"{tables.times(ratio)} that when none does, {tables.verdict(ratio, most=2)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    device = devices.find_device(parser.parse_args().device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{name}, {torch.get_num_threads()} torch threads, {environment('torch', 'torchrl')}\n")
    against_others(device)
    on_the_host(device)
    recording(device)


if __name__ == "__main__":
    main()
