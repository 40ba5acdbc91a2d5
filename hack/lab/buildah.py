"""Building images with no container engine, in a store inside the cache."""

import os
import resource
import ssl
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from hack import apt
from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import CACHE

_CA_IN_BUILD = "/run/host-ca.crt"
_ENOUGH = 16384  # Open files, and processes.


def buildah(*arguments: str | Path) -> str:
    apt.install("buildah")
    store = [f"--root={CACHE}/buildah/store", f"--runroot={CACHE}/buildah/run"]
    # In a mount namespace of its own, so that an interrupted build leaves no mount on the host.
    command = ["unshare", "--mount", "buildah", *store, "--storage-driver=overlay", *arguments]
    # A chroot build shares the host's network, yet newer releases insist on finding netavark.
    helpers = {"CONTAINERS_HELPER_BINARY_DIR": str(tool("netavark").parent)}
    return run(command, env=os.environ | helpers | {"BUILDAH_ISOLATION": "chroot"}).stdout


def build(
    image: str,
    context: Path,
    *,
    target: str = "",
    arguments: Mapping[str, str] | None = None,
    stages: Mapping[str, str] | None = None,
    volumes: Iterable[str] = (),
) -> None:
    """Build context/Dockerfile. `stages` names images that were already built for some stages."""
    options = [f"--tag={image}", f"--target={target}", "--pull-never", "--force-rm"]
    options += [f"--build-arg={name}={value}" for name, value in (arguments or {}).items()]
    options += [f"--build-context={s}=container-image://{i}" for s, i in (stages or {}).items()]
    options += [f"--volume={volume}:ro" for volume in volumes]
    # buildah's default limits may be above ours, which takes a capability that root can lack.
    for name, kind in {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}.items():
        soft, _ = resource.getrlimit(kind)
        limit = _ENOUGH if soft == resource.RLIM_INFINITY else min(soft, _ENOUGH)
        options.append(f"--ulimit={name}={limit}:{limit}")
    buildah("bud", "--layers", "--format=docker", *options, context)


def build_text(image: str, dockerfile: str, files: Mapping[str, Path]) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        for name, source in files.items():
            run(["cp", "--recursive", "--dereference", source, Path(scratch, name)])
        Path(scratch, "Dockerfile").write_text(dockerfile)
        build(image, Path(scratch))


def extract(image: str, path: str, folder: Path) -> None:
    """Copy one file of an image into `folder`."""
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        Path(scratch, "Dockerfile").write_text(f"FROM scratch\nCOPY --from={image} {path} /\n")
        buildah("bud", "--pull-never", f"--output={folder}", scratch)


def host_pip_settings() -> tuple[dict[str, str], list[str]]:
    """Build arguments and volumes that let pip use the host's index and trust what it trusts."""
    arguments = {name: os.environ[name] for name in ["PIP_INDEX_URL"] if name in os.environ}
    if bundle := os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        return arguments | {"PIP_CERT": _CA_IN_BUILD}, [f"{Path(bundle).resolve()}:{_CA_IN_BUILD}"]
    return arguments, []
