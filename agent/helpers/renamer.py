"""Tries a rename on a daemon that has the rename guard, and exits 0 if the guard refused it.

The daemon's store is an empty one on loopback, and nothing else can see its mount. Its standard
output is the cause of a failure.
"""

import errno
import os
import socketserver
import sys
import threading

from agent.helpers import enter_host_namespace, join_cgroups, read_job
from agent.helpers.jobs import RenameJob
from agent.helpers.selftest import private_mount_points
from agent.helpers.spawn import send, spawn
from agent.linux import mounts

_NO_OBJECTS = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
_ANSWERS = {b"GET": (b"200 OK", _NO_OBJECTS), b"HEAD": (b"404 Not Found", b"")}


class _EmptyStore(socketserver.StreamRequestHandler):
    """Not from http.server, whose imports would take longer than the whole test."""

    def handle(self) -> None:
        method = self.rfile.readline().partition(b" ")[0]
        while self.rfile.readline().strip():
            pass
        status, body = _ANSWERS.get(method, (b"403 Forbidden", b""))
        head = b"HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        self.wfile.write(head % (status, len(body)) + body)


def main() -> None:
    job: RenameJob = read_job()
    launch = job["launch"]
    try:
        join_cgroups(launch["confinement"]["cgroups"])
        enter_host_namespace("net")
        store = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _EmptyStore)
        launch["argv"].insert(1, f"--endpoint-url=http://127.0.0.1:{store.server_address[1]}")
        with mounts.closing(os.open("/dev/fuse", os.O_RDWR)) as fuse:
            launcher = spawn("launcher", stdout=1, stderr=2, pass_fds=[fuse])
            source, target = private_mount_points(job["folder"])
            mounts.mount_fuse(fuse, source, "selftest", read_only=False)
            mounts.bind(source, target, read_only=False)
            launch["descriptors"] = {job["descriptor"]: fuse}
            send(launcher, launch)
        threading.Thread(target=store.serve_forever, daemon=True).start()
        os.mkdir(f"{target}/old")  # mount-s3 keeps an empty folder to itself.
        os.rename(f"{target}/old", f"{target}/new")
        print("the rename went through")
    except OSError as error:
        if error.errno == errno.EXDEV:
            os._exit(0)
        if error.errno not in mounts.DISCONNECTED:  # Otherwise the daemon has said why.
            print(error)
    sys.stdout.flush()
    os._exit(1)
