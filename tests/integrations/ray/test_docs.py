import contextlib

import pytest

from tests.helpers import ROOT
from tests.test_docs import blocks
from trajectories.integrations import ray as integration

pytestmark = pytest.mark.xdist_group("ray")


def test_the_pages_code_runs(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(integration, "local_cluster", contextlib.nullcontext)  # one is running
    namespace = {"__name__": "__main__"}
    [code] = [code for _, code in blocks(ROOT / "docs/threads.md") if "ShardedReplay(" in code]
    exec(compile(code, "threads.md", "exec"), namespace)
    assert namespace["batch"].state.shape == (64, 4)
