import gymnasium as gym
import numpy as np
import pytest
from ale_py import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import trajectories as tj
from trajectories.integrations.gymnasium import Record

from .logs import NAMES, Log, assert_stored

ALE_MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def replayed(game, seed, actions, options):
    """The steps of one emulator of its own, reset by hand, that takes `actions`."""
    env = AtariVectorEnv(game, 1, **options)
    [state], _ = env.reset(seed=seed)
    steps = []
    for action in actions:
        if action is None:
            [state], _ = env.reset()
            continue
        [after], [reward], [terminated], [truncated], _ = env.step(np.array([action]))
        step = state, action, reward, after, terminated, truncated
        steps.append(dict(zip(NAMES, step, strict=True)))
        state = env.reset()[0][0] if terminated or truncated else after
    return steps


@pytest.mark.parametrize("mode", ALE_MODES)
@pytest.mark.parametrize(
    ("game", "options", "flag"),
    [
        ("pong", {"max_num_frames_per_episode": 300}, "truncated"),
        ("breakout", {"episodic_life": True, "stack_num": 1}, "terminated"),
    ],
)
def test_ale_is_stored_and_stacked_as_separate_emulators_play_it(game, options, flag, mode):
    traces = tj.CircularTraces(1000, num_envs=2, compressed="state")
    atari = AtariVectorEnv(game, 2, autoreset_mode=mode, **options)
    atari.metadata["autoreset_mode"] = None  # as a later environment would change it for all
    envs = Record(atari, traces, stacked=True)
    atari.metadata["autoreset_mode"] = mode
    states, info = envs.reset(seed=5)
    rng = np.random.default_rng(0)
    taken, shown = [[], []], [[], []]
    for t in range(170):
        if t == 9:
            states, info = envs.reset(options={"reset_mask": np.array([False, True])})
            taken[1].append(None)
        actions, frames = rng.integers(4, size=2), info["episode_frame_number"]
        after, _, terminated, truncated, info = envs.step(actions)
        for i in np.flatnonzero((info["episode_frame_number"] > frames) | terminated | truncated):
            taken[i].append(actions[i])
            shown[i].append(states[i])
        states = after

    stacking = {"stack": options.get("stack_num", 4), "padding": "zero"}
    assert_stored(traces, [replayed(game, 5 + i, taken[i], options) for i in (0, 1)], **stacking)
    sampler = tj.BatchSampler(batch_size=1, **stacking)
    assert np.array_equal(
        sampler.gather(traces, sampler.eligible(traces)).state, shown[0] + shown[1]
    )
    assert traces.schema["state"] == tj.Trace((84, 84), "uint8")
    assert traces[flag].sum() >= 4
    assert traces.nbytes < len(traces) * 84 * 84 / 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_pong_under_gymnasiums_frame_stack_is_stored_as_each_environment_logged_it(mode):
    def make(limit):
        env = gym.make("ALE/Pong-v5", obs_type="grayscale", max_episode_steps=limit)
        return Log(gym.wrappers.FrameStackObservation(env, 4))

    traces = tj.CircularTraces(200, num_envs=2)
    inner = SyncVectorEnv([lambda: make(23), lambda: make(31)], autoreset_mode=mode)
    envs = Record(inner, traces, stacked=True)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(70):
        truncated = envs.step(envs.action_space.sample())[3]
        if mode is AutoresetMode.DISABLED and truncated.any():
            envs.reset(options={"reset_mask": truncated})
    assert_stored(traces, inner.get_attr("steps"), stack=4)
    assert traces["truncated"].sum() >= 4


@pytest.mark.parametrize("option", [{"life_loss_info": True}, {"batch_size": 1}])
def test_a_mode_that_cannot_be_recorded_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Record(gym.make_vec("ALE/Pong-v5", 2, **option), tj.CircularTraces(9, num_envs=2))


@pytest.mark.parametrize("mode", ALE_MODES)
def test_life_loss_info_without_a_spec_is_refused_before_a_wrong_step_is_stored(mode):
    traces = tj.CircularTraces(100, num_envs=1)
    envs = Record(AtariVectorEnv("breakout", 1, life_loss_info=True, autoreset_mode=mode), traces)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="life_loss_info"):
        list(map(envs.step, np.ones((50, 1), int)))
    assert not traces["terminated"][:-1].any()
    assert np.array_equal(traces["state"][:, 1:], traces["next_state"][:, :-1])
