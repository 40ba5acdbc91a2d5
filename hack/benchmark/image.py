"""The image's size once it is unpacked. Every new node waits for its download."""

import json
import tarfile
from collections.abc import Iterator

from hack.benchmark.rows import Row
from hack.lab import images
from hack.lab.archives import archives

_MB = 10**6


def measure(options) -> Iterator[Row]:
    image = images.agent(images.default_backend())
    size = _unpacked(image.base) + _unpacked(image.top)
    programs = "mount-s3" if images.real_mount_s3() else "rclone"
    yield Row(f"The image, unpacked, with {programs}", "MB", [size / _MB], at_most=400)


def _unpacked(image: images.Image) -> int:
    """The bytes of its uncompressed layers, so a file that a later layer hides counts too."""
    with tarfile.open(archives(image)[-1]) as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        return sum(archive.getmember(layer).size for layer in manifest["Layers"])
