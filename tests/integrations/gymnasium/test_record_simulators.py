"""Environments in the forms of Isaac Lab and EnvPool."""

import pickle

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
    with pytest.warns(tj.BoundaryWarning, match="no 'final_obs'") as caught:
        traces = simulate(Simulator([3, 3, 1], [False, True, False], finals=False), 4)
    assert len(caught) == 1
    assert episodes(traces) == [[1, 2], [101], [11, 12, 12], [111]]
    assert traces["reward"][traces["terminated"]].tolist() == [13]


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
