"""What `hack/test` runs."""

import multiprocessing
import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from hack import apt
from hack.paths import say

USAGE = """usage: hack/test [--mountpoint] [SUITE [PYTEST ARGUMENTS]]

With no suite: lint, unit, chart, node and cluster. It goes on after a failure.

  lint     ruff, mypy, the import contracts and the generated files
  unit     needs no root and takes seconds
  chart    the chart, its alerts and the workflow, with the real helm and promtool
  node     real mounts, cgroups and daemons, in a sandbox (root)
  cluster  a real kubelet and scheduler, in a lab for each module (root)
  vm       node tests under systemd and cgroup v2, in QEMU (root; never run by default)

Run whole, node and cluster use three sandboxes or labs at once. CSI_LAB_WORKERS sets how many.
CSI_LAB_KUBERNETES sets the labs' version of Kubernetes, such as 1.30.3.

Volumes are served by mount-s3 if it is on PATH, and otherwise by rclone. --mountpoint downloads
the signed release of mount-s3 first, as `hack/demo --mountpoint` does (root).
"""


def lint(_arguments: list[str]) -> int:
    # ruff finds no script without an extension by itself.
    scripts = [path for path in Path("hack").iterdir() if path.is_file() and not path.suffix]
    code = " ".join(map(str, [".", *sorted(scripts)]))
    checks = [f"ruff check {code}", f"ruff format --check {code}"]
    checks += ["mypy", "lint-imports", "hack/verify"]
    failed = []
    for check in checks:
        say(check)
        if subprocess.run(check.split()).returncode:
            failed.append(check)
    if failed:
        say(f"Failed: {', '.join(failed)}")
    return int(bool(failed))


def unit(arguments: list[str]) -> int:
    return subprocess.run(_pytest("tests/unit", arguments)).returncode


def chart(arguments: list[str]) -> int:
    return subprocess.run(_pytest("tests/chart", arguments)).returncode


def node(arguments: list[str]) -> int:
    from hack.lab.programs import libraries
    from hack.lab.sandbox import run_in_sandbox
    from hack.lab.tools import tool

    # A sandbox has no route out, so all that its tests use is fetched here.
    apt.install("e2fsprogs", "git", "rsync")
    libraries()
    for program in ("garage", "helm", "weed"):
        tool(program)
    command, workers = _pytest("tests/node", arguments), 1 if arguments else _workers()
    if workers == 1:
        return run_in_sandbox(command)
    # Tests of one node cannot overlap, so each of pytest's workers starts in its own sandbox.
    sandboxed = shlex.join([sys.executable, "-m", "hack.lab", "sandbox", sys.executable])
    parallel = [f"--tx={workers}*popen//python={sandboxed}", "--dist=worksteal", "--durations=10"]
    return subprocess.run([*command, *parallel]).returncode


def _build_images(*, both_backends: bool = True) -> None:
    from hack.lab import images
    from hack.lab.archives import archives

    backends = ["rclone", "mountpoint"] if both_backends else [images.default_backend()]
    for image in (images.busybox(), images.pause(), *map(images.agent, backends)):
        archives(image)


def cluster(arguments: list[str]) -> int:
    apt.install("e2fsprogs", "git", "mount")
    # Here, where progress shows and no test's time limit is running. Few tests need both backends.
    _build_images(both_backends=not arguments)
    command = _pytest("tests/cluster", arguments)
    if not arguments:
        command += [
            f"-n{_workers()}",
            "--dist=loadfile",
            "--no-loadscope-reorder",
            "--durations=10",
        ]
    return subprocess.run(command).returncode


def vm(arguments: list[str]) -> int:
    return subprocess.run([sys.executable, "-m", "hack.vm", *arguments]).returncode


def everything(_arguments: list[str]) -> int:
    failed = []
    # The first three suites leave a core free. If this fails, `cluster` tries again and says why.
    building = multiprocessing.Process(target=_build_images)
    building.start()
    for suite in (lint, unit, chart, node, cluster):
        if suite is node:
            building.join()
        say(f"hack/test {suite.__name__}")
        if suite([]):
            failed.append(suite.__name__)
    if failed:
        say(f"FAILED: {', '.join(failed)}")
    return int(bool(failed))


_SUITES: dict[str, Callable[[list[str]], int]] = {
    "all": everything,
    **{suite.__name__: suite for suite in (lint, unit, chart, node, cluster, vm)},
}


def main(arguments: list[str]) -> int:
    download = arguments[:1] == ["--mountpoint"]
    name, *rest = arguments[download:] or ["all"]
    if name in ("-h", "--help"):
        print(USAGE)
        return 0
    if name not in _SUITES or (rest and name in ("all", "lint")):
        print(f"hack/test: cannot run `{' '.join(arguments)}`\n\n{USAGE}", file=sys.stderr)
        return 2
    if name not in ("lint", "unit", "chart") and os.geteuid() != 0:
        raise SystemExit("These tests need root. Use sudo, or run `hack/test unit`.")
    try:
        if download:
            from hack.lab import mountpoint

            mountpoint.use_release()
        return _SUITES[name](rest)
    except KeyboardInterrupt:
        return 130


def _workers() -> int:
    text = os.environ.get("CSI_LAB_WORKERS") or "3"
    if not text.isdecimal() or int(text) < 1:
        raise SystemExit(f"CSI_LAB_WORKERS must be a whole number, 1 or more; it is {text!r}.")
    return int(text)


def _pytest(folder: str, arguments: list[str]) -> list[str]:
    """The pytest command: for the whole folder, unless the arguments name tests."""
    named = any(
        argument.startswith("tests/") and Path(argument.partition("::")[0]).exists()
        for argument in arguments
    )
    return [sys.executable, "-m", "pytest", *([] if named else [folder]), *arguments]
