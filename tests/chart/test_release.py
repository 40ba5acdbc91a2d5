"""What hack/release checks and builds before it needs a registry."""

import io
import json
import tarfile

import pytest

from agent import __version__
from hack import release

IMAGE = "registry.example.com/owner/csi-node-agent"


def save_image(path, architecture):
    files = {"manifest.json": [{"Config": "config"}], "config": {"architecture": architecture}}
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry, data = tarfile.TarInfo(name), json.dumps(content).encode()
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


@pytest.mark.parametrize("tag", ["v9.9.9", __version__, f"v{__version__}-rc1"])
def test_only_the_versions_own_tag_is_released(tag):
    release.check_tag(f"v{__version__}")
    with pytest.raises(SystemExit, match=f"Tag v{__version__}"):
        release.check_tag(tag)


def test_each_architecture_needs_exactly_one_image(tmp_path):
    for name in ("X64.tar", "ARM64.tar"):
        save_image(tmp_path / name, "amd64")
    with pytest.raises(SystemExit, match="it has amd64, amd64"):
        release.image_archives(tmp_path)
    save_image(tmp_path / "ARM64.tar", "arm64")
    assert release.image_archives(tmp_path)["arm64"].name == "ARM64.tar"


def test_the_released_chart_and_manifest_name_the_released_image(render, tmp_path):
    chart, digest = release.package_chart(IMAGE, tmp_path), "sha256:" + "0" * 64
    assert render(chart=chart).container["image"] == f"{IMAGE}:{__version__}"
    assert f'image: "{IMAGE}@{digest}"' in release.plain_manifest(chart, digest)
