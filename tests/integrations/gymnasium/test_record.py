import copy
import importlib
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation

import trajectories as tj
from trajectories.integrations.gymnasium import Record, Transformed

from ...helpers import assert_same
from .logs import Counter, Log, assert_stored, moves

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
MIXED = spaces.Dict(
    pixels=spaces.Box(0, 255, (2, 3), np.uint8),
    rest=spaces.Tuple(
        [
            spaces.Discrete(5, start=-2),
            spaces.MultiDiscrete([3, 4]),
            spaces.MultiBinary(3),
            spaces.Box(-1, 1, (2,), np.float64),
        ]
    ),
)


class Sampled(gym.Env):
    """Random observations of a space, in episodes of random length."""

    def __init__(self, observations=MIXED, actions=MIXED):
        self.observation_space, self.action_space = map(copy.deepcopy, (observations, actions))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.1
        return self.observation_space.sample(), 1, terminated, truncated, {}


def recorded(env, traces=None, **options):
    if traces is None:
        traces = tj.CircularTraces(10_000, num_envs=getattr(env, "num_envs", None))
    env = Record(env, traces, **options)
    env.reset(seed=0)
    return env, traces


def counters(mode=NEXT, kind=SyncVectorEnv, **options):
    return kind([partial(Counter, 2), partial(Counter, 50)], autoreset_mode=mode, **options)


def play(envs, mode, steps):
    """Random actions, and now and then a manual reset of some or all environments."""
    rng = np.random.default_rng(0)
    envs.action_space.seed(0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        ended = terminated | truncated
        mask = rng.random(envs.num_envs) < np.where(ended, 0.3, 0.02)
        mask |= ended & (mode is DISABLED)
        if rng.random() < 0.01:
            envs.reset()
        elif mask.any():
            envs.reset(options={"reset_mask": mask})


def test_a_truncated_episode_ends_on_its_own_last_state():
    env, traces = recorded(Counter(2, "truncated"))
    env.step(3), env.step(4), env.reset(), env.step(5)
    assert moves(traces) == [(0, 1), (1, 2), (100, 101)]
    assert traces["action"].tolist() == [3, 4, 5]
    assert traces["terminated"].tolist() == [False, False, False]
    assert traces["truncated"].tolist() == [False, True, False]


@pytest.mark.parametrize("copies", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_reset_is_no_step_and_reused_arrays_are_stored_as_they_were(mode, copies):
    envs, traces = recorded(counters(mode, copy=copies))
    steps = 4 if mode is NEXT else 3
    for _ in range(steps):
        terminated = envs.step([0, 0])[2]
        if mode is DISABLED and terminated.any():
            envs.reset(options={"reset_mask": terminated})
    assert moves(traces) == [(0, 1), (1, 2), (100, 101)] + [(t, t + 1) for t in range(steps)]
    assert [type(env) for env in envs.unwrapped.envs] == [Counter, Counter]


def test_a_manual_reset_after_the_terminal_step_takes_the_place_of_the_autoreset():
    envs, traces = recorded(counters())
    envs.step([0, 0]), envs.step([0, 0]), envs.reset(), envs.step([0, 0])
    assert moves(traces) == [(0, 1), (1, 2), (100, 101)] * 2


def test_a_partial_reset_leaves_the_autoreset_of_the_others_due():
    envs, traces = recorded(counters())
    envs.step([0, 0]), envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step([0, 0])
    assert moves(traces) == [(0, 1), (1, 2), (0, 1), (1, 2), (100, 101)]


def test_the_reset_step_of_a_plain_autoreset_wrapper_is_left_out():
    env, traces = recorded(gym.wrappers.OrderEnforcing(gym.wrappers.Autoreset(Counter())))
    for _ in range(4):
        env.step(0)
    assert moves(traces) == [(0, 1), (1, 2), (100, 101)]


@pytest.mark.parametrize("vector", [False, True])
def test_a_manual_reset_ends_the_episode_even_if_it_shows_the_same_state(vector):
    def make():
        return gym.wrappers.TransformObservation(Counter(), np.zeros_like, None)

    env, traces = recorded(SyncVectorEnv([make]) if vector else make())
    for _ in range(2):
        env.step([0] if vector else 0)
        env.reset(seed=0)
    assert tj.EpisodesSampler().sample(traces).steps.tolist() == [1, 1]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(SyncVectorEnv, {}), (AsyncVectorEnv, {}), (AsyncVectorEnv, {"shared_memory": False})],
    ids=["sync", "async", "piped"],
)
def test_cartpole_is_stored_as_each_environment_logged_it(kind, options, mode):
    def make():
        return Log(gym.make("CartPole-v1", max_episode_steps=20))

    envs, traces = recorded(kind([make] * 2, autoreset_mode=mode, **options))
    play(envs, mode, 300)
    logs = envs.unwrapped.get_attr("steps")
    envs.close()
    assert_stored(traces, logs)
    assert traces["terminated"].any()
    assert traces["truncated"].any()


def test_cartpoles_own_vector_environment_is_followed_though_it_ignores_the_mask():
    envs, traces = recorded(gym.make_vec("CartPole-v1", 3))
    real = 0
    for _ in range(100):
        _, rewards, terminated, _, _ = envs.step(np.ones(3, int))
        real += int(rewards.sum())  # a reset step has reward 0
        if terminated.any() and not terminated.all():
            envs.reset(options={"reset_mask": ~terminated})
    assert (len(traces), traces.cuts) == (real, 0)
    state, next_state = traces["state"], traces["next_state"]
    np.testing.assert_allclose(next_state[:, 0], state[:, 0] + 0.02 * state[:, 1], atol=1e-6)


def test_a_final_observation_that_a_worker_overwrote_is_never_bootstrapped_from():
    makers = [partial(Counter, 2, "truncated"), partial(Counter, 3)]
    envs, traces = recorded(AsyncVectorEnv(makers, autoreset_mode=SAME))
    with pytest.warns(tj.BoundaryWarning, match="reuses one array") as caught:
        [envs.step([0, 0]) for _ in range(4)]
    envs.close()
    assert len(caught) == 1
    assert moves(traces) == [(0, 1), (100, 101), (0, 1), (1, 2), (2, 2), (100, 101)]
    assert traces["terminated"].tolist() == [False] * 4 + [True, False]


def test_final_observations_are_found_in_a_list_of_infos():
    envs, traces = recorded(gym.wrappers.vector.DictInfoToList(counters(SAME)))
    envs.step([0, 0]), envs.step([0, 0])
    assert moves(traces) == [(0, 1), (1, 2)] * 2


@pytest.mark.parametrize("stack", [None, "repeat", "zero"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_kind_of_space_is_stored_and_stacked_as_the_agent_saw_it(mode, stack):
    # Gymnasium pads a Discrete with its start, so only one that starts at 0 is padded with zeros.
    observations = spaces.Dict(pixels=MIXED["pixels"], rest=spaces.Tuple([spaces.Discrete(4)]))

    def make():
        env = Sampled(observations if stack == "zero" else MIXED)
        padding = "zero" if stack == "zero" else "reset"
        return Log(FrameStackObservation(env, 3, padding_type=padding) if stack else env)

    traces = tj.CircularPrioritizedTraces(1000, num_envs=3)
    envs, _ = recorded(SyncVectorEnv([make] * 3, autoreset_mode=mode), traces, stacked=bool(stack))
    play(envs, mode, 60)
    stacking = {"stack": 3, "padding": stack} if stack else {}
    assert_stored(traces, envs.unwrapped.get_attr("steps"), **stacking)
    assert traces.schema["state"]["pixels"] == tj.Trace((2, 3), "uint8")
    dtypes = [trace.dtype for trace in traces.schema["action"]["rest"]]
    assert dtypes == ["int64", "int64", "int8", "float64"]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_text_is_stored_in_the_width_of_its_space(mode):
    def make():
        return Log(Sampled(spaces.Dict(task=spaces.Text(7), at=MIXED["pixels"]), spaces.Text(3)))

    env, traces = recorded(
        make() if mode is None else SyncVectorEnv([make] * 2, autoreset_mode=mode)
    )
    if mode is None:
        for t in range(20):
            if any(env.step(f"a{t}", value=t)[2:4]):
                env.reset()
    else:
        play(env, mode, 20)
    assert_stored(traces, [env.env.steps] if mode is None else env.unwrapped.get_attr("steps"))
    assert (traces.schema["state"]["task"].dtype, traces.schema["action"].dtype) == ("U7", "U3")
    with pytest.raises(tj.SchemaError, match="'action' holds text of up to 3 characters"):
        env.step(("four", "") if mode else "four", **{} if mode else {"value": 0})


@pytest.mark.parametrize("shape", [(), (1,)])
def test_the_spaces_fix_the_dtypes_whatever_the_first_step_has(shape):
    env, traces = recorded(Sampled(spaces.Discrete(3), spaces.Box(-1, 1, shape)))
    env.step(1), env.reset(), env.step(0.5)
    expected = {"state": tj.Trace((), "int64"), "action": tj.Trace(shape), "reward": tj.Trace()}
    assert traces.schema == expected
    assert traces["action"].ravel().tolist() == [1, 0.5]


def test_a_declared_schema_keeps_its_dtypes():
    schema = {"state": tj.Trace(1, "int16"), "action": tj.Trace((), "uint8")}
    schema |= {"reward": tj.Trace((), "float64"), "value": tj.Trace()}
    env, traces = recorded(Counter(), tj.CircularTraces(9, schema))
    env.step(7, value=1), env.step(8, value=0.5)
    assert traces.schema == schema
    assert traces["value"].tolist() == [1, 0.5]


def test_an_action_is_stored_as_it_was_before_the_environment_changed_it():
    def halve(action):
        action /= 2
        return action

    box = spaces.Box(-9, 9, (2,))
    env, traces = recorded(gym.wrappers.TransformAction(Counter(9), halve, box))
    for _ in range(3):
        env.step(np.array([4, 8], np.float32))
    assert traces["action"].tolist() == [[4, 8]] * 3
    assert moves(traces) == [(0, 1), (1, 2), (2, 3)]


def test_extra_traces_and_priorities_stay_with_their_steps():
    traces = tj.CircularPrioritizedTraces(20, num_envs=2, alpha=1, beta=1, eps=0)
    envs, _ = recorded(counters(), traces)
    for t in range(1, 5):
        envs.step(
            [0, 0], value=torch.tensor([t, 10.0 * t], requires_grad=True), priority=[t, 10 * t]
        )
    assert traces["value"].tolist() == [1, 2, 4, 10, 20, 30, 40]
    batch = tj.BatchSampler(batch_size=50, seed=0).sample(traces)
    np.testing.assert_allclose(batch.weight, batch.value.min() / batch.value, rtol=1e-6)


def test_a_trajectory_counts_real_steps_and_interrupted_episodes():
    sampler = tj.BatchSampler(batch_size=1)
    counts = []
    for controller in (tj.InsertSampleRatioController(), tj.EpisodeSampleRatioController()):
        envs, _ = recorded(
            counters(), tj.Trajectory(tj.CircularTraces(20, num_envs=2), sampler, controller)
        )
        for _ in range(3):
            envs.step([0, 0])
        envs.reset()
        counts.append(controller.inserted)
    assert counts == [2 + 3, 2]


@pytest.mark.parametrize("counted", [False, True])
def test_plain_environments_fill_a_stream_each_at_their_own_pace(counted):
    traces = tj.CircularTraces(40, num_envs=3)
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1))
    owner = trajectory if counted else traces
    slow, fast = (recorded(Counter(9), owner.stream(i))[0] for i in (0, 2))
    slow.step(0), fast.step(0), fast.step(0), fast.reset(), slow.step(0), fast.step(0)
    assert moves(traces) == [(0, 1), (1, 2), (0, 1), (1, 2), (100, 101)]
    assert tj.EpisodesSampler(partial=True).sample(traces).steps.tolist() == [2, 2, 1]
    assert trajectory.controller.inserted == 5 * counted

    copied, its_traces = copy.deepcopy((slow, traces))
    copied.step(0)
    assert (moves(its_traces)[:3], len(traces)) == ([(0, 1), (1, 2), (2, 3)], 5)


def test_a_stream_of_a_trajectory_gets_the_checks_of_the_trajectory():
    cast, traces = tj.Cast("float32", names="state"), tj.CircularTraces(9, num_envs=2)
    stream = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), transform=cast).stream(1)
    with pytest.raises(ValueError, match="twice"):
        Record(Transformed(Counter(), cast), stream)
    with pytest.raises(ValueError, match="Pass stack=2"):
        recorded(FrameStackObservation(Counter(), 2), stream, stacked=True)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (spaces.Discrete(3), 2**63, "holds int64"),
        (spaces.Discrete(3), np.float64(0.5), "holds int64"),
        (spaces.Box(-1, 1, (2,)), np.zeros(3, np.float32), "takes shape"),
        (spaces.Box(-1, 1, (2,)), np.array([0, 1e39]), "holds float32"),
        (spaces.Dict(a=spaces.Discrete(3)), {"a": 0, "b": 0}, "takes keys"),
        (spaces.Tuple([spaces.Discrete(3)]), (0, 0), "takes a tuple of 1"),
    ],
)
def test_a_bad_action_alone_is_refused_before_the_environment_takes_it(space, action, message):
    inner = Log(gym.wrappers.TransformAction(Counter(9), lambda _: 0, space))
    env, traces = recorded(inner)
    env.step(space.sample()), env.step(space.sample())
    with pytest.raises(tj.SchemaError, match=f"'action' {message}"):
        env.step(action)
    env.step(space.sample())
    assert len(inner.steps) == len(traces) == 3


@pytest.mark.parametrize(
    ("action", "extras", "message"),
    [
        (0.5, {"value": 1.0}, "'action' holds int64"),
        (0, {}, r"extra traces \['value'\], but got \[\]"),
        (0, {"value": [1, 2]}, "'value' takes shape"),
        (0, {"value": 1.0, "reward": 3}, "sets .'reward'. itself"),
        (0, {"value": 1.0, "priority": 2}, "CircularPrioritizedTraces"),
    ],
)
def test_a_bad_step_is_refused_before_the_environment_takes_it(action, extras, message):
    env, traces = recorded(Counter())
    env.step(0, value=0.0)
    with pytest.raises(tj.SchemaError, match=message):
        env.step(action, **extras)
    env.step(0, value=0.0)
    assert moves(traces) == [(0, 1), (1, 2)]


def test_after_a_step_that_could_not_be_stored_recording_goes_on_from_a_reset():
    env, traces = recorded(
        gym.wrappers.TransformReward(Counter(9), lambda r: None if r == 2 else r)
    )
    env.step(0)
    with pytest.raises(tj.SchemaError, match="reward"):
        env.step(0)
    with pytest.raises(ResetNeeded):
        env.step(0)
    env.reset(), env.step(0)
    assert moves(traces) == [(0, 1), (100, 101)]


def test_recording_cannot_begin_in_the_middle_of_an_episode():
    inner = counters()
    inner.reset()
    envs = Record(inner, tj.CircularTraces(9, num_envs=2))
    with pytest.raises(ResetNeeded, match="before step"):
        envs.step([0, 0])
    with pytest.raises(ResetNeeded, match="every environment"):
        envs.reset(options={"reset_mask": np.array([True, False])})


@pytest.mark.parametrize(("make", "action"), [(Counter, 0), (partial(counters, DISABLED), [0, 0])])
def test_a_step_past_the_end_without_a_reset_is_refused(make, action):
    env, _ = recorded(make())
    env.step(action), env.step(action)
    with pytest.raises(ResetNeeded, match="ended"):
        env.step(action)


@pytest.mark.parametrize(
    ("env", "traces", "message"),
    [
        (Counter(), tj.CircularTraces(9, num_envs=2), r"num_envs=None.*stream\(index\)"),
        (counters(), tj.CircularTraces(9, num_envs=2).stream(0), "num_envs=2.*num_envs=None"),
        (counters(), tj.CircularTraces(9), "num_envs=2"),
        (Counter(), tj.CircularTraces(9, shifted="action"), "shifted"),
        (Counter(), tj.CircularTraces(9, {"state": tj.Trace(1)}), "pushes 'action'"),
        (
            Sampled(spaces.Dict(a=spaces.Sequence(MIXED))),
            tj.CircularTraces(9),
            r"\['a'\].*Sequence",
        ),
    ],
)
def test_traces_that_do_not_fit_the_environment_are_refused_at_once(env, traces, message):
    with pytest.raises(tj.SchemaError, match=message):
        Record(env, traces)


@pytest.mark.parametrize(
    ("env", "message"), [(Counter(), r"takes shape \(2,\)"), (Sampled(spaces.Text(3)), "For text")]
)
def test_observations_that_a_declared_schema_cannot_hold_are_refused_at_the_reset(env, message):
    schema = {"state": tj.Trace(2), "action": tj.Trace(), "reward": tj.Trace()}
    with pytest.raises(tj.SchemaError, match=f"'state' .*{message}"):
        recorded(env, tj.CircularTraces(9, schema))


def test_an_unknown_autoreset_mode_is_refused():
    envs = gym.make_vec("CartPole-v1", 2)
    envs.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        Record(envs, tj.CircularTraces(9, num_envs=2))


def test_stacked_refuses_what_a_sampler_could_not_restore():
    with pytest.raises(tj.SchemaError, match="same number of frames"):
        recorded(Sampled(), stacked=True)
    with pytest.raises(ValueError, match="padded with itself or with zeros"):
        recorded(gym.make("CartPole-v1"), stacked=True)
    stacks = FrameStackObservation(gym.make("CartPole-v1"), 3)
    backwards = gym.wrappers.TransformObservation(stacks, lambda stack: stack[::-1], None)
    env, traces = recorded(backwards, stacked=True)
    with pytest.raises(ValueError, match="moved on by one frame"):
        env.step(0)
    assert len(traces) == 0


def test_a_sampler_whose_padding_is_not_the_environments_is_refused():
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1, stack=2))
    env = FrameStackObservation(gym.make("CartPole-v1"), 2, padding_type="zero")
    with pytest.raises(ValueError, match="Pass stack=2, padding='zero'"):
        recorded(env, trajectory, stacked=True)


@pytest.mark.parametrize("stack", [None, 3])
def test_a_sampler_whose_stack_is_not_the_environments_is_refused(stack):
    env = FrameStackObservation(gym.make("CartPole-v1"), 2)
    rewards = tj.BatchSampler(batch_size=1, names="reward")
    recorded(env, tj.Trajectory(tj.CircularTraces(9), rewards), stacked=True)
    wrong = tj.BatchSampler(batch_size=1, stack=stack)
    for sampler in (wrong, tj.MetaSampler(rewards=rewards, wrong=wrong)):
        with pytest.raises(ValueError, match=f"has stack={stack}.*Pass stack=2"):
            recorded(env, tj.Trajectory(tj.CircularTraces(9), sampler), stacked=True)


@pytest.mark.parametrize("wrong", [{"stack": 2}, {"stack": 3, "padding": "zero"}])
def test_a_sampler_of_bare_traces_gives_the_stacks_that_were_shown_or_none(wrong):
    inner = FrameStackObservation(gym.make("CartPole-v1"), 2, padding_type="zero")
    env, traces = recorded(inner, stacked=True)
    shown = env.step(0)[0]
    with pytest.raises(ValueError, match="Pass stack=2, padding='zero'"):
        tj.BatchSampler(batch_size=1, **wrong).sample(traces)
    right = tj.BatchSampler(batch_size=1, stack=2, padding="zero")
    assert_same(right.sample(traces).next_state[0], shown)
    assert_same(tj.BatchSampler(batch_size=1).sample(traces).next_state[0], shown[-1])


def test_a_sampler_that_drew_before_the_recording_began_is_refused_too():
    inner, traces = FrameStackObservation(gym.make("CartPole-v1"), 2), tj.CircularTraces(9)
    traces.add_episode(state=np.zeros((2, 4), np.float32), action=[0], reward=[0])
    sampler = tj.BatchSampler(batch_size=1, stack=3)
    sampler.sample(traces)
    recorded(inner, traces, stacked=True)[0].step(0)
    with pytest.raises(ValueError, match="Pass stack=2"):
        sampler.sample(traces)


def test_a_sampler_that_is_set_later_is_refused_when_the_next_episode_begins():
    trajectory = tj.Trajectory(tj.CircularTraces(9), tj.BatchSampler(batch_size=1, stack=2))
    env, _ = recorded(FrameStackObservation(gym.make("CartPole-v1"), 2), trajectory, stacked=True)
    shown = env.step(0)[0]
    assert_same(trajectory.sample().next_state[0], shown)
    trajectory.sampler = tj.OffsetSampler(offsets={"state": [-1, 0]}, batch_size=1)
    env.reset()
    trajectory.sampler = tj.SequenceSampler(n=1, batch_size=1)
    with pytest.raises(ValueError, match="Pass stack=2"):
        env.reset()


def test_an_old_gymnasium_is_named_on_import(monkeypatch):
    monkeypatch.delattr(gym.vector, "AutoresetMode")
    monkeypatch.setattr(gym, "__version__", "0.29.1")
    monkeypatch.delitem(sys.modules, "trajectories.integrations.gymnasium")
    with pytest.raises(ImportError, match=r"Gymnasium 1\.1 or later, but this is 0\.29\.1"):
        importlib.import_module("trajectories.integrations.gymnasium")


def test_a_record_is_an_ordinary_wrapper():
    env, traces = recorded(gym.make("CartPole-v1"))
    assert isinstance(env, Record)
    assert env.spec.id == "CartPole-v1"
    gym.wrappers.RecordEpisodeStatistics(env).step(0)
    gym.wrappers.vector.ClipReward(recorded(counters())[0], 0, 1).step([0, 0])
    assert len(traces) == 1


@pytest.mark.parametrize("mode", [None, NEXT, SAME])
def test_plain_steps_are_the_transitions_without_next_state(mode):
    def recorded(transitions):
        traces = tj.CircularTraces(None, num_envs=mode and 2, transitions=transitions)
        make = partial(gym.make, "CartPole-v1")
        env = Record(SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make(), traces)
        for seed, steps in enumerate([3, 25 if mode else 5]):
            env.reset(seed=seed)
            for _ in range(steps):
                env.step([1, 0] if mode else 1)
        return traces

    plain, whole = recorded(False), recorded(True)
    assert_same(plain[:], {name: x for name, x in whole[:].items() if name != "next_state"})
    assert_same(plain.episodes(), whole.episodes())


def test_record_needs_only_four_names_of_what_it_pushes_into():
    schema = {"state": tj.Trace(1), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    traces, direct = (tj.CircularPrioritizedTraces(99, schema, num_envs=2) for _ in range(2))
    names = "push", "end_episode", "schema", "num_envs"
    for into in SimpleNamespace(**{name: getattr(traces, name) for name in names}), direct:
        envs = Record(counters(), into)
        envs.reset()
        for t in range(7):
            envs.step([0, 1], priority=[t + 1, 2])
    assert len(traces) > 7
    assert_same(traces[:], direct[:])
    assert_same(traces["priority"], direct["priority"])
