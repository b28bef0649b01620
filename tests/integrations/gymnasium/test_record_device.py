"""`Record` into traces on a device."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import trajectories as tj
from trajectories.integrations.gymnasium import Record

from ...traces.test_device import assert_alike, device, simulated  # noqa: F401
from .test_record_simulators import Grid, Lives

pytestmark = pytest.mark.filterwarnings("ignore::trajectories.BoundaryWarning")


class Counters(gym.Env):
    """Environment i counts i + 2 steps, and then resets within the step, in one reused tensor."""

    is_vector_env = True
    single_observation_space = gym.spaces.Box(0, np.inf, (50,))
    single_action_space = gym.spaces.Box(0, np.inf, (1,))

    def __init__(self, where, finals):
        self.num_envs, self.finals, self.ids = 4, finals, torch.arange(4, device=where)
        self.shown = torch.zeros(4, 50, device=where)

    def reset(self, *, seed=None, options=None):
        return self.shown.zero_(), {}

    def step(self, action):
        self.shown += 1
        reward, final = self.shown[:, 0] + action, self.shown.clone()
        over, odd = final[:, 0] == self.ids + 2, self.ids % 2 == 1
        self.shown *= ~over[:, None]
        action.zero_()
        info = {"batched": {"final_obs": final}, "listed": {"final_obs": list(final)}, None: {}}
        return self.shown, reward, over & odd, over & ~odd, info[self.finals]


@pytest.mark.parametrize("finals", ["batched", "listed", None])
def test_a_simulators_observations_never_reach_the_host(device, request, finals):  # noqa: F811
    gpu = request.getfixturevalue("simulated") if "simulated" in request.fixturenames else None
    both = [tj.CircularTraces(99, num_envs=4, device=where) for where in (None, device)]
    for traces in both:
        normalize = tj.Normalize("state")
        trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1), transform=normalize)
        envs = Record(Counters(device, finals), trajectory)
        envs.reset()
        for time in range(9):
            action = torch.full((4,), float(time), device=device)
            before = gpu and (len(gpu.waits), sum(gpu.fetched))
            envs.step(action, value=action + 1)
            if gpu and traces.device:
                assert len(gpu.waits) - before[0] == 2
                assert sum(gpu.fetched) - before[1] == 4 * (2 + 4 + 1)  # flags, reward, follows
    assert_alike(*both)
    assert len(both[1].episodes().key) > 9


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_stacks_of_arrays_are_recorded_as_on_the_host(device, mode):  # noqa: F811
    both = []
    for where in (None, device):
        lives = SyncVectorEnv([lambda: Lives("zero")] * 2, autoreset_mode=mode) if mode else None
        traces = tj.CircularTraces(99, num_envs=mode and 2, device=where)
        env = Record(lives or Lives("zero"), traces, stacked=True)
        env.reset(seed=0)
        for _ in range(20):
            ended = env.step([0, 1] if mode else 1)[2]
            if mode in (None, AutoresetMode.DISABLED) and np.any(ended):
                env.reset(options=mode and {"reset_mask": ended})
        both.append(traces)
    assert_alike(*both)


def test_text_goes_beside_tensors_and_a_pickle_goes_on():
    state = {"direction": tj.Trace((), "uint8"), "mission": tj.Trace((), "U64")}
    schema = {"state": state, "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    traces = tj.CircularTraces(9, schema, num_envs=2, device="cpu")
    envs = Record(SyncVectorEnv([Grid] * 2, autoreset_mode=AutoresetMode.SAME_STEP), traces)
    envs.reset()
    envs, traces = pickle.loads(pickle.dumps((envs, traces)))
    envs.step([0, 1])
    assert traces["next_state"]["mission"].tolist() == ["done"] * 2
    assert traces["next_state"]["direction"].tolist() == [1, 1]
