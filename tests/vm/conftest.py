"""These tests reload systemd and leave mounts up for a reboot, so they run only in the test VM."""

import shutil
from pathlib import Path

import pytest

from hack.lab.minio import Minio
from hack.paths import REPO
from hack.vm.guest import JOB
from tests.node.conftest import node  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def inside_the_virtual_machine():
    if not (REPO / JOB).exists():
        pytest.exit("Run these with `hack/test vm`.", 2)


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """On a port of its own, because the node tests' store may be running too."""
    with Minio(tmp_path_factory.mktemp("minio"), port=9100) as server:
        yield server


@pytest.fixture(scope="session")
def lasting():
    """A folder that is still there in the next boot."""
    folder = Path("/srv/lasting")
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def start_store(lasting):
    """Starts a store that has the earlier boots' objects. It runs until the caller ends it."""
    shutil.rmtree(lasting / "minio/certs", ignore_errors=True)
    return lambda **where: Minio(lasting / "minio", port=9200, **where)


@pytest.fixture(scope="module")
def store(start_store):
    with start_store() as server:
        yield server
