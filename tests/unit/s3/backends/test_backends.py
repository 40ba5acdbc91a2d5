"""The command that each backend builds, and what it makes of the daemon's output."""

import subprocess
import sys

import pytest

from agent.base.units import GIB, MIB
from agent.s3.backends import BACKENDS
from agent.s3.model import CA_BUNDLE, VolumeError
from hack.lab import mount_s3_standin as mount_s3
from tests.support.volumes import command, volume

WRITABLE = ("allow-delete", "allow-overwrite")


def cache(size, medium=""):
    return {"cache": "emptyDir", "cacheEmptyDirSizeLimit": size, "cacheEmptyDirMedium": medium}


def flags(parsed, version="1.23.0", **settings):
    run = command(parsed, help_text=mount_s3.help_text(version), **settings)
    return mount_s3.parse(run.arguments, version)[0]


@pytest.mark.parametrize(
    ("version", "limit", "attributes", "want"),
    [
        pytest.param("1.23.0", 2 * GIB, {}, None, id="older-release"),
        pytest.param("1.24.0", 2 * GIB, {}, "1843", id="below-the-limit"),
        pytest.param("1.24.0", 512 * MIB, {}, "512", id="at-the-least-target"),
        pytest.param("1.24.0", 511 * MIB, {}, None, id="limit-too-small"),
        pytest.param("1.24.0", 2 * GIB, cache("1Gi", "Memory"), "968", id="beside-a-memory-cache"),
    ],
)
def test_memory_target(version, limit, attributes, want):
    parsed = volume(attributes=attributes)
    assert flags(parsed, version, memory_limit=limit).get("memory-target") == want


def test_a_volumes_own_memory_target_must_be_possible():
    parsed = volume("memory-target 1Gi")
    assert flags(parsed, "1.24.0")["memory-target"] == "1024"
    with pytest.raises(VolumeError, match=r"1\.24 or later"):
        flags(parsed, "1.23.0")
    with pytest.raises(VolumeError, match="more than the daemon may use"):
        flags(parsed, "1.24.0", memory_limit=600 * MIB)


@pytest.mark.parametrize(
    ("attributes", "options", "want"),
    [
        (cache("100Mi"), [], "95"),
        (cache("100Mi"), ["max-cache-size 100"], "95"),
        (cache("100Mi"), ["max-cache-size 0"], "0"),
        ({}, ["cache /var/lib", "max-cache-size 500"], "500"),
        (cache("2Gi", "Memory"), [], "972"),
    ],
)
def test_the_cache_is_private_and_capped(attributes, options, want):
    found = flags(volume(*options, attributes=attributes))
    assert (found["cache"], found["max-cache-size"]) == ("/cache", want)


def test_the_environment_is_built_from_scratch():
    parsed = volume("aws-max-attempts 4", attributes={"mountpointEnv.NO_PROXY": "a,b"})
    assert command(parsed, environment={"AWS_REGION": "x"}).environment == {
        "AWS_CA_BUNDLE": CA_BUNDLE,
        "AWS_MAX_ATTEMPTS": "4",
        "AWS_REGION": "x",
        "NO_PROXY": "a,b",
    }


@pytest.mark.parametrize(
    ("options", "attributes", "message"),
    [
        (["allow-delete"], {}, "cannot forbid deleting or overwriting"),
        (WRITABLE, cache("1Gi"), "before they reach the bucket"),
        (["ro", "sse AES256"], {}, "does not have mount option sse"),
        (["ro", "uid 7"], {}, "needs allow-other"),
        (["ro"], {"bucketName": "arn:aws:s3:x:1:accesspoint/a"}, "not an ARN"),
    ],
)
def test_rclone_refuses_what_would_widen_access_or_lose_data(options, attributes, message):
    with pytest.raises(VolumeError, match=message):
        command(volume(*options, attributes=attributes), "rclone")


def test_rclone_keeps_other_users_out_without_allow_other():
    closed = set(command(volume(*WRITABLE), "rclone").arguments)
    opened = set(command(volume(*WRITABLE, "allow-other"), "rclone").arguments)
    assert closed - opened == {"--dir-perms=0700", "--file-perms=0600"}
    assert opened - closed == {"--dir-perms=0755", "--file-perms=0644"}


def test_rclone_signs_nothing_for_an_anonymous_volume():
    for options, signs in ((["ro"], True), (["ro", "no-sign-request"], False)):
        run = command(volume(*options), "rclone")
        assert ("--s3-env-auth" in run.arguments) is signs
        assert ("--s3-env-auth" in run.preflight.arguments) is signs


@pytest.mark.parametrize(
    ("backend", "output", "want"),
    [
        ("mountpoint", "", ""),
        ("mountpoint", "starting\n\x1b[31mpanicked\x1b[0m\n", "panicked"),
        (
            "mountpoint",
            "INFO x\nthread 'main' panicked at src/a.rs:1:2:\nno memory\n"
            "note: run with `RUST_BACKTRACE=1` environment variable to display a backtrace\n",
            "thread 'main' panicked at src/a.rs:1:2: no memory",
        ),
        (
            "mountpoint",
            "INFO x\nError: Failed to create S3 client\n\nCaused by:\n    0: listing\n    1: No\n",
            "Failed to create S3 client: listing: No",
        ),
        (
            "rclone",
            "2026/01/02 03:04:05 ERROR : error listing: directory not found\n"
            "2026/01/02 03:04:05 NOTICE: Failed to lsf with 2 errors: last error was: "
            "error in ListJSON: directory not found\n",
            "the bucket does not exist (directory not found)",
        ),
        (
            "rclone",
            "2026/01/02 03:04:05 NOTICE: Failed to lsf: error in ListJSON: StatusCode: 403, "
            "RequestID: 18F4, HostID: dd90, api error SignatureDoesNotMatch\n",
            "StatusCode: 403, api error SignatureDoesNotMatch",
        ),
        ("rclone", "2026/01/02 03:04:05 INFO  : vfs cache: cleaned\n", ""),
        ("mountpoint", "2026-01-02T03:04:05Z  INFO ThreadId(01) cli: throughput 10 Gbps\n", ""),
        ("mountpoint", "2026-01-02T03:04:05Z  WARN ThreadId(09) open failed:\nCaused by: x\n", ""),
        ("mountpoint", "bucket b is mounted at /dev/fd/3\n", ""),
        ("mountpoint", "Error: no\n2026-01-02T03:04:05Z  INFO ThreadId(01) exiting\n", "no"),
        ("mountpoint", "mount-s3: libfuse.so.2: not found\n", "mount-s3: libfuse.so.2: not found"),
    ],
)
def test_failure_reason(backend, output, want):
    assert BACKENDS[backend].failure_reason(output) == want


def test_a_long_reason_keeps_both_ends():
    reason = BACKENDS["mountpoint"].failure_reason(f"Error: first {'x ' * 5000}last")
    assert (reason[:5], reason[-4:], len(reason) < 600) == ("first", "last", True)


@pytest.fixture
def standin(tmp_path):
    def run(*arguments, version="1.23.0"):
        program = tmp_path / "mount-s3"
        program.write_text(mount_s3.script(python=sys.executable, rclone="none", version=version))
        return subprocess.run([sys.executable, program, *arguments], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("version", ["1.23.0", "1.24.0"])
def test_the_backend_reads_the_programs_version_and_help(standin, version):
    backend = BACKENDS["mountpoint"]
    assert backend.version(standin("--version", version=version).stdout) == version
    help_text = standin(*backend.help_arguments, version=version).stdout
    assert ("--memory-target" in help_text) == (version == "1.24.0")
    assert BACKENDS["rclone"].version("rclone v1.73.3\n- os/version: debian 12.1") == "1.73.3"


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        (["--memory-target=512"], 2, "unexpected argument '--memory-target' found"),
        (["--gid=0"], 2, "invalid value '0' for '--gid'"),
        (["--allow-other", "--allow-root"], 2, "cannot be used with"),
        (["--region=a", "--region=a"], 2, "multiple times"),
        (["--read-only"], 1, "--read-only"),
        ([], 1, "to be a /dev/fuse device"),
    ],
)
def test_the_standin_refuses_what_mount_s3_refuses(standin, arguments, status, reason):
    result = standin("--foreground", *arguments, "bucket", "/dev/fd/1")
    assert result.returncode == status
    assert reason in BACKENDS["mountpoint"].failure_reason(result.stderr)
