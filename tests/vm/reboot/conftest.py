import shutil
from pathlib import Path

import pytest

from hack.lab.minio import Minio


@pytest.fixture(scope="session")
def lasting():
    """A folder that is still there after the reboot."""
    folder = Path("/var/lib/reboot-test")
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def store(lasting):
    shutil.rmtree(lasting / "minio/certs", ignore_errors=True)
    with Minio(lasting / "minio", port=9200) as server:
        yield server
