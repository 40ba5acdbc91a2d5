"""A start-up test that names the step which a hardened node denies.

SELinux, AppArmor or seccomp can refuse a privileged pod one thing and allow the rest. Without this
test the first pod to mount would find out, after the gate had opened the node.
"""

import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from agent.base.logs import Log
from agent.base.units import MIB
from agent.host.cgroups import Cgroups, Limits
from agent.host.spawn import Helper, send, spawn
from agent.report.findings import Finding, Findings
from agent.s3.daemons.copies import Copy
from agent.s3.layout import Layout
from agent.s3.model import DAEMON_UID

log = Log(__name__)

_DEADLINE = 20.0
_RETRY_AFTER = 6.0
_LIMITS = Limits(memory=256 * MIB)
_STEPS = {
    "cgroup": "making or joining a cgroup",
    "mount": "mounting",
    "backend": "running the copied backend",
    "namespace": "entering a mount namespace",
}
_ADVICE = (
    "Look for a denial in the node's audit log, and set the chart's seLinuxOptions or exempt the "
    "pod from the node's AppArmor or seccomp profile."
)


class _Denial(NamedTuple):
    step: str
    error: str

    def __str__(self) -> str:
        return f"the self-test failed at {_STEPS[self.step]}: {self.error.rstrip('.')}."


class SelfTest:
    def __init__(self, layout: Layout, cgroups: Cgroups, findings: Findings) -> None:
        self._layout = layout
        self._cgroups = cgroups
        self._findings = findings
        self._cgroup = layout.id_prefix + "selftest"
        self._problem: str | None = None
        self._due = 0.0

    def problem(self, copy: Copy) -> str | None:
        """Why no daemon can start on this node. The test is repeated only while it says so."""
        if time.monotonic() >= self._due:
            denial = self._run(copy)
            if denial and denial.step == "namespace":  # Volumes still mount, so the node is fit.
                evidence = f"Running pods' mounts cannot be healed on this node, because {denial}"
                self._findings.set(
                    "s3/selftest", [Finding("HealingDenied", "node", evidence, _ADVICE)]
                )
                denial = None
            self._problem = f"{denial} {_ADVICE}" if denial else None
            self._due = time.monotonic() + _RETRY_AFTER if denial else float("inf")
        return self._problem

    def _run(self, copy: Copy) -> _Denial | None:
        """Runs both helpers at once, and returns the denial that matters most."""
        with ExitStack() as undo:
            undo.callback(self._remove_cgroup)
            try:
                folders = self._cgroups.create(self._cgroup, _LIMITS)
            except OSError as error:
                return _Denial("cgroup", str(error))
            steps = _start("selftest", {"cgroups": folders, "folder": str(self._layout.root)}, undo)
            backend = _start("launcher", self._version_job(copy, folders), undo)
            deadline, denials = time.monotonic() + _DEADLINE, []
            if (lines := _failure(steps, deadline)) is not None:
                begun = [line for line in lines if line in _STEPS]
                denials += [_Denial(step, lines[-1]) for step in begun[-1:]]
            if (lines := _failure(backend, deadline)) is not None:
                denials.append(_Denial("backend", lines[-1].removeprefix("Error: ")))
        return min(denials, key=lambda denial: list(_STEPS).index(denial.step), default=None)

    def _version_job(self, copy: Copy, cgroups: list[str]) -> dict[str, Any]:
        """Has the launcher start the copy as it would a daemon, only to print its version."""
        return {
            "cgroups": cgroups,
            "cgroup_v2": self._cgroups.v2,
            "root": str(self._layout.backends / copy.digest / "root"),
            "binds": [],
            "tmpfs": {},
            "uid": DAEMON_UID,
            "gid": DAEMON_UID,
            "environment": {"HOME": "/tmp"},
            "argv": [copy.program, "--version"],
            "descriptors": {},
        }

    def _remove_cgroup(self) -> None:
        with suppress(OSError):
            self._cgroups.remove(self._cgroup)


def _start(name: str, job: dict[str, Any], undo: ExitStack) -> Helper:
    helper = undo.enter_context(spawn(name, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
    undo.callback(helper.kill)
    send(helper, job)
    return helper


def _failure(helper: Helper, deadline: float) -> list[str] | None:
    """The helper's output if it was refused something, with the cause as the last line.

    A busy node or a full memory budget is no denial, so a timeout or SIGKILL is only logged.
    """
    try:
        output = helper.communicate(timeout=max(0.1, deadline - time.monotonic()))[0]
    except subprocess.TimeoutExpired:
        output = b""
    if helper.returncode in (None, -signal.SIGKILL):
        log.warning("a step of the self-test did not finish, so it could not be checked")
        return None
    lines = [line[-300:] for line in output.decode(errors="replace").splitlines() if line.strip()]
    if helper.returncode < 0:
        lines.append(f"it was ended by {signal.Signals(-helper.returncode).name}")
    return (lines or [f"it exited with {helper.returncode}"]) if helper.returncode else None
