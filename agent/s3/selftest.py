"""A start-up test that names the step which a hardened node denies.

SELinux, AppArmor or seccomp can refuse a privileged pod one thing and allow the rest. Without this
test the first pod to mount would find out, after the gate had opened the node.
"""

import errno
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from agent.base.logs import Log
from agent.base.units import MIB
from agent.helpers.jobs import Confinement, LaunchJob, RenameJob, SelfTestJob
from agent.helpers.spawn import Helper, send, spawn
from agent.linux.cgroups import Cgroups, Limits
from agent.report.findings import Finding, Findings
from agent.s3.backends.base import MOUNT_POINT
from agent.s3.daemons.copies import RENAME_GUARD, Copy, note_guard_test
from agent.s3.layout import Layout
from agent.s3.model import DAEMON_UID, FUSE_FD

log = Log(__name__)

_DEADLINE = 20.0
_RETRY_AFTER, _RETRY_UNCHECKED_AFTER = 6.0, 30.0
_LIMITS = Limits(memory=256 * MIB)
_STEPS = {
    "cgroup": "making or joining a cgroup",
    "mount": "mounting",
    "backend": "running the copied backend",
    "namespace": "entering a mount namespace",
    "descriptor": "copying another process's descriptor",
    "guard": "a rename through the guard",
}
_ADVICE = (
    "Look for a denial in the node's audit log, and set the chart's seLinuxOptions or exempt the "
    "pod from the node's AppArmor or seccomp profile."
)
_NO_MEMORY = (os.strerror(errno.ENOMEM), "MemoryError")
_BUDGET_ADVICE = "The node's daemons may have used up their memory. Raise --mount-budget."
# Volumes still mount without these steps, so the node is fit.
_FINDINGS = {
    "namespace": Finding(
        "HealingDenied", "node", "Running pods' mounts cannot be healed on this node", _ADVICE
    ),
    "descriptor": Finding(
        "CrashProtectionOff",
        "node",
        "Crash protection is off on this node: when a daemon dies, its open files break and calls "
        "fail until it is healed",
        f"The sysctl kernel.yama.ptrace_scope must be below 3. {_ADVICE}",
    ),
    "guard": Finding(
        "RenameGuardFailed",
        "node",
        "Writable volumes are refused on a store that is not AWS's",
        "Use the release of mount-s3 that the agent's own image has.",
    ),
}


class _Denial(NamedTuple):
    step: str
    error: str
    no_memory: bool = False
    """The step lacked memory, so it says nothing of what the node allows."""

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
        """Why no daemon can start on this node. The test is repeated until it has a verdict."""
        if time.monotonic() < self._due:
            return self._problem
        denials = self._run(copy)
        fatal = (denial for denial in denials if denial.step not in _FINDINGS)
        if first := min(fatal, key=lambda denial: list(_STEPS).index(denial.step), default=None):
            self._problem = f"{first} {_BUDGET_ADVICE if first.no_memory else _ADVICE}"
            self._due = time.monotonic() + _RETRY_AFTER
        elif any(denial.no_memory for denial in denials):
            log.warning("the self-test lacked memory within --mount-budget, and will be repeated")
            self._problem, self._due = None, time.monotonic() + _RETRY_UNCHECKED_AFTER
        else:
            self._findings.set("s3/selftest", map(_finding, denials))
            passed = all(denial.step != "guard" for denial in denials)
            note_guard_test(self._layout, copy.digest, passed=passed)
            self._problem, self._due = None, float("inf")
        return self._problem

    def _run(self, copy: Copy) -> list[_Denial]:
        """Runs the helpers at once, and returns what each was denied."""
        with ExitStack() as undo:
            undo.callback(self._remove_cgroup)
            try:
                folders = self._cgroups.create(self._cgroup, _LIMITS)
            except OSError as error:
                return [_Denial("cgroup", str(error), error.errno == errno.ENOMEM)]
            folder, launch = str(self._layout.root), self._version_job(copy, folders)
            job = SelfTestJob(cgroups=folders, folder=folder, uid=DAEMON_UID)
            steps, backend = _start("selftest", job, undo), _start("launcher", launch, undo)
            guard = copy.has_guard and _start("renamer", _guard_job(launch, folder), undo)
            deadline, denials = time.monotonic() + _DEADLINE, []
            if (lines := _failure(steps, deadline)) is not None:
                begun = [line for line in lines if line in _STEPS]
                denials += [_Denial(step, lines[-1]) for step in begun[-1:]]
            if (lines := _failure(backend, deadline)) is not None:
                denials.append(_Denial("backend", lines[-1].removeprefix("Error: ")))
            if guard and (lines := _failure(guard, deadline)) is not None:
                denials.append(_Denial("guard", lines[-1].strip()))
            killed = self._cgroups.oom_kills(self._cgroup) > 0
        return [
            denial._replace(no_memory=killed or any(sign in denial.error for sign in _NO_MEMORY))
            for denial in denials
        ]

    def _version_job(self, copy: Copy, cgroups: list[str]) -> LaunchJob:
        """Has the launcher start the copy as it would a daemon, only to print its version."""
        confinement: Confinement = {
            "cgroups": cgroups,
            "cgroup_v2": self._cgroups.v2,
            "root": str(self._layout.backends / copy.digest / "root"),
            "binds": [],
            "tmpfs": {},
            "uid": DAEMON_UID,
            "gid": DAEMON_UID,
            "shown_memory": None,
        }
        argv, environment = [copy.program, "--version"], {"HOME": "/tmp"}
        return LaunchJob(
            confinement=confinement, argv=argv, environment=environment, descriptors={}
        )

    def _remove_cgroup(self) -> None:
        with suppress(OSError):
            self._cgroups.remove(self._cgroup)


def _finding(denial: _Denial) -> Finding:
    finding = _FINDINGS[denial.step]
    return replace(finding, evidence=f"{finding.evidence}, because {denial}")


def _guard_job(launch: LaunchJob, folder: str) -> RenameJob:
    """Has mount-s3 serve with the guard, which works only if FUSE is read by the C library."""
    flags = ["--foreground", "--no-log", "--allow-root", "--no-sign-request", "--force-path-style"]
    flags += ["--region=us-east-1", "--maximum-throughput-gbps=1"]
    argv = [launch["argv"][0], *flags, "--", "selftest", MOUNT_POINT]
    environment = {"LD_PRELOAD": RENAME_GUARD, "AWS_EC2_METADATA_DISABLED": "true"}
    serve: LaunchJob = launch | {"argv": argv, "environment": environment}
    return {"launch": serve, "folder": folder, "descriptor": FUSE_FD}


def _start(name: str, job: Mapping[str, object], undo: ExitStack) -> Helper:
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
