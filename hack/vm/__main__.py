"""hack/test vm."""

import os
import signal
import sys
from pathlib import Path

import click

from hack.lab import images, tools
from hack.lab.archives import archives
from hack.paths import CACHE, say
from hack.vm import disks, qemu

_PYTEST = ["python", "-m", "pytest", "-v", "--color=no", "--timeout=3600", "-p", "no:cacheprovider"]
_PYTEST += ["-p", "hack.vm.progress", "-o", "console_output_style=times"]
# Each of these ends its boot. The `test_after.py` beside it then looks at what is left.
_EARLIER_BOOTS = (
    Path("tests/vm/reboot/test_reset.py"),
    Path("tests/vm/reboot/test_poweroff.py"),
    Path("tests/vm/reboot/test_before.py"),
    Path("tests/vm/shutdown/test_before.py"),
)
_NEEDS_A_CLUSTER = Path("tests/vm/shutdown")
# All of tests/node takes hours when emulated. These are the ones that a kernel can break.
_KERNEL_TESTS = (
    "test_machine or test_systemd or test_after.py or stay_out_of_swap",
    "a_daemon_has_no_privilege or runs_out_of_memory_dies_alone or a_budget_below",
    "every_kind and this-kernel",
    "a_working_directory_goes_on or a_close_that_was_under_way or before_linux_6_9",
    "a_mapping_whose and allow-other",
    "carried_over and by-the-runtimes-spec-this-kernel",
    "a_relay_leads_to_an_inner_mount or its_crash_is_invisible_too",
)
_USUAL = ["tests/vm", "tests/node", "-k", " or ".join(f"({tests})" for tests in _KERNEL_TESTS)]
_NODE_PROGRAMS = "rclone minio mc busybox"
_CLUSTER_PROGRAMS = "kube-apiserver kubelet kubectl helm etcd coredns containerd runc bridge"


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--kernel", type=click.Choice(list(disks.KERNELS)), default="6.1", show_default=True)
@click.option("--cluster", is_flag=True, help="Bring what a lab needs into the machine.")
@click.option("--timeout", default=7200, show_default=True, help="Seconds for the whole run.")
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
def cli(kernel: str, cluster: bool, timeout: int, pytest_arguments: tuple[str, ...]) -> None:
    """Run tests in a Debian 12 virtual machine with systemd and cgroup v2. Needs root.

    Without PYTEST_ARGUMENTS: the launch, limit, adoption, heal and relay tests, with a hard reset,
    a poweroff and a reboot; or with --cluster, kubelet's graceful shutdown.
    """
    if os.geteuid() != 0:
        raise SystemExit("Building the machine's disk needs root. Use sudo.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that qemu ends with us.
    say(f"Volumes are served by {images.describe(images.default_backend())}")
    mount_s3 = images.real_mount_s3()
    statuses = qemu.run_boots(
        _boots(list(pytest_arguments), cluster=cluster),
        kernel=kernel,
        cached=_programs(_NODE_PROGRAMS) + (_cluster_parts() if cluster else []),
        programs={"mount-s3": mount_s3} if mount_s3 else {},
        timeout=timeout,
    )
    say(f"{'Failed' if any(statuses) else 'Passed'} on Linux {kernel}")
    sys.exit(int(any(statuses)))


def _boots(arguments: list[str], *, cluster: bool) -> list[list[str]]:
    """The command for each boot."""
    arguments = arguments or ([str(_NEEDS_A_CLUSTER)] if cluster else _USUAL)
    left_out = [*_EARLIER_BOOTS, *([] if cluster else [_NEEDS_A_CLUSTER])]

    def is_needed(boot: Path) -> bool:
        after = boot.with_name("test_after.py")
        is_chosen = any(after.is_relative_to(each.partition("::")[0]) for each in arguments)
        return is_chosen and boot.parent not in left_out

    earlier = [[*_PYTEST, str(boot)] for boot in _EARLIER_BOOTS if is_needed(boot)]
    return [*earlier, [*_PYTEST, *(f"--ignore={path}" for path in left_out), *arguments]]


def _programs(names: str) -> list[Path]:
    tools.require(*names.split())
    folders = {Path(*tools.tool(name).relative_to(CACHE).parts[:2]) for name in names.split()}
    return [CACHE / folder for folder in folders] + [tools.BIN / name for name in names.split()]


def _cluster_parts() -> list[Path]:
    needed = (images.pause(), images.busybox(), images.agent(images.default_backend()))
    files = [file for image in needed for file in archives(image)]
    return [*_programs(_CLUSTER_PROGRAMS), *files, *(CACHE / "buildah/built").iterdir()]


cli(prog_name="hack/test vm")
