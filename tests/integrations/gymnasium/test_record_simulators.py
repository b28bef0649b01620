"""Environments in the forms of Isaac Lab, ManiSkill and EnvPool."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

import trajectories as tj
from trajectories.integrations.gymnasium import Record


class Simulator(gym.Env):
    """Like Isaac Lab's. Environment i shows 10i, 10i + 1, … and then 100 more, in one tensor."""

    is_vector_env = True
    single_observation_space = spaces.Dict(policy=spaces.Box(0, np.inf, (1,)))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, lengths, terminal, finals):
        self.num_envs, self.finals = len(lengths), finals
        self.lengths, self.terminal = torch.tensor(lengths), torch.tensor(terminal)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if finals else {}

    def reset(self, *, seed=None, options=None):
        self.shown = 10.0 * torch.arange(self.num_envs)[:, None]
        return {"policy": self.shown}, {}

    def step(self, action):
        self.shown += 1
        reward, over = self.shown[:, 0].clone(), self.shown[:, 0] % 10 == self.lengths
        info = {"final_obs": {"policy": self.shown.clone()}} if self.finals and over.any() else {}
        self.shown[over, 0] += 100 - self.lengths[over]
        return {"policy": self.shown}, reward, over & self.terminal, over & ~self.terminal, info


def simulate(simulator, steps):
    traces = tj.CircularTraces(99, num_envs=simulator.num_envs)
    envs = Record(gym.wrappers.OrderEnforcing(simulator), traces)
    envs.reset()
    for _ in range(steps):
        states = envs.step(torch.zeros(envs.num_envs, 2))[0]
    assert states["policy"] is simulator.shown
    assert traces.cuts == 0
    return traces


def episodes(traces):
    batch = tj.EpisodesSampler(partial=True).sample(traces)
    return [episode[:, 0].tolist() for episode in batch.next_state["policy"]]


@pytest.mark.parametrize("count", [1, 2])
def test_a_simulators_episodes_end_on_their_final_observations(count):
    traces = simulate(Simulator([2, 3][:count], [False, True][:count], finals=True), 4)
    assert episodes(traces) == [[1, 2], [101, 102], [11, 12, 13], [111]][: 2 * count]
    assert traces["truncated"][:4].tolist() == [False, True] * 2


def test_without_final_observations_nothing_bootstraps_from_a_reset():
    with pytest.warns(tj.BoundaryWarning, match="no 'final_obs'.*compute_final_obs=True") as caught:
        traces = simulate(Simulator([3, 3, 1], [False, True, False], finals=False), 4)
    assert len(caught) == 1
    assert episodes(traces) == [[1, 2], [101], [11, 12, 12], [111]]
    assert traces["reward"][traces["terminated"]].tolist() == [13]


class Skills(gym.vector.VectorEnv):
    """Like ManiSkill's with `auto_reset=False`. All count their steps, and are truncated from 2."""

    single_observation_space, single_action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)
    num_envs, auto_reset = 2, False

    def __init__(self):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.shown = torch.zeros(2, 1)

    @property
    def unwrapped(self):
        return gym.Env()  # which knows nothing of `auto_reset`

    def reset(self, *, seed=None, options=None):
        self.shown[(options or {}).get("env_idx", slice(None))] = 0
        return self.shown, {}

    def step(self, action):
        self.shown += 1
        return self.shown, torch.ones(2), torch.zeros(2).bool(), self.shown[:, 0] >= 2, {}


def test_without_auto_reset_every_step_is_recorded_whoever_is_reset_and_when():
    traces = tj.CircularTraces(99, num_envs=2)
    envs = Record(gym.vector.VectorWrapper(Skills()), traces)
    envs.reset()
    for _ in range(2):
        envs.step([0, 0])
        envs.reset(options={"env_idx": torch.tensor([1])})
        envs.step([0, 0])
    batch = tj.EpisodesSampler(partial=True).sample(traces)
    assert [x[:, 0].tolist() for x in batch.next_state] == [[1, 2], [3], [4], [1], [1, 2], [1]]
    assert traces["truncated"].tolist() == [False, True, True, True, False, False, True, False]
    assert (traces["next_state"] == traces["state"] + 1).all()


class Renamed(gym.Wrapper):
    """It hands over the final observations in another form."""

    def __init__(self, env, form):
        super().__init__(env)
        self.form = form

    def step(self, action):
        *outcome, info = self.env.step(action)
        ended = (outcome[2] | outcome[3]).numpy()
        return *outcome, self.form(info["final_obs"]["policy"].numpy(), ended) if info else {}


def each(finals, ended):
    return [{"policy": final} if end else None for final, end in zip(finals, ended, strict=True)]


@pytest.mark.parametrize("name", ["final_obs", "final_observation", "terminal_observation"])
@pytest.mark.parametrize(
    "form",
    [
        lambda name, *pair: [{name: x} if x else {} for x in each(*pair)],
        lambda name, *pair: {name: each(*pair)},
        lambda name, *pair: {name: np.array(each(*pair))},
        lambda name, x, ended: {name: {"policy": x, "_policy": ended}, f"_{name}": ended},
        lambda name, x, ended: {name: {"policy": np.where(ended[:, None], x, np.float64([1e300]))}},
        lambda name, x, ended: {name: {"policy": np.where(ended[:, None], x, None)}},
    ],
)
def test_final_observations_are_found_under_every_name_and_in_every_form(name, form):
    traces = tj.CircularTraces(99, num_envs=3)
    simulator = Simulator([3, 2, 3], [False] * 3, finals=True)
    envs = Record(Renamed(simulator, partial(form, name)), traces)
    envs.reset()
    for _ in range(6):
        envs.step(torch.zeros(3, 2))
    first, last = [[1, 2, 3], [101, 102, 103]], [[21, 22, 23], [121, 122, 123]]
    assert episodes(traces) == [*first, [11, 12], [111, 112], [211, 212], *last]


class Mission(spaces.Space):
    """Like MiniGrid's, which is none of Gymnasium's classes."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Mission)


class Grid(gym.Env):
    observation_space = spaces.Dict(direction=spaces.Discrete(4), mission=Mission())
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"direction": 0, "mission": "get to the goal"}, {}

    def step(self, action):
        return {"direction": 1, "mission": "done"}, 0, False, True, {}


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_declared_trace_serves_for_a_space_of_any_class(num_envs):
    env = SyncVectorEnv([Grid] * 2, autoreset_mode=AutoresetMode.SAME_STEP) if num_envs else Grid()
    with pytest.raises(tj.SchemaError, match=r"\['mission'\] cannot hold a Mission .* declare it"):
        Record(env, tj.CircularTraces(9, num_envs=num_envs))
    state = {"direction": tj.Trace((), "uint8"), "mission": tj.Trace((), "U64")}
    schema = {"state": state, "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    env = Record(env, traces := tj.CircularTraces(9, schema, num_envs=num_envs))
    env.reset()
    env.step(env.action_space.sample())
    assert traces["state"]["mission"].tolist() == ["get to the goal"] * (num_envs or 1)
    assert traces["next_state"]["mission"].tolist() == ["done"] * (num_envs or 1)


class Lives(gym.Env):
    """Like EnvPool's Atari: frames 1, 2, 3, … in a stack that only every third reset clears."""

    observation_space = spaces.Box(0, 999, (4, 1))
    action_space = spaces.Discrete(2)

    def __init__(self, padding):
        self.padding, self.frame, self.resets = padding, 0, 0

    def show(self):
        self.frame += 1
        self.stack = np.float32([*self.stack[1:], [self.frame]])
        return self.stack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.resets % 3 == 0:
            self.stack = np.full((4, 1), (self.frame + 1) * (self.padding == "repeat"))
        self.resets += 1
        return self.show(), {}

    def step(self, action):
        return self.show(), 1, self.np_random.random() < 0.25, False, {}


def stacks(traces, padding):
    sampler = tj.BatchSampler(batch_size=1, stack=4, padding=padding)
    batch = sampler.gather(traces, sampler.eligible(traces))
    return batch.state.tolist(), batch.next_state.tolist()


class Wide(gym.ObservationWrapper):
    observation_space = spaces.Box(0, 999, (4, 16))

    def observation(self, observation):
        return observation.repeat(16, axis=1)


@pytest.mark.parametrize("padding", ["repeat", "zero"])
@pytest.mark.parametrize("options", [{"capacity": None}, {"capacity": 9, "compressed": "state"}])
def test_after_a_lost_life_batches_have_the_stacks_that_the_environment_gave(padding, options):
    inner, traces = Wide(Lives(padding)), tj.CircularTraces(**options)
    env = Record(inner, traces, stacked=True)
    state, seen = env.reset(seed=0)[0], []
    for _ in range(60):
        assert (state[:, :1] == inner.unwrapped.stack).all()
        after, _, terminated, _, _ = env.step(0)
        seen.append((state.tolist(), after.tolist()))
        state = env.reset()[0] if terminated else after
        batch = list(zip(*stacks(pickle.loads(pickle.dumps(traces)), padding), strict=True))
        assert batch == seen[-len(batch) :]
        assert len(batch) >= len(traces) - 3
    assert env.unwrapped.resets > 9
    (copy := tj.CircularTraces(None)).extend_from(traces)
    assert stacks(copy, padding)[0][3 - len(traces) :] == [x for x, _ in seen[3 - len(traces) :]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_environment_of_a_vector_loses_its_own_lives(mode):
    inner = SyncVectorEnv([lambda: Lives("repeat")] * 2, autoreset_mode=mode)
    envs = Record(inner, traces := tj.CircularTraces(299, num_envs=2), stacked=True)
    states, seen, due = envs.reset(seed=0)[0], [[], []], np.zeros(2, bool)
    for _ in range(60):
        for i in np.flatnonzero(~due):
            seen[i].append(states[i].tolist())
        states, _, terminated, _, _ = envs.step([0, 0])
        due = terminated & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED and terminated.any():
            states = envs.reset(options={"reset_mask": terminated})[0]
    assert stacks(traces, "repeat")[0] == seen[0] + seen[1]
    assert len(tj.EpisodesSampler().eligible(traces)) == traces["terminated"].sum() > 9


def test_a_pool_that_steps_only_some_environments_is_refused():
    pool = SyncVectorEnv([lambda: Lives("repeat")] * 2)
    pool.config = {"num_envs": 2, "batch_size": 1}
    with pytest.raises(ValueError, match="batch_size=1 with num_envs=2"):
        Record(pool, tj.CircularTraces(9, num_envs=2))


def test_plain_steps_refuse_a_stack_that_outlives_its_episode():
    env = Record(Lives("repeat"), tj.CircularTraces(99, transitions=False), stacked=True)
    env.reset(seed=0)
    with pytest.raises(tj.SchemaError, match=r"lost life.*transitions=False"):
        [env.reset() for _ in range(60) if env.step(0)[2]]
