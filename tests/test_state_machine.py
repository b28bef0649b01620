"""Anything a user can do to tiny traces, in any order, leaves what the list-based model has."""

import itertools
import tempfile
import warnings

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import trajectories as tj
from trajectories.traces.circular import store_of

from . import model
from .helpers import assert_same
from .model import stacked, tree_map

ALPHA, BETA, EPS, GAMMA = 0.5, 0.7, 0.01, 0.5
NS, STACKS, PADDINGS = (1, 2, 3, 4, 20), (None, 1, 2, 3, 5), ("repeat", "zero")

# What a step does to its episode. "jump" breaks the chain of states, "swerve" that of actions.
EVENTS = st.sampled_from(["go"] * 6 + ["terminated", "truncated", "both", "jump", "swerve"])
MOVES = st.lists(st.tuples(EVENTS, st.sampled_from([True, True, False])), min_size=3, max_size=3)
PRIORITIES = st.sampled_from([0.0, 0.25, 1.0, -3.0, 100.0])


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
    @initialize(
        capacity=st.integers(1, 12) | st.sampled_from([None, 24]),
        num_envs=st.sampled_from([None, None, 1, 2, 3]),
        structured=st.booleans(),
        sarsa=st.booleans(),
        prioritized=st.booleans(),
        compressed=st.booleans(),
        spell=st.sampled_from([as_is, as_is, as_float64, strided]),
    )
    def create(self, capacity, num_envs, structured, sarsa, prioritized, compressed, spell):
        shifted = ("state", "action") if sarsa else ("state",)
        options = {"num_envs": num_envs, "shifted": shifted}
        options["compressed"] = ["state", "next_hint"] if compressed else []
        self.spell = spell
        if prioritized:
            options |= {"alpha": ALPHA, "beta": BETA, "eps": EPS}
        kind = tj.CircularPrioritizedTraces if prioritized else tj.CircularTraces
        self.trajectory = tj.Trajectory(
            kind(capacity, **options),
            tj.BatchSampler(batch_size=1),
            tj.EpisodeSampleRatioController(),
        )
        self.count = num_envs or 1
        self.model = model.Model(capacity, self.count, shifted)
        self.structured, self.sarsa, self.prioritized = structured, sarsa, prioritized
        self.numbers = itertools.count(1)
        self.latest = [0] * self.count
        self.seen = {}  # every key so far, with the start that it named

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
        }
        return step | {"next_action": np.int32(number)} if self.sarsa else step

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
        with warnings.catch_warnings(action="ignore", category=tj.BoundaryWarning):
            self.trajectory.push(**self.spelled(self.play(moves, use_where, priority)))

    @rule(
        times=st.lists(MOVES, min_size=1, max_size=14),
        use_where=st.booleans(),
        priority=st.none() | PRIORITIES,
    )
    def extend(self, times, use_where, priority):
        with warnings.catch_warnings(action="ignore", category=tj.BoundaryWarning):
            steps = stacked([self.play(moves, use_where, priority) for moves in times])
            self.trajectory.extend(**self.spelled(steps))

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

    @precondition(lambda self: self.seen)
    @rule(ages=st.lists(st.integers(0, 30), max_size=6))
    def update(self, ages):
        keys = [list(self.seen)[-1 - age % len(self.seen)] for age in ages]
        rewards = [np.float32(-next(self.numbers)) for _ in keys]
        self.traces.update([[*keys, -1]], reward=[[*rewards, 0]])
        self.model.update([self.seen[key] for key in keys], "reward", rewards)

    @rule(steps=st.integers(-4, 4))
    def locate_and_advance(self, steps):
        key_of = {(id(e), t): key for key, (e, t) in self.seen.items()}
        owner = {id(e): i for i, episodes in enumerate(self.model.streams) for e in episodes}
        expected = [
            (
                True,
                owner[id(e)],
                t - e.lost,
                len(e.steps) - 1 - t,
                key_of[id(e), min(max(t + steps, e.lost), len(e.steps) - 1)],
            )
            if t >= e.lost
            else (False, -1, -1, -1, -1)
            for e, t in self.seen.values()
        ]
        keys = [*self.seen, -1]
        found = *self.traces.locate(keys), self.traces.advance(keys, steps)
        assert list(zip(*found, strict=True)) == [*expected, (False, -1, -1, -1, -1)]

    @precondition(lambda self: self.structured and self.model.starts())
    @rule(strategy=st.sampled_from(["future", "final", "episode"]))
    def relabel(self, strategy):
        goals = {"achieved": "id", "desired": "goal", "reward": lambda a, d, _: d - a}
        batch = tj.HindsightSampler(
            batch_size=9, strategy=strategy, share=1, seed=0, **goals
        ).sample(self.traces)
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

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.trajectory.save(f"{folder}/replay")
            self.trajectory = tj.load(f"{folder}/replay", mmap=True)
            self.check_samplers([2], 2, "repeat")
            self.trajectory = tj.load(f"{folder}/replay")

    @precondition(lambda self: self.prioritized and self.seen)
    @rule(updates=st.lists(st.tuples(st.integers(0, 30), PRIORITIES), max_size=6))
    def update_priorities(self, updates):
        newest_first = list(self.seen)[::-1]
        keys = [newest_first[age % len(newest_first)] for age, _ in updates]
        priorities = [priority for _, priority in updates]
        self.traces.update_priorities(keys, priorities)
        self.model.update_priorities([self.seen[key] for key in keys], priorities)

    @rule(n=st.sampled_from(NS), stack=st.sampled_from(STACKS), padding=st.sampled_from(PADDINGS))
    def sample(self, n, stack, padding):
        self.check_samplers([n], stack, padding)

    @invariant()
    def stores_what_the_model_stores(self):
        starts = self.model.starts()
        assert len(self.traces) == len(starts)
        assert (self.traces.full, self.traces.cuts) == (self.model.full, self.model.cuts)
        assert self.trajectory.controller.inserted == self.model.finished
        keys = tj.BatchSampler(batch_size=1).eligible(self.traces).tolist()
        for key, (episode, t) in zip(keys, starts, strict=True):
            named = self.seen.setdefault(key, (episode, t))
            assert named[0] is episode, "a key was reused"
            assert named[1] == t, "a key was reused"
        if starts:
            expected = stacked([episode.steps[t] for episode, t in starts])
            assert_same({name: self.traces[name] for name in expected}, expected)
        assert self.traces["key"].tolist() == keys
        if self.prioritized:
            priorities = [abs(episode.priorities[t]) for episode, t in starts]
            assert np.allclose(self.traces["priority"], priorities)

    def teardown(self):
        if hasattr(self, "model"):
            for stack, padding in itertools.product(STACKS, PADDINGS):
                if stack or padding == "repeat":
                    self.check_samplers(NS, stack, padding)

    def check_samplers(self, ns, stack, padding):
        stacking = {"stack": stack, "padding": padding}
        options = stacking | {"batch_size": 7, "seed": 0}
        starts = self.model.starts(stack)
        longest = [model.window(*start, max(ns), **stacking) for start in starts]
        self.check(tj.BatchSampler(**options), starts, [w[0] for w in longest])
        for n in ns:
            folded = [model.fold(w[:n], GAMMA) for w in longest]
            self.check(tj.NStepBatchSampler(n=n, gamma=GAMMA, **options), starts, folded)
            self.check(tj.MultiStepSampler(n=n, **options), starts, [w[:n] for w in longest])
        for n, ends in zip(ns[1:4] or ns, ["cross", "inside", "pad"], strict=False):
            self.check_sequences(n, next(self.numbers) % 4, ends, **stacking)
        for partial in (False, True):
            firsts = self.model.episode_starts(partial, stack)
            episodes = [model.window(*start, 10**9, **stacking) for start in firsts]
            self.check(tj.EpisodesSampler(partial=partial, **options), firsts, episodes)

    @rule(
        n=st.sampled_from(NS),
        burn_in=st.integers(0, 4),
        ends=st.sampled_from(["inside", "pad", "cross"]),
        stack=st.sampled_from(STACKS),
        padding=st.sampled_from(PADDINGS),
    )
    def check_sequences(self, n, burn_in, ends, stack, padding):
        options = {"n": n, "burn_in": burn_in, "ends": ends, "stack": stack}
        once = ["reward", "next_state"][: (n + burn_in) % 3]
        key_of = {(id(e), t): key for key, (e, t) in self.seen.items()}
        starts, samples = [], []
        for start in self.model.starts():
            if places := model.sequence(self.model, *start, **options):
                steps = [x and model.single(*x, stack, padding) for x in places]
                first = next(filter(None, steps))
                sample = stacked([x or tree_map(np.zeros_like, first) for x in steps])
                sample["valid"] = np.array([x is not None for x in places])
                sample["first"] = np.array([x is not None and x[1] == 0 for x in places])
                sample["step_key"] = np.array([key_of[id(x[0]), x[1]] if x else -1 for x in places])
                sample["steps"] = sample["valid"][burn_in:].sum()
                starts.append(start)
                samples.append(sample | {name: first[name] for name in once})
        sampler = tj.SequenceSampler(batch_size=7, once=once, padding=padding, seed=0, **options)
        self.check(sampler, starts, samples)
        store = store_of(self.traces)  # Ray weighs its shards by this
        mass = store.masses(sampler.eligible(self.traces)).sum()
        assert sampler.eligible_mass(store) == pytest.approx(mass, rel=1e-9, abs=0)

    def check(self, sampler, starts, samples):
        """`samples` has a step for each start, or for a ragged batch a list of steps."""
        keys = sampler.eligible(self.traces)
        named = [self.seen[key] for key in keys.tolist()]
        assert [(id(e), t) for e, t in named] == [(id(e), t) for e, t in starts]
        for key in sorted(set(self.seen) - set(keys.tolist()))[-3:]:
            with pytest.raises(KeyError):
                sampler.gather(self.traces, [key])
        if not starts:
            with pytest.raises(tj.NotEnoughData):
                sampler.sample(self.traces)
            return

        if isinstance(samples[0], list):
            lengths = np.array([len(steps) for steps in samples])
            offsets = np.cumsum([0, *lengths])
            flat = stacked([step for steps in samples for step in steps])
            expected = tree_map(lambda v: tj.Ragged(v, offsets), flat) | {"steps": lengths}
        else:
            expected = stacked(samples)
        batch = dict(sampler.gather(self.traces, keys))
        if self.prioritized and not isinstance(sampler, tj.EpisodesSampler):
            masses = np.array([(abs(e.priorities[t]) + EPS) ** ALPHA for e, t in starts])
            assert np.allclose(batch.pop("weight"), (masses.min() / masses) ** BETA, rtol=1e-6)
        assert_same(batch, expected | {"key": keys})

        drawn = sampler.sample(self.traces)
        assert_same(drawn, sampler.gather(self.traces, drawn.key))


TestMachine = Machine.TestCase
TestMachine.settings = settings(stateful_step_count=20)
