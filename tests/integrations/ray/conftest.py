import pytest

from trajectories.integrations.ray import local_cluster


@pytest.fixture(scope="package")
def ray():
    """Ray, on a private cluster. No test imports it any other way."""
    with local_cluster():
        import ray

        yield ray
