"""Every way to keep a real block device in use must stop it from being proven free."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from agent.diagnosis.attachments import Attachment
from agent.diagnosis.facts import describe_holders
from agent.diagnosis.inspector import Inspector, Subject
from agent.diagnosis.inventory.local import read_local
from agent.diagnosis.inventory.model import KubeNode, Snapshot
from agent.kube.volumes import VolumeId
from agent.linux import syscalls
from agent.linux.access import host_access_problem
from agent.linux.disks import Disks
from agent.linux.holders import Subtree, find_holders
from agent.linux.openfiles import Search
from hack.lab.waiting import wait_until
from hack.paths import REPO
from tests.support.loop_disk import LoopDisk, make_image

VOLUME = VolumeId("disk.test", f"vol-{os.urandom(8).hex()}")


@pytest.fixture(autouse=True)
def sandbox():
    if not os.environ.get("CSI_LAB_SANDBOX"):
        pytest.exit("Run these with `hack/test node`, which gives them a machine of their own.", 2)


@pytest.fixture
def start():
    """Starts a command that prints a line once it holds what it is to hold."""
    with ExitStack() as processes:

        def start(*command):
            process = subprocess.Popen(
                command,
                stdout=subprocess.PIPE,
                env={"PATH": os.defpath + ":/usr/sbin", "PYTHONPATH": str(REPO)},
            )
            processes.enter_context(process)
            processes.callback(process.kill)
            assert process.stdout.readline()
            return process

        yield start


@pytest.fixture
def inspector(start, tmp_path):
    kubelet = tmp_path / "kubelet"
    kubelet.symlink_to(shutil.which("sh"))
    start(kubelet, "-c", "echo; kill -STOP $$")
    return Inspector(Disks(), enabled=True)


@pytest.fixture
def disk(tmp_path):
    """Attached, and open in no process: its one descriptor waits in a socket's queue."""
    disk = LoopDisk(make_image(tmp_path / f"{VOLUME.handle}.img"))
    sender, receiver = socket.socketpair()
    with sender, receiver:
        socket.send_fds(sender, [b"x"], [disk.descriptor])
        disk.close()
        yield disk


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mnt").mkdir()
    yield folder
    subprocess.run(["umount", "--lazy", "--quiet", folder])


def verdict_on(inspector, subject=None):
    return inspector.inspect({"it": subject or Subject(VOLUME)})["it"]


def phrases(verdict):
    return "; ".join(describe_holders(Snapshot(KubeNode("n")), verdict))


def shell(script):
    return "sh", "-ec", f"{script}; echo; exec sleep 600"


def python(script):
    prelude = "import ctypes, mmap, os, threading, time\nlibc = ctypes.CDLL(None)\n"
    return sys.executable, "-c", f"{prelude}{script}\nprint(flush=True); time.sleep(600)"


IN_A_THREAD_WITH_ITS_OWN_TABLE = """
ready = threading.Event()
def hold():
    libc.unshare(0x400); os.open('{disk}', os.O_RDONLY); ready.set(); time.sleep(600)
threading.Thread(target=hold).start(); ready.wait()
"""
MAPPED_AND_CLOSED = """
fd = os.open('{disk}', os.O_RDONLY)
libc.mmap(None, ctypes.c_size_t(4096), mmap.PROT_READ, mmap.MAP_SHARED, fd, ctypes.c_long(0))
os.close(fd)
"""
UNDER_A_LOOP_DEVICE = """
import socket
from tests.support.loop_disk import LoopDisk
upper, queue = LoopDisk('{disk}'), socket.socketpair()
socket.send_fds(queue[0], [b'x'], [upper.descriptor]); upper.close()
"""
UNMOUNTED_AND_IN_FLIGHT = """
import socket
os.system('mount {disk} {folder}')
fd, queue = os.open('{folder}', os.O_RDONLY), socket.socketpair()
socket.send_fds(queue[0], [b'x'], [fd]); os.close(fd)
os.system('umount --lazy {folder}')
"""


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        pytest.param(shell("exec 3<{disk}"), "process {pid} (sleep) has {disk} open", id="open"),
        pytest.param(
            (
                "unshare",
                "-m",
                *shell("mount -t tmpfs x {folder}; cp -a {disk} {folder}/x; exec 3<{folder}/x"),
            ),
            "{folder}/x open",
            id="open-by-another-name",
        ),
        pytest.param(python(IN_A_THREAD_WITH_ITS_OWN_TABLE), "{disk} open", id="open-in-a-thread"),
        pytest.param(python(MAPPED_AND_CLOSED), "has {disk} mapped", id="mapped"),
        pytest.param(
            ("unshare", "-m", *shell("mount {disk} {folder}")),
            "process {pid} (sleep) keeps a private mount at {folder}",
            id="mounted-in-another-namespace",
        ),
        pytest.param(
            ("unshare", "-m", *shell("touch {folder}/raw; mount --bind {disk} {folder}/raw")),
            "private mount at {folder}/raw",
            id="its-node-is-bound",
        ),
        pytest.param(
            shell("mount {disk} {folder}; exec 3>{folder}/file; umount --lazy {folder}"),
            "process {pid} (sleep) has /file open",
            id="lazily-unmounted-with-a-file-open",
        ),
        pytest.param(
            shell("mount {disk} {folder}; cd {folder}; umount --lazy {folder}"),
            "process {pid} (sleep) has its working directory",
            id="lazily-unmounted-under-a-shell",
        ),
        pytest.param(
            python(UNMOUNTED_AND_IN_FLIGHT),
            "the kernel says that {disk} is busy",
            id="lazily-unmounted-and-hidden-from-proc",
        ),
        pytest.param(python(UNDER_A_LOOP_DEVICE), "is built on {disk}", id="under-a-loop-device"),
    ],
)
def test_a_disk_is_free_only_once_its_holder_ends(
    inspector, disk, folder, start, command, expected
):
    names = {"disk": disk.path, "folder": folder}
    holder = start(*(word.format(**names) for word in command))
    expected = expected.format(**names, pid=holder.pid)

    def named():
        verdict = verdict_on(inspector)
        assert not verdict.proven_free
        return expected in phrases(verdict)

    wait_until(named, expected)  # The shell becomes `sleep` just after it speaks.
    holder.kill()
    wait_until(lambda: verdict_on(inspector).proven_free, "the disk to be free")


def test_a_claimed_disk_cannot_be_mounted(inspector, disk, folder):
    (found,) = verdict_on(inspector).disks
    with Disks().claim(found):
        assert subprocess.run(["mount", disk.path, folder], capture_output=True).returncode
    subprocess.run(["mount", disk.path, folder], check=True)
    assert f"the host has it mounted at {folder}" in phrases(verdict_on(inspector))


def test_a_disk_is_found_by_the_attachments_name_when_its_pv_is_gone(inspector, disk):
    stray = Attachment(VOLUME.attachment_name("n"), "n", VOLUME.driver, "gone")
    assert [d.name for d in verdict_on(inspector, Subject(None, stray)).disks] == [disk.name]


def test_a_disk_known_only_by_its_device_path_is_searched_but_never_free(inspector, disk, start):
    volume = VolumeId("disk.test", "vol-with-another-name")
    subject = Subject(volume, Attachment("a", "n", volume.driver, "pv", device_path=disk.path))
    verdict = verdict_on(inspector, subject)
    assert not verdict.proven_free
    assert "only the attachment's devicePath" in verdict.gaps[0]
    holder = start(*shell(f"exec 3<{disk.path}"))
    assert f"process {holder.pid}" in phrases(verdict_on(inspector, subject))


def test_a_volume_whose_disk_cannot_be_found_is_not_free(inspector):
    verdict = verdict_on(inspector, Subject(VolumeId("disk.test", "vol-that-is-nowhere")))
    assert not verdict.proven_free
    assert "no block device" in verdict.gaps[0]


def test_a_pid_namespace_without_kubelet_is_not_the_host(disk):
    verdict = verdict_on(Inspector(Disks(), enabled=True))
    assert verdict.gaps == ("the agent is not in the host's PID namespace",)


def test_seeing_the_hosts_processes_without_privileges_is_not_access(inspector):
    assert host_access_problem() is None
    script = "from agent.linux.access import *; print(host_access_problem())"
    command = ["setpriv", "--bounding-set=-all", sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "the agent is not privileged\n"


def test_a_process_that_cannot_be_read_is_a_gap():
    script = "from agent.linux.holders import *; print(find_holders([Subtree(0)]).gaps)"
    command = ["setpriv", "--bounding-set=-all", sys.executable, "-c", script]
    assert "process 1: Permission denied" in subprocess.check_output(command, text=True)


def test_a_frozen_fuse_mount_blocks_neither_the_inventory_nor_the_search(tmp_path, start):
    root, link, source = tmp_path / "real", tmp_path / "link", tmp_path / "source"
    target = root / "pods/u-1/volumes/kubernetes.io~csi/pv/mount"
    target.mkdir(parents=True)
    link.symlink_to(root)
    source.mkdir()
    (source / "file").touch()
    (target.parent / "vol_data.json").write_text('{"driverName": "d", "volumeHandle": "h"}')
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0"
    syscalls.mount("test", str(target), "fuse", 0, options)
    serve = ["rclone", "mount2", source, f"/dev/fd/{fuse}", "--allow-non-empty", "--attr-timeout=0"]
    with subprocess.Popen([*serve, f"--config={tmp_path}/none"], pass_fds=[fuse]) as daemon:
        os.close(fuse)
        try:
            holder = start(*shell(f"cd {target}; exec 3<file"))
            daemon.send_signal(signal.SIGSTOP)
            (volume,), unreadable = read_local(link)
            assert (volume.id, volume.path, unreadable) == (("d", "h"), str(target), ())
            scan = find_holders([volume.source])
            held = {
                (h.how, Path(h.path)) for h in scan.holders[volume.source] if h.pid == holder.pid
            }
            assert held == {("cwd", target), ("open", target / "file")}
        finally:
            daemon.kill()
            subprocess.run(["umount", "--lazy", target], check=True)


def test_a_folder_of_a_shared_file_system_is_held_only_through_its_own_mounts(folder, start):
    subprocess.run(["mount", "-t", "tmpfs", "shared", folder], check=True)
    script = "mkdir ours theirs a b; mount --bind ours a; mount --bind theirs b; exec 3>a/x 4>b/x"
    start(*shell(f"cd {folder}; {script}"))
    ours = Subtree(folder.stat().st_dev, "/ours")
    assert {h.path for h in find_holders([ours]).holders[ours]} == {f"{folder}/a", f"{folder}/a/x"}


def test_a_later_search_sees_new_holders_and_closed_files(tmp_path, start):
    syscalls.mount("tmpfs", str(tmp_path), "tmpfs", 0)
    search = Search(tmp_path.stat().st_dev, ())
    assert search.look() == []
    reader = start("sh", "-c", f"cd {tmp_path}; echo; exec sleep 99")
    assert [(held.pid, held.folder) for held in search.look()] == [(str(reader.pid), True)]
    assert search.writers() == set()
    writer = start("sh", "-c", f"exec 3>{tmp_path}/file; echo; exec sleep 99")
    assert search.writers() == search.writers() == {""}
    writer.kill()
    writer.wait()
    assert search.writers() == set()
    syscalls.umount(str(tmp_path), syscalls.MNT_DETACH)
