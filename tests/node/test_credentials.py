"""The driver's keys under a daemon that the first release started."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from hack.lab import released
from tests.support.bare_node import until

NO_KEYS = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}


def test_keys_that_the_driver_loses_leave_the_daemon_and_nothing_takes_their_place(node):
    node.start(wrapper=("env", f"--chdir={released.source('0.1.0')}"))
    pod = node.pod()
    pod.seed()
    pod.publish()
    node.restart()
    pod.kill_daemon()
    until(pod.reads_seed)

    node.restart("--mount-hold=1s", env=NO_KEYS)

    pid = pod.daemon["pid"]
    files = Path(f"/proc/{pid}/root/credentials").iterdir()
    assert [f.name for f in files if node.minio.keys.access_key in f.read_text()] == []
    assert pod.reads_seed()  # It has the keys in memory for now.
    os.kill(pid, signal.SIGKILL)

    def is_refused():
        with suppress(OSError):
            assert not pod.reads_seed()
        return "Access Key Id you provided does not exist" in node.logs()

    until(is_refused, "the store to refuse the new daemon, which must not look for other keys")
