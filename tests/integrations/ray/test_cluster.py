import ntpath
import os
import posixpath

import pytest

from tests.helpers import python
from trajectories.integrations.ray import local_cluster

pytestmark = pytest.mark.xdist_group("ray")

# With this setting Ray never connects by itself, and with `init` gone nothing else can make it.
# So these programs start no cluster even if a guard is broken.
NO_CLUSTER = """
import sys, pytest, trajectories as tj
from trajectories.integrations.ray import ShardedReplay, local_cluster
assert "ray" not in sys.modules and "torch" not in sys.modules

def refuses():
    traces = tj.CircularTraces(9, {"state": tj.Trace()})
    with pytest.raises(RuntimeError, match="not connected to a Ray cluster"):
        ShardedReplay(traces, tj.BatchSampler(batch_size=1), shards=1, directory="unused")

refuses()
assert "ray" not in sys.modules
import ray
del ray.init
refuses()
with pytest.raises(RuntimeError, match="too late"), local_cluster():
    pass
"""


def test_nothing_starts_a_cluster_unasked_or_too_late(tmp_path):
    python("-c", NO_CLUSTER, cwd=tmp_path, RAY_ENABLE_AUTO_CONNECT="0")


def test_the_cluster_is_on_loopback_and_only_it_has_the_new_home(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    homes = ray.remote(lambda: [system.expanduser("~") for system in (posixpath, ntpath)])
    for home in ray.get(homes.remote()):
        assert "ray_bootstrap_config.yaml" in os.listdir(home)
    assert "ray-home-" not in os.environ.get("HOME", "")


def test_a_second_cluster_is_refused_and_the_first_goes_on(ray):
    with pytest.raises(RuntimeError, match="already"), local_cluster():
        pass
    assert ray.is_initialized()
