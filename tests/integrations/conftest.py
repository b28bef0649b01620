"""Fixtures for the readers of datasets. They import their extras only when they are used."""

import shutil

import pytest


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """A LeRobot dataset."""
    from .robots import write_lerobot

    return write_lerobot(tmp_path_factory.mktemp("lerobot"))


@pytest.fixture
def root(written, tmp_path):
    """A copy of it to damage."""
    return shutil.copytree(written, tmp_path / "copy")


@pytest.fixture
def in_pieces_of_four_steps(monkeypatch):
    monkeypatch.setattr("trajectories.integrations._datasets.PIECE_BYTES", 1)


@pytest.fixture
def decoded(monkeypatch):
    """The size of every packet that goes to a decoder."""
    import av

    sizes, real = [], av.Packet
    monkeypatch.setattr(av, "Packet", lambda size: sizes.append(size) or real(size))
    return sizes
