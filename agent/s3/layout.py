"""Where the driver keeps things. Later releases must find them in the same places.

<kubelet>/plugins/<driver>/
    csi.sock
    backends/<digest>/    a copy of the backend: `root/` and `about.json`
    cache/<unit>/         a disk cache; a unit is <id>, or <id>.<n> for a replacement
    daemons/<id>/         a tmpfs, so a full disk cannot stop a heal and a reboot leaves no secret
        record.json
        credentials/
        etc/              resolver files and the CA bundle
        log/              a small tmpfs of its own
        source-<n>/       FUSE mounts: the record names the one that serves
        relay-<n>.sock    where the relay of source n is told of a new mount
"""

import hashlib
import os
import re
import secrets
from pathlib import Path

from agent.host.files import names_in

_SOURCE = re.compile(r"source-([0-9]{1,18})")
_SOURCE_PATH = re.compile(rf"/daemons/([^/]+)/{_SOURCE.pattern}$")
_TARGET = re.compile(r".*/pods/([^/]+)/volumes/kubernetes\.io~csi/([^/]+)/mount", re.DOTALL)


def parse_target(path: str) -> tuple[str, str] | None:
    """The pod's UID and the volume's name, if this is one of kubelet's target paths."""
    match = _TARGET.fullmatch(path)
    return (match[1], match[2]) if match else None


def daemon_of_source(path: str) -> str | None:
    """The daemon's ID. A kubelet folder that is a bind mount shows a source under two paths."""
    match = _SOURCE_PATH.search(path)
    return match[1] if match else None


def daemon_of_unit(unit: str) -> str:
    """The ID of the daemon that a cgroup or a cache folder belongs to."""
    return unit.partition(".")[0]


class DaemonFolder:
    def __init__(self, path: Path, cache: Path) -> None:
        self.id = path.name
        self.path = path
        self.cache = cache
        self.record = path / "record.json"
        self.credentials = path / "credentials"
        self.etc = path / "etc"
        self.log = path / "log"

    def source(self, generation: int) -> str:
        return f"{self.path}/source-{generation}"

    def relay_socket(self, generation: int) -> Path:
        return self.path / f"relay-{generation}.sock"

    def cache_of(self, unit: str) -> Path:
        return self.cache.with_name(unit)

    def generations(self) -> list[int]:
        return [int(match[1]) for match in map(_SOURCE.fullmatch, names_in(self.path)) if match]


class Layout:
    def __init__(self, kubelet_dir: Path, driver_name: str) -> None:
        self.socket = kubelet_dir / "plugins" / driver_name / "csi.sock"
        """By the path that kubelet knows. The rest are free of symlinks, like the mount table."""
        self.root = Path(os.path.realpath(self.socket.parent))
        self.backends = self.root / "backends"
        self.caches = self.root / "cache"
        self.daemons = self.root / "daemons"
        self.inherited = self.root / "mnt"
        """Where the Mountpoint for S3 CSI driver mounts its sources."""
        self.id_prefix = hashlib.sha256(bytes(self.socket)).hexdigest()[:6] + "-"
        """Tells our cgroups from those of a driver with another name on the same node."""
        self.helper_cgroup = self.id_prefix + "helpers"

    def daemon(self, daemon_id: str) -> DaemonFolder:
        return DaemonFolder(self.daemons / daemon_id, self.caches / daemon_id)

    def new_daemon(self) -> DaemonFolder:
        return self.daemon(self.id_prefix + secrets.token_hex(4))
