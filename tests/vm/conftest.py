"""These tests reload systemd and leave mounts up for a reboot, so they run only in the test VM."""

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
