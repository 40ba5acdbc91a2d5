"""`check`, mount-s3 and its stand-in accept and refuse the same options.

The real program is the judge when it is on PATH. Otherwise the stand-in judges `check`, and
nothing judges the stand-in.
"""

import json
import os
import shlex
import subprocess

import pytest
from click.testing import CliRunner

from agent.cli.check import command
from agent.s3.volume import catalog
from hack.lab import mount_s3_standin as stand_in
from hack.lab.images import real_mount_s3
from hack.lab.waiting import SLOWDOWN

MIB, GIB = 1 << 20, 1 << 30
KEY = "arn:aws:kms:us-east-1:111122223333:key/1234abcd"
ACCESS_POINT = "arn:aws:s3:us-east-1:111122223333:accesspoint/reports"
PART_SIZES = [0, 5 * MIB - 1, 5 * MIB, 5 * GIB, 5 * GIB + 1]
LIFETIMES = [0, "minimal", "indefinite", 3153600000, 3153600001, -1, "never"]
# Both sides of each limit. An entry after a space is another option that the first one needs.
VALUES = {
    "prefix": ["a/", "é=b/", "a"],
    "region": ["eu-west-1", "my_store", "my_store force-path-style"],
    "endpoint-url": ["STORE/", "127.0.0.1:9000", "STORE?a=b"],
    "storage-class": ["STANDARD_IA"],
    "expected-bucket-owner": ["111122223333"],
    "bucket-type": ["general-purpose", "directory", "other"],
    "uid": [0, 1, 2**32 - 2, 2**32],
    "gid": [0, 1, 2**32],
    "dir-mode": ["0", "0777", "1777", "8"],
    "file-mode": ["644", "1000"],
    "metadata-ttl": LIFETIMES,
    "negative-metadata-ttl": LIFETIMES[3:5],
    "sse": ["aws:kms", "aws:kms:dsse", "AES256", "other"],
    "sse-kms-key-id": [
        KEY,
        *(f"{KEY} sse={kind}" for kind in ("aws:kms", "AES256")),
        *(f"{key} sse=aws:kms" for key in (KEY.replace(":key", ":alias"), "alias/a", "1234abcd")),
    ],
    "upload-checksums": ["crc32c", "crc64nvme", "off", "md5"],
    "aws-max-attempts": [1, 64],  # Past that, mount-s3 panics before 1.25.
    "max-threads": [0, 1, 1000],
    "maximum-throughput-gbps": [0, 1, 400, "1.5"],
    "part-size": [
        *PART_SIZES[:3],
        *(f"{8 * MIB} {k}-part-size={8 * MIB}" for k in ("read", "write")),
    ],
    "read-part-size": [
        *PART_SIZES[1:3],
        *(f"{n} memory-target=512" for n in (64 * MIB, 385 * MIB)),
    ],
    "write-part-size": PART_SIZES[1:],
    "memory-target": [511, 512],
    "cache": ["FOLDER"],
    "max-cache-size": [1, "0 cache=FOLDER", "1 cache=FOLDER", "-1 cache=FOLDER"],
    "cache-xz": ["a--x-s3", "s3://a--x-s3", "s3://a--x-s3/", "s3://a--x-s3/b/", "a", "a--x-s3/b"],
    "bind": ["lo"],
    "otlp-endpoint": ["STORE"],
    "otlp-export-interval": [1, "0 otlp-endpoint=STORE", "1 otlp-endpoint=STORE"],
}
SWITCHES = [name for name, rule in catalog.RULES.items() if rule.check is None]
BUCKETS = ["ab", "a_B.c", "a" * 256, "s3://abc/d/", "s3://abc/d", "s3://abc/d/ prefix=e/"]
BUCKETS += ["arn:aws:s3:::abc", KEY, ACCESS_POINT, f"{ACCESS_POINT} force-path-style"]
ROWS = [
    *(f"{name}={value}" for name, values in VALUES.items() for value in values),
    *SWITCHES,
    *(f"no-log {other}" for other in ("debug", "debug-crt", "log-metrics")),
    *(f"bucket={bucket}" for bucket in BUCKETS),
]
# mount-s3 refuses this on a descriptor, so the agent makes the mount read-only itself.
BY_THE_AGENT = "read-only"


class Table:
    """Every row has an endpoint in this sandbox, so that no run looks for AWS."""

    def __init__(self, minio, folder):
        self.minio, self.folder, self.program = minio, folder, real_mount_s3()
        self.version = stand_in.VERSION
        if self.program:
            self.version = subprocess.check_output([self.program, "-V"], text=True).split()[1]

    def read(self, row):
        row = row.replace("STORE", self.minio.endpoint).replace("FOLDER", str(self.folder))
        given = dict(entry.partition("=")[::2] for entry in row.split())
        given.setdefault("endpoint-url", self.minio.endpoint)
        bucket = given.pop("bucket", "bucket")
        return bucket, [f"{name}={value}" if value else name for name, value in given.items()]

    def check(self, row):
        """The words of the command that `check` prints, or None if it refuses."""
        bucket, options = self.read(row)
        csi = {"driver": "s3.csi-node-agent", "volumeHandle": "h"}
        csi["volumeAttributes"] = {"bucketName": bucket}
        spec = {"accessModes": ["ReadWriteMany"], "mountOptions": options, "csi": csi}
        allowed = [f"--s3-allow-option={name}" for name in catalog.RULES]
        allowed.append("--store-supports=append")
        manifest = json.dumps({"kind": "PersistentVolume", "spec": spec})
        result = CliRunner().invoke(command, ["-", *allowed], manifest, catch_exceptions=False)
        return None if result.exit_code else shlex.split(result.stdout.splitlines()[1])

    def as_typed(self, row):
        """The row as a command of mount-s3, which has one of the options as a variable."""
        bucket, options = self.read(row)
        if row.startswith("aws-max-attempts"):
            variables = [options.pop(0).replace("aws-max-attempts", "AWS_MAX_ATTEMPTS")]
        else:
            variables = []
        flags = [f"--{option}" for option in options]
        return (*variables, "mount-s3", "--foreground", *flags, "--", bucket, "/dev/fd/3")

    def stand_in_accepts(self, words, version=None):
        environment, arguments = split(words)
        try:
            stand_in.parse(arguments, version or self.version)
            stand_in.check_attempts(environment)
        except (stand_in.UsageError, stand_in.StartError):
            return False
        return True

    def accepts(self, words):
        """Whether it gets as far as serving, on a descriptor that nothing is mounted on."""
        if not self.program:
            return self.stand_in_accepts(words)
        environment, arguments = split(words)
        usual = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
        usual["AWS_ACCESS_KEY_ID"] = self.minio.keys.key_id
        usual["AWS_SECRET_ACCESS_KEY"] = self.minio.keys.access_key
        with open("/dev/fuse", "r+b", buffering=0) as fuse:
            result = subprocess.run(
                [self.program, *arguments[:-1], f"/dev/fd/{fuse.fileno()}"],
                env=usual | environment,
                pass_fds=[fuse.fileno()],
                capture_output=True,
                text=True,
                timeout=60 * SLOWDOWN,
            )
        print(shlex.join(words), result.stderr[-400:], sep=os.linesep)
        # Some buckets become part of a host name, or are judged by the store. A request was made.
        asked = ("AWS_IO_DNS", "Forbidden", "Unknown response error", "initial PutObject")
        # From 1.25 it reads the descriptor before it says that it is mounted.
        serves = " is mounted at " in result.stdout or "FUSE session from fd" in result.stderr
        return serves or any(word in result.stderr for word in asked)


def split(words):
    at = words.index("mount-s3")
    return dict(word.split("=", 1) for word in words[:at]), words[at + 1 :]


@pytest.fixture(scope="module")
def table(minio, tmp_path_factory):
    return Table(minio, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def verdicts(table):
    accepted = {row: table.accepts(table.as_typed(row)) for row in ROWS}
    assert set(accepted.values()) == {True, False}
    return accepted


def test_the_rows_cover_every_option():
    special_builds_only = {"cache-block-size"}
    assert {*VALUES, *SWITCHES} == set(catalog.RULES) - special_builds_only


@pytest.mark.skipif(
    not real_mount_s3(), reason="mount-s3 is not on PATH, so the stand-in would judge itself"
)
def test_the_stand_in_agrees_with_mount_s3(table, verdicts):
    assert {row: table.stand_in_accepts(table.as_typed(row)) for row in ROWS} == verdicts


def test_check_agrees_with_mount_s3_or_else_its_stand_in(table, verdicts):
    differences = []
    for row, verdict in verdicts.items():
        printed = table.check(row)
        if "memory-target" in row and not stand_in.is_1_24(table.version):
            continue  # `check` does not know the node's release, and takes the image's.
        if bool(printed) != (verdict or row == BY_THE_AGENT):
            differences.append(f"{row}: mount-s3 accepts: {verdict}, unlike check")
        elif printed and not table.stand_in_accepts(printed, stand_in.VERSION):
            differences.append(f"{row}: the command that check prints is refused")
    assert differences == []
