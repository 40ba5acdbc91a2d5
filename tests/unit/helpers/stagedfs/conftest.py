import tempfile

import pytest

from tests.support.staged_world import World


@pytest.fixture
def seed():
    return 0


@pytest.fixture
def world(seed, monkeypatch):
    """It is in memory, since SQLite's own syncs would take most of the time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        world = World(folder, seed, monkeypatch)
        yield world
        world.close()
