"""The locks that processes hold on whole files, as the kernel lists them."""

import os
from typing import NamedTuple


class FileLock(NamedTuple):
    inode: int
    is_flock: bool
    """It was taken with `flock`, and not with `fcntl`. The two kinds do not see each other."""
    is_exclusive: bool


def parse_locks(table: str, device: int) -> set[FileLock]:
    """Those on one file system. Locks on a range of bytes, and mere waits, are left out."""
    on_device, found = f"{os.major(device):02x}:{os.minor(device):02x}:", set()
    for fields in map(str.split, table.splitlines()):
        if len(fields) == 8 and fields[1] in ("FLOCK", "POSIX", "OFDLCK"):
            _, kind, _, access, _, file, start, end = fields
            if file.startswith(on_device) and (start, end) == ("0", "EOF"):
                inode = int(file.removeprefix(on_device))
                found.add(FileLock(inode, kind == "FLOCK", access == "WRITE"))
    return found


def locks_on(device: int) -> set[FileLock]:
    with open("/proc/locks", "rb") as file:
        return parse_locks(file.read().decode(), device)
