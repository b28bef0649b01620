"""What every reader shares: a dataset is stored whole, or not at all."""

import itertools
import re
import tracemalloc
from functools import partial

import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations import d4rl
from trajectories.integrations.lerobot import load_dataset
from trajectories.traces.storage import memory

from ..helpers import assert_same, interrupted
from . import robots
from .robots import (
    LENGTHS,
    VIDEO,
    counted,
    edit_rows,
    garble,
    write_lerobot,
)

pytestmark = pytest.mark.usefixtures("in_pieces_of_four_steps")

ALL = list(range(sum(LENGTHS)))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its pictures take 42 MB."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(robots, "SHAPE", (512, 512))
        return write_lerobot(tmp_path_factory.mktemp("large"))


def test_what_cannot_fit_is_refused_before_decoding(large, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 20_000_000)
    for into in (None, tj.CircularTraces(None)):
        with pytest.raises(
            MemoryError,
            match=r"steps needs 4.,...,... .* Pass decode=False.*jpeg=.*size=.*directory=",
        ):
            load_dataset(large, into)
    assert not decoded
    for cure in ({"decode": False}, {"jpeg": 90}, {"size": (64, 64)}, {"directory": tmp_path}):
        assert counted(load_dataset(large, **cure)[-2:].state["images.top"]) == ALL[-2:]


def test_pictures_are_resized_as_they_come(large):
    load_dataset(large, size=(8, 8), episodes=[2])
    tracemalloc.start()
    load_dataset(large, size=(8, 8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 9 * 512 * 512 * 3  # one episode of one camera


def test_given_traces_decide_what_is_read_and_how(written, decoded):
    state = {"state": tj.Trace(2, "float64")}
    into = tj.CircularPrioritizedTraces(99, {"state": state, "action": tj.Trace(2)})
    into.push(state={"state": [7, 7]}, action=[0, 0], next_state={"state": [0, 0]})
    assert load_dataset(written, into) is into
    assert into.episodes().steps.tolist() == [1, 6, 8, 4, 6]
    assert not decoded


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"action": tj.Trace(2, "int64")}, "episode 0 of .* holds int64, but got 0.5"),
        ({"action": tj.Trace(2, "U20")}, "episode 0 of .* takes text"),
        ({"state": {"images.top": tj.Trace((3, 8, 8), "uint8")}}, r"episode 0 of .*mp4: .* size="),
        ({"force": tj.Trace()}, "episode 0 of .* differ in 'force'"),
    ],
)
def test_traces_that_cannot_hold_it_are_refused(written, schema, message, decoded):
    with pytest.raises(tj.SchemaError, match=message):
        load_dataset(written, tj.CircularTraces(99, schema, transitions=False))
    assert not decoded


@pytest.mark.parametrize("keyword", [{"jpeg": 90}, {"directory": "rows"}, {"transitions": True}])
def test_what_into_decides_cannot_be_asked_for_beside_it(written, keyword):
    into = tj.CircularTraces(99, transitions=False)
    with pytest.raises(ValueError, match=r"into= decides .*compressed="):
        load_dataset(written, into, **keyword)
    assert into.schema is None


@pytest.mark.parametrize("transitions", [False, True])
@pytest.mark.parametrize(("num_envs", "stream"), [(None, None), (3, None), (2, 1)])
def test_too_small_traces_are_refused_with_the_least_capacity(
    written, num_envs, stream, transitions
):
    def load(capacity):
        traces = tj.CircularTraces(capacity, num_envs=num_envs, transitions=transitions)
        before = load_dataset(written, traces.stream(0), cameras=[], episodes=[2]).owner[:]
        try:
            load_dataset(written, traces if stream is None else traces.stream(stream), cameras=[])
        except ValueError:
            assert_same(traces[:], before)
            raise
        return len(traces)

    streams = num_envs or 1
    with pytest.raises(ValueError, match="do not fit") as error:
        load(6 * streams)
    enough = int(re.search(r"capacity of (\d+)", str(error.value))[1])
    assert load(enough) == (28 if transitions else 32)
    with pytest.raises(ValueError, match="do not fit"):
        load(enough - streams)


@pytest.mark.parametrize("transitions", [False, True])
@pytest.mark.parametrize("num_envs", [None, 3])
def test_small_episodes_that_are_written_together_stay_apart(
    written, monkeypatch, num_envs, transitions
):
    def load():
        traces = tj.CircularTraces(99, num_envs=num_envs, transitions=transitions)
        load_dataset(written, traces, cameras=[])
        return traces[:], traces.episodes(), traces.cuts

    apart = load()
    monkeypatch.setattr("trajectories.integrations._datasets.PIECE_BYTES", 1 << 24)
    assert_same(load(), apart)


def test_a_group_of_streams_takes_each_episode_into_its_emptiest(written):
    traces = tj.CircularTraces(400, num_envs=4, transitions=False)
    load_dataset(written, traces.stream(range(1, 3)), cameras=[])
    episodes = traces.episodes()
    assert episodes.stream.tolist() == [1, 1, 2, 2]
    assert episodes.steps.tolist() == [LENGTHS[i] for i in (0, 2, 1, 3)]


def test_a_load_goes_where_rows_are_unused_and_not_where_steps_were_dropped(written):
    traces = tj.CircularTraces(2 * (sum(LENGTHS) + 4), num_envs=2, transitions=False)
    load_dataset(written, traces.stream(0), cameras=[])
    traces.drop(traces["key"])
    load_dataset(written, traces, cameras=[])
    assert traces.episodes().stream.tolist() == [1] * len(LENGTHS)


def test_a_load_leaves_the_streams_of_clients_alone(written):
    traces = tj.CircularTraces(99, {"action": tj.Trace(2)}, num_envs=2, transitions=False)
    client = traces.client(0)
    client.push(action=[7, 7])
    with pytest.raises(RuntimeError, match="stream 0 belongs to client"):
        load_dataset(written, traces.stream(range(2)))
    load_dataset(written, traces)
    with pytest.raises(ValueError, match="in 1 of the 2 streams, do not fit"):
        load_dataset(written, traces)
    client.push(action=[8, 8])
    episodes = traces.episodes()
    assert episodes.stream.tolist() == [0, 1, 1, 1, 1]
    assert episodes.steps.tolist() == [2, *LENGTHS]


def test_a_second_dataset_may_have_longer_tasks(written, root):
    edit_rows(root / "meta/tasks.parquet", lambda rows: rows[0].update(task="Slowly. " * 40))
    traces = load_dataset(written, tj.CircularTraces(99, transitions=False), cameras=[])
    tasks = load_dataset(root, traces, cameras=[])["task"].tolist()
    assert tasks[:2] + tasks[27:29] == [*robots.TASKS, robots.TASKS[0], "Slowly. " * 40]


def full_traces(root):
    traces = load_dataset(root, tj.CircularTraces(30), episodes=[0])
    steps = {name: value for name, value in traces[:].items() if name != "key"}
    while not traces.full:
        traces.extend(**steps)
    return traces


def test_traces_that_already_overwrite_their_oldest_steps_go_on_doing_so(written):
    traces = load_dataset(written, full_traces(written))
    assert traces.episodes().steps.tolist()[-4:] == [6, 8, 4, 6]


def test_damage_that_only_decoding_finds_overwrites_nothing_and_teaches_nothing(root):
    full = full_traces(root)
    before, normalize = full[:], tj.Normalize("action")
    learning = tj.Trajectory(tj.CircularTraces(99), tj.BatchSampler(batch_size=1), None, normalize)
    load_dataset(root, learning, episodes=[0])
    learnt = normalize({"action": np.ones((1, 2), "f4")})
    garble(root / VIDEO)
    for into in (full, learning):
        with pytest.raises(tj.SchemaError, match="episode 3"):
            load_dataset(root, into)
    assert_same(full[:], before)
    assert_same(normalize({"action": np.ones((1, 2), "f4")}), learnt)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_ctrl_c_leaves_the_whole_dataset_or_none_of_it(num_envs):
    """D4RL's reader opens no file here, so all of its moments can be tried."""
    data = {"observations": np.arange(9.0), "actions": [0] * 9, "rewards": [0] * 9}
    data |= {"terminals": np.isin(range(9), (2, 8)), "timeouts": [False] * 9}
    outcomes = set()
    for at in itertools.count(step=5):
        traces = tj.CircularTraces(40, num_envs=num_envs)
        for stream in range(num_envs or 1):
            traces.stream(stream).push(state=-2.0, action=0, reward=0, next_state=-1.0)
        stopped = interrupted(partial(d4rl.load_dataset, data, traces.stream(0)), at)
        outcomes.add(tuple(traces["state"].tolist()))
        if not stopped:
            break
    others = (-2,) * (num_envs == 2)
    assert outcomes == {(-2, *others), (-2, *range(9), *others)}
