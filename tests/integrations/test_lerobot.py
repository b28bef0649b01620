import json
import re
import shutil
import threading
import tracemalloc
import warnings

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset
from trajectories.traces import datasets
from trajectories.traces.storage import memory

from ..helpers import assert_same
from . import robots
from .robots import FRAMES, LENGTHS, counted, picture, write_lerobot

ALL = list(range(sum(LENGTHS)))
VIDEO = "videos/observation.images.top/chunk-000/file-001.mp4"  # episode 3 alone
DATA = "data/chunk-000/file-001.parquet"  # episodes 2 and 3


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("lerobot"))


@pytest.fixture
def root(written, tmp_path):
    """A copy to damage."""
    return shutil.copytree(written, tmp_path / "copy")


@pytest.fixture(autouse=True)
def _in_pieces_of_four_steps(monkeypatch):
    monkeypatch.setattr(datasets, "_PIECE_BYTES", 1)


@pytest.fixture
def decoded(monkeypatch):
    """The file of every frame that is decoded."""
    frames, real = [], av.open

    class Watched:
        def __init__(self, *arguments, **keywords):
            self.file = real(*arguments, **keywords)

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.file.close()

        def decode(self, stream):
            return (frames.append(self.name) or frame for frame in self.file.decode(stream))

    monkeypatch.setattr(av, "open", Watched)
    return frames


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_rows(path, change):
    rows = pq.read_table(path).to_pylist()
    change(rows)
    robots.write_table(path, rows)


@pytest.mark.parametrize("kind", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_frame_is_a_step_under_the_names_of_traces(version, kind, tmp_path, recwarn):
    traces = load_dataset(write_lerobot(tmp_path, version, kind))
    steps, frames = dict(traces[:]), np.array(ALL)
    for camera in ("top", "wrist"):
        pictures = steps["state"].pop(f"images.{camera}")
        due = np.stack([picture(frame, camera) for frame in ALL]).transpose(0, 3, 1, 2)
        assert pictures.dtype == np.uint8
        assert abs(pictures - due.astype(int)).max() <= (3 if kind == "video" else 0)
    assert steps.pop("task").tolist() == [robots.TASKS[frame % 2] for frame in ALL]
    expected = {
        "state": {"state": np.float32(frames[:, None] * [1, -1])},
        "action": np.float32(frames[:, None] * [1, -1] + 0.5),
        "reward": np.float32(frames / 4),
        "grip": np.int32([[[frame, 1], [2, 3]] for frame in ALL]),
        "episode_index": np.repeat(np.arange(4), LENGTHS),
        "terminated": frames == 5,
        "truncated": np.isin(frames, (14, 19, 26)),
        "key": traces["key"],
    }
    assert_same(steps, expected)
    assert (traces.episodes().steps.tolist(), traces.transitions) == (list(LENGTHS), False)
    assert not recwarn


@pytest.mark.parametrize("jpeg", [None, 95])
def test_transitions_are_those_of_add_episode(written, jpeg):
    plain, expected = load_dataset(written, jpeg=jpeg), None
    for frames in FRAMES:
        episode = dict(plain.at(plain["key"][frames], list(plain.schema)))
        expected = tj.CircularTraces(99, plain.schema) if expected is None else expected
        del episode["key"]
        expected.add_episode(terminated=bool(frames[0] == 0), **episode)
    traces = load_dataset(written, transitions=True, jpeg=jpeg)
    assert_same(traces[:], expected[:])
    assert (len(traces), traces.cuts) == (len(ALL) - 3, 0)


@pytest.mark.parametrize("episodes", [[3, 0], np.array([2]), range(1, 3), {1, 3}])
@pytest.mark.parametrize("cameras", [["images.top"], "images.wrist"])
def test_only_what_is_asked_for_is_read(written, episodes, cameras, decoded):
    state = load_dataset(written, episodes=episodes, cameras=cameras)["state"]
    (camera,) = state.keys() - {"state"}
    due = np.concatenate([FRAMES[episode] for episode in sorted(episodes)]).tolist()
    assert counted(state[camera]) == state["state"][:, 0].tolist() == due
    assert camera in cameras
    assert all(camera in file for file in decoded)


def test_each_frame_is_decoded_once_and_no_thread_is_left(written, decoded):
    load_dataset(written, transitions=True)
    assert len(decoded) == 2 * len(ALL)
    assert "trajectories-camera" not in [thread.name for thread in threading.enumerate()]


def test_without_cameras_no_video_is_needed(root):
    shutil.rmtree(root / "videos")
    assert list(load_dataset(root, cameras=[])["state"]) == ["state"]


def test_resizing_averages_fine_stripes_rather_than_picks_some(root):
    stripes = np.zeros((*robots.SHAPE, 3), np.uint8)
    stripes[:, ::6] = 240
    robots.write_video(root / VIDEO, [stripes] * 7)
    state = load_dataset(root, episodes=[3], size=(4, 8))["state"]
    assert state["images.top"].shape == (7, 3, 4, 8)
    assert abs(state["images.top"][..., 1:-1] - 40.0).max() < 4
    assert counted(state["images.wrist"]) == FRAMES[3].tolist()


def test_pictures_can_be_jpeg_on_disk(written, tmp_path):
    traces = load_dataset(written, jpeg=80, directory=tmp_path)
    assert traces.compressed == {("state", f"images.{x}"): tj.JPEG(80) for x in ("top", "wrist")}
    assert counted(traces["state"]["images.top"]) == ALL
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize(("use_log", "middle"), [(True, 3000), (False, 4000)])
def test_a_depth_video_gives_millimetres(root, use_log, middle):
    """Shifted, the depths run from 2 to 8 metres, whose geometric mean is 4."""
    codes = [np.full(robots.SHAPE, code, np.uint16) for code in [0, 2048, *[4095] * 5]]
    robots.write_video(root / VIDEO, codes, "libx265", "gray12le")
    info = {"is_depth_map": True, "video.depth_min": 1, "video.depth_max": 7, "video.shift": 1}
    info["video.use_log"] = use_log
    edit_info(root, lambda x: x["features"]["observation.images.top"].update(info=info))
    depth = load_dataset(root, episodes=[3], jpeg=90)["state"]["images.top"]
    assert (depth.shape, depth.dtype) == ((7, 1, *robots.SHAPE), np.float32)
    assert depth[:3, 0, 0, 0].tolist() == [1000, middle + 1, 7000]


@pytest.mark.parametrize(("unit", "depth"), [("mm", np.uint16(1500)), ("m", np.float32(1.5))])
def test_depth_pictures_give_millimetres(tmp_path, unit, depth):
    root, name = write_lerobot(tmp_path, kind="image"), "observation.images.top"
    cell = robots.encoded(np.full(robots.SHAPE, depth), "TIFF")
    edit_rows(root / DATA, lambda rows: [row.update({name: cell}) for row in rows])
    info = {"is_depth_map": True, "depth_unit": unit}
    edit_info(root, lambda x: x["features"][name].update(info=info))
    found = load_dataset(root, episodes=[3], size=(2, 3))["state"]["images.top"]
    np.testing.assert_allclose(found, np.full((7, 1, 2, 3), 1500, "f4"), 1e-6, strict=True)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_video_one_frame_short_repeats_its_last_and_not_the_next_episodes(tmp_path, version):
    root = write_lerobot(tmp_path, version, lost=[14])
    with pytest.warns(UserWarning, match=r"episode 1 of .*\.mp4: .* one frame short"):
        traces = load_dataset(root)
    assert counted(traces["state"]["images.top"]) == [*range(14), 13, *range(15, 27)]


def test_a_video_two_frames_short_is_refused(tmp_path):
    with pytest.raises(tj.SchemaError, match=r"episode 1 of .*\.mp4: .* 7 frames for 9 rows"):
        load_dataset(write_lerobot(tmp_path, lost=[13, 14]))


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def cut_after_its_index(path):
    robots.write_video(path, [picture(frame) for frame in FRAMES[3]], movflags="faststart")
    cut(path)


def cut_in_its_index(path):
    cut_after_its_index(path)
    path.write_bytes(path.read_bytes().split(b"trak")[0])


def point(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


def garble(path):
    """Its packets are all there, but one makes no sense."""
    with av.open(path) as file:
        packet = [packet for packet in file.demux() if packet.size][-2]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)


def rows(change):
    return lambda path: edit_rows(path, change)


DAMAGE = [
    (VIDEO, lambda path: path.unlink(), "is missing"),
    (VIDEO, lambda path: path.write_bytes(path.read_bytes()[:900]), "is cut"),
    (VIDEO, cut_after_its_index, "is cut"),
    (VIDEO, cut_in_its_index, "is cut"),
    (VIDEO, lambda path: path.write_text("ffconcat version 1.0\nfile file-000.mp4\n"), "no mp4"),
    (VIDEO, point, "Git LFS"),
    (VIDEO, garble, "damaged"),
    (VIDEO, lambda path: robots.write_video(path, [picture(0)[:16]] * 7), "shape"),
    (DATA, lambda path: path.unlink(), "is missing"),
    (DATA, cut, "[Pp]arquet"),
    (DATA, point, "Git LFS"),
    (DATA, rows(list.pop), "6 rows, but the metadata says 7"),
    (DATA, rows(list.reverse), "order"),
    (DATA, rows(lambda rows: rows[-1].update(task_index=5)), "task_index 5"),
    (DATA, rows(lambda rows: rows[-1].update(action=[1.0])), r"'action' has rows of the lengths"),
    (DATA, rows(lambda rows: rows[-1].update(action=None)), "'action' has empty"),
    (DATA, rows(lambda rows: [x.update(action=[1.0] * 3) for x in rows]), "'action' takes shape"),
    (DATA, rows(lambda rows: [x.pop("action") for x in rows]), "the feature 'action'"),
]


@pytest.mark.parametrize(("file", "damage", "message"), DAMAGE)
def test_damage_names_the_file_and_the_episode_and_stores_nothing(root, file, damage, message):
    into = load_dataset(root, tj.CircularTraces(99), episodes=[0])
    before = into[:]
    damage(root / file)
    with pytest.raises((tj.SchemaError, FileNotFoundError), match=message) as error:
        load_dataset(root, into)
    assert re.search(rf"episode [23] of {re.escape(str(root / file))}: ", str(error.value))
    assert_same(into[:], before)


@pytest.mark.filterwarnings("ignore:.*do not fit")
def test_damage_that_only_decoding_finds_overwrites_nothing_and_teaches_nothing(root):
    small = load_dataset(root, tj.CircularTraces(9), episodes=[0])
    before, normalize = small[:], tj.Normalize("action")
    learning = tj.Trajectory(tj.CircularTraces(99), tj.BatchSampler(batch_size=1), None, normalize)
    load_dataset(root, learning, episodes=[0])
    learnt = normalize({"action": np.ones((1, 2), "f4")})
    garble(root / VIDEO)
    for into in (small, learning):
        with pytest.raises(tj.SchemaError, match="episode 3"):
            load_dataset(root, into)
    assert_same(small[:], before)
    assert_same(normalize({"action": np.ones((1, 2), "f4")}), learnt)


def test_a_damaged_picture_is_named(tmp_path):
    root, cell = write_lerobot(tmp_path, kind="image"), {"bytes": b"\x89PNG", "path": None}
    edit_rows(root / DATA, lambda rows: rows[-1].update({"observation.images.top": cell}))
    with pytest.raises(tj.SchemaError, match=r"images.top' in episode 3 of .*file-001.parquet"):
        load_dataset(root, into := tj.CircularTraces(99))
    assert len(into) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "info.json: its version is 'v1.6'"),
        ({"fps": 0}, "info.json: fps must"),
        ({"total_episodes": 5}, "has 4 episodes, but info.json has 5"),
        ({"features": {"action": {}}}, "info.json: 'dtype' is missing"),
        ({"data_path": f"../copy/{DATA}"}, "inside the dataset's folder"),
        ({"data_path": "data\\..\\..\\file"}, "inside the dataset's folder"),
        ({"video_path": "/{video_key}.mp4"}, "inside the dataset's folder"),
        ({"video_path": "C:{video_key}.mp4"}, "inside the dataset's folder"),
        ({"video_path": "{video_key.__class__}"}, "gives '{video_key.__class__}'"),
        ({"data_path": "{file_index:999999999d}"}, "gives '{file_index:999999999d}'"),
    ],
)
def test_bad_metadata_is_refused(root, change, message):
    edit_info(root, lambda info: info.update(change))
    with pytest.raises(tj.SchemaError, match=re.escape(message)):
        load_dataset(root)


def test_features_that_no_trace_can_hold(root):
    edit_info(root, lambda x: x["features"].update(speech={"dtype": "language", "shape": [1]}))
    with pytest.warns(UserWarning, match="'speech' is left out"):
        assert len(load_dataset(root)) == len(ALL)
    edit_info(root, lambda x: x["features"].update(reward=x["features"]["action"]))
    with pytest.raises(tj.SchemaError, match="and another are both 'reward'"):
        load_dataset(root)


def test_files_may_be_links_into_a_cache(written, tmp_path):
    shutil.copytree(
        written, tmp_path / "links", copy_function=lambda a, b: tmp_path.joinpath(b).symlink_to(a)
    )
    assert_same(load_dataset(tmp_path / "links")[:], load_dataset(written)[:])


def test_metadata_saved_on_windows_reads_the_same(tmp_path):
    expected = load_dataset(write_lerobot(tmp_path, "v2.1"), cameras=[])[:]
    for path in (tmp_path / "meta").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n\r\n")
    assert_same(load_dataset(tmp_path, cameras=[])[:], expected)


def test_tasks_may_be_a_nameless_index_of_pandas(root):
    edit_rows(
        root / "meta/tasks.parquet",
        lambda rows: [row.update(__index_level_0__=row.pop("task")) for row in rows],
    )
    assert tuple(load_dataset(root, cameras=[])["task"][:2]) == robots.TASKS


def test_a_task_that_is_no_text_is_refused(root):
    edit_rows(root / "meta/tasks.parquet", lambda rows: rows[0].update(task=None))
    with pytest.raises(tj.SchemaError, match=r"tasks\.parquet: a task must be text, but got None"):
        load_dataset(root)


def test_an_id_of_the_hub_gets_the_command_that_downloads_it():
    with pytest.raises(FileNotFoundError, match="hf download someone/pusht --repo-type dataset"):
        load_dataset("someone/pusht")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": [4]}, r"episodes= has 4, but .* has \[0, 1, 2, 3\]"),
        ({"episodes": [True, False]}, "episodes= has True"),
        ({"episodes": []}, "no step"),
        ({"cameras": ["top"]}, r"cameras= has 'top', but .* has \['images.top', 'images.wrist'\]"),
        ({"size": 8}, "size must"),
        ({"size": (8, 0)}, "size must"),
        ({"jpeg": 101}, "quality must"),
        ({"into": []}, "into must"),
    ],
)
def test_a_bad_argument_is_named(written, arguments, message):
    with pytest.raises((TypeError, ValueError, tj.NotEnoughData), match=message):
        load_dataset(written, **arguments)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its pictures take 42 MB."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(robots, "SHAPE", (512, 512))
        return write_lerobot(tmp_path_factory.mktemp("large"))


def test_what_cannot_fit_is_refused_before_decoding(large, tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 20_000_000)
    for into in (None, tj.CircularTraces(None)):
        with pytest.raises(MemoryError, match=r"steps needs 4.,...,... .*jpeg=.*size=.*directory="):
            load_dataset(large, into)
    assert not decoded
    for cure in ({"jpeg": 90}, {"size": (64, 64)}, {"directory": tmp_path}):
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
    with pytest.warns(UserWarning, match="do nothing with into="):
        assert load_dataset(written, into, jpeg=90) is into
    assert into.episodes().steps.tolist() == [1, 6, 8, 4, 6]
    assert not decoded


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"action": tj.Trace(2, "int64")}, "episode 0 of .* holds int64, but got 0.5"),
        ({"task": tj.Trace((), "U20")}, "episode 0 of .* up to 20 characters"),
        ({"state": {"images.top": tj.Trace((3, 8, 8), "uint8")}}, r"episode 0 of .*mp4: .* size="),
        ({"force": tj.Trace()}, "episode 0 of .* differ in 'force'"),
    ],
)
def test_traces_that_cannot_hold_it_are_refused(written, schema, message, decoded):
    with pytest.raises(tj.SchemaError, match=message):
        load_dataset(written, tj.CircularTraces(99, schema, transitions=False))
    assert not decoded


@pytest.mark.parametrize("transitions", [False, True])
@pytest.mark.parametrize(("num_envs", "stream"), [(None, None), (3, None), (2, 1)])
def test_too_small_traces_get_a_warning_with_the_least_capacity(
    written, num_envs, stream, transitions
):
    def load(capacity):
        traces = tj.CircularTraces(capacity, num_envs=num_envs, transitions=transitions)
        load_dataset(written, traces.stream(0), cameras=[], episodes=[2])
        load_dataset(written, traces if stream is None else traces.stream(stream), cameras=[])
        return len(traces)

    streams, steps = num_envs or 1, 28 if transitions else 32
    with pytest.warns(UserWarning, match="do not fit") as caught:
        load(6 * streams)
    enough = int(re.search(r"capacity of (\d+)", str(caught[0].message))[1])
    with warnings.catch_warnings(action="error"):
        assert load(enough) == steps
    with pytest.warns(UserWarning, match="do not fit"):
        assert load(enough - streams) < steps
