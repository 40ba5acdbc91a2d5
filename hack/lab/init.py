"""A machine's first process: it builds the private view of the system, then reaps orphans."""

import signal
import socket
import subprocess
from pathlib import Path
from typing import NoReturn

from hack.lab import cgroups, linux
from hack.lab.network import NODE_NAME

# kubelet writes these machine-wide settings. It gets private files that already agree.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def isolate(folder: Path, groups: list[Path]) -> None:
    linux.on_parent_death(signal.SIGKILL)
    v2 = cgroups.unified()
    for group in groups:
        (group / "cgroup.procs").write_text("0")
    linux.unshare(linux.NEWNS | linux.NEWNET | linux.NEWUTS | linux.NEWIPC | linux.NEWCGROUP)
    # Cut every tie to the host's mounts first; sharing again afterwards starts new peer groups.
    linux.mount("", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    linux.mount("proc", "/proc", "proc")
    linux.mount("sysfs", "/sys", "sysfs")
    linux.mount("tmpfs", "/run", "tmpfs", options="mode=755")
    cgroups.mount_own_view(v2)
    for name in ("lib", "log"):
        (folder / name).mkdir()
        linux.mount(folder / name, f"/var/{name}", flags=linux.BIND)
    for setting, value in _KUBELET_SYSCTLS.items():
        _cover(Path("/proc/sys", setting), f"{value}\n")
    _cover_resolver()
    linux.mount("", "/", flags=linux.RECURSIVE | linux.SHARED)
    socket.sethostname(NODE_NAME)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def reap_forever() -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps for us.
    while True:
        signal.pause()


def _cover_resolver() -> None:
    resolver = Path("/etc/resolv.conf").resolve()
    if resolver.is_relative_to("/run"):  # systemd-resolved's file, which our /run hides
        resolver.parent.mkdir(parents=True, exist_ok=True)
        resolver.touch()
    _cover(resolver, "nameserver 127.0.0.1\n")


def _cover(file: Path, text: str) -> None:
    if file.exists():
        private = Path("/run/covers", file.name)
        private.parent.mkdir(exist_ok=True)
        private.write_text(text)
        linux.mount(private, file, flags=linux.BIND)
