"""The relay's answers, with a local folder for its upstream mount."""

import errno
import os
import random
import struct
from contextlib import nullcontext

import pytest

from agent.helpers.fuse import wire
from agent.helpers.fuse.access import Owner
from agent.helpers.fuse.requests import parse
from agent.helpers.relay import report
from agent.helpers.relay.files import RelayedNode, RelayedNodes
from agent.helpers.relay.losses import LossFinder
from agent.helpers.relay.operations import RelayOperations
from agent.helpers.relay.report import Loss
from agent.helpers.relay.upstream import Upstream

OLD_NODE, OLD_HANDLE = 2, 7
OVERWRITE = os.O_WRONLY | os.O_TRUNC


def request(opcode, node, body):
    header = struct.pack("<IIQQIII4x", 40 + len(body), opcode, 2, node, 0, 0, os.getpid())
    return parse(header + body)


def flush(node, handle=OLD_HANDLE):
    return request(wire.FLUSH, node, struct.pack("<Q16x", handle))


def release(node, flags, handle=OLD_HANDLE):
    return request(wire.RELEASE, node, struct.pack("<QI12x", handle, flags))


def entries_in(answer):
    """The offset after each entry of a READDIR's answer."""
    offsets = []
    while answer:
        offset, length = struct.unpack_from("<8xQI", answer)
        offsets.append(offset)
        answer = answer[24 + length + -length % 8 :]
    return offsets


class Kernel:
    """Sends requests as the kernel would. The dead daemon had `file` open."""

    def __init__(self, folder):
        self.folder, self.writers = folder, []
        (folder / "file").write_bytes(b"old")
        known = [
            RelayedNode(number, 0, f"/{name}", wire.Attributes.of((folder / name).stat(), number))
            for number, name in ((wire.ROOT, ""), (OLD_NODE, "file"))
        ]
        upstream = Upstream(os.open(folder, os.O_PATH), 0)
        operations = RelayOperations(
            upstream, RelayedNodes(known, ()), None, False, self.writers.append, ()
        )
        self.answer = operations.answer

    def send(self, *fields):
        return self.answer(request(*fields))

    def lookup(self, name):
        return struct.unpack_from("<Q", self.send(wire.LOOKUP, wire.ROOT, name + b"\0"))[0]

    def open(self, node, flags):
        return struct.unpack_from("<Q", self.send(wire.OPEN, node, struct.pack("<I4x", flags)))[0]

    def read(self, node, handle):
        return self.send(wire.READ, node, struct.pack("<QQI20x", handle, 0, 100))

    def list(self, handle, offset, size=4096):
        body = struct.pack("<QQI20x", handle, offset, size)
        return entries_in(self.send(wire.READDIR, wire.ROOT, body))

    def write(self, node, handle, data):
        self.send(wire.WRITE, node, struct.pack("<QQ24x", handle, 0) + data)


@pytest.fixture
def kernel(tmp_path):
    return Kernel(tmp_path)


def fails(code):
    return pytest.raises(OSError, match=os.strerror(code))


@pytest.mark.parametrize("flags", [OVERWRITE, os.O_RDWR], ids=["overwrite", "update"])
def test_a_writer_never_shares_a_node_with_a_reader_of_the_dead_daemon(kernel, flags):
    assert kernel.lookup(b"file") == OLD_NODE
    with fails(errno.ESTALE):
        kernel.open(OLD_NODE, flags)
    assert kernel.read(OLD_NODE, OLD_HANDLE) == b"old"
    node = kernel.lookup(b"file")
    assert node != OLD_NODE
    kernel.write(node, kernel.open(node, flags), b"new")
    with fails(errno.ESTALE):
        kernel.read(OLD_NODE, OLD_HANDLE)


def test_a_node_takes_a_writer_once_its_readers_have_gone(kernel):
    (kernel.folder / "other").touch()
    node = kernel.lookup(b"other")
    kernel.answer(release(node, os.O_RDONLY, kernel.open(node, os.O_RDONLY)))
    handle = kernel.open(node, OVERWRITE)
    kernel.answer(release(node, OVERWRITE, handle))
    assert kernel.writers == [[(str(os.getpid()), "/other")], []]


def test_a_file_with_a_removed_ones_name_size_and_time_is_not_served_for_it(kernel):
    file = kernel.folder / "file"
    before = file.stat()
    kernel.send(wire.UNLINK, wire.ROOT, b"file\0")
    file.write_bytes(b"new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with fails(errno.ESTALE):
        kernel.read(OLD_NODE, OLD_HANDLE)


def test_a_rename_keeps_its_flags_and_its_readers(kernel):
    (kernel.folder / "taken").touch()
    no_replace = struct.pack("<QI4x", wire.ROOT, 1)
    with fails(errno.EEXIST):
        kernel.send(wire.RENAME2, wire.ROOT, no_replace + b"file\0taken\0")
    kernel.send(wire.RENAME2, wire.ROOT, no_replace + b"file\0b\0")
    kernel.send(wire.RENAME, wire.ROOT, struct.pack("<Q", wire.ROOT) + b"b\0c\0")
    assert sorted(os.listdir(kernel.folder)) == ["c", "taken"]
    assert kernel.read(OLD_NODE, OLD_HANDLE) == b"old"


def test_a_write_on_the_dead_daemons_handle_is_never_confirmed(kernel):
    with fails(errno.ESTALE):
        kernel.write(OLD_NODE, OLD_HANDLE, b"new")


def test_a_listing_of_the_dead_daemon_may_end_but_not_go_on(kernel):
    first, *_, last = kernel.list(OLD_HANDLE, 0)
    assert kernel.list(OLD_HANDLE + 1, last) == []
    with fails(errno.ESTALE):
        kernel.list(OLD_HANDLE + 2, first)


def test_the_relays_own_listing_goes_on_with_the_next_mount(kernel):
    whole = kernel.list(OLD_HANDLE, 0)
    (first,) = kernel.list(OLD_HANDLE + 1, 0, size=32)
    kernel.answer.__self__.let_go_of_upstream()
    assert kernel.list(OLD_HANDLE + 1, first) == whole[1:]


def set_times(kernel, valid, atime=0, mtime=0):
    """Returns the mtime that the relay answers, and the file's own two times."""
    body = struct.pack("<I28xqq40x", valid, atime, mtime)
    (answered,) = struct.unpack_from("<48xq", kernel.send(wire.SETATTR, OLD_NODE, body))
    found = (kernel.folder / "file").stat()
    return answered, int(found.st_atime), int(found.st_mtime)


def test_setting_only_the_access_time_keeps_the_modification_time(kernel):
    before = int((kernel.folder / "file").stat().st_mtime)
    assert set_times(kernel, wire.SET_ATIME, atime=1000) == (before, 1000, before)


def test_times_before_1970_are_set_and_shown(kernel):
    assert set_times(kernel, wire.SET_ATIME | wire.SET_MTIME, -5, -86400) == (-86400, -5, -86400)


CLOSED = [Loss("pod", "closed")]


@pytest.mark.parametrize(
    ("writers", "early", "later", "want"),
    [
        pytest.param(False, [flush(5), release(5, os.O_RDONLY)], [], [], id="a-reader-closes"),
        pytest.param(False, [release(5, os.O_WRONLY)], [], CLOSED, id="an-upload-after-close"),
        pytest.param(True, [flush(5)], [release(5, os.O_RDWR)], CLOSED, id="a-writer-in-close"),
        pytest.param(True, [flush(5)], [], CLOSED, id="a-close-with-no-release"),
        pytest.param(True, [flush(5)], [release(5, os.O_RDONLY)], [Loss()], id="an-unseen-writer"),
        pytest.param(False, [release(6, os.O_WRONLY)], [], [Loss()], id="a-file-with-no-name"),
    ],
)
def test_what_a_death_has_cost(writers, early, later, want):
    loss_finder = LossFinder(
        {"writers": writers, "losses": [], "closed": {5: ("pod", "closed")}}, early, ()
    )
    for each in early + later:
        loss_finder.see(each)
    assert loss_finder.losses((), patience=0) == want


@pytest.mark.parametrize("seed", range(5))
def test_a_report_reads_back_whole_or_not_at_all(tmp_path, seed):
    chance, path = random.Random(seed), str(tmp_path / "report")
    fd = report.create(path)
    assert report.read(path) is None
    for count in (150, 3, 0, 20):
        names = (os.fsdecode(chance.randbytes(30).replace(b"\0", b"/")) for _ in range(count))
        losses = [Loss("pod", name) for name in names]
        report.write(fd, losses)
        assert report.read(path) == losses[:100] + [Loss("pod")] * (count > 100)
    os.ftruncate(fd, chance.randrange(600))
    os.close(fd)
    assert report.read(path) is None


@pytest.mark.parametrize(
    ("mode", "uid", "may"), [(0o644, 7, True), (0o600, 7, False), (0o600, 8, True)]
)
def test_a_staged_files_own_mode_keeps_other_users_out(tmp_path, mode, uid, may):
    (file := tmp_path / "file").write_bytes(b"key")
    attributes = wire.Attributes.of(file.stat(), OLD_NODE)._replace(mode=0o100000 | mode, uid=8)
    nodes = RelayedNodes([RelayedNode(OLD_NODE, 0, "/file", attributes)], ())
    upstream, owner = Upstream(os.open(tmp_path, os.O_PATH), 0), Owner(1000, 1000, 0o755, 0o644)
    operations = RelayOperations(upstream, nodes, None, False, print, [owner])
    opening = request(wire.OPEN, OLD_NODE, struct.pack("<I4x", os.O_RDONLY))
    opening.uid, opening.pid = uid, 0
    with nullcontext() if may else pytest.raises(PermissionError):
        assert operations.answer(opening)
