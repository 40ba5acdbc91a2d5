"""Which mounts are inside a volume, from a container's table and its runtime's spec."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.helpers.healer.inner import Nesting, Requested
from agent.linux.mountinfo import Mount

TARGET = "uid/volumes/kubernetes.io~csi/data/mount"
SUBTREES = {TARGET: "/", "uid/volume-subpaths/data/app/0": "/sub"}
VOLUME, DISK = 40, 8


def mount(number, parent, path, device=DISK, root="/"):
    return Mount(number, parent, device, root, False, path, False, False, False, "", "", "")


def asked(path, source="/local", *options):
    source = f"/var/lib/kubelet/pods/{source}" if source.startswith("uid") else source
    return Requested(path, source, frozenset({"rbind", *options}))


def nesting(table, requested, remembered=()):
    table = [mount(1, 1, "/"), *table]
    return Nesting(table, [m for m in table if m.device == VOLUME], requested, SUBTREES, remembered)


names = st.lists(st.sampled_from(["a", "b", "a b"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(names, unique=True), st.data())
def test_whatever_has_vanished_the_spec_brings_back_parents_first(places, data):
    outer = mount(2, 1, "/data", VOLUME)
    left = [place for place in places if data.draw(st.booleans())]
    table = [outer, *(mount(3 + n, 2, f"/data/{place}") for n, place in enumerate(left))]
    requested = [asked("/data", TARGET), asked("/data2"), *(asked(f"/data/{p}") for p in places)]
    found = nesting(table, requested)
    order = [inner.place for inner in found.inside(outer, list)]
    assert sorted(order) == sorted(places)
    assert not any(a.startswith(f"{b}/") for n, a in enumerate(order) for b in order[n:])
    assert found.covered() == {f"/{place}" for place in places}


def test_a_subpaths_inner_mount_covers_its_path_in_the_volume():
    outer = mount(2, 1, "/run/part", VOLUME, "/sub")
    requested = [asked("/var/run/part", "uid/volume-subpaths/data/app/0")]
    found = nesting([outer], [*requested, asked("/var/run/part/in", "/local", "ro")])
    [inner] = found.inside(outer, list)
    assert (inner.place, inner.source, inner.flags) == ("in", "/local", 1)
    assert found.covered() == {"/sub/in"}


def test_with_no_spec_the_source_is_the_nodes_closest_mount():
    outer = mount(2, 1, "/data", VOLUME)
    found = nesting([outer, mount(3, 2, "/data/in", root="/kubelet/empty/x")], None)
    host = [mount(1, 1, "/"), mount(2, 1, "/bind", root="/kubelet/empty")]
    [inner] = found.inside(outer, lambda: host)
    assert (inner.source, inner.subtree) == ("/bind", "/x")


@pytest.mark.parametrize(
    ("requested", "remembered", "words"),
    [
        ([asked("/data", TARGET), asked("/data/in", "/x", "rshared")], (), "Bidirectional"),
        ([asked("/a", TARGET), asked("/b", TARGET), asked("/b/in")], (), "more than one"),
        (None, ["/data/in"], "has vanished"),
    ],
)
def test_what_cannot_be_known_is_refused(requested, remembered, words):
    outer = mount(2, 1, "/data", VOLUME)
    with pytest.raises(OSError, match=words):
        nesting([outer], requested, remembered).inside(outer, list)
