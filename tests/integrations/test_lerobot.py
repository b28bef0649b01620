import os
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

from ..helpers import assert_same
from . import robots
from .robots import (
    DATA,
    EPISODES,
    FRAMES,
    LENGTHS,
    VIDEO,
    counted,
    edit_features,
    edit_info,
    edit_rows,
    garble,
    picture,
    write_lerobot,
)

pytestmark = pytest.mark.usefixtures("in_pieces_of_four_steps")

ALL = list(range(sum(LENGTHS)))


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
    assert len(decoded) < len(due) + 4  # from the keyframe before


def test_without_cameras_no_video_is_needed(root):
    shutil.rmtree(root / "videos")
    assert list(load_dataset(root, cameras=[])["state"]) == ["state"]


def test_pictures_can_be_jpeg_on_disk(written, tmp_path):
    traces = load_dataset(written, jpeg=80, directory=tmp_path)
    assert traces.compressed == {("state", f"images.{x}"): tj.JPEG(80) for x in ("top", "wrist")}
    assert counted(traces["state"]["images.top"]) == ALL
    assert any(tmp_path.iterdir())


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


def flip_a_checked_byte(path):
    plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(pq.read_table(path), path, write_page_checksum=True, **plain)
    path.write_bytes(path.read_bytes().replace(np.float64(26.5).tobytes(), bytes(8)))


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
    (DATA, rows(lambda rows: rows.append(rows[-1] | {"episode_index": 4})), "rows of episode 4"),
    (DATA, flip_a_checked_byte, "checksum"),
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
        ({"total_frames": 28}, "has 27 frames, but info.json has 28"),
        ({"total_tasks": 1}, "has 2 tasks, but info.json has 1"),
        (
            {"features": {"top": {"dtype": "Video", "shape": [1]}}},
            "no trace holds 'top', of 'Video'",
        ),
        ({"storage_format": "lance"}, "info.json: this is a Lance dataset"),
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
    with pytest.raises(tj.SchemaError, match=r"and another are both 'reward'.*features="):
        load_dataset(root, features=["reward", "next.reward"])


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


def test_a_task_may_be_reworded_in_the_table_of_tasks_alone(root):
    edit_rows(root / "meta/tasks.parquet", lambda rows: rows[0].update(task="Wave."))
    assert load_dataset(root, cameras=[])["task"][1] == "Wave."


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
        ({"features": ["force"]}, r"features= has 'force', but .* has .*'observation.state'"),
        ({"terminated": "done"}, r"terminated= has 'done', but .* has .*'next.done'"),
        ({"terminated": True}, "terminated must name a feature"),
        ({"size": 8}, "size must"),
        ({"size": (8, 0)}, "size must"),
        ({"jpeg": 101}, "quality must"),
        ({"into": []}, "into must"),
    ],
)
def test_a_bad_argument_is_named(written, arguments, message):
    with pytest.raises((TypeError, ValueError, tj.NotEnoughData), match=message):
        load_dataset(written, **arguments)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("length", 0, "5 rows, but the metadata says 0"),
        ("length", 6, "5 rows, but the metadata says 6"),
        ("data/file_index", 7, "is missing"),
        ("dataset_from_index", 14, r"runs over \(15, 20\), but dataset_from_index"),
        ("dataset_to_index", 21, r"runs over \(15, 20\), but dataset_from_index"),
        ("tasks", [robots.TASKS[0]], "its task is .*, but it is listed with"),
        ("videos/observation.images.top/file_index", 1, "0 frames for 5 rows"),
        ("videos/observation.images.top/from_timestamp", 1.4, "overlaps another episode's"),
        ("videos/observation.images.top/from_timestamp", 1.6, "4 frames for 5 rows"),
        ("videos/observation.images.top/from_timestamp", np.nan, "from_timestamp must"),
        ("videos/observation.images.top/to_timestamp", 1.8, "3 frames for 5 rows"),
        ("videos/observation.images.wrist/to_timestamp", 1.5, "overlaps another episode's"),
    ],
)
def test_metadata_that_contradicts_the_files_is_refused(root, field, value, message):
    edit_rows(root / EPISODES, lambda rows: rows[2].update({field: value}))
    with pytest.raises((tj.SchemaError, FileNotFoundError), match=rf"episode 2 of .*: .*{message}"):
        load_dataset(root, episodes=[2])


@pytest.mark.parametrize("chunks_size", [3, 1])
def test_an_episode_may_be_listed_under_the_data_file_before_its_own(
    root, written, monkeypatch, chunks_size
):
    """As LeRobot 0.4's converter lists the first episode of each file."""
    monkeypatch.setattr("trajectories.integrations.lerobot.episodes._KEPT_BYTES", 0)
    edit_rows(root / EPISODES, lambda rows: rows[2].update({"data/file_index": 0}))
    if chunks_size == 1:
        os.renames(root / DATA, root / "data/chunk-001/file-000.parquet")
        edit_info(root, lambda info: info.update(chunks_size=1))
        edit_rows(
            root / EPISODES, lambda x: x[3].update({"data/chunk_index": 1, "data/file_index": 0})
        )
    assert_same(load_dataset(root)[:], load_dataset(written)[:])


def test_a_name_that_no_trace_can_have_gets_an_underscore(root):
    names = ["discount", "weight", "truncated", "terminated", "key", "next_state"]
    edit_features(root, **dict.fromkeys(names, ("float32", float)))
    traces = load_dataset(root, cameras=[])
    assert [traces[f"{name}_"].tolist() for name in names] == [ALL] * len(names)
    assert np.flatnonzero(traces["truncated"]).tolist() == [14, 19, 26]


def test_a_task_column_is_the_task(root):
    edit_features(root, task=("string", lambda frame: "x" * 5 * frame))
    assert load_dataset(root, cameras=[])["task"].tolist() == ["x" * 5 * frame for frame in ALL]


@pytest.mark.parametrize("missing", [["frame_index"], ["frame_index", "index", "timestamp"]])
def test_groots_datasets_lack_a_frame_index_and_call_vectors_objects(root, written, missing):
    edit_features(root, **dict.fromkeys(missing))
    edit_info(root, lambda info: info["features"]["action"].update(dtype="object"))
    traces = load_dataset(root)
    assert traces["action"].tolist() == load_dataset(written, cameras=[])["action"].tolist()
    assert counted(traces["state"]["images.top"]) == ALL


@pytest.mark.parametrize("names", [["observation.state", "task_index"], ["task", "state"]])
def test_features_chooses_what_is_read_beside_the_cameras(written, names):
    traces = load_dataset(written, features=[*names, "frame_index"], cameras=["images.top"])
    assert list(traces.schema) == ["state", "frame_index", "task"]
    assert list(traces.schema["state"]) == ["state", "images.top"]
    assert traces["frame_index"].tolist() == [t for length in LENGTHS for t in range(length)]
    assert np.flatnonzero(traces["terminated"]).tolist() == [5]


def test_with_openpis_names_each_camera_has_a_next_picture(tmp_path):
    root = write_lerobot(tmp_path, "v2.1")
    edit_features(root, state=("float32", float), **{"observation.state": None})
    for old, new in ("top", "image"), ("wrist", "wrist_image"):
        old = f"observation.images.{old}"
        (root / "videos" / old).rename(root / "videos" / new)
        edit_info(root, lambda x: x["features"].update({new: x["features"].pop(old)}))  # noqa: B023
    batch = load_dataset(root, transitions=True)[:]
    due = [1, 2, 3, 4, 5, 5, *range(7, 15), *range(16, 20), *range(21, 27)]
    assert counted(batch.next_image) == counted(batch.next_wrist_image) == due
    assert batch.next_state.tolist() == due


def marks(*frames):
    return "bool", lambda frame: frame in frames


ALONE = {"next.truncated": None}  # which leaves `next.done`, on frames 5 and 14


@pytest.mark.parametrize(
    ("features", "terminated", "due"),
    [
        ({"next.success": marks(14)}, None, [5]),
        (ALONE | {"next.success": marks(13, 14, 19)}, None, [14]),
        (ALONE | {"is_terminal": marks(19)}, None, [19]),
        (ALONE | {"next.done": None}, None, []),
        (ALONE, "next.done", [5, 14]),
        (ALONE, False, []),
        ({"fell": ("float32", lambda frame: -0.5 * (frame in (8, 26)))}, "fell", [8, 26]),
    ],
)
def test_only_a_true_terminal_state_stops_the_bootstrap(root, features, terminated, due):
    edit_features(root, **features)
    steps = load_dataset(root, cameras=[], terminated=terminated, transitions=True)[:]
    frames = steps.state["state"][:, 0]
    assert frames[steps.terminated].tolist() == due
    assert frames.tolist() == [x for x in ALL if x in due or x not in (5, 14, 19, 26)]
    plain = load_dataset(root, cameras=[], terminated=terminated).episodes()
    assert plain.steps.tolist() == list(LENGTHS)
    assert plain.terminated.tolist() == [frames[-1] in due for frames in FRAMES]


def test_done_alone_may_be_a_time_limit_so_only_plain_steps_take_it(root):
    edit_features(root, **ALONE)
    for arguments in {"transitions": True}, {"into": tj.CircularTraces(99)}:
        with pytest.raises(tj.SchemaError, match=r"time limit.*terminated="):
            load_dataset(root, **arguments)
    assert np.flatnonzero(load_dataset(root, cameras=[])["terminated"]).tolist() == [5, 14]
