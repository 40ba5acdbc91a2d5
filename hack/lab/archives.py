"""Images as files that containerd can import.

Exporting a whole image takes ten seconds, and an edit to the agent changes only its last layer.
So an image that names a base is exported without the base's layers, and imported after it.
"""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from hack.lab.buildah import buildah
from hack.lab.images import Image
from hack.paths import CACHE, locked

_OCI = "application/vnd.oci.image"


def archives(image: Image) -> list[Path]:
    """The files to import, in order."""
    path = CACHE / "images" / f"{Path(image.repository).name}@{image.tag}.tar"
    below = archives(image.base) if image.base else []
    with locked(path.name):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            if image.top:
                _write_thin(image, below[0], archives(image.top)[0], partial)
            else:
                buildah("push", str(image), f"docker-archive:{partial}:{image}")
            partial.rename(path)
    return [*below, path]


def _write_thin(image: Image, base: Path, top: Path, path: Path) -> None:
    config = json.loads(json.loads(buildah("inspect", "--type=image", str(image)))["Config"])
    with tarfile.open(base) as lower, tarfile.open(top) as upper, tarfile.open(path, "w") as out:

        def add(name: str, content: bytes) -> None:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            out.addfile(entry, io.BytesIO(content))

        def blob(kind: str, content: bytes) -> dict:
            digest = hashlib.sha256(content).hexdigest()
            add(f"blobs/sha256/{digest}", content)
            return _descriptor(kind, f"sha256:{digest}", len(content))

        *shared, _ = config["rootfs"]["diff_ids"]
        (last,) = _layers(upper)
        layers = [
            _descriptor("layer.v1.tar", digest, member.size)
            for digest, member in zip(shared, _layers(lower), strict=True)
        ]
        layers.append(blob("layer.v1.tar", upper.extractfile(last).read()))
        config["rootfs"]["diff_ids"] = [layer["digest"] for layer in layers]
        settings = blob("config.v1+json", json.dumps(config).encode())
        manifest = {"schemaVersion": 2, "config": settings, "layers": layers}
        named = blob("manifest.v1+json", json.dumps(manifest).encode())
        named["annotations"] = {"io.containerd.image.name": str(image)}
        add("index.json", json.dumps({"schemaVersion": 2, "manifests": [named]}).encode())
        add("oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


def _layers(archive: tarfile.TarFile) -> list[tarfile.TarInfo]:
    (manifest,) = json.load(archive.extractfile("manifest.json"))
    return [archive.getmember(name) for name in manifest["Layers"]]


def _descriptor(kind: str, digest: str, size: int) -> dict:
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": size}
