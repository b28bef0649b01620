"""Draws the manual's pictures with `tj.plot`: `python docs/pictures.py [folder]`."""

import io
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import trajectories as tj


def play(traces, states, end=None):
    """One episode through `states`."""
    states = np.array(states)
    flags = {end: states[1:] == states[-1]} if end else {}
    traces.extend(state=states[:-1], reward=states[:-1], next_state=states[1:], **flags)
    return traces


def ring():
    traces = tj.CircularTraces(16)
    play(traces, range(10, 16), "terminated")
    play(traces, range(20, 24), "truncated")
    play(traces, range(30, 33)).end_episode()
    play(traces, range(40, 44))
    figure = Figure(figsize=(8, 1.45), layout="constrained")
    ax = figure.subplots()
    tj.plot(traces, labels=True, ax=ax)
    ax.set(title=f"CircularTraces(16): 17 rows, {len(traces)} steps", yticks=[], ylabel="")
    return figure


def windows(samplers):
    """Everything that each sampler can draw from a finished episode and an open one."""
    traces = play(play(tj.CircularTraces(99), range(10, 16), "terminated"), range(20, 24))
    figure = Figure(figsize=(8, 1.15 * len(samplers)), layout="constrained")
    axes, legend = figure.subplots(len(samplers), squeeze=False)[:, 0], {}
    for ax, (title, sampler) in zip(axes, samplers.items(), strict=True):
        batch = sampler.gather(traces, sampler.eligible(traces))
        tj.plot(traces, batch, labels=True, stack=sampler.stack, ax=ax)
        legend |= dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
        ax.get_legend().remove()
        ax.set_title("")
        ax.set_title(title, loc="left", size=10, family="monospace", pad=2)
        ax.set_axis_off()
    limits = [x for ax in axes for x in ax.get_xlim()]
    for ax in axes:
        ax.set_xlim(min(limits), max(limits))
    figure.legend(legend.values(), legend, loc="outside right upper", frameon=False)
    return figure


def pictures():
    one = {"batch_size": 1}
    return {
        "ring": ring(),
        "windows": windows(
            {
                "BatchSampler": tj.BatchSampler(**one),
                "NStepBatchSampler or MultiStepSampler, n=3": tj.MultiStepSampler(n=3, **one),
                "EpisodesSampler": tj.EpisodesSampler(),
            }
        ),
        "sequences": windows(
            {
                f'n=3, burn_in=1, ends="{ends}"': tj.SequenceSampler(
                    n=3, burn_in=1, ends=ends, **one
                )
                for ends in ("inside", "pad", "cross")
            }
        ),
        "stacks": windows({"BatchSampler, stack=3": tj.BatchSampler(stack=3, **one)}),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for name, figure in pictures().items():
        figure.savefig(file := io.BytesIO(), dpi=100)
        small = Image.open(file).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE)
        small.save(folder / f"{name}.png", optimize=True)
