"""Measures the room for a new disk cache, beside those that have yet to fill."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from agent.s3.capacity.budget import disk_cache_room

_MEASURE_SECONDS = 1.0


def room_for_cache(wanted: int, disk: Path, kubelet: Path, others: Mapping[Path, int]) -> int:
    """How much a cache in the folder `disk` can have. `others` are sizes by cache folder.

    The other caches are measured only if it matters, and only for a moment. What was not
    measured counts as still to be filled, so the answer errs on the small side.
    """
    device = _device(disk)
    same_disk = {path: size for path, size in others.items() if _device(path.parent) == device}

    def room(owed: int) -> int:
        usage = shutil.disk_usage(disk)
        return disk_cache_room(usage.total, usage.free, owed, kubelets=device == _device(kubelet))

    if (at_worst := room(sum(same_disk.values()))) >= wanted:
        return at_worst
    deadline = time.monotonic() + _MEASURE_SECONDS
    return room(sum(max(0, size - _filled(path, deadline)) for path, size in same_disk.items()))


def _device(path: Path) -> int | None:
    """The device of the nearest folder that exists.

    A cache's own is made after its room is reserved.
    """
    for folder in (path, *path.parents):
        with suppress(OSError):
            return folder.stat().st_dev
    return None


def _filled(folder: Path, deadline: float) -> int:
    total = 0
    for size in _sizes(folder):
        total += size
        if time.monotonic() > deadline:
            break
    return total


def _sizes(top: Path) -> Iterator[int]:
    """The disk space of each file and folder under `top`.

    The daemon owns the folder and changes it meanwhile, so no link is followed.
    """
    with suppress(OSError, RecursionError):
        for _, _, files, folder in os.fwalk(top):
            yield os.fstat(folder).st_blocks * 512
            for name in files:
                with suppress(OSError):
                    yield os.stat(name, dir_fd=folder, follow_symlinks=False).st_blocks * 512
