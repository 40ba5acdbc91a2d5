"""Where the driver keeps things. Later releases must find them in the same places.

<kubelet>/plugins/<driver>/
    csi.sock
    holder.sock           where the holder takes requests
    volume-limit          the volume limit in decimal, if it was raised for a pod
    backends/<digest>/    a copy of the backend: `root/` and `about.json`
    cache/<unit>/         a disk cache; a unit is <id>, or <id>.<n> for a replacement
    daemons/<id>/         a tmpfs, so a full disk cannot stop a heal and a reboot leaves no secret
        record.json
        credentials/
        etc/              resolver files and the CA bundle
        log/              a small tmpfs of its own
        metrics-token     the secret that the daemon posts its metrics with
        unstored/         who has written what the bucket lacks: see `agent.s3.recovery.unstored`
        source-<n>/       FUSE mounts: the record names the one that serves
        relay-<n>.sock    where the relay of source n is told of a new mount

With --cache-dir, new caches are in <cache-dir>/csi-node-agent-<digest>/<unit>/. Staged files
are kept apart from all this: see `agent.s3.staged.folder`.
"""

import hashlib
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from agent.linux.files import names_in

_BACKENDS = "backends"
_SOURCE = re.compile(r"source-([0-9]{1,18})")
_SOURCE_PATH = re.compile(rf"/daemons/([^/]+)/{_SOURCE.pattern}$")
_TARGET = re.compile(r".*/pods/([^/]+)/volumes/kubernetes\.io~csi/([^/]+)/mount", re.DOTALL)


def parse_target(path: str) -> tuple[str, str] | None:
    """The pod's UID and the volume's name, if this is one of kubelet's target paths."""
    match = _TARGET.fullmatch(path)
    return (match[1], match[2]) if match else None


def daemon_of_source(path: str) -> str | None:
    """The ID of the daemon that a source path belongs to.

    A kubelet folder that is a bind mount shows a source under two paths.
    """
    match = _SOURCE_PATH.search(path)
    return match[1] if match else None


def daemon_of_unit(unit: str) -> str:
    """The ID of the daemon that a cgroup or a cache folder belongs to."""
    return unit.partition(".")[0]


def _names_under(roots: tuple[Path, ...]) -> set[str]:
    """The names in these folders, skipping any folder that cannot be read.

    A cache disk that has failed must not stop the volumes that have no cache.
    """
    names: set[str] = set()
    for root in roots:
        with suppress(OSError):
            names.update(names_in(root))
    return names


class DaemonFolder:
    def __init__(self, path: Path, cache_roots: tuple[Path, ...]) -> None:
        self.id = path.name
        self.path = path
        self.cache_roots = cache_roots
        self.record = path / "record.json"
        self.credentials = path / "credentials"
        self.etc = path / "etc"
        self.log = path / "log"
        self.metrics_token = path / "metrics-token"
        self.failed_uploads = path / "failed-uploads"
        self.unstored = path / "unstored"

    def source(self, generation: int) -> str:
        return f"{self.path}/source-{generation}"

    def copy(self, digest: str) -> Path:
        """The copy of a backend that one of its recipes names."""
        return self.path.parent.with_name(_BACKENDS) / digest

    def relay_socket(self, generation: int) -> Path:
        return self.path / f"relay-{generation}.sock"

    def cache_of(self, unit: str) -> Path:
        """The cache folder of `unit`: where it is, or else where a new one goes."""
        places = (root / unit for root in self.cache_roots)
        return next(filter(os.path.lexists, places), self.cache_roots[-1] / unit)

    def cache_units(self) -> set[str]:
        """The names of all daemons' caches."""
        return _names_under(self.cache_roots)

    def generations(self) -> list[int]:
        return [int(match[1]) for match in map(_SOURCE.fullmatch, names_in(self.path)) if match]


class Layout:
    def __init__(self, kubelet_dir: Path, driver_name: str, cache_dir: Path | None = None) -> None:
        self.socket = kubelet_dir / "plugins" / driver_name / "csi.sock"
        """By the path that kubelet knows. The rest are free of symlinks, like the mount table."""
        self.root = Path(os.path.realpath(self.socket.parent))
        self.volume_limit = self.root / "volume-limit"
        self.backends = self.root / _BACKENDS
        self.caches = self.root / "cache"
        self.daemons = self.root / "daemons"
        self.staged = Path(os.path.realpath(kubelet_dir), "csi-node-agent-staged", driver_name)
        self.receipts = self.staged.with_name(f"{driver_name}.leases")
        self.inherited = self.root / "mnt"
        """Where the Mountpoint for S3 CSI driver mounts its sources."""
        self.id_prefix = hashlib.sha256(bytes(self.socket)).hexdigest()[:6] + "-"
        """Tells our cgroups from those of a driver with another name on the same node."""
        self.helper_cgroup = self.id_prefix + "helpers"
        self.holder_cgroup = self.id_prefix + "holder"
        self.holder_socket = self.root / "holder.sock"
        self.cache_roots: tuple[Path, ...] = (self.caches,)
        """New caches go in the last. A running daemon's cache stays where it is."""
        if cache_dir:
            self.cache_roots += (cache_dir / f"csi-node-agent-{self.id_prefix[:-1]}",)

    def cache_units(self) -> set[str]:
        return _names_under(self.cache_roots)

    def daemon(self, daemon_id: str) -> DaemonFolder:
        return DaemonFolder(self.daemons / daemon_id, self.cache_roots)

    def new_daemon(self) -> DaemonFolder:
        return self.daemon(self.id_prefix + secrets.token_hex(4))
