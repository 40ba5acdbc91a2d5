"""File operations that are safe beside mounts and crashes."""

import errno
import os
import threading
from contextlib import suppress
from pathlib import Path


def write_atomic(
    path: Path, data: bytes, *, mode: int = 0o600, gid: int = -1, durable: bool = False
) -> None:
    """Write a file so that readers see the old content or the new, never a part.

    With `durable` it also outlasts a power cut.
    """
    staged = path.with_name(f".{path.name}.{threading.get_native_id()}")
    fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    try:
        with open(fd, "wb") as file:
            file.write(data)
            file.flush()
            os.fchown(fd, -1, gid)
            os.fchmod(fd, mode)
            if durable:
                os.fsync(fd)
        os.replace(staged, path)
    except BaseException:
        staged.unlink(missing_ok=True)
        raise


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def remove_tree(path: Path) -> None:
    """Delete `path` without following a symlink or entering a mount, which raises EBUSY.

    Each folder is offered to rmdir before it is entered. The kernel refuses a mount point before
    it looks inside, so this catches bind mounts too and never sends a FUSE request.
    """
    with suppress(FileNotFoundError):
        parent = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _remove(parent, path.name)
        except RecursionError as error:
            raise OSError(errno.ELOOP, "folders are nested too deeply", str(path)) from error
        finally:
            os.close(parent)


def _remove(parent: int, name: str) -> None:
    try:
        os.rmdir(name, dir_fd=parent)
    except NotADirectoryError:
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            for child in os.listdir(folder):
                _remove(folder, child)
        finally:
            os.close(folder)
        os.rmdir(name, dir_fd=parent)
