"""The machine's disks. All but the working tree's are cached, and no run ever writes to them."""

import compileall
import os
import shutil
import ssl
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hack import apt
from hack.lab.guard import build_guard
from hack.lab.process import run
from hack.paths import CACHE, REPO, fingerprint, locked, say

# The Debian release that ships each kernel. The rest of the system is always Debian 12.
KERNELS = {"6.1": "bookworm", "5.10": "bullseye"}
SOURCE = Path("/src")
PROGRAMS = SOURCE / "programs"
VENV = Path("/opt/venv")

_FOLDER = CACHE / "vm"
_LOCK = REPO / "hack/locks/dev.txt"
_PACKAGES = (
    "systemd-sysv udev dbus kmod initramfs-tools e2fsprogs procps iproute2 iptables openssl "
    "ca-certificates python3-venv libfuse2 libseccomp2"
)
_PRIVATE = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]


@dataclass(frozen=True)
class System:
    disk: Path
    kernel: Path
    initrd: Path


def system(kernel: str) -> System:
    def build(folder: Path) -> None:
        root = folder / "root"
        run(["cp", "--archive", _debian() / "root", root])
        release = KERNELS[kernel]
        source = f"deb http://deb.debian.org/debian {release} main\n"
        (root / "etc/apt/sources.list.d/kernel.list").write_text(source)
        _in_root(root, "apt-get", "update")
        _apt_install(root, f"linux-image-cloud-amd64/{release}")
        shutil.copy(next(root.glob("boot/vmlinuz-*")), folder / "kernel")
        shutil.copy(next(root.glob("boot/initrd.img-*")), folder / "initrd")
        _file_system(root, folder / "disk")
        shutil.rmtree(root)

    folder = _once(f"linux-{kernel}", fingerprint(_PACKAGES), build)
    return System(folder / "disk", folder / "kernel", folder / "initrd")


def python() -> Path:
    """The locked packages, for the guest to mount at VENV. A new lock rebuilds only this disk."""

    def build(folder: Path) -> None:
        root = folder / "root"
        run(["cp", "--archive", "--link", _debian() / "root", root])
        _install_python_packages(root)
        _file_system(root / VENV.relative_to("/"), folder / "disk")
        shutil.rmtree(root)

    return _once("python", fingerprint(_PACKAGES, _LOCK), build) / "disk"


def cache(parts: Iterable[Path]) -> Path:
    """Files and folders of the lab's cache, for the guest to mount at the same path."""
    names = sorted({str(part.relative_to(CACHE)) for part in parts})

    def build(folder: Path) -> None:
        root = folder / "root"
        root.mkdir()
        run(["cp", "--archive", "--link", "--parents", *names, root], cwd=CACHE)
        _file_system(root, folder / "disk")
        shutil.rmtree(root)

    return _once("cache", fingerprint(*names), build) / "disk"


def source(folder: Path, extra: dict[str, str], programs: Mapping[str, Path]) -> Path:
    """The working tree without what git ignores, some more files, and `programs` in PROGRAMS."""
    root = folder / "source"
    listing = ["git", "-c", f"safe.directory={REPO}", "ls-files", "-z", "--exclude-standard"]
    names = run([*listing, "--cached", "--others"], cwd=REPO).stdout.split("\0")
    for name in names:
        if (REPO / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(REPO / name, root / name)
    build_guard(root)
    compileall.compile_dir(root, ddir=SOURCE, quiet=2)  # Far quicker here than under emulation.
    for name, text in extra.items():
        (root / name).write_text(text)
    (root / PROGRAMS.name).mkdir()
    for name, program in programs.items():
        shutil.copy(program, root / PROGRAMS.name / name)
    _file_system(root, folder / "source.disk")
    return folder / "source.disk"


def _debian() -> Path:
    def build(folder: Path) -> None:
        apt.install("debootstrap", "debian-archive-keyring")
        root = folder / "root"
        run([*_PRIVATE, "debootstrap", "--variant=minbase", "bookworm", root])
        _apt_install(root, *_PACKAGES.split())
        (root / "etc/hostname").write_text("vm\n")
        (root / "etc/hosts").write_text("127.0.0.1 localhost vm\n")
        for mount_point in (SOURCE, VENV):
            (root / mount_point.relative_to("/")).mkdir()
        # Reading and unpacking the initrd is most of an emulated boot.
        (root / "etc/initramfs-tools/conf.d/small").write_text("MODULES=list\n")
        (root / "etc/initramfs-tools/modules").write_text("virtio_pci\nvirtio_blk\next4\n")

    return _once("debian", fingerprint(_PACKAGES), build)


def _install_python_packages(root: Path) -> None:
    shutil.copy(_LOCK, root / "tmp/lock.txt")
    options = ["--no-cache-dir", "--no-deps", "--require-hashes", "--requirement=/tmp/lock.txt"]
    if bundle := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        shutil.copy(bundle, root / "tmp/ca.crt")
        options.append("--cert=/tmp/ca.crt")
    _in_root(root, "python3", "-m", "venv", VENV)
    _in_root(root, VENV / "bin/pip", "install", *options)
    # What an editable install would do, without tying this disk to one state of the tree.
    venv = root / VENV.relative_to("/")
    (venv / "lib/python3.11/site-packages/source.pth").write_text(f"{SOURCE}\n")
    script = venv / "bin/csi-node-agent"
    script.write_text(f"#!{VENV}/bin/python\nfrom agent.cli import main\n\nmain()\n")
    script.chmod(0o755)


def _apt_install(root: Path, *packages: str) -> None:
    _in_root(root, "apt-get", "install", "-y", "--no-install-recommends", *packages)
    _in_root(root, "apt-get", "clean")


def _in_root(root: Path, *command: str | Path) -> None:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "PIP_INDEX_URL" or name.lower().endswith("_proxy")
    }
    env = inherited | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "DEBIAN_FRONTEND": "noninteractive"}
    run([*_PRIVATE, f"--root={root}", "--mount-proc", *command], env=env)


def _file_system(root: Path, disk: Path) -> None:
    apt.install("e2fsprogs")
    options = ["-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-O", "^orphan_file"]
    if "orphan_file" not in Path("/etc/mke2fs.conf").read_text():
        del options[-2:]  # Linux 5.10 predates that feature, and so may the host's mke2fs.
    run(["mke2fs", *options, "-d", root, disk, "8G"])  # The file is sparse.


def _once(name: str, key: str, build: Callable[[Path], None]) -> Path:
    folder = _FOLDER / f"{name}@{key}"
    with locked(f"vm-{name}"):
        if not folder.exists():
            say(f"Building {folder}")
            _FOLDER.mkdir(exist_ok=True)
            for outdated in _FOLDER.glob(f"{name}@*"):
                shutil.rmtree(outdated)
            partial = Path(tempfile.mkdtemp(prefix=f"{name}@", dir=_FOLDER))
            build(partial)
            partial.rename(folder)
    return folder
