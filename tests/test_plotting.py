import pytest
from matplotlib.figure import Figure

import trajectories as tj

from .helpers import everything, play


def drawn(traces, batch=None):
    axes = Figure().subplots()
    assert tj.plot(traces, batch, ax=axes) is axes.figure
    return {artist.get_label(): artist for artist in [*axes.collections, *axes.patches]}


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
    spans = [line[:, 0].round().tolist() for line in artists["window"].get_segments()]
    assert spans == [[0, 2], [1, 3], [2, 3]]
    bars = artists["chance of a draw"].get_data()
    assert (bars.baseline - bars.values).tolist() == pytest.approx([0.125, 0.25, 0.5, 0])


def test_a_notebook_shows_names_as_text():
    traces = tj.CircularTraces(9)
    traces.push(state=0, next_state=1, **{"<script>": 1.0})
    html = traces._repr_html_()
    assert "1 steps, capacity 9" in html
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
