"""What is right for a history, in plain Python. States are numbers from 1, and 0 is padding."""

import itertools
import math
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

#: What each fault is, and the usual cure.
FAULTS = {
    "window": "the reward and next_state are not those of 1 to n steps of one episode. Stop a "
    "window at either flag and at the newest step, and keep each episode's last next_state.",
    "termination": "it bootstraps from a terminal state. The discount must be 0 if the window's "
    "last step is terminated, even if it is truncated too.",
    "truncation": "it doesn't bootstrap at a time limit. A truncated step ends the window, but "
    "only a terminated one makes the discount 0.",
    "discount": "the discount is not gamma to the power of the steps that the reward sums. Count "
    "those steps, since a window may be shorter than n.",
    "stack": "a stack's frames are not those of its episode, oldest first. Before an episode's "
    "first frame, pad with that frame or with zeros.",
    "lost": "a stored step of a terminated episode is never drawn, though later steps are. The "
    "last steps of an episode start windows too, which are shorter.",
}

Frames = tuple[float, ...]


class Sample(NamedTuple):
    state: Frames
    reward: float
    next_state: Frames
    discount: float


class Chain(NamedTuple):
    """An episode's states, with its last next_state. A step's reward is its state."""

    states: range
    terminated: bool
    truncated: bool

    def steps(self) -> list[tuple[int, bool, bool]]:
        """The state and the two flags of each."""
        *earlier, last = self.states[:-1]
        return [(x, False, False) for x in earlier] + [(last, self.terminated, self.truncated)]


class History:
    """With `roomy`, the capacity is so large that no buffer has overwritten anything."""

    def __init__(
        self, streams: list[list[Chain]], n: int, gamma: float, stack: int, roomy: bool
    ) -> None:
        self.streams, self.n, self.gamma, self.stack, self.roomy = streams, n, gamma, stack, roomy
        self.chains = {state: x for x in itertools.chain(*streams) for state in x.states}

    def frames(self, state: int) -> Frames:
        first = self.chains[state].states[0]
        return tuple(max(state - back, first) for back in reversed(range(self.stack)))

    def is_stack(self, frames: Frames) -> bool:
        """Padding may also stand for frames that can have been overwritten."""
        if frames[-1] not in self.chains:
            return False
        real = sorted(set(self.frames(int(frames[-1]))))
        suffixes = [real] if self.roomy else [real[i:] for i in range(len(real))]
        return any(
            list(frames) == [padding] * (self.stack - len(kept)) + kept
            for kept in suffixes
            for padding in (0, kept[0])
        )

    def right(self, start: float) -> list[Sample]:
        """Each window from this state, shortest first. An episode's last state starts none."""
        if start not in self.chains:
            return []
        first, reward, samples = int(start), 0.0, []
        chain = self.chains[first]
        for length in range(1, min(self.n, chain.states[-1] - first) + 1):
            reward += self.gamma ** (length - 1) * (first + length - 1)
            terminal = chain.terminated and first + length == chain.states[-1]
            discount = 0.0 if terminal else self.gamma**length
            samples.append(
                Sample(self.frames(first), reward, self.frames(first + length), discount)
            )
        return samples

    def faults(self, sample: Sample) -> Iterator[str]:
        if not self.is_stack(sample.state):
            yield "stack"
        if sample.state[-1] in self.chains:
            windows = [x for x in self.right(sample.state[-1]) if close(x.reward, sample.reward)]
            # With a small gamma, several windows have nearly one reward.
            found = [list(self.differences(sample, window)) for window in windows]
            yield from min(found, key=len, default=["window"])

    def differences(self, sample: Sample, right: Sample) -> Iterator[str]:
        """The faults of a sample whose reward is that of the window `right`."""
        last, came = right.next_state[-1], sample.next_state
        chain = self.chains[int(last)]
        if sample.discount and right.discount:
            if not self.is_stack(came):
                yield "stack" if last in came else "window"
            elif came[-1] != last:
                yield "window"
        if not close(sample.discount, right.discount):
            if last == chain.states[-1] and chain.terminated:
                yield "termination"
            elif last == chain.states[-1] and chain.truncated and not sample.discount:
                yield "truncation"
            else:
                yield "discount"

    def undrawn(self, drawn: set[float]) -> list[int]:
        """A buffer may hold back its newest steps, so only those before a drawn one count."""
        missing = []
        for chains in self.streams:
            newest = max((x for chain in chains for x in chain.states if x in drawn), default=0)
            starts = [x for chain in chains if chain.terminated for x in chain.states[:-1]]
            missing += [x for x in starts if x < newest and x not in drawn]
        return missing

    def enough_draws(self) -> int:
        """So many miss a step once in e²⁰ times, even if a sampler first picks an episode."""
        chains = list(itertools.chain(*self.streams))
        return 20 * len(chains) * max(len(chain.states) - 1 for chain in chains)

    def drawing(self, capacity: int) -> str:
        lines = [f"The smallest history that shows it, with capacity={capacity}:"]
        for index, chains in enumerate(self.streams):
            episodes = []
            for states, terminated, truncated in chains:
                flags = {"terminated": terminated, "truncated": truncated}
                end = " and ".join(name for name in flags if flags[name]) or "still open"
                episodes.append(f"{' -> '.join(map(str, states))} {end}")
            lines.append(f"  stream {index}:  {'  |  '.join(episodes)}")
        lines.append("Each state is filled with its number, which is also the reward of its step.")
        return "\n".join(lines)

    def report(self, fault: str, start: float, came: Sample | None) -> str:
        rows = [textwrap.fill(f'fault "{fault}": {FAULTS[fault]}', 84), ""]
        rows.append(f"  came:   {describe(came) if came else f'no sample from state {start}'}")
        rows += [f"  right:  {describe(sample)}" for sample in self.right(start)]
        if not self.right(start):
            rows.append(f"  right:  no sample, since no step starts from {start:g}")
        return "\n".join(rows)


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-30)


def describe(sample: Sample) -> str:
    state, after = (" ".join(f"{x:g}" for x in each) for each in (sample.state, sample.next_state))
    reward, discount = sample.reward, sample.discount
    return f"state {state}, reward {reward:g}, next_state {after}, discount {discount:g}"
