import numpy as np
import pytest
from matplotlib.figure import Figure

import trajectories as tj

from .helpers import everything, play


def drawn(traces, batch=None, **options):
    axes = Figure().subplots()
    assert tj.plot(traces, batch, ax=axes, **options) is axes.figure
    return {artist.get_label(): artist for artist in [*axes.collections, *axes.patches]}


def spans(traces, batch, **options):
    """The rows that each kind of line covers."""
    axes, found = tj.plot(traces, batch, ax=Figure().subplots(), **options).axes[0], {}
    for lines in axes.collections:
        for line in lines.get_segments() if hasattr(lines, "get_segments") else ():
            found.setdefault(lines.get_label(), []).append(line[:, 0].round().tolist())
    return found


def labels(traces, labels):
    axes = tj.plot(traces, labels=labels, ax=Figure().subplots()).axes[0]
    return [x.get_text() for x in sorted(axes.texts, key=lambda x: x.get_position()[::-1])]


def test_each_end_is_marked_on_the_row_after_its_episode():
    traces = play(tj.CircularTraces(9), range(5), "terminated")  # wraps: two steps stay
    play(play(traces, [1, 2], "truncated"), [1, 2]).end_episode()
    artists = drawn(play(traces, [1, 2, 3]))
    rows = {
        end: artists[end].get_offsets()[0, 0] for end in ("terminated", "truncated", "cut", "open")
    }
    assert rows == {"terminated": 2.5, "truncated": 4.5, "cut": 6.5, "open": 9.5}


def test_windows_and_priorities_are_drawn_over_their_steps():
    traces = play(tj.CircularPrioritizedTraces(3, alpha=1, eps=0), range(9))
    batch = tj.ToDevice("cpu")(everything(tj.MultiStepSampler(n=2, batch_size=1), traces))
    traces.update_priorities(batch.key, [1, 2, 4])
    artists = drawn(traces, batch)
    assert spans(traces, batch) == {"window": [[0, 2], [1, 3], [2, 3]]}
    bars = artists["chance of a draw"].get_data()
    assert (bars.baseline - bars.values).tolist() == pytest.approx([0.125, 0.25, 0.5, 0])


@pytest.mark.parametrize(
    ("ends", "start", "expected"),
    [
        ("inside", 0, {"padding": [[-1, 0]], "window": [[0, 3]]}),
        ("pad", 2, {"burn-in": [[1, 2]], "window": [[2, 3]], "padding": [[3, 5]]}),
        ("cross", 2, {"burn-in": [[1, 2]], "window": [[2, 6]]}),
    ],
)
def test_a_sequence_is_drawn_with_its_burn_in_and_its_zeros(ends, start, expected):
    traces = tj.CircularTraces(99, num_envs=2)
    play(play(traces.stream(1), [1, 2, 3, 4], "terminated"), [7, 8, 9])
    sampler = tj.SequenceSampler(n=3, burn_in=1, ends=ends, batch_size=1)
    assert spans(traces, sampler.gather(traces, traces["key"][[start]])) == expected


def test_a_stack_is_drawn_back_to_its_episodes_first_frame():
    traces = play(play(tj.CircularTraces(99), [1, 2, 3], "terminated"), [7, 8, 9])
    batch = tj.BatchSampler(batch_size=1, stack=3).gather(traces, traces["key"][-1:])
    expected = {"padding": [[2, 3]], "earlier frames": [[3, 4]], "window": [[4, 5]]}
    assert spans(traces, batch, stack=3) == expected
    play(traces, range(9, 200))
    assert spans(traces, batch, stack=3) == {}


def test_every_row_is_labelled_with_its_state():
    traces = play(play(tj.CircularTraces(4), [1, 2, 3, 4], "terminated"), [7, 8])
    assert labels(traces, True) == ["2", "3", "4", "7", "8"]
    traces = tj.CircularTraces(9, num_envs=3)
    traces.stream(1).push(state={"x": [0, 1 / 3]}, next_state={"x": [0, 2.0]})
    assert labels(traces, lambda state: state["x"][1]) == ["0.333", "2"]
    with pytest.raises(ValueError, match="Pass a function"):
        labels(traces, True)
    with pytest.raises(TypeError, match="labels must be"):
        labels(traces, "state")
    assert labels(tj.CircularTraces(9), True) == []


def test_a_dropped_episode_is_hatched_and_has_no_end_or_labels():
    traces = play(play(tj.CircularTraces(99), [1, 2], "truncated"), [4, 5, 6], "terminated")
    batch = everything(tj.BatchSampler(batch_size=1, stack=2), play(traces, [8, 9]))
    traces.drop(batch.key[1:2])
    artists = drawn(traces, batch, stack=2)
    assert artists["dropped"].get_paths()[0].get_extents().intervalx.tolist() == [2, 5]
    assert "terminated" not in artists
    assert labels(traces, True) == ["1", "2", "8", "9"]


def test_plain_steps_are_drawn_with_the_starts_of_offsets():
    traces = tj.CircularTraces(9, transitions=False)
    traces.add_episode(state=[1, 2, 3], action=[5, 5, 5])
    sampler = tj.OffsetSampler(offsets={"action": range(3)}, batch_size=0)
    assert spans(traces, sampler.gather(traces, [0, 2])) == {"window": [[0, 1], [2, 3]]}
    assert spans(traces, sampler.sample(traces)) == {}
    assert labels(traces, True) == ["1", "2", "3"]


def test_an_episode_is_a_strip_of_frames_for_each_image_trace():
    traces = tj.CircularTraces(99, num_envs=2, transitions=False)
    for t in np.arange(3), np.arange(100, 119):
        frames = t[:, None, None, None] + np.zeros((3, 5, 6), int)
        state = {"x": t, "$_$": frames.astype("u1"), "depth": frames[:, 0] / 2}
        traces.add_episode(state=state, last=np.moveaxis(frames, 1, 3)[..., :1].astype("u1"))
    figure = tj.plot(traces, episode=traces["key"][7], ax=Figure().subplots())
    figure.draw_without_rendering()
    images = np.array([x.get_array() for x in figure.axes[0].images]).reshape(3, 10, 5, 6, 3)
    shown = [range(100, 119, 2), np.linspace(0, 1, 10), range(100, 119, 2)]
    assert images[..., 0, 0, 0] == pytest.approx(np.array(shown))
    assert [x.get_text() for x in figure.axes[0].get_xticklabels()][-2:] == ["16", "18"]

    traces.drop([0])
    with pytest.raises(KeyError, match="key 0 is not stored"):
        tj.plot(traces, episode=0)
    with pytest.raises(ValueError, match="takes no batch, labels"):
        tj.plot(traces, episode=1, labels=True)
    with pytest.raises(ValueError, match="draws image traces"):
        tj.plot(play(tj.CircularTraces(9), [1, 2]), episode=0)


def test_a_notebook_shows_names_as_text():
    traces = tj.CircularTraces(9)
    traces.push(state=0, next_state=1, **{"<script>": 1.0})
    html = traces._repr_html_()
    assert "1 steps, capacity 9" in html
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
