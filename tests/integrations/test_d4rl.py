import re
import textwrap
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations import _datasets
from trajectories.integrations.d4rl import load_dataset


def dataset(**changes):
    """Episodes that are terminal, timed out, timed out at once, both, and unfinished."""
    states = np.float32([0, 1, 10, 11, 12, 20, 30, 31, 40, 41, 42])
    arrays = {
        "observations": np.stack([states, -states], 1),
        "actions": states.astype(np.int16),
        "rewards": states[:, None].astype(np.float64),
        "terminals": np.isin(states, [1, 31]).astype(np.float32),
        "timeouts": np.isin(states, [12, 20, 31]),
    }
    return {name: x for name, x in (arrays | changes).items() if x is not None}


NEXT = dataset()["observations"] + np.float32([1, -1])


def as_hdf5(arrays, path):
    with h5py.File(path, "w") as file:
        file.update(arrays | {"infos/qpos": np.zeros(3)})
    return path


def as_npz(arrays, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays, infos=np.array([{}]))
    return path


def by_columns(arrays, path):
    return str(as_npz({name: np.asfortranarray(x) for name, x in arrays.items()}, path))


@pytest.fixture(params=[lambda arrays, _: arrays, as_hdf5, as_npz, by_columns])
def source(request, tmp_path):
    return lambda **changes: request.param(dataset(**changes), tmp_path / "data")


@pytest.fixture(params=[1, 1 << 24])
def _pieces(request, monkeypatch):
    monkeypatch.setattr(_datasets, "PIECE_BYTES", request.param)


def episodes(traces, name="reward"):
    return tj.EpisodesSampler().sample(traces)[name].tolist()


def flagged(traces):
    return [traces["reward"][traces[flag]].tolist() for flag in ("terminated", "truncated")]


@pytest.mark.usefixtures("_pieces")
def test_a_next_state_is_the_following_row_of_the_same_episode(source):
    traces = load_dataset(source())
    assert episodes(traces) == [[0, 1], [10, 11], [30, 31], [40, 41]]
    assert traces["next_state"][:, 0].tolist() == [1, 1, 11, 12, 31, 31, 41, 42]
    assert flagged(traces) == [[1, 31], [11, 31]]
    expected = {"state": tj.Trace(2), "action": tj.Trace((), "int16"), "reward": tj.Trace((), "f8")}
    assert (traces.schema, traces.cuts) == (expected, 0)


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize(("changes", "truncated"), [({}, [31]), ({"timeouts": None}, [])])
def test_with_next_observations_every_step_is_kept(source, changes, truncated):
    traces = load_dataset(source(next_observations=NEXT, **changes))
    assert episodes(traces) == [[0, 1], [10, 11, 12], [20], [30, 31], [40, 41, 42]]
    assert traces["next_state"].tolist() == NEXT.tolist()
    assert flagged(traces) == [[1, 31], [12, 20, *truncated]]


def test_an_end_that_no_flag_marks_is_reported_and_loses_no_step():
    with pytest.warns(tj.BoundaryWarning, match="was cut there") as caught:
        traces = load_dataset(dataset(next_observations=NEXT, timeouts=np.zeros(11)))
    assert (len(caught), len(traces), traces.cuts) == (1, 11, 2)


def test_a_group_of_observations_is_a_dict(tmp_path):
    arrays = dataset()
    arrays["observations/a"], arrays["observations/b"] = arrays.pop("observations").T
    traces = load_dataset(as_hdf5(arrays, tmp_path / "data"))
    assert traces["next_state"]["b"][:3].tolist() == [-1, -1, -11]


def test_a_dataset_is_added_to_a_stream_as_episodes_of_its_own():
    traces = tj.CircularPrioritizedTraces(40, num_envs=2)
    trajectory = tj.Trajectory(traces, tj.BatchSampler(batch_size=1))
    stream = trajectory.stream(1)
    stream.push(state=[9.0, 9.0], action=0, reward=9, next_state=[0, 0])
    assert load_dataset(dataset(), stream) is stream
    assert episodes(traces) == [[9], [0, 1], [10, 11], [30, 31], [40, 41]]
    assert trajectory.controller.inserted == 9
    with pytest.raises(TypeError, match="into must"):
        load_dataset(dataset(), [])
    with pytest.raises(TypeError, match=r"stream\(index\)"):
        load_dataset(dataset(), traces)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timeouts": None}, "'timeouts' is missing"),
        ({"rewards": None}, "'rewards' is missing"),
        ({"actions": np.zeros(10)}, r"'actions' has shape \(10,\), but 'observations'"),
        ({"observations": np.zeros((10, 2))}, r"'observations' has shape \(10, 2\), but 'actions'"),
        ({"next_observations": np.zeros((11, 3))}, "'next_observations' needs"),
        ({"terminals": np.arange(11) // 10 * 2}, "'terminals' holds bool, but got 2"),
        ({"actions": np.arange(11) // 9 / 2}, "'action' holds int64, but got 0.5"),
    ],
)
def test_a_bad_array_is_named_and_nothing_is_stored(source, changes, message, monkeypatch):
    monkeypatch.setattr(_datasets, "PIECE_BYTES", 100)
    schema = {"state": tj.Trace(2), "action": tj.Trace((), "int64"), "reward": tj.Trace()}
    traces = tj.CircularTraces(20, schema)
    with pytest.raises(tj.SchemaError, match=message):
        load_dataset(source(**changes), traces)
    assert len(traces) == 0


def test_a_file_that_is_no_dataset_is_refused(tmp_path):
    path = tmp_path / "data"
    with pytest.raises(tj.SchemaError, match="'actions' holds pickled objects"):
        load_dataset(as_npz(dataset(actions=np.array([{}] * 11)), path))
    with zipfile.ZipFile(as_npz(dataset(), tmp_path / "whole")) as whole:  # noqa: SIM117
        with zipfile.ZipFile(path, "w") as cut:
            for name in whole.namelist():
                cut.writestr(name, whole.read(name)[: -1 if name == "rewards.npy" else None])
    with pytest.raises(tj.SchemaError, match="'rewards' has fewer bytes"):
        load_dataset(path)
    path.write_text("observations,actions")
    with pytest.raises(ValueError, match="neither an HDF5 nor an npz file"):
        load_dataset(path)
    with pytest.raises(tj.NotEnoughData):
        load_dataset({name: array[:1] for name, array in dataset().items()})


@pytest.mark.usefixtures("_pieces")
@pytest.mark.parametrize("changes", [{}, {"next_observations": NEXT, "timeouts": None}])
@pytest.mark.parametrize(("num_envs", "earlier"), [(1, 0), (1, 2), (3, 2)])
def test_steps_that_do_not_fit_are_refused_with_the_least_capacity(changes, num_envs, earlier):
    def load(capacity):
        traces = tj.CircularTraces(capacity, num_envs=num_envs)
        for t in range(earlier):
            traces.stream(num_envs - 1).push(
                state=[t, 0.0], action=0, reward=0, next_state=[t + 1, 0]
            )
        load_dataset(dataset(**changes), traces.stream(num_envs - 1))
        return len(traces)

    with pytest.raises(ValueError, match=f"do not fit into traces of capacity {4 * num_envs}") as e:
        load(4 * num_envs)
    enough = int(re.search(r"capacity of (\d+)", str(e.value))[1])
    assert load(enough) == earlier + len(load_dataset(dataset(**changes)))
    with pytest.raises(ValueError, match="do not fit"):
        load(enough - num_envs)


@pytest.mark.parametrize("rewards", [{}, {"rewards": np.zeros(5)}])
def test_the_error_for_ogbenchs_arrays_has_lines_that_invent_no_terminal_step(rewards):
    data = {"observations": [0, 1, 2, 10, 11], "actions": [0] * 5, "terminals": [0, 0, 1, 0, 1]}
    with pytest.raises(tj.SchemaError, match="OGBench") as error:
        load_dataset(data := data | rewards)
    assert ("add timeouts that are all False" in str(error.value)) == bool(rewards)
    exec(textwrap.dedent(str(error.value).split(":\n")[-1]), names := {"np": np, "data": data})
    traces = load_dataset(names["data"])
    assert episodes(traces, "next_state") == [[1, 2], [11]]
    assert not traces["terminated"].any()


@pytest.mark.parametrize("write", [as_hdf5, as_npz])
def test_a_file_is_never_in_memory_whole(write, tmp_path, monkeypatch):
    monkeypatch.setattr(_datasets, "PIECE_BYTES", 1 << 18)
    arrays = dict.fromkeys(dataset(), np.zeros(8000)) | {
        "observations": np.ones((8000, 1000), "f4")
    }
    path = write(arrays, tmp_path / "data")
    traces = load_dataset(path, tj.CircularTraces(16_001))
    tracemalloc.start()
    load_dataset(path, traces)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < arrays["observations"].nbytes / 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"next_observations": NEXT, "timeouts": None},
        {"next_observations": NEXT, "timeouts": [0] * 11},
    ],
)
def test_plain_steps_get_every_row_in_its_episode(changes):
    traces = load_dataset(dataset(**changes), tj.CircularTraces(None, transitions=False))
    assert traces["action"].tolist() == dataset()["actions"].tolist()
    assert traces.episodes().steps.tolist() == [2, 3, 1, 2, 3]
    assert traces.episodes().terminated.tolist() == [True, False, False, True, False]
