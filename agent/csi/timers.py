"""Lets a gRPC server's thread sleep longer. It wakes five times a second, for nothing, for ever.

Calls reach that thread by a signal. One is later, by at most the slack, only while another thread
computes without a pause. grpcio's native threads must stay punctual: they find some of their work
only when a timer ends.
"""

import os
import threading
from contextlib import suppress

_LAX_NANOSECONDS = 300_000_000
_USUAL_NANOSECONDS = 50_000


def relax_server_threads() -> None:
    for thread in threading.enumerate():
        if thread.name.endswith("(_serve)"):
            _set_slack(thread.native_id, _LAX_NANOSECONDS)


def be_punctual() -> None:
    """Undo what a worker inherits from the server's thread, or daemons would inherit it too."""
    _set_slack(threading.get_native_id(), _USUAL_NANOSECONDS)


def _set_slack(thread: int | None, nanoseconds: int) -> None:
    """Set how late a thread's timers may fire. Where that is denied, the agent uses more CPU."""
    if os.path.exists(f"/proc/self/task/{thread}"):
        with suppress(OSError), open(f"/proc/{thread}/timerslack_ns", "w") as file:
            file.write(str(nanoseconds))
