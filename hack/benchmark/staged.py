"""A staged volume beside rclone's own write cache, mounted by hand, and beside mount-s3."""

import io
import os
import random
import subprocess
import tarfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from agent.linux import mounts
from hack.benchmark import by_hand
from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.rows import MIB, Row
from hack.lab.bare_node import BACKEND, BareNode
from hack.lab.tools import tool
from hack.lab.waiting import wait_until

_LARGE_MIB, _SMALL_FILES, _ROUNDS = 512, 2000, 5
_BY_HAND = "rclone mounted by hand"
_MEASURES = {
    "write": (f"writing {_LARGE_MIB} MiB, to the end of `close`", "MiB/s", 0.9),
    "stored": ("the same, until it is in the bucket", "MiB/s", 0.9),
    "read": ("reading it from the bucket", "MiB/s", 0.9),
    "tar": (f"`tar x` of {_SMALL_FILES:,} small files", "s", None),
    "all stored": ("the same, until all are in the bucket", "s", None),
}


def measure(_options: object) -> Iterator[Row]:
    return on_a_bare_node(_beside_others)


def _beside_others(node: BareNode) -> Iterator[Row]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    kinds = ["Staged", _BY_HAND, *(["mount-s3"] if BACKEND == "mountpoint" else [])]
    node.start()
    for kind in kinds * _ROUNDS:
        bucket = node.minio.bucket()
        node.minio.put(bucket, "stored", random.randbytes(MIB) * _LARGE_MIB)
        if kind == _BY_HAND:
            daemon = _mount_by_hand(node, bucket, path := node.folder / "by-hand")
        else:
            pod = node.pod(bucket, writeMode="staged" if kind == "Staged" else "direct").publish()
            path = pod.target
        for name, value in _use(node, bucket, path):
            samples[kind][name].append(value)
        if kind == _BY_HAND:
            mounts.detach(str(path))
            daemon.wait()
        else:
            pod.unpublish()
        node.minio.mc("rb", "--force", f"lab/{bucket}")
    for kind in (kind for kind in kinds if kind != _BY_HAND):
        for name, (title, unit, least) in _MEASURES.items():
            ours, theirs = samples[kind][name], samples[_BY_HAND][name]
            least = least if kind == "Staged" else None
            yield Row(f"{kind}: {title}", unit, ours, _BY_HAND, theirs, at_least=least)


def _mount_by_hand(node: BareNode, bucket: str, path: Path) -> subprocess.Popen:
    """With the same wait before an upload, and as many uploads at once."""
    argv = [str(tool("rclone")), "mount2", "--config=", "--s3-provider=Other", "--s3-env-auth"]
    argv += [f"--s3-endpoint={node.minio.endpoint}", "--allow-non-empty", "--use-server-modtime"]
    argv += ["--vfs-cache-mode=writes", "--vfs-write-back=1s", "--transfers=8"]
    argv += [f"--cache-dir={node.folder / 'cache'}", f":s3:{bucket}", "the mount point"]
    keys = {name: value for name, value in node.environment().items() if "ACCESS_KEY" in name}
    daemon = by_hand.start(argv, source := f"{path}-source", keys)
    path.mkdir(exist_ok=True)
    mounts.bind(source, str(path), read_only=False)
    mounts.detach(source)
    return daemon


def _use(node: BareNode, bucket: str, path: Path) -> Iterator[tuple[str, float]]:
    def seconds_until_stored(count: int) -> float:
        def stored() -> bool:
            return sum(key[-1] != "/" for key in node.minio.objects(bucket)) == count

        wait_until(stored, "the uploads", interval=0.1 if count < 10 else 1, timeout=600)
        return time.perf_counter() - started

    os.sync()
    piece, started = bytearray(random.randbytes(MIB)), time.perf_counter()
    with open(path / "large", "wb", buffering=0) as file:
        file.writelines([piece] * _LARGE_MIB)
    yield "write", _LARGE_MIB / (time.perf_counter() - started)
    yield "stored", _LARGE_MIB / seconds_until_stored(2)

    os.sync()
    started = time.perf_counter()
    with open(path / "stored", "rb", buffering=0) as file:
        assert sum(iter(lambda: file.readinto(piece), 0)) == _LARGE_MIB * MIB
    yield "read", _LARGE_MIB / (time.perf_counter() - started)

    archive, started = _archive(), time.perf_counter()
    # mount-s3 can set neither times nor owners.
    tar = ["tar", "-x", "--touch", "--no-same-owner", "--no-same-permissions", "-C", path]
    subprocess.run(tar, input=archive, check=True)
    yield "tar", time.perf_counter() - started
    yield "all stored", seconds_until_stored(2 + _SMALL_FILES)


def _archive() -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for number in range(_SMALL_FILES):
            member = tarfile.TarInfo(f"small/{number // 100}/{number}")
            member.size = 4096
            archive.addfile(member, io.BytesIO(random.randbytes(member.size)))
    return data.getvalue()
