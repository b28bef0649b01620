"""The semantics in plain lists: slow, and simple enough to be right by inspection."""

import functools
import math
import operator
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np


def tree_map(function, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(function, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(tree_map(function, *children) for children in zip(*trees, strict=True))
    return function(*trees)


def stacked(trees):
    return tree_map(lambda *leaves: np.stack(leaves), *trees)


def zeros_like(tree):
    return tree_map(np.zeros_like, tree)


def put(tree, path, value):
    """A copy that has `value` at `path`. The branches that it lacks are dicts."""
    if not path:
        return value
    if isinstance(tree, tuple):
        return tuple(put(x, path[1:], value) if i == path[0] else x for i, x in enumerate(tree))
    return tree | {path[0]: put(tree.get(path[0], {}), path[1:], value)}


def equal(one, other):
    verdicts = []
    tree_map(lambda a, b: verdicts.append(np.array_equal(a, b, equal_nan=True)), one, other)
    return all(verdicts)


@dataclass(eq=False)
class Episode:
    stream: int
    steps: list = field(default_factory=list)
    priorities: list = field(default_factory=list)
    finished: bool = False
    lost: int = 0  # how many of its rows were overwritten. It has one more than it has steps
    dropped: bool = False
    last_life: "Episode | None" = None  # the one before, if the environment kept its stack

    def holds(self, t):
        return t >= self.lost and not self.dropped

    def stored(self):
        return [t for t in range(len(self.steps)) if self.holds(t)]


class Model:
    """A start is a pair: an episode, and a step's index in it. Plain steps have no `shifted`."""

    def __init__(self, capacity, streams=1, shifted=("state",)):
        self.rows = float("inf") if capacity is None else -(-capacity // streams) + 1
        self.streams = [[] for _ in range(streams)]  # with the episodes that have gone
        self.joining = [False] * streams
        self.shifted = shifted
        self.cuts = self.finished = self.pushed = 0
        self.largest = 1.0

    @property
    def full(self):
        return any(episodes and episodes[0].lost for episodes in self.streams)

    def push(self, stream, step, priority=None):
        episodes = self.streams[stream]
        if episodes and not episodes[-1].finished:
            before = episodes[-1].steps[-1]
            if not all(equal(step[name], before["next_" + name]) for name in self.shifted):
                self.cuts += 1
                self.end_episode(stream)
        if not episodes or episodes[-1].finished:
            episodes.append(
                Episode(stream, last_life=episodes[-1] if self.joining[stream] else None)
            )
            self.joining[stream] = False
        self.largest = max(self.largest, abs(priority or 0))
        episodes[-1].steps.append(step)
        episodes[-1].priorities.append(self.largest if priority is None else priority)
        self.pushed += 1
        if step["terminated"] or step["truncated"]:
            self.end_episode(stream)

        while sum(len(episode.steps) + 1 - episode.lost for episode in episodes) > self.rows:
            next(episode for episode in episodes if episode.lost <= len(episode.steps)).lost += 1

    def end_episode(self, stream):
        self.joining[stream] = False
        for episode in self.streams[stream][-1:]:
            self.finished += not episode.finished
            episode.finished = True

    def join_stacks(self, stream):
        """Plain steps lack an episode's last frame, so their stacks cannot go back through it."""
        for episode in self.streams[stream][-1:]:
            self.joining[stream] = episode.finished and bool(self.shifted)

    def emptiest(self):
        """A stream that overwrites has no room, whatever it holds. Those take turns by rows."""

        def fill(stream):
            rows = sum(len(episode.steps) + 1 for episode in self.streams[stream])
            steps = sum(len(episode.stored()) for episode in self.streams[stream])
            return (True, rows) if rows >= self.rows else (False, steps)

        return min(range(len(self.streams)), key=fill)

    def add_episode(self, stream, steps, terminated, has_final, priority):
        steps = [dict(step) for step in steps]
        if self.shifted and not has_final:
            steps[-1] |= {"next_" + name: steps[-1][name] for name in self.shifted}
            steps = steps if terminated else steps[:-1]
        self.end_episode(stream)
        for step in steps[-1:]:
            step["terminated" if terminated else "truncated"] = np.True_
        for step in steps:
            self.push(stream, step, priority)

    def drop(self, starts):
        episodes = {episode for episode, t in starts if episode.holds(t)}
        count = sum(len(episode.stored()) for episode in episodes)
        for episode in episodes:
            episode.dropped = episode.finished = True
        return count

    def extend_from(self, other, episodes):
        """Into a new model. `episodes` are some of the other's, oldest first."""
        same = len(self.streams) == len(other.streams)
        unused = {"next_" + name for name in other.shifted if name not in self.shifted}
        for episode in episodes:
            stream = episode.stream if same else self.emptiest()
            if same and episode.last_life in episodes:
                self.join_stacks(stream)
            for t in episode.stored():
                step = {k: x for k, x in episode.steps[t].items() if k not in unused}
                self.push(stream, step, episode.priorities[t])
            if episode.finished or not same:
                self.end_episode(stream)
        self.largest = max(1.0, other.largest) if episodes else 1.0

    def clear(self):
        for stream, episodes in enumerate(self.streams):
            for episode in episodes:
                episode.lost = len(episode.steps) + 1
            episodes.clear()
            self.joining[stream] = False

    def update(self, starts, name, values):
        for (episode, t), value in zip(starts, values, strict=True):
            if episode.holds(t):
                episode.steps[t] = episode.steps[t] | {name: value}

    def update_priorities(self, starts, priorities):
        for (episode, t), priority in dict(zip(starts, priorities, strict=True)).items():
            if episode.holds(t):
                episode.priorities[t] = priority
                self.largest = max(self.largest, abs(priority))

    def episodes(self):
        return [episode for episodes in self.streams for episode in episodes if episode.stored()]

    def starts(self, stack=None, newest=None):
        found = []
        for episodes in self.streams:
            stored = [(episode, t) for episode in episodes for t in episode.stored()]
            found += stored[-math.ceil(newest / len(self.streams)) :] if newest else stored
        return [start for start in found if has_stack(*start, stack)]

    def episode_starts(self, partial, stack=None):
        firsts = {}
        for episode, t in self.starts(stack):
            if partial or (episode.finished and not episode.lost and t == 0):
                firsts.setdefault(episode, (episode, t))
        return list(firsts.values())


def frames_to(episode, t, stack):
    """The rows of up to `stack` frames, of which the newest is the state before step `t`."""
    rows, before = [(episode, i) for i in range(max(t + 1 - stack, 0), t + 1)], episode.last_life
    if len(rows) < stack and before and not before.dropped:
        return frames_to(before, len(before.steps), stack - len(rows)) + rows
    return rows


def has_stack(episode, t, stack):
    return all(e.holds(i) for e, i in frames_to(episode, t, stack or 1))


def single(episode, t, stack=None, padding="repeat"):
    step = dict(episode.steps[t])
    for later, name in enumerate(["state", "next_state"] if stack else []):
        if name in step:
            frames = [
                e.steps[i]["state"] if i < len(e.steps) else e.steps[-1]["next_state"]
                for e, i in frames_to(episode, t + later, stack)
            ]
            pad = frames[0] if padding == "repeat" else zeros_like(frames[0])
            step[name] = stacked([pad] * (stack - len(frames)) + frames)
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
    if ends == "cross":  # up to a gap, of which nothing is known once its last row is overwritten
        runs = groupby(
            model.streams[episode.stream], lambda e: e.dropped and e.lost <= len(e.steps)
        )
        [episodes] = [run for run in (list(run) for _, run in runs) if episode in run]
    line = [(e, i) for e in episodes for i in range(len(e.steps))]
    at = line.index((episode, t))
    if ends != "pad" and at + n > len(line):
        return None
    places = [line[i] if 0 <= i < len(line) else None for i in range(at - burn_in, at + n)]
    return places if all(has_stack(*place, stack) for place in filter(None, places)) else None


def has_offsets(episode, t, offsets, margin):
    reaches_lost = episode.lost and t + min(np.min(x) for x in offsets.values()) < episode.lost
    return episode.lost + margin[0] <= t < len(episode.steps) - margin[1] and not reaches_lost


def at_offsets(episode, t, offsets, padding, names):
    """`names` come from the start, unless `offsets` has them."""
    sample = {name: episode.steps[t][name] for name in names}
    for name, distances in offsets.items():
        path, values, valid = (name,) if isinstance(name, str) else name, [], []
        for wanted in t + np.atleast_1d(distances):
            nearest = min(max(wanted, episode.lost), len(episode.steps) - 1)
            value = functools.reduce(operator.getitem, path, episode.steps[nearest])
            values.append(value if nearest == wanted or padding == "repeat" else zeros_like(value))
            valid.append(np.bool_(nearest == wanted))
        for where, parts in (path, values), (("valid", *path), valid):
            sample = put(sample, where, stacked(parts) if np.ndim(distances) else parts[0])
    return sample
