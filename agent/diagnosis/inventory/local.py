"""Every driver's volumes on this node, from kubelet's `vol_data.json` files and the mount table.

Nothing here opens, lists or stats a mount point, so a hung FUSE or network mount cannot block it.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from agent.diagnosis.inventory.model import LocalVolume
from agent.kube.volumes import VolumeId
from agent.linux.holders import Subtree
from agent.linux.mountinfo import Mount, read_mountinfo

_RECORD_LIMIT = 64 << 10
_CSI_FOLDER = "kubernetes.io~csi"


def read_local(kubelet_dir: Path) -> tuple[tuple[LocalVolume, ...], tuple[str, ...]]:
    """The volumes, and a line for each thing that could not be read."""
    return scan(os.path.realpath(kubelet_dir), read_mountinfo())


def scan(root: str, mounts: list[Mount]) -> tuple[tuple[LocalVolume, ...], tuple[str, ...]]:
    scanner = _Scanner(root, mounts)
    volumes = [*scanner.staged(), *scanner.published()]
    volumes += scanner.subpaths(volumes)
    return tuple(volumes), tuple(scanner.unreadable)


class _Scanner:
    def __init__(self, root: str, mounts: list[Mount]) -> None:
        self._pods = f"{root}/pods"
        self._plugins = f"{root}/plugins/kubernetes.io/csi"
        self._mounts = {mount.path: mount for mount in mounts}
        self.unreadable: list[str] = []

    def staged(self) -> Iterator[LocalVolume]:
        for driver in self._names(self._plugins):
            if driver == "volumeDevices":
                continue
            for digest in self._names(f"{self._plugins}/{driver}"):
                folder = f"{self._plugins}/{driver}/{digest}"
                yield from self._volume("staging", folder, f"{folder}/globalmount", driver=driver)

    def published(self) -> Iterator[LocalVolume]:
        for uid in self._names(self._pods):
            volumes = f"{self._pods}/{uid}/volumes/{_CSI_FOLDER}"
            for name in self._names(volumes):
                folder = f"{volumes}/{name}"
                yield from self._volume("target", folder, f"{folder}/mount", uid, name)
        devices = f"{self._plugins}/volumeDevices"
        for name in self._names(devices):
            if name in ("publish", "staging"):
                continue
            record, targets = f"{devices}/{name}/data", f"{devices}/publish/{name}"
            uids = self._names(targets)
            for uid in uids:
                yield from self._volume("block", record, f"{targets}/{uid}", uid, name)
            if not uids:
                yield from self._volume("staging", record, f"{devices}/staging/{name}", None, name)

    def subpaths(self, volumes: list[LocalVolume]) -> Iterator[LocalVolume]:
        """The subPath binds of these volumes.

        kubelet names a subPath's folder after the PV, like the target that it is bound from.
        """
        targets = {(v.pod_uid, v.name): v for v in volumes if v.kind == "target"}
        for path, mount in self._mounts.items():
            if "/volume-subpaths/" in path and path.startswith(f"{self._pods}/"):
                uid, _, name, *_ = path.removeprefix(f"{self._pods}/").split("/")
                if target := targets.get((uid, name)):
                    source = Subtree(mount.device, mount.root)
                    yield replace(
                        target, kind="subpath", path=path, source=source, deleted=mount.deleted
                    )

    def _volume(
        self,
        kind: str,
        folder: str,
        path: str,
        pod_uid: str | None = None,
        name: str | None = None,
        driver: str = "unknown",
    ) -> Iterator[LocalVolume]:
        """The volume at `path`, if it has a mount or a record.

        A mount whose record is lost still counts, with an empty handle.
        """
        mount, record = self._mounts.get(path), self._record(f"{folder}/vol_data.json")
        if mount or record:
            yield LocalVolume(
                id=VolumeId(record.get("driverName", driver), record.get("volumeHandle", "")),
                kind=kind,
                path=path,
                source=Subtree(mount.device, mount.root) if mount else None,
                pod_uid=pod_uid,
                name=record.get("specVolID", name),
                inline=record.get("volumeLifecycleMode") == "Ephemeral",
                read_only=bool(mount and mount.read_only),
            )

    def _record(self, path: str) -> dict[str, str]:
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                record = json.loads(file.read(_RECORD_LIMIT) or b"")
            if isinstance(record["driverName"], str) and isinstance(record["volumeHandle"], str):
                return {key: value for key, value in record.items() if isinstance(value, str)}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError as error:
            self.unreadable.append(f"{path}: {error.strerror}")
            return {}
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        self.unreadable.append(f"{path}: not a volume record")
        return {}

    def _names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            self.unreadable.append(f"{folder}: {error.strerror}")
            return []
