"""Staged volumes on a bare node, and ways to compare a folder with a bucket."""

import json
import os

from agent.helpers.stagedfs import BARRIER, LINK_SUFFIX
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.s3.staged.folder import folders_in
from hack.paths import REPO


def staged(node, bucket=None, *options, **attributes):
    """A pod with a staged volume. It is not published yet."""
    return node.pod(bucket, *options, writeMode="staged", **attributes)


def wait_for_uploads(folder):
    (folder / BARRIER).read_bytes()


def objects_for(folder):
    """The objects that should hold the folder: its files, its symlinks and its empty folders."""
    objects = {}
    for path, folders, files in os.walk(folder):
        below = path.removeprefix(str(folder))[1:]
        if below and not folders and not files:
            objects[f"{below}/"] = b""
        for name in (*folders, *files):
            place, key = os.path.join(path, name), os.path.join(below, name)
            if os.path.islink(place):
                objects[key + LINK_SUFFIX] = os.fsencode(os.readlink(place))
            elif name in files:
                with open(place, "rb") as file:
                    objects[key] = file.read()
    return objects


def objects_in(minio, bucket):
    """The bucket's objects, without the markers of folders that have anything in them."""
    keys = minio.objects(bucket)
    holders = {key[: i + 1] for key in keys for i, c in enumerate(key[:-1]) if c == "/"}
    return {k: b"" if k.endswith("/") else minio.get(bucket, k) for k in keys if k not in holders}


def lose_all_but_the_disk(node):
    """What a reboot does: the agent, its daemons, and every mount and tmpfs are gone."""
    node.stop()
    cgroups = Cgroups(None)
    for name in cgroups.names():
        cgroups.remove(name)
    for mount in reversed(node.mounts()):
        mounts.detach(mount.path)


def released_folder(root):
    """Unpack under `root` the staging folder that 0.3.0 wrote, with five pending names."""
    sample = REPO / "tests/unit/s3/data/0.3.0/staging-folder.json"
    for name, text in json.loads(sample.read_text()).items():
        (root / name).mkdir(parents=True) if text is None else (root / name).write_text(text)
    (folder,) = folders_in(root)
    return folder
