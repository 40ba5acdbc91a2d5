"""These tests reload systemd and leave mounts up for a reboot, so they run only in the test VM."""

import pytest

from hack.paths import REPO
from hack.vm.guest import JOB
from tests.node.conftest import minio, node  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def inside_the_virtual_machine():
    if not (REPO / JOB).exists():
        pytest.exit("Run these with `hack/test vm`.", 2)
