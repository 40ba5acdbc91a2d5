"""Keeps a long-lived process with many idle threads small."""

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)


def share_one_heap() -> None:
    """Have all threads use one heap. One each buys nothing under the interpreter's lock."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def reuse_large_buffers() -> None:
    """Keep freed buffers until `return_free_memory`. Fresh pages cost more than filling them."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_free_memory() -> None:
    """Give freed memory back to the kernel.

    Libraries leave reference cycles behind, and Python lets tens of thousands of their objects
    pile up before it looks for them. glibc keeps what has been freed, unless it is asked.
    """
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
