"""Real block devices for tests. The kernel frees each when its last user goes, even on a crash."""

import errno
import fcntl
import os
import struct
import subprocess
from pathlib import Path

from agent.linux import syscalls as linux

_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_AUTOCLEAR = 4


def make_image(path: Path) -> Path:
    if not path.exists():
        subprocess.run(["mkfs.ext4", "-qF", path, "8M"], check=True, capture_output=True)
    return path


class LoopDisk:
    """`descriptor` keeps the device alive, so its owner is one of the device's users."""

    def __init__(self, backing: Path) -> None:
        with open(backing, "r+b") as file, open("/dev/loop-control", "rb") as control:
            config = bytearray(304)
            struct.pack_into("=I", config, 0, file.fileno())
            struct.pack_into("=I", config, 60, _AUTOCLEAR)
            while True:
                self.name = f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
                self.path = f"/dev/{self.name}"
                self.descriptor = os.open(self.path, os.O_RDWR)
                try:
                    fcntl.ioctl(self.descriptor, _LOOP_CONFIGURE, config)
                    break
                except OSError as error:
                    os.close(self.descriptor)
                    if error.errno != errno.EBUSY:  # Someone else took it first.
                        raise
        self.number = os.fstat(self.descriptor).st_rdev

    def close(self) -> None:
        os.close(self.descriptor)


def mount_disk(image, path):
    disk = LoopDisk(image)
    path.mkdir(parents=True, exist_ok=True)
    linux.mount(disk.path, str(path), "ext4", 0)
    disk.close()
