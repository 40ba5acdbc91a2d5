"""A pod hears which of its calls the volume refused, why, and what to change."""

import os
import shutil
import subprocess
import zipfile
from contextlib import suppress

import pytest

from hack.lab import front
from hack.lab.bare_node import BACKEND, until
from tests.support.load import needs_mount_s3

QUICK = "--mount-probe-interval=2s"


def append(path):
    with pytest.raises(PermissionError), path.open("ab", 0) as file:
        file.write(b"more")


def told(node, pod):
    found = (f for f in node.findings("WriteRefused") if f["pod"]["name"] == pod.name)
    return {f["subject"].partition("/")[2]: f"{f['evidence']} {f['next_step']}" for f in found}


def test_a_job_that_has_gone_is_told(node):
    pod = node.start().pod().seed().publish()
    append(pod.target / "seed")
    with suppress(OSError), zipfile.ZipFile(pod.target / "out.zip", "w") as archive:
        archive.writestr("a", "b")
    pod.unpublish()
    node.wait_for_leftovers()
    said = told(node, pod)
    assert 'refused open on "seed"' in said["overwrite"]
    assert 'refused write on "out.zip"' in said["seek"]
    assert "out.zip" not in node.http("/metrics")[1]


@needs_mount_s3
def test_each_refusal_has_its_cure_and_a_probing_program_floods_nothing(node):
    pod = node.start(QUICK).pod(None, "write-part-size 134217728").seed()
    pod.request.volume_capability.mount.mount_flags.remove("allow-delete")
    data = pod.publish().target
    for _ in range(2000):
        with suppress(PermissionError):
            (data / "seed").chmod(0o600)
    with pytest.raises(PermissionError):
        shutil.copy2(__file__, data / "copy")
    with pytest.raises(PermissionError):
        (data / "seed").unlink()
    with (data / "log").open("wb", 0) as file:
        file.write(b"a")
        os.fsync(file.fileno())
        with pytest.raises(OSError, match="Input/output"):
            file.write(b"b")
    with pytest.raises(OSError, match="cross-device"):
        (data / "log").replace(data / "seed")
    files = []
    with pytest.raises(OSError, match="allocate memory"):
        files.extend((data / f"part{n}").open("wb") for n in range(365))
    for file in files:
        file.close()
    until(lambda: len(told(node, pod)) == 5, "five causes")
    said = told(node, pod)
    assert ('"copy"' in said["attributes"], "copyfile" in said["attributes"]) == (True, True)
    assert ("allow-delete" in said["delete"], '"log"' in said["sync"]) == (True, True)
    assert 'refused rename on "log"' in said["rename"]
    assert "mountpointContainerResourcesLimitsMemory" in said["writers"]
    assert node.logs().count("WARNING finding reason=WriteRefused") == 5
    assert node.logs().count("setattr failed") <= 50


def test_another_namespace_never_sees_a_path(node):
    one = node.start(QUICK).pod().seed().publish()
    other = node.pod(one.bucket)
    other.request.volume_context["csi.storage.k8s.io/pod.namespace"] = "other"
    other.publish()
    assert len(node.daemons()) == 1
    append(one.target / "seed")  # From no pod, as if the caller had exited.
    assert "seed" not in until(lambda: told(node, other))["overwrite"]
    if BACKEND == "mountpoint":  # rclone does not log who called.
        one.cgroup.mkdir()
        script = f"echo $$ >{one.cgroup}/cgroup.procs"
        script += f"; exec 3>{one.target}/mine; true 4<{one.target}/mine; read end"
        with subprocess.Popen(["bash", "-c", script], stdin=subprocess.PIPE):
            assert '"mine"' in until(lambda: told(node, one).get("busy"))
        assert "busy" not in told(node, other)


@needs_mount_s3
def test_a_store_that_refuses_trailing_checksums_gets_the_option_named(node, minio):
    def refuse(client, first):
        if b"x-amz-trailer" not in first.lower():
            return first.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
        client.sendall(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
        while client.recv(65536):
            pass
        return None

    with front.front(minio.port, refuse) as port:
        endpoint = f"endpoint-url=http://127.0.0.1:{port}"
        pod = node.start(QUICK).pod(None, endpoint).publish()
        with pytest.raises(OSError, match="Input/output"):
            (pod.target / "a").write_text("text")
        [finding] = until(lambda: node.findings("VolumeFailing"))
        assert "upload-checksums off" in finding["next_step"]
        cured = node.pod(pod.bucket, endpoint, "upload-checksums off", volume="cured").publish()
        (cured.target / "a").write_text("text")
        assert (cured.target / "a").read_text() == "text"


def test_an_empty_prefix_is_noted_on_a_read_only_volume(node, minio):
    node.start(QUICK)
    minio.put(bucket := minio.bucket(), "models/a", "text")
    node.pod(bucket, "prefix=models/", volume="right", read_only=True).publish()
    node.pod(bucket, "prefix=new/", volume="writable").publish()
    node.pod(bucket, "prefix=modles/", volume="mistyped", read_only=True).publish()
    [note] = until(lambda: node.findings("PrefixEmpty"))
    assert (note["subject"], note["warning"]) == ("mistyped", False)
    assert "modles/" in note["evidence"]
