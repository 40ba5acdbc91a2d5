import os
import re

from hypothesis import given
from hypothesis import strategies as st

from agent.linux.mountinfo import mount_holding, parse_mountinfo, read_mountinfo

NAMES = st.binary(min_size=1, max_size=12).filter(lambda name: not {0, ord("/")} & set(name))
PATHS = st.lists(NAMES, min_size=1, max_size=3).map(lambda names: b"/" + b"/".join(names))


def escaped(path):
    return re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], path)


@given(PATHS, PATHS, st.booleans(), st.booleans(), st.sets(st.sampled_from(["shared", "master"])))
def test_any_path_survives_the_kernels_escaping(root, path, deleted, read_only, tags):
    fields = [b"31 20 0:300", escaped(root) + b"//deleted" * deleted, escaped(path)]
    fields += [b"ro,nosuid" if read_only else b"rw", *(f"{tag}:7".encode() for tag in sorted(tags))]
    [mount] = parse_mountinfo(b" ".join(fields) + b" - fuse  ro,user_id=0\n")
    assert (os.fsencode(mount.root), os.fsencode(mount.path)) == (root, path)
    assert (mount.deleted, mount.read_only) == (deleted, read_only)
    assert (mount.shared, mount.slave) == ("shared" in tags, "master" in tags)
    assert (mount.device, mount.fstype, mount.source) == (os.makedev(0, 300), "fuse", "")


def test_a_path_lives_on_the_deepest_and_topmost_mount():
    lines = [(1, "/"), (2, "/var/lib"), (3, "/var/lib"), (4, "/var/lib/kube")]
    table = parse_mountinfo("".join(f"{n} 1 0:1 / {p} rw - x y rw\n" for n, p in lines).encode())
    assert mount_holding(table, "/var/lib/kubelet").id == 3
    assert mount_holding(table, "/etc").id == 1


def test_this_machines_table_agrees_with_stat():
    assert mount_holding(read_mountinfo(), "/proc/self").device == os.stat("/proc").st_dev
