"""The daemon of a staged volume: files are written to the node's disk, and uploaded once closed.

rclone makes every request to the store. Its own write cache is not used, because that leaves files
under the old name of a renamed folder, can upload old bytes after a crash, and has no ENOSPC.
"""

UPLOADS = "files"
"""The folder that holds each pending file, whole and under its own path. Only it must last."""
CONTROL = "control.sock"
BARRIER = ".wait-for-uploads"
"""Opening this name, in any folder, returns once the files closed so far are in the bucket."""
HOLDS = "holds"
"""The folder with a file for each pod that may write, which is locked while that pod is held."""
