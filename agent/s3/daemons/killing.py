"""The one place that kills a process which pods may be using. It spares what may be writing."""

import signal
import time

from agent.linux.openfiles import Search
from agent.linux.writes import may_be_writing, requests_under_way
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.run import Role, Run

_TRIES = 10
_SETTLE_SECONDS = 0.005


def kill_if_quiet(daemon: Daemon, run: Run, why: str, *, no_calls: bool = False) -> bool:
    """Kill a run at a moment when nothing can be being written to it, if there is one soon.

    Returns whether it was killed. Otherwise it runs on, even if it had been stopped. `no_calls`
    waits for a moment with no call under way on a read-only volume too.
    """
    read_only = daemon.record.recipe.read_only
    if read_only and not no_calls:
        kill(daemon, run, why)
        return True
    # A relay's mount has no source left to ask about, so a relay is never found quiet. A stopped
    # run gets one try, because it is well again once it has been resumed.
    for _ in range(0 if run.role is Role.RELAY else 1 if run.stopped_since else _TRIES):
        if requests_under_way(run.device) == 0:
            # While the run is stopped, the kernel's answer holds until the kill.
            run.process.signal(signal.SIGSTOP)
            # A busy caller now queues a request, so it is seen before the check could fail its
            # call.
            time.sleep(_SETTLE_SECONDS)
            busy = requests_under_way(run.device) != 0 if read_only else may_be_writing(run.source)
            if not busy:
                kill(daemon, run, why)
                return True
        run.process.signal(signal.SIGCONT)
        time.sleep(_SETTLE_SECONDS)
    run.process.signal(signal.SIGCONT)
    return False


def kill(daemon: Daemon, run: Run, why: str) -> None:
    """Kill a run whatever it does: its mount is lost already, or the operator has asked for it."""
    daemon.killing(run, why)
    run.process.signal(signal.SIGKILL)


def seems_to_write(daemon: Daemon, device: int) -> bool:
    """A guess that disturbs no caller, for ranking and for waiting. It allows no kill."""
    if daemon.record.recipe.read_only:
        return False
    return bool(requests_under_way(device) or Search(device, daemon.pod_uids()).writers())
