"""The image has all that the agent loads, and takes mount-s3 only if a pinned key signed it."""

import os
import subprocess

import pytest

from hack.lab import images, mountpoint, release
from hack.lab.buildah import build_text, extract
from hack.lab.process import CommandError
from hack.paths import REPO

IMAGE = "localhost/release-test"


@pytest.fixture
def site(tmp_path):
    """A download site, and the build arguments that trust it."""
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\nexit 42\n")
    return tmp_path / "site", release.publish(program, tmp_path / "site")


@pytest.fixture
def downloads(site, tmp_path, monkeypatch):
    """Points `--mountpoint` at the site, and returns the folder where it keeps what it gets."""
    for name, value in (site[1] | {"PATH": os.environ["PATH"], "MOUNTPOINT_VERSION": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(mountpoint, "_DOWNLOADS", tmp_path / "downloads")
    return tmp_path / "downloads"


def test_nothing_that_the_agent_loads_was_left_out_of_the_image(tmp_path):
    image = images.agent(images.default_backend())
    dockerfile = f"FROM {image}\nCOPY check.py /\nRUN python3 /check.py >/loaded"
    build_text(f"{IMAGE}-loads", dockerfile, {"check.py": REPO / "tests/support/image_check.py"})
    extract(f"{IMAGE}-loads", "/loaded", tmp_path)
    loaded = set((tmp_path / "loaded").read_text().split())
    assert {
        "agent.app.controller",
        "agent.cli.remote.explain",
        "exec",
        "certificate",
        "sts",
    } <= loaded


def test_a_signed_release_is_unpacked_and_runs(site):
    images.verify_release(IMAGE, site[1])
    with pytest.raises(CommandError, match="exit status 42"):
        build_text(f"{IMAGE}-run", f"FROM {IMAGE}\nRUN /release/bin/mount-s3", {})


def test_a_signed_release_is_downloaded_once_and_leads_the_path(site, downloads):
    mountpoint.use_release()
    site[0].rename(site[0].with_name("gone"))
    mountpoint.use_release()
    assert images.real_mount_s3().is_relative_to(downloads)
    assert subprocess.run(["mount-s3"]).returncode == 42


def test_an_altered_archive_fails_the_build_and_nothing_is_kept(site, downloads):
    (archive,) = site[0].rglob("*.tar.gz")
    archive.write_bytes(archive.read_bytes() + bytes(512))  # tar alone would not mind.
    with pytest.raises(SystemExit, match="BAD signature"):
        mountpoint.use_release()
    assert not downloads.exists()


def test_a_key_that_the_site_offers_is_not_trusted_unless_pinned(site):
    _, arguments = site
    del arguments["MOUNTPOINT_KEYS"]
    with pytest.raises(CommandError, match="No public key"):
        images.verify_release(IMAGE, arguments)
