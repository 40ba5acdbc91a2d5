"""Whether this process really sees the host. A scan that sees only its own pod finds nothing."""

import os
from contextlib import suppress
from pathlib import Path

from agent.linux.proc import process_ids

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # Fixed in the kernel: PROC_PID_INIT_INO.
_KUBELET_NAMES = ("kubelet", "kubelite", "k3s")
_CAP_SYS_PTRACE = 19


def host_access_problem() -> str | None:
    try:
        if os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE and not _sees_kubelet():
            return "the agent is not in the host's PID namespace"
        # Without this capability, a /proc mounted with hidepid leaves processes out in silence.
        status = Path("/proc/self/status").read_text(errors="replace")
        capabilities = int(status.partition("\nCapEff:")[2].split()[0], 16)
        if not capabilities >> _CAP_SYS_PTRACE & 1:
            return "the agent is not privileged"
        os.readlink("/proc/1/ns/mnt")
        os.stat("/proc/1/root/dev")
    except OSError as error:
        return f"the agent cannot read {error.filename}: {error.strerror}"
    return None


def _sees_kubelet() -> bool:
    """Whether kubelet is among the visible processes.

    A node that is itself a container, as in kind, has a PID namespace of its own.
    """
    for pid in process_ids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text(errors="replace").startswith(_KUBELET_NAMES):
                return True
    return False
