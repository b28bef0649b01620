import sys

import pytest

import trajectories as tj
from trajectories.__main__ import main


@pytest.fixture(autouse=True)
def command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["trajectories", "check", "--device", "cpu"])


def failures(capsys):
    with pytest.raises(SystemExit, match="checks failed"):
        main()
    return [line[8:] for line in capsys.readouterr().out.splitlines() if line[:6] == "FAILED"]


def test_check_passes_and_names_the_versions(capsys):
    main()
    printed = capsys.readouterr().out
    for words in f"trajectories {tj.__version__}", "torch 2", "GB/s":
        assert words in printed


def test_check_fails_on_a_wrong_push(monkeypatch, capsys):
    def push(self, real=tj.CircularTraces.push, **step):
        real(self, **step | {"reward": step["reward"] + (step["action"] == 90)})

    monkeypatch.setattr(tj.CircularTraces, "push", push)
    assert sum("reward differs" in line for line in failures(capsys)) == 8


def test_check_fails_if_memory_is_reused_too_soon(monkeypatch, capsys):
    def sample(self, traces, real=tj.NStepBatchSampler.sample):
        batch = real(self, traces)
        vars(self).setdefault("first", batch).state["image"][:] = batch.state["image"]
        return batch

    monkeypatch.setattr(tj.NStepBatchSampler, "sample", sample)
    assert failures(capsys)[0] == """batches: ValueError("state image differs from numpy's")"""


def test_check_names_a_device_that_is_not_there():
    sys.argv[-1] = "cuda:99"
    with pytest.raises(SystemExit, match="'cuda:99' is not available"):
        main()
