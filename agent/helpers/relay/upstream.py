"""The mount that a relay serves from. The agent swaps it when that daemon dies or is replaced."""

import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from agent.linux.mounts import DISCONNECTED, device_of

T = TypeVar("T")


class Descriptor:
    """A file descriptor that closes with its last reference.

    So no thread ever uses a number that was reused.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self) -> None:
        with suppress(OSError):
            os.close(self.fd)


class Upstream:
    def __init__(self, root: int, patience: float) -> None:
        self._root = Descriptor(root)
        self._patience = patience
        self._changed = threading.Condition()
        self._given_up: Descriptor | None = None

    def switch(self, root: int) -> bool:
        """Serve from the mount `root`. Returns whether that is another than the present one."""
        new = Descriptor(root)
        with self._changed:
            if device_of(root) == device_of(self._root.fd):
                return False
            self._root, self._given_up = new, None
            self._changed.notify_all()
        return True

    def call(self, action: Callable[[Descriptor], T]) -> T:
        """Run `action` on the root folder, and again on the next mount if this one has died.

        A mount that died with no agent to hold it fails at once, so that case waits here.
        """
        while True:
            root = self._root
            try:
                return action(root)
            except OSError as error:
                with self._changed:
                    if error.errno in DISCONNECTED and self._given_up is not root:
                        self._wait_for_another(root)
                    if self._root is root:
                        raise

    def _wait_for_another(self, dead: Descriptor) -> None:
        if not self._changed.wait_for(lambda: self._root is not dead, self._patience):
            self._given_up = dead

    def once(self, action: Callable[[Descriptor], T]) -> T:
        """Run `action` on the root folder with no retry, since a change must not be made twice."""
        try:
            return action(self._root)
        except OSError as error:
            if error.errno in DISCONNECTED:
                raise OSError(errno.ESTALE, error.strerror) from error
            raise
