"""`python -m trajectories bench`. No test here depends on how long anything takes."""

import json
import sys

import numpy as np
import pytest

import trajectories as tj
from benchmarks.contenders.plain import NStep as PlainNStep
from trajectories.__main__ import main
from trajectories.commands import bench, harness

from .helpers import ROOT

MINE = """
class MyBuffer:
    def __init__(self, capacity):
        self.capacity, self.steps = capacity, []

    def add(self, **step):
        assert (step["state"].shape, step["state"].dtype) == ((3, 2), "uint8")
        self.steps.append(step)

    def sample(self, size):
        assert len(self.steps) >= self.capacity == 400
        return self.steps[:size]
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    in_turns = harness.in_turns
    monkeypatch.setattr(harness, "in_turns", lambda timers, *_: in_turns(timers, 1, 1e-4))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["trajectories", "bench", *line.split()])
        main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "flags", ["", "--num-envs 3 --n 5", "--state 6x6 --dtype uint8 --stack 4 --device cpu"]
)
def test_every_sampler_and_plain_numpy_are_timed(run, flags):
    rows = json.loads(run(f"--capacity 600 --batch-size 8 --json {flags}"))
    assert [row["work"] for row in rows if row["buffer"] == "trajectories"] == list(bench.OURS)
    assert [row["work"] for row in rows if row["buffer"] == "plain numpy"] == ["Uniform"]
    for row in rows:
        assert row["samples_a_second"] == pytest.approx(8e6 / row["batch_us"])
        assert row["push_us"] > 0
        assert row["bytes_a_step"] > 36


def test_a_file_of_the_users_gets_the_shapes_and_a_row(run, tmp_path):
    page = (ROOT / "docs/checking.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text(MINE + page.split("```python")[-1].split("```")[0])
    table = run("--capacity 400 --state 3x2 --dtype uint8 --against mine.py").splitlines()
    assert table[4].startswith("| Uniform | mine.py |")
    assert sum("mine.py" in line for line in table) == 1


def test_an_error_in_the_users_file_keeps_its_traceback(run, tmp_path):
    (tmp_path / "mine.py").write_text("def Uniform(work):\n    raise ValueError('mine')")
    with pytest.raises(RuntimeError, match=r"mine\.py failed") as caught:
        run("--capacity 400 --against mine.py")
    assert str(caught.value.__cause__) == "mine"


@pytest.mark.parametrize("flags", ["", "--num-envs 2 --stack 2"])
def test_a_checkpoint_gives_real_steps(run, flags):
    traces = tj.CircularTraces(100, num_envs=2)
    for t in range(30):
        state, next_state = ({"arm": np.full((2, 5), x, "float32")} for x in (t, t + 1))
        ends = [t % 7 == 6, False]
        traces.push(
            state=state, action=[0, 1], reward=[t, t], next_state=next_state, terminated=ends
        )
    traces.save("steps")
    rows = json.loads(run(f"steps --capacity 200 --json {flags}"))
    assert len(rows) == len(bench.OURS) + 1
    assert rows[1]["bytes_a_step"] == 2 * 20 + traces["action"].itemsize + 4 + 2


@pytest.mark.parametrize("settings", [{}, {"num_envs": 3}, {"stack": 3}])
def test_plain_numpy_does_the_same_work_as_our_sampler(settings):
    work = bench.make_work(capacity=1200, batch_size=2000, state=(2,), **settings)
    ours, plain = (harness.filled(kind, work) for kind in (bench.NStep, PlainNStep))
    expected = ours.sampler.gather(ours.traces, ours.sampler.eligible(ours.traces))
    found = plain.sample()
    rows = {int(number): row for row, number in enumerate(expected.action[:, 0])}
    same = [rows[int(number)] for number in found["action"][:, 0]]
    for name in ("state", "reward", "discount"):
        np.testing.assert_allclose(found[name], expected[name][same], rtol=1e-5)
    goes_on = found["discount"] > 0
    np.testing.assert_array_equal(found["next_state"][goes_on], expected.next_state[same][goes_on])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--state 1000x1000 --capacity 1000000000", "GB are free. Pass a smaller --capacity"),
        ("--batch-size 1000000000000", "GB are free"),
        ("--capacity 10 --num-envs 8", "--capacity must be at least 32"),
        ("steps --state 3", "a checkpoint has its own shapes"),
        ("--against absent.py", "--against takes a Python file"),
        ("--against empty.py", "must define one of the classes Uniform, NStep"),
    ],
)
def test_work_that_cannot_be_done_is_refused_before_anything_is_filled(
    run, monkeypatch, tmp_path, line, message
):
    (tmp_path / "empty.py").touch()
    monkeypatch.delattr(harness, "random_steps")
    with pytest.raises(SystemExit, match=message):
        run(line)


@pytest.mark.parametrize("line", ["--state 84x", "--state 0", "--n 0", "--capacity 1e6"])
def test_a_bad_flag_is_named(run, capsys, line):
    with pytest.raises(SystemExit):
        run(line)
    assert f"argument {line.split()[0]}: must be a" in capsys.readouterr().err
