"""Keeps a long-lived process with many idle threads small."""

import ctypes
import gc

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def share_one_heap() -> None:
    """Have all threads use one heap. One each buys nothing under the interpreter's lock."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Give freed memory back to the kernel.

    Libraries leave reference cycles behind, and Python lets tens of thousands of their objects
    pile up before it looks for them. glibc keeps what has been freed, unless it is asked.
    """
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
