"""Each row gets its own picture, in its own colours."""

import av
import numpy as np
import pytest

import trajectories as tj
from trajectories.integrations.lerobot import load_dataset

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
    picture,
    write_lerobot,
)

pytestmark = pytest.mark.usefixtures("in_pieces_of_four_steps")

ALL = list(range(sum(LENGTHS)))


def test_resizing_averages_fine_stripes_rather_than_picks_some(root):
    stripes = np.zeros((*robots.SHAPE, 3), np.uint8)
    stripes[:, ::6] = 240
    robots.write_video(root / VIDEO, [stripes] * 7)
    state = load_dataset(root, episodes=[3], size=(4, 8))["state"]
    assert state["images.top"].shape == (7, 3, 4, 8)
    assert abs(state["images.top"][..., 1:-1] - 40.0).max() < 4
    assert counted(state["images.wrist"]) == FRAMES[3].tolist()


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
    assert (found.shape, found.dtype) == ((7, 1, 2, 3), np.float32)
    np.testing.assert_allclose(found, 1500, 1e-6)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_video_one_frame_short_repeats_its_last_and_not_the_next_episodes(tmp_path, version):
    root = write_lerobot(tmp_path, version, lost=[14])
    with pytest.warns(UserWarning, match=r"episode 1 of .*\.mp4: .*one frame short"):
        traces = load_dataset(root)
    assert counted(traces["state"]["images.top"]) == [*range(14), 13, *range(15, 27)]


def test_a_video_two_frames_short_is_refused(tmp_path):
    with pytest.raises(tj.SchemaError, match=r"episode 1 of .*\.mp4: .* 7 frames for 9 rows"):
        load_dataset(write_lerobot(tmp_path, lost=[13, 14]))


def top(root, **arguments):
    return load_dataset(root, cameras=["images.top"], **arguments)["state"]["images.top"]


@pytest.mark.parametrize("episodes", [[3], [0, 1, 2, 3]])
def test_an_episode_may_end_at_its_last_frames_own_time(root, episodes, recwarn):
    """As ManiSkill's converter writes it."""
    name = "videos/observation.images.top/to_timestamp"
    edit_rows(root / EPISODES, lambda x: [x[i].update({name: x[i][name] - 0.1}) for i in episodes])
    assert counted(top(root)) == ALL
    assert not recwarn


@pytest.mark.parametrize("late", [1, 2])
@pytest.mark.parametrize(
    ("version", "file", "frames"),
    [("v2.1", "episode_000000.mp4", range(6)), ("v3.0", "file-000.mp4", range(20))],
)
def test_a_video_may_be_stamped_from_later_than_zero(tmp_path, version, file, frames, late):
    """As `ffmpeg -c copy` leaves it."""
    path = (write_lerobot(tmp_path, version) / VIDEO).with_name(file)
    robots.write_video(path, [picture(x) for x in frames], stamps=[x + late for x in frames])
    assert counted(top(tmp_path)) == ALL


def test_frames_that_an_edit_list_hides_belong_to_no_row(root):
    """As `ffmpeg -ss 0.2 -c copy` leaves them, since it can cut only at a keyframe."""
    robots.write_video(root / VIDEO, [picture(x) for x in range(18, 27)], stamps=range(-2, 7))
    assert counted(top(root)) == ALL


def test_with_a_frame_for_each_row_the_clock_does_not_matter(root):
    edit_features(root, timestamp=("float32", lambda frame: 1000 + 0.07 * frame))
    assert counted(top(root)) == ALL


def test_otherwise_each_row_gets_the_frame_of_its_time(root):
    robots.write_video(root / VIDEO, [picture(frame) for frame in range(14)])
    name = "videos/observation.images.top/to_timestamp"
    edit_rows(root / EPISODES, lambda rows: rows[3].update({name: 1.4}))
    edit_features(root, timestamp=("float32", lambda frame: 0.2 * (frame - 20) + 0.04))
    assert counted(top(root, episodes=[3])) == [0, 2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize("fps", [robots.FPS, 1])
@pytest.mark.parametrize("lost", [20, 23])
def test_no_neighbour_stands_in_for_a_lost_frame(root, lost, fps):
    frames = [frame for frame in range(20, 27) if frame != lost]
    robots.write_video(root / VIDEO, [picture(x) for x in frames], stamps=[x - 20 for x in frames])
    edit_info(root, lambda info: info.update(fps=fps))
    with pytest.raises(tj.SchemaError, match=r"episode 3 of .*mp4: .* 6 frames for 7 rows"):
        load_dataset(root)


@pytest.mark.parametrize("kind", robots.CODECS)
def test_an_episode_may_begin_anywhere_between_keyframes(tmp_path, kind):
    root = write_lerobot(tmp_path, codec=kind)
    for episode, frames in enumerate(FRAMES):
        assert counted(top(root, episodes=[episode])) == frames.tolist()


def test_each_frame_is_decoded_once_however_small_the_pieces(tmp_path, decoded):
    load_dataset(write_lerobot(tmp_path, "v2.1", codec="long h264"), transitions=True)
    assert len(decoded) == 2 * len(ALL)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"),
    [("smpte170m", 0.299, 0.114), ("bt709", 0.2126, 0.0722), ("bt2020nc", 0.2627, 0.0593)],
)
def test_colours_follow_the_videos_own_matrix_and_range(root, matrix, red, blue, full):
    colour = np.array([30, 220, 60])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)
    planes = [luma if full else 16 + luma * 219 / 255]
    planes += [128 + x * (1 if full else 224 / 255) for x in chroma]
    frame = np.repeat(np.rint(planes).astype("u1"), [32 * 48, 16 * 24, 16 * 24]).reshape(48, 48)
    with av.open(root / VIDEO, "w") as file:
        options = {"crf": "1", "colorspace": matrix, "color_range": "pc" if full else "tv"}
        stream = file.add_stream("libx264", robots.FPS, options=options)
        stream.height, stream.width = robots.SHAPE
        for _ in range(7):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
        file.mux(stream.encode())
    assert abs(top(root, episodes=[3]).transpose(0, 2, 3, 1) - colour).max() <= 3


@pytest.mark.parametrize(("name", "channels"), [("labels", 1), ("segmentation", 3)])
def test_a_masks_labels_are_neither_smoothed_nor_kept_as_jpeg(root, name, channels):
    mask = np.random.default_rng(0).choice(np.uint8([0, 40]), (*robots.SHAPE, channels))
    edit_features(root, **{name: ("image", lambda frame: robots.encoded(mask.squeeze()))})
    edit_info(root, lambda info: info["features"][name].update(shape=mask.shape))
    traces = load_dataset(root, size=(16, 16), jpeg=90)
    assert (traces[name] == mask[1::2, 1::3].transpose(2, 0, 1)).all()
    assert list(traces.compressed) == [("state", "images.top"), ("state", "images.wrist")]
