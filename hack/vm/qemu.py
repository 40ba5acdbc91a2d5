"""Boots the machine and runs one command in each boot. It is emulated, and has no network."""

import json
import platform
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hack import apt
from hack.lab import tools
from hack.lab.process import run
from hack.paths import CACHE, say
from hack.vm import disks, guest

# Tests multiply their deadlines by this. Emulated code is about that much slower.
_SLOWDOWN = 20


def run_boots(
    boots: Sequence[Sequence[str]],
    *,
    kernel: str,
    cached: Iterable[Path],
    programs: Mapping[str, Path],
    timeout: float,
) -> list[int]:
    """Run one command in each boot, and return their exit statuses.

    `cached` is what the guest needs from the lab's cache, and `programs` go on its PATH.
    """
    if platform.machine() != "x86_64":
        raise SystemExit("The virtual machine is built from this host's programs, for x86_64 only.")
    apt.install("qemu-system-x86")
    system, cache, python = disks.system(kernel), disks.cache(cached), disks.python()
    console = CACHE / "vm/console.log"
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        job = {"boots": boots, "cache": str(CACHE), "env": _environment()}
        source = disks.source(Path(scratch), {guest.JOB: json.dumps(job)}, programs)
        verdict, root, swap = (Path(scratch, name) for name in ("verdict", "root", "swap"))
        run(["cp", "--sparse=always", system.disk, root])  # It alone outlasts a boot.
        run(["truncate", "--size=1G", swap])
        command = ["qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none"]
        command += ["-accel", "tcg", "-smp", "1", "-m", "6G", "-device", "virtio-rng-pci"]
        command += ["-kernel", system.kernel, "-initrd", system.initrd, "-append", _boot_options()]
        for disk in (root, source, cache, python, swap):
            keeping = "cache=unsafe" if disk == root else "snapshot=on"
            command += ["-drive", f"file={_quoted(disk)},format=raw,if=virtio,{keeping}"]
        command += ["-chardev", f"file,id=console,append=on,path={_quoted(console)}", "-no-reboot"]
        command += ["-serial", "chardev:console", "-serial", "stdio", "-serial", f"file:{verdict}"]
        say(f"Booting Linux {kernel}; its console is in {console}")
        console.unlink(missing_ok=True)
        deadline = time.monotonic() + timeout
        try:
            for _ in boots:
                left = deadline - time.monotonic()
                subprocess.run(command, stdin=subprocess.DEVNULL, timeout=left)
        except subprocess.TimeoutExpired:
            raise SystemExit(f"Stopped the machine after {timeout:.0f}s; see {console}") from None
        if not verdict.exists() or not verdict.read_text():
            raise SystemExit(f"The machine stopped before the tests had finished; see {console}")
        return json.loads(verdict.read_text())


def _quoted(path: Path) -> str:
    return str(path).replace(",", ",,")


def _boot_options() -> str:
    return " ".join(
        [
            "root=/dev/vda rw console=ttyS0 panic=5",
            # QEMU translates code again for each address that it is loaded at.
            "norandmaps mitigations=off",
            f'systemd.run="/bin/mount /dev/vdb {disks.SOURCE}"',
            f'systemd.run="/bin/mount /dev/vdd {disks.VENV}"',
            f'systemd.run="{disks.VENV}/bin/python -m {guest.__name__}"',
            "systemd.run_success_action=reboot systemd.run_failure_action=poweroff",
        ]
    )


def _environment() -> dict[str, str]:
    return {
        "PATH": f"{tools.BIN}:{disks.VENV}/bin:{disks.PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "CSI_LAB_CACHE": str(CACHE),
        "CSI_LAB_KUBERNETES": tools.KUBERNETES,
        "CSI_LAB_SANDBOX": "1",
        "TEST_SLOWDOWN": str(_SLOWDOWN),
    }
