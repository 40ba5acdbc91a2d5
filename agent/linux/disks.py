"""The host's block devices: what they are called, and what the kernel has built on them."""

import errno
import fcntl
import os
import stat
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.linux.holders import Subtree

_LOOP_GET_STATUS64 = 0x4C05
_LOOP_INFO_SIZE = 232
_SERIAL_FILES = ("serial", "wwid", "device/serial", "device/wwid")


@dataclass(frozen=True)
class BlockDevice:
    name: str
    identities: frozenset[str]
    """Serial numbers, udev's by-id names and, for a loop device, the name of its file."""
    parts: tuple[tuple[str, int], ...]
    """The name and number of the whole disk, then of each partition."""
    has_serial: bool = False


class Disks:
    """Reads the host's block devices. Methods raise OSError when they cannot tell."""

    def __init__(self, sys: str = "/sys", dev: str = "/proc/1/root/dev") -> None:
        self._block = Path(sys, "block")
        self._dev = Path(dev)

    def all(self) -> list[BlockDevice]:
        links = defaultdict(list)
        with suppress(FileNotFoundError):
            for link in (self._dev / "disk/by-id").iterdir():
                links[link.readlink().name].append(link.name)
        disks = []
        for folder in sorted(self._block.iterdir()):
            if _read(folder / "size") in ("", "0") or _read(folder / "hidden") == "1":
                continue
            serials = {_read(folder / file) for file in _SERIAL_FILES}
            names = {*serials, *links[folder.name], _read(folder / "dm/name")}
            names.add(Path(_read(folder / "loop/backing_file")).stem)
            partitions = sorted(path.parent for path in folder.glob("*/partition"))
            parts = tuple((part.name, _number(part)) for part in (folder, *partitions))
            disks.append(BlockDevice(folder.name, frozenset(names - {""}), parts, any(serials)))
        return disks

    def number_at(self, path: str) -> int | None:
        """The block device that the host has at `path`, which must be under /dev."""
        path = os.path.normpath(path)
        if not path.startswith("/dev/") or "\0" in path:
            return None
        try:
            found = (self._dev / path.removeprefix("/dev/")).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_rdev if stat.S_ISBLK(found.st_mode) else None

    def subtrees(self, disk: BlockDevice) -> list[Subtree]:
        """All that a user of the disk mounts or opens. Raw volumes bind the device's node."""
        nodes = self._dev.stat().st_dev
        return [s for name, n in disk.parts for s in (Subtree(n), Subtree(nodes, f"/{name}"))]

    def built_on(self, disk: BlockDevice) -> list[str]:
        """Device-mapper, RAID and loop devices that use the disk."""
        folder = self._block / disk.name
        users = [path.name for glob in ("holders/*", "*/holders/*") for path in folder.glob(glob)]
        numbers = {number for _, number in disk.parts}
        for bound in self._block.glob("loop*/loop"):
            if not numbers.isdisjoint(self._backing(bound.parent)):
                users.append(bound.parent.name)
        return users

    def _backing(self, loop: Path) -> tuple[int, ...]:
        """The devices behind a loop device: its file's file system, and the file if that is one.

        A loop device takes no exclusive claim, and its path in sysfs can be out of date.
        """
        try:
            with self._open(loop.name, _number(loop), 0) as descriptor:
                info = fcntl.ioctl(descriptor, _LOOP_GET_STATUS64, bytes(_LOOP_INFO_SIZE))
        except OSError as error:
            if error.errno != errno.ENXIO:  # It has just been released.
                raise
            return ()
        file_system, _, device = struct.unpack_from("=3Q", info)
        return file_system, device

    @contextmanager
    def claim(self, disk: BlockDevice) -> Iterator[None]:
        """Hold the disk exclusively, so that nothing can mount it meanwhile.

        EBUSY is the kernel's own word that the disk or a partition is claimed. That covers what
        /proc hides: lazy unmounts, mount namespaces without a process, swap.
        """
        with self._open(*disk.parts[0], os.O_EXCL):
            yield

    @contextmanager
    def _open(self, name: str, number: int, flags: int) -> Iterator[int]:
        descriptor = os.open(self._dev / name, os.O_RDONLY | os.O_NONBLOCK | flags)
        try:
            found = os.fstat(descriptor)
            if not stat.S_ISBLK(found.st_mode) or found.st_rdev != number:
                raise OSError(f"/dev/{name} is not the device that sysfs has by that name")
            yield descriptor
        finally:
            os.close(descriptor)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(folder: Path) -> int:
    major, minor = (folder / "dev").read_text().split(":")
    return os.makedev(int(major), int(minor))
