"""These tests mount and kill things, so they run only in the sandbox or the test VM."""

import os

import pytest

from hack.lab import images
from hack.lab.minio import Minio


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not os.environ.get("CSI_LAB_SANDBOX"):
        pytest.exit("Run these with `hack/test node`, which gives them a machine of their own.", 2)
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def node(minio, tmp_path):
    """The agent is not started yet."""
    from hack.lab.bare_node import BareNode

    node = BareNode(tmp_path, minio)
    yield node
    logs = node.logs() if node.process else ""
    print(logs[-20000:])
    node.close()
    assert minio.keys.access_key not in logs
    assert "Traceback" not in logs


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"Volumes were served by {images.describe(images.default_backend())}.")
