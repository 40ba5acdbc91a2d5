"""The daemon of a staged volume: changes go to a journal on the node's disk, then to the bucket.

Its packages import only those after them:

    kernel  what each FUSE request is answered
    calls   what a program's call does
    upload  how a change reaches the bucket, and when
    view    the names and bytes that programs see: the bucket's, with the pending changes on top
    local   what is on the node's disk: bytes, the queue of changes, and the journal of both
    store   the bucket

One thread runs all of it, on an event loop, so nothing has a lock. `waiting.py` explains how a
call waits. These are the names that the agent shares with the daemon, in its working folder.
"""

JOURNAL = "journal.db"
DATA = "data"
"""The folder with the bytes of pending files, and the cache. The journal says which is which."""
UPLOADS = "files"
"""The folder that is empty exactly while the bucket lacks nothing.

Before there was a journal it held each pending file, under its own path. An agent of that time
keeps a folder that has `PENDING_MARK` in it, and its daemon cannot start there.
"""
CONTROL = "control.sock"
BARRIER = ".wait-for-uploads"
"""Opening this name, in any folder, returns once the files closed so far are in the bucket."""
CONDITIONS = ".csi-node-agent-conditional-writes"
"""Looking this name up fails with ENOTSUP once the store has ignored a condition."""
PENDING_MARK = f"{UPLOADS}/{BARRIER}"
"""A symlink to nowhere, which exists while the journal has a change. No file can have its name."""
HOLDS = "holds"
"""The folder with a file for each pod that may write, which is locked while that pod is held."""
LINK_SUFFIX = ".rclonelink"
"""A symlink is an object with this ending that holds its target, as for rclone."""
READ_AHEAD = 1 << 20
"""How far the kernel reads ahead, which is also the size of its reads. Its default is 128 KiB."""
