"""The semantics in plain lists: slow, and simple enough to be right by inspection."""

from dataclasses import dataclass, field

import numpy as np


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(tree_map(function, *children) for children in zip(*trees, strict=True))
    return function(*trees)


def stacked(trees):
    return tree_map(lambda *leaves: np.stack(leaves), *trees)


def equal(one, other):
    verdicts = []
    tree_map(lambda a, b: verdicts.append(np.array_equal(a, b, equal_nan=True)), one, other)
    return all(verdicts)


@dataclass
class Episode:
    steps: list = field(default_factory=list)
    priorities: list = field(default_factory=list)
    finished: bool = False
    lost: int = 0  # how many of its first steps were overwritten


class Model:
    """A start is a pair: an episode, and a step's index in it."""

    def __init__(self, capacity, streams=1, shifted=("state",)):
        self.rows = float("inf") if capacity is None else -(-capacity // streams) + 1
        self.streams = [[] for _ in range(streams)]
        self.history = [[] for _ in range(streams)]  # with the episodes that were overwritten
        self.shifted = shifted
        self.cuts = self.finished = self.pushed = 0
        self.full = False
        self.largest = 1.0

    def push(self, stream, step, priority=None):
        episodes = self.streams[stream]
        if episodes and not episodes[-1].finished:
            before = episodes[-1].steps[-1]
            if not all(equal(step[name], before["next_" + name]) for name in self.shifted):
                self.cuts += 1
                self.end_episode(stream)
        if not episodes or episodes[-1].finished:
            episodes.append(Episode())
            self.history[stream].append(episodes[-1])
        self.largest = max(self.largest, abs(priority or 0))
        episodes[-1].steps.append(step)
        episodes[-1].priorities.append(self.largest if priority is None else priority)
        self.pushed += 1
        if step["terminated"] or step["truncated"]:
            self.end_episode(stream)

        while sum(len(episode.steps) + 1 - episode.lost for episode in episodes) > self.rows:
            self.full = True
            episodes[0].lost += 1
            if episodes[0].lost > len(episodes[0].steps):
                del episodes[0]

    def end_episode(self, stream):
        for episode in self.streams[stream][-1:]:
            self.finished += not episode.finished
            episode.finished = True

    def clear(self):
        for episodes in self.streams:
            for episode in episodes:
                episode.lost = len(episode.steps)
            episodes.clear()
        self.history = [[] for _ in self.streams]
        self.full = False

    def update(self, starts, name, values):
        for (episode, t), value in zip(starts, values, strict=True):
            if t >= episode.lost:
                episode.steps[t] = episode.steps[t] | {name: value}

    def update_priorities(self, starts, priorities):
        last = {(id(e), t): (e, t, p) for (e, t), p in zip(starts, priorities, strict=True)}
        for episode, t, priority in last.values():
            if t >= episode.lost:
                episode.priorities[t] = priority
                self.largest = max(self.largest, abs(priority))

    def starts(self, stack=None):
        return [
            (episode, t)
            for episodes in self.streams
            for episode in episodes
            for t in range(len(episode.steps))
            if max(t - (stack or 1) + 1, 0) >= episode.lost
        ]

    def episode_starts(self, partial, stack=None):
        firsts = {}
        for episode, t in self.starts(stack):
            if partial or (episode.finished and not episode.lost):
                firsts.setdefault(id(episode), (episode, t))
        return list(firsts.values())


def single(episode, t, stack=None, padding="repeat"):
    step = dict(episode.steps[t])
    if stack is not None:
        frames = [s["state"] for s in episode.steps] + [episode.steps[-1]["next_state"]]
        pad = frames[0] if padding == "repeat" else tree_map(np.zeros_like, frames[0])
        frames = [pad] * (stack - 1) + frames
        step["state"] = stacked(frames[t : t + stack])
        step["next_state"] = stacked(frames[t + 1 : t + 1 + stack])
    return step


def window(episode, t, n, **stacking):
    return [single(episode, i, **stacking) for i in range(t, min(t + n, len(episode.steps)))]


def fold(steps, gamma):
    first, last = steps[0], steps[-1]
    late = [name for name in last if name.startswith("next_")] + ["terminated", "truncated"]
    reward = sum(gamma**i * np.float64(step["reward"]) for i, step in enumerate(steps))
    return (
        first
        | {name: last[name] for name in late}
        | {
            "reward": np.float32(reward),
            "steps": np.int64(len(steps)),
            "discount": np.float32(0 if last["terminated"] else gamma ** len(steps)),
        }
    )


def sequence(model, episode, t, n, burn_in, ends, stack):
    """The start in each place, None where there is no step; or None if this one is not eligible."""
    episodes = [episode]
    if ends == "cross":
        [episodes] = [x for x in model.history if any(e is episode for e in x)]
    line = [(e, i) for e in episodes for i in range(len(e.steps))]
    [at] = [place for place, (e, i) in enumerate(line) if e is episode and i == t]
    if ends != "pad" and at + n > len(line):
        return None
    places = [line[i] if 0 <= i < len(line) else None for i in range(at - burn_in, at + n)]
    whole = all(max(i - (stack or 1) + 1, 0) >= e.lost for e, i in filter(None, places))
    return places if whole else None
