"""fsx makes random reads, writes, mappings and truncations of one file, and checks every byte.

It is the crate `fsx`, and is used if it is on PATH. FSX_OPERATIONS sets the length of each run.
"""

import filecmp
import os
import shutil
import subprocess
import time
from hashlib import md5

import pytest

from tests.support.staged import staged, wait_for_uploads

pytestmark = pytest.mark.skipif(not shutil.which("fsx"), reason="fsx is not on PATH")
OPERATIONS = int(os.environ.get("FSX_OPERATIONS") or 2000)
RARE = ("close_open", "invalidate", "truncate", "fsync", "fdatasync", "posix_fadvise")
RARE += ("sendfile", "copy_file_range")


@pytest.mark.parametrize(
    ("file_bytes", "operation_bytes", "operations"),
    [(256 << 10, 64 << 10, OPERATIONS), (24 << 20, 1 << 20, OPERATIONS // 10)],
    ids=["small", "uploaded-in-parts"],
)
def test_the_mount_and_the_bucket_end_as_a_disk_does(
    node, minio, tmp_path, file_bytes, operation_bytes, operations
):
    def fsx(folder):
        flags = ["-f", settings, "-N", str(operations), "-S", "1", "-P", tmp_path]
        return subprocess.Popen(["fsx", *flags, folder / "file"])

    weights = "".join(f"{name} = 1\n" for name in RARE)
    settings = tmp_path / "fsx.toml"
    settings.write_text(
        f"flen = {file_bytes}\n[opsize]\nmax = {operation_bytes}\n[weights]\n{weights}"
    )
    pod = staged(node.start()).publish()
    on_the_volume = fsx(pod.target)
    while on_the_volume.poll() is None:  # So that its calls meet uploads, and stored versions.
        wait_for_uploads(pod.target)
        time.sleep(0.1)
    assert (on_the_volume.returncode, fsx(tmp_path).wait()) == (0, 0)

    expected = (tmp_path / "file").read_bytes()
    assert filecmp.cmp(pod.target / "file", tmp_path / "file", shallow=False)
    wait_for_uploads(pod.target)
    assert minio.objects(pod.bucket) == ["file"]
    assert md5(minio.get(pod.bucket, "file")).hexdigest() == md5(expected).hexdigest()
