"""Binds a container's inner mounts onto a new volume mount, before that shows anywhere.

Like `Namespace`, it is for the healer process only.
"""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from agent.helpers.healer.inner import Inner
from agent.helpers.healer.namespace import Namespace, open_beneath
from agent.linux import mounts
from agent.linux import syscalls as linux
from agent.linux.mountinfo import is_within
from agent.linux.mounts import closing, fd_path


class Cargo:
    """The inner mounts of one outer mount. `dead` devices are not accepted as their source."""

    def __init__(self, home: Namespace, inners: list[Inner], dead: Collection[int]) -> None:
        self._home = home
        self._inners = inners
        self._dead = dead

    def make_mount_points(self, origin: str, subtree: str) -> None:
        """Make the missing folders in the new mount, as the runtime did. This asks the store."""
        with Namespace(1, self._home) as host:
            folders = [self._is_folder(host, inner) for inner in self._inners]
        places = [inner.place for inner in self._inners]
        with closing(os.open(origin, os.O_PATH | os.O_NOFOLLOW)) as root:
            for inner, is_folder in zip(self._inners, folders, strict=True):
                if not any(is_within(os.path.dirname(inner.place), place) for place in places):
                    with _naming(inner):
                        path = f"{subtree}/{inner.place}"
                        os.close(open_beneath(root, path, create=is_folder))

    def load(self, tree: int) -> int:
        """A detached copy of `tree` with the inner mounts on it."""
        with ExitStack() as stack:
            with Namespace(1, self._home) as host:
                clones = [stack.enter_context(closing(self._clone(host, i))) for i in self._inners]
            stack.callback(self._home.return_to)
            mounts.attach_in_scratch(tree)
            for inner, clone in zip(self._inners, clones, strict=True):
                with _naming(inner), closing(open_beneath(tree, inner.place)) as point:
                    linux.move_mount(clone, point, "")
                    # First, or a mount on top of this one would propagate to the node.
                    linux.mount(None, fd_path(clone), None, linux.MS_REC | inner.propagation)
                    mounts.restrict(clone, inner.flags)
                    if inner.all_read_only:
                        linux.mount_setattr(clone, linux.MS_RDONLY, 0, recursive=True)
            return linux.clone_tree(tree, recursive=True)

    def _open(self, host: Namespace, inner: Inner) -> int:
        with closing(linux.open_in_root(host.root, inner.source)) as source:
            if mounts.device_of(source) in self._dead:
                raise OSError(errno.ENOTCONN, "its source on the node is not healed")
            return open_beneath(source, inner.subtree)

    def _is_folder(self, host: Namespace, inner: Inner) -> bool:
        with _naming(inner), closing(self._open(host, inner)) as source:
            return mounts.is_folder(source)

    def _clone(self, host: Namespace, inner: Inner) -> int:
        with _naming(inner), closing(self._open(host, inner)) as source:
            return host.clone(source, recursive=inner.recursive)


@contextmanager
def _naming(inner: Inner) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        words = f"another mount is inside it, {inner.place}, and cannot be made again"
        raise OSError(errno.EBUSY, f"{words} ({error.strerror})") from error
