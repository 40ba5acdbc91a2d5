"""Unix sockets at paths longer than the 107 bytes that an address can hold."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ADDRESS_LIMIT = 107


@contextmanager
def short_address(path: Path) -> Iterator[str]:
    """An address for `path` that is valid in this process until the block ends."""
    if len(bytes(path)) <= _ADDRESS_LIMIT:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def is_listening(path: Path) -> bool:
    """Whether a live process holds the socket, as opposed to a file that one left behind."""
    try:
        with short_address(path) as address, socket.socket(socket.AF_UNIX) as client:
            client.setblocking(False)
            client.connect(address)
    except BlockingIOError:  # The listener's backlog is full.
        return True
    except OSError:
        return False
    return True
