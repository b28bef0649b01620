"""Anything a user can do to tiny traces, in any order, leaves what the list-based model has."""

import copy
import itertools
import tempfile
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import trajectories as tj
from trajectories.checkpoints import container
from trajectories.traces.circular import store_of, writer_of
from trajectories.traces.prioritized import traces_over
from trajectories.traces.saving import checkpoint

from . import model
from .helpers import assert_same, everything
from .model import stacked, tree_map, zeros_like

ALPHA, BETA, EPS, GAMMA = 0.5, 0.7, 0.01, 0.5
NS, STACKS, PADDINGS = (1, 2, 3, 4, 20), (None, 1, 2, 3, 5), ("repeat", "zero")

# What a step does to its episode. "jump" breaks the chain of states, "swerve" that of actions.
EVENTS = st.sampled_from(["go"] * 6 + ["terminated", "truncated", "both", "jump", "swerve"])
MOVES = st.lists(st.tuples(EVENTS, st.sampled_from([True, True, False])), min_size=3, max_size=3)
PRIORITIES = st.sampled_from([0.0, 0.25, 1.0, -3.0, 100.0])
AGES = st.lists(st.integers(0, 30), max_size=6)  # of keys, counted back from the last one seen
NEWEST = st.none() | st.integers(1, 14)
LAYOUTS = st.fixed_dictionaries(
    {
        "capacity": st.integers(1, 12) | st.sampled_from([None, 24, 40]),
        "num_envs": st.sampled_from([None, None, 1, 2, 3]),
        "transitions": st.sampled_from([True, True, True, False]),
        "compressed": st.sampled_from([[], ["state", "next_hint"]]),
        "directory": st.sampled_from([None, None, tempfile.gettempdir()]),
    }
)


def recipes(kind, **options):
    """A sampler's class and arguments."""
    options["padding"] = st.sampled_from(PADDINGS)
    if kind is not tj.OffsetSampler:
        options["stack"] = st.sampled_from(STACKS)
    if kind is not tj.EpisodesSampler:
        options["newest"] = NEWEST
    return st.tuples(st.just(kind), st.fixed_dictionaries(options))


PATHS = ["state", ("state", "frame"), ("state", "pair", 1), "action", "terminated"]
PATHS += ["next_state", ("next_state", "id"), "next_action"]
DISTANCES = st.integers(-3, 3) | st.lists(st.integers(-4, 5), min_size=1, max_size=3)
OFFSETS = recipes(
    tj.OffsetSampler,
    offsets=st.lists(st.tuples(st.sampled_from(PATHS), DISTANCES), min_size=1, max_size=3),
    margin=st.tuples(*[st.sampled_from([0, 0, 1, 2, 3])] * 2),
    names=st.sampled_from([None, None, ["reward"], ["state", "next_state"]]),
)
SEQUENCES = recipes(
    tj.SequenceSampler,
    n=st.sampled_from(NS),
    burn_in=st.integers(0, 4),
    ends=st.sampled_from(["cross", "cross", "inside", "pad"]),
    once=st.sampled_from([[], ["reward"], ["state", "next_state", "next_hint"]]),
)
OTHERS = st.one_of(
    recipes(tj.BatchSampler),
    recipes(tj.NStepBatchSampler, n=st.sampled_from(NS), gamma=st.just(GAMMA)),
    recipes(tj.MultiStepSampler, n=st.sampled_from(NS)),
    recipes(tj.EpisodesSampler, partial=st.booleans()),
)


def observation(number, structured):
    if not structured:
        return np.int64(number)
    return {
        "id": np.int64(number),
        "goal": np.int64(0),
        "frame": (np.arange(1100) * 7 + number * (np.arange(1100) < 99 * (number % 13)))
        .astype(np.uint8)
        .reshape(20, 55),
        "pair": (np.float32([number, np.nan, -number]), np.int16([number] * 7)),
    }


def as_is(value):
    return value


def as_float64(value):
    return np.asarray(value, np.float64)[()]


def strided(value):
    return np.stack([value, value], -1)[..., 1]


class Machine(RuleBasedStateMachine):
    """Beside samplers made for one check, a few last: they must keep up with every change."""

    device = saving = None

    @initialize(
        layout=LAYOUTS,
        structured=st.booleans(),
        sarsa=st.booleans(),
        prioritized=st.booleans(),
        spell=st.sampled_from([as_is, as_is, as_float64, strided]),
        lasting=st.tuples(OFFSETS, SEQUENCES, SEQUENCES, OTHERS),
    )
    def create(self, layout, structured, sarsa, prioritized, spell, lasting):
        self.structured, self.sarsa, self.prioritized = structured, sarsa, prioritized
        self.spell, self.recipes = spell, lasting
        self.numbers, self.turns = itertools.count(1), itertools.count()
        self.latest = [0] * 3
        self.take(*self.make_traces(**layout))

    def make_traces(self, capacity, num_envs, transitions, **options):
        shifted = ("state", "action")[: transitions * (1 + self.sarsa)]
        options |= {"shifted": shifted} if transitions else {"transitions": False}
        if self.prioritized:
            options |= {"alpha": ALPHA, "beta": BETA, "eps": EPS}
        kind = tj.CircularPrioritizedTraces if self.prioritized else tj.CircularTraces
        traces = kind(capacity, num_envs=num_envs, **options)
        return traces, model.Model(capacity, num_envs or 1, shifted)

    def take(self, traces, its_model):
        controller = tj.EpisodeSampleRatioController()
        self.trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), controller)
        self.model, self.count, its_model.finished = its_model, traces.num_envs or 1, 0
        self.seen = {}  # every key so far, with the start that it named
        self.lasting = [self.make_sampler(kind, **options) for kind, options in self.recipes]
        self.epochs = []

    def make_sampler(self, kind, **options):
        """With those of the options that these traces have the names for."""
        if kind is tj.NStepBatchSampler and not self.model.shifted:
            kind, options = tj.MultiStepSampler, {k: x for k, x in options.items() if k != "gamma"}
        for name in options.keys() & {"names", "once"}:
            options[name] = options[name] and [x for x in options[name] if x in self.names()]
        if kind is tj.OffsetSampler:
            by_trace = {}
            for name, distances in options["offsets"]:
                trace, *nested = [name] if isinstance(name, str) else name
                trace = trace if trace in self.names() else trace.removeprefix("next_")
                path = (trace, *nested) if nested and self.structured else trace
                by_trace[trace] = path, distances
            options["offsets"] = dict(by_trace.values())
        return kind(batch_size=7, seed=0, **options)

    def names(self, twins=True):
        plain = ["state", "action", "reward", "next_hint", "terminated", "truncated"]
        return plain + ["next_" + name for name in self.model.shifted if twins]

    def keys_aged(self, ages):
        return [list(self.seen)[-1 - age % len(self.seen)] for age in ages]

    def keys_of(self, starts):
        key_of = {start: key for key, start in self.seen.items()} | {None: -1}
        return np.array([key_of[start] for start in starts], np.int64)

    @property
    def traces(self):
        return self.trajectory.traces

    def make_step(self, stream, event, selected):
        previous, number = self.latest[stream], next(self.numbers)
        if selected:
            self.latest[stream] = number
        step = {
            "state": observation(-number if event == "jump" else previous, self.structured),
            "action": np.int32(-number if event == "swerve" else previous),
            "reward": np.float32(number),
            "next_hint": np.float64([number / 3, *[0] * 7]),  # not shifted, yet from a window's end
            "next_state": observation(number, self.structured),
            "terminated": np.bool_(event in ("terminated", "both")),
            "truncated": np.bool_(event in ("truncated", "both")),
            "next_action": np.int32(number),
        }
        return {name: step[name] for name in self.names()}

    def spelled(self, step):
        return tree_map(self.spell, step) if self.traces.schema else step

    def play(self, moves, use_where, priority):
        """Apply one push to the model, and return its arguments."""
        use_where = use_where and self.traces.num_envs is not None
        priority = priority if self.prioritized else None
        steps = []
        for stream, (event, selected) in enumerate(moves[: self.count]):
            step = self.make_step(stream, event, selected or not use_where)
            given = None if priority is None else priority * (stream + 1)
            if selected or not use_where:
                self.model.push(stream, step, given)
            step = step | ({"where": selected} if use_where else {})
            steps.append(step | ({} if given is None else {"priority": given}))
        return steps[0] if self.traces.num_envs is None else stacked(steps)

    @rule(moves=MOVES, use_where=st.booleans(), priority=st.none() | PRIORITIES)
    def push(self, moves, use_where, priority):
        self.write(self.trajectory.push, self.play(moves, use_where, priority))

    def write(self, method, steps):
        """Here episodes may begin where the last one ended, which looks like an autoreset."""
        with warnings.catch_warnings(action="ignore", category=tj.BoundaryWarning):
            try:
                method(**self.spelled(steps))
            except tj.SchemaError as error:
                if "autoreset" not in str(error) or "where" in steps:
                    raise
                method(**self.spelled(steps), where=np.ones_like(steps["terminated"]))

    @rule(
        times=st.lists(MOVES, min_size=1, max_size=14),
        use_where=st.booleans(),
        priority=st.none() | PRIORITIES,
    )
    def extend(self, times, use_where, priority):
        steps = stacked([self.play(moves, use_where, priority) for moves in times])
        self.write(self.trajectory.extend, steps)

    @rule(
        stream=st.integers(0, 2),
        events=st.lists(EVENTS, max_size=5),
        priority=st.none() | PRIORITIES,
        end=st.booleans(),
    )
    def write_one_stream(self, stream, events, priority, end):
        stream, priority = stream % self.count, priority if self.prioritized else None
        steps = [self.make_step(stream, event, True) for event in events]
        into = self.trajectory.stream(stream)
        with warnings.catch_warnings(action="ignore", category=tj.BoundaryWarning):
            if len(steps) == 1:
                into.push(**steps[0], priority=priority)
            elif steps:
                into.extend(
                    **stacked(steps), priority=None if priority is None else [priority] * len(steps)
                )
        for step in steps:
            self.model.push(stream, step, priority)
        if end:
            into.end_episode()
            self.model.end_episode(stream)

    @rule(
        length=st.integers(1, 6),
        terminated=st.booleans(),
        has_final=st.booleans(),
        stream=st.none() | st.integers(0, 2),
        priority=st.none() | PRIORITIES,
    )
    def add_episode(self, length, terminated, has_final, stream, priority):
        into = self.trajectory if stream is None else self.trajectory.stream(stream % self.count)
        stream = self.model.emptiest() if stream is None else stream % self.count
        priority = priority if self.prioritized else None
        steps = [self.make_step(stream, "go", True) for _ in range(length)]
        columns = {name: [step[name] for step in steps] for name in self.names()[:4]}
        for name in self.model.shifted if has_final else ():
            columns[name].append(steps[-1]["next_" + name])
        into.add_episode(
            **{name: stacked(column) for name, column in columns.items()},
            terminated=terminated,
            priority=None if priority is None else [priority] * length,
        )
        self.model.add_episode(stream, steps, terminated, has_final, priority)

    @precondition(lambda self: self.traces.schema and self.model.shifted)
    @rule(lives=st.lists(st.integers(1, 3), min_size=1, max_size=3), stream=st.integers(0, 2))
    def lose_lives(self, lives, stream):
        """As `Record` does where the environment keeps its stack."""
        stream %= self.count
        for length in lives:
            self.write_one_stream(stream, ["go"] * (length - 1) + ["terminated"], None, False)
            self.latest[stream] = next(self.numbers)
            writer_of(self.traces).of(stream).join_stacks(None)
            self.model.join_stacks(stream)

    @precondition(lambda self: self.seen)
    @rule(ages=st.lists(st.integers(0, 12), min_size=1, max_size=2))
    def drop(self, ages):
        keys = self.keys_aged(ages)
        assert self.traces.drop([*keys, -1]) == self.model.drop([self.seen[key] for key in keys])

    @precondition(lambda self: len(self.model.episodes()) > 1)
    @rule(layout=LAYOUTS, keep_streams=st.booleans(), ages=st.none() | AGES)
    def go_on_in_a_copy(self, layout, keep_streams, ages):
        layout = layout | {"transitions": layout["transitions"] and self.traces.transitions}
        layout |= {"num_envs": self.traces.num_envs} if keep_streams else {}
        traces, its_model = self.make_traces(**layout)
        keys = None if ages is None else self.keys_aged(ages)
        traces.extend_from(self.traces, episodes=keys)
        chosen = {
            e for e, t in map(self.seen.get, self.seen if keys is None else keys) if e.holds(t)
        }
        by_age = sorted(chosen, key=lambda e: self.keys_of([(e, e.lost)])[0])
        its_model.extend_from(self.model, by_age)
        self.take(traces, its_model)

    @precondition(lambda self: self.seen)
    @rule(ages=AGES)
    def update(self, ages):
        keys = self.keys_aged(ages)
        rewards = [np.float32(-next(self.numbers)) for _ in keys]
        self.traces.update([[*keys, -1]], reward=[[*rewards, 0]])
        self.model.update([self.seen[key] for key in keys], "reward", rewards)

    @rule(steps=st.integers(-4, 4))
    def address(self, steps):
        key_of = {start: key for key, start in self.seen.items()}
        expected = [
            (
                True,
                e.stream,
                t - e.lost,
                len(e.steps) - 1 - t,
                key_of[e, min(max(t + steps, e.lost), len(e.steps) - 1)],
            )
            if e.holds(t)
            else (False, -1, -1, -1, -1)
            for e, t in self.seen.values()
        ]
        keys = [*self.seen, -1]
        found = *self.traces.locate(keys), self.traces.advance(keys, steps)
        assert list(zip(*found, strict=True)) == [*expected, (False, -1, -1, -1, -1)]

        if self.seen:
            rows = [
                e.steps[t] | {"key": key} if e.holds(t) else zeros_like(e.steps[t]) | {"key": -1}
                for key, (e, t) in self.seen.items()
            ]
            assert_same(self.traces.at([keys[:-1]] * 2), stacked([stacked(rows)] * 2))

    @precondition(lambda self: self.structured and self.model.shifted and self.model.starts())
    @rule(strategy=st.sampled_from(["future", "final", "episode"]))
    def relabel(self, strategy):
        goals = {"achieved": "id", "desired": "goal", "reward": lambda a, d, _: d - a}
        batch = tj.HindsightSampler(
            batch_size=9, strategy=strategy, share=1, terminated="stored", seed=0, **goals
        ).sample(self.traces)
        batch = tj.to_numpy(batch)
        for key, goal, reward in zip(batch.key, batch.state["goal"], batch.reward, strict=True):
            episode, t = self.seen[key]
            first = {"future": t, "final": -1, "episode": episode.lost}[strategy]
            assert goal in [step["next_state"]["id"] for step in episode.steps[first:]]
            assert reward == goal - episode.steps[t]["next_state"]["id"]

    @precondition(lambda self: self.traces.schema)
    @rule(many=st.booleans())
    def fail_on_the_last_field(self, many):
        step = self.make_step(0, "go", False) | {"truncated": 2}
        step = step if self.traces.num_envs is None else stacked([step] * self.count)
        with pytest.raises(tj.SchemaError, match="truncated"):
            self.trajectory.extend(**stacked([step] * 3)) if many else self.trajectory.push(**step)

    @rule(where=st.none() | st.lists(st.booleans(), min_size=3, max_size=3))
    def end_episode(self, where):
        where = where and self.traces.num_envs and where[: self.count]
        self.trajectory.end_episode(where)
        for stream in range(self.count):
            if where is None or where[stream]:
                self.model.end_episode(stream)

    @precondition(lambda self: self.model.pushed % 5 == 0)
    @rule()
    def clear(self):
        self.traces.clear()
        self.model.clear()

    @precondition(lambda self: self.model.pushed % 2 == 0)  # it ends what samplers have kept
    @rule()
    def save_and_load(self):
        self.finish_saving()
        with tempfile.TemporaryDirectory() as folder:
            self.trajectory.save(f"{folder}/replay")
            self.trajectory = tj.load(f"{folder}/replay", mmap=True)
            for sampler in self.lasting:
                self.check(sampler)
            self.trajectory, self.epochs = tj.load(f"{folder}/replay", device=self.device), []

    @precondition(lambda self: self.saving is None and self.seen)
    @rule()
    def begin_saving(self):
        """Its thread stands still until `finish_saving`, whatever the other rules do."""

        def held(path, real=container.creating):
            begun.set()
            go_on.wait()
            return real(path)

        begun, go_on, folder = threading.Event(), threading.Event(), tempfile.TemporaryDirectory()
        with mock.patch.object(container, "creating", held):
            future = self.traces.save(f"{folder.name}/replay", wait=False)
            begun.wait()
        self.saving = go_on, future, folder, contents(self.traces)  # the model vouches for those

    @precondition(lambda self: self.saving and self.model.pushed % 3 == 0)
    @rule()
    def finish_saving(self):
        if self.saving:
            (go_on, future, folder, expected), self.saving = self.saving, None
            go_on.set()
            future.result()
            with folder:
                assert_same(contents(tj.load(f"{folder.name}/replay")), expected)

    @precondition(lambda self: self.prioritized and self.seen)
    @rule(updates=st.lists(st.tuples(st.integers(0, 30), PRIORITIES), max_size=6))
    def update_priorities(self, updates):
        keys = self.keys_aged(age for age, _ in updates)
        priorities = [priority for _, priority in updates]
        self.traces.update_priorities(keys, priorities)
        self.model.update_priorities([self.seen[key] for key in keys], priorities)

    @precondition(lambda self: self.prioritized)
    @rule(value=PRIORITIES.map(abs))
    def set_max_priority(self, value):
        self.traces.max_priority = self.model.largest = value

    @rule(values=st.lists(NEWEST, min_size=4, max_size=4))
    def set_newest(self, values):
        for sampler, value in zip(self.lasting, values, strict=True):
            if not isinstance(sampler, tj.EpisodesSampler):
                sampler.newest = value

    @rule(recipe=OFFSETS | SEQUENCES | OTHERS)
    def sample(self, recipe):
        self.check(self.make_sampler(recipe[0], **recipe[1]))

    @rule(
        which=st.integers(0, 3),
        size=st.integers(1, 5),
        shuffle=st.booleans(),
        drop_last=st.booleans(),
        parts=st.sampled_from([1, 1, 2, 3]),
    )
    def begin_epoch(self, which, size, shuffle, drop_last, parts):
        keys, taken = self.keys_of(self.eligible(self.lasting[which])).tolist(), []
        share = len(keys) // parts
        sizes = [size] * (share // size) + [share % size] * (share % size > 0 and not drop_last)
        for rank in range(parts):
            sampler = copy.deepcopy(self.lasting[which])
            sampler.batch_size = size
            part = None if parts == 1 else (rank, parts)
            epoch = sampler.epoch(self.traces, shuffle=shuffle, drop_last=drop_last, part=part)
            order = [batch.key.tolist() for batch in epoch]
            assert (len(epoch), [len(batch) for batch in order]) == (len(sizes), sizes)
            taken += itertools.chain(*order)
        assert sorted(taken) == sorted(set(taken) & set(keys))
        assert shuffle or taken == [key for key in keys if key in taken]
        if not isinstance(sampler, tj.EpisodesSampler):
            sampler.newest = None  # a start that has only grown older has not gone
        self.epochs = [(sampler, epoch, order)]

    def check_epochs(self):
        for sampler, epoch, order in self.epochs:
            left = set(self.keys_of(self.eligible(sampler)).tolist())
            remaining = filter(None, ([key for key in keys if key in left] for keys in order))
            batches = list(epoch)
            assert [batch.key.tolist() for batch in batches] == list(remaining)
            for batch in batches[:1]:
                expected = dict(sampler.gather(self.traces, batch.key))
                expected.pop("weight", None)
                assert_same(batch, expected)

    @invariant()
    def agrees_with_the_model(self):
        self.check_steps()
        self.check_episodes()
        self.check_epochs()
        turn = next(self.turns)
        for i, sampler in enumerate(self.lasting):
            if turn % (1, 1, 3, 2)[i] == 0:  # some have several changes to catch up with
                self.check_draws(sampler)

    def check_steps(self):
        starts = self.model.starts()
        assert len(self.traces) == len(starts)
        assert (self.traces.full, self.traces.cuts) == (self.model.full, self.model.cuts)
        assert self.trajectory.controller.inserted == self.model.finished
        keys = tj.BatchSampler(batch_size=1).eligible(self.traces).tolist()
        for key, start in zip(keys, starts, strict=True):
            assert self.seen.setdefault(key, start) == start, "a key was reused"
        if starts:
            expected = stacked([episode.steps[t] for episode, t in starts])
            assert_same({name: self.traces[name] for name in expected}, expected)
        assert self.traces["key"].tolist() == keys
        if self.prioritized:
            priorities = [abs(episode.priorities[t]) for episode, t in starts]
            assert np.allclose(self.traces["priority"], priorities)
            assert self.traces.max_priority == pytest.approx(self.model.largest)

    def check_episodes(self):
        episodes = self.model.episodes()
        expected = {
            "key": self.keys_of((e, e.lost) for e in episodes).tolist(),
            "stream": [e.stream for e in episodes],
            "steps": [len(e.stored()) for e in episodes],
            "terminated": [e.steps[-1]["terminated"] for e in episodes],
            "truncated": [e.steps[-1]["truncated"] for e in episodes],
            "open": [not e.finished for e in episodes],
            "whole": [not e.lost for e in episodes],
        }
        if self.traces.schema:
            expected["reward"] = [sum(x["reward"] for x in e.steps[e.lost :]) for e in episodes]
        assert {name: x.tolist() for name, x in self.traces.episodes().items()} == expected

    def teardown(self):
        self.finish_saving()
        if not hasattr(self, "model"):
            return
        for sampler in self.lasting:
            self.check(sampler)
        for stack in STACKS:
            turn = next(self.numbers)
            n, options = NS[turn % 5], {"stack": stack, "padding": PADDINGS[turn % 2]}
            ends = ("cross", "inside", "pad")[turn % 3]
            for kind, more in [
                (tj.BatchSampler, {}),
                (tj.NStepBatchSampler, {"n": n, "gamma": GAMMA}),
                (tj.MultiStepSampler, {"n": NS[(turn + 2) % 5]}),
                (tj.SequenceSampler, {"n": 2 + turn // 3 % 3, "burn_in": turn % 4, "ends": ends}),
                (tj.EpisodesSampler, {"partial": False}),
                (tj.EpisodesSampler, {"partial": True}),
            ]:
                self.check(self.make_sampler(kind, **options, **more))

    def places(self, sampler, start):
        shape = sampler.n, sampler.burn_in, sampler.ends, sampler.stack
        return model.sequence(self.model, *start, *shape)

    def eligible(self, sampler):
        """The model's starts."""
        if isinstance(sampler, tj.EpisodesSampler):
            return self.model.episode_starts(sampler.partial, sampler.stack)
        starts = self.model.starts(sampler.stack, sampler.newest)
        if isinstance(sampler, tj.SequenceSampler):
            return [start for start in starts if self.places(sampler, start)]
        if isinstance(sampler, tj.OffsetSampler):
            return [x for x in starts if model.has_offsets(*x, sampler.offsets, sampler.margin)]
        return starts

    def expected(self, sampler, start):
        """The model's sample: a step, or for a ragged batch a list of steps."""
        stacking = {"stack": sampler.stack, "padding": sampler.padding}
        match sampler:
            case tj.OffsetSampler():
                names = sampler.names or self.names(twins=False)
                return model.at_offsets(*start, sampler.offsets, sampler.padding, names)
            case tj.NStepBatchSampler():
                return model.fold(model.window(*start, sampler.n, **stacking), GAMMA)
            case tj.MultiStepSampler() | tj.EpisodesSampler():
                return model.window(*start, getattr(sampler, "n", 10**9), **stacking)
            case tj.BatchSampler():
                return model.single(*start, **stacking)
        places = self.places(sampler, start)
        steps = [x and model.single(*x, **stacking) for x in places]
        first = next(filter(None, steps))
        sample = stacked([x or zeros_like(first) for x in steps])
        sample["valid"] = np.array([x is not None for x in places])
        sample["first"] = np.array([x is not None and x[1] == 0 for x in places])
        sample["step_key"] = self.keys_of(places)
        sample["steps"] = sample["valid"][sampler.burn_in :].sum()
        last = next(filter(None, reversed(steps)))
        return sample | {x: (last if x.startswith("next_") else first)[x] for x in sampler.once}

    def masses(self, starts):
        return np.array(
            [(abs(e.priorities[t]) + EPS) ** ALPHA if self.prioritized else 1 for e, t in starts]
        )

    def check_draws(self, sampler):
        """Which starts it has, and draws. Returns the model's."""
        starts = self.eligible(sampler)
        keys = self.keys_of(starts).tolist()
        assert sampler.eligible(self.traces).tolist() == keys
        if not isinstance(sampler, tj.EpisodesSampler):  # Ray weighs its shards by this
            mass = pytest.approx(self.masses(starts).sum(), rel=1e-9, abs=0)
            assert sampler.eligible_mass(store_of(self.traces)) == mass
        if starts:
            assert set(sampler.sample(self.traces).key.tolist()) <= set(keys)
        else:
            with pytest.raises(tj.NotEnoughData):
                sampler.sample(self.traces)
        return starts

    def check(self, sampler):
        starts = self.check_draws(sampler)
        keys = self.keys_of(starts)
        others = sorted(set(self.seen) - set(keys.tolist()))
        for key in others[:: 1 + len(others) // 3] + others[-2:]:
            with pytest.raises(KeyError):
                sampler.gather(self.traces, [key])
        if not starts:
            return

        samples = [self.expected(sampler, start) for start in starts]
        if isinstance(samples[0], list):
            lengths = np.array([len(steps) for steps in samples])
            offsets = np.cumsum([0, *lengths])
            flat = stacked([step for steps in samples for step in steps])
            expected = tree_map(lambda v: tj.Ragged(v, offsets), flat) | {"steps": lengths}
        else:
            expected = stacked(samples)
        whole = dict(sampler.gather(self.traces, keys))
        batch = dict(whole)
        if self.prioritized and not isinstance(sampler, tj.EpisodesSampler):
            masses = self.masses(starts)
            assert np.allclose(batch.pop("weight"), (masses.min() / masses) ** BETA, rtol=1e-6)
        assert_same(batch, expected | {"key": keys})

        drawn = sampler.sample(self.traces)
        assert_same(drawn, sampler.gather(self.traces, drawn.key))

        if next(self.numbers) % 4 == 0:
            sampler.batch_size = 0
            assert_same(sampler.sample(self.traces), tree_map(none_of, whole))
            sampler.batch_size = 7


class DeviceMachine(Machine):
    """The same with `device="cpu"`, where each draw is also held to that of traces on the host."""

    device = "cpu"

    def make_traces(self, compressed, directory, **layout):
        return super().make_traces(**layout, device=self.device)

    def spelled(self, step):
        return tree_map(torch.tensor, step) if self.spell is as_is else super().spelled(step)

    def check(self, sampler):
        super().check(sampler)
        if self.traces.device and len(sampler.eligible(self.traces)):  # a mapped file has none
            host = traces_over(checkpoint.loads(checkpoint.dumps(store_of(self.traces)), "traces"))
            ours, theirs = (copy.deepcopy(sampler).sample(x) for x in (self.traces, host))
            assert isinstance(ours.key, torch.Tensor)
            assert_same(ours, theirs)


def contents(traces):
    priorities = traces["priority"] if isinstance(traces, tj.CircularPrioritizedTraces) else ()
    stacks = everything(tj.BatchSampler(batch_size=1, stack=3), traces)
    return tj.to_numpy((traces[:], stacks, traces.episodes(), priorities, traces.cuts))


def none_of(array):
    return tj.Ragged(array.values[:0], [0]) if isinstance(array, tj.Ragged) else array[:0]


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=30)
TestDeviceMachine = DeviceMachine.TestCase
TestDeviceMachine.settings = settings(
    TestMachine.settings, max_examples=settings().max_examples // 8
)
