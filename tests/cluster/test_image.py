"""The Dockerfile takes mount-s3 only with a good signature from a pinned key."""

import pytest

from hack.lab import images, release
from hack.lab.buildah import build_text
from hack.lab.process import CommandError

IMAGE = "localhost/release-test"


@pytest.fixture
def site(tmp_path):
    """A download site, and the build arguments that trust it."""
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\nexit 42\n")
    return tmp_path / "site", release.publish(program, tmp_path / "site")


def test_a_signed_release_is_unpacked_and_runs(site):
    images.verify_release(IMAGE, *site)
    with pytest.raises(CommandError, match="exit status 42"):
        build_text(f"{IMAGE}-run", f"FROM {IMAGE}\nRUN /release/bin/mount-s3", {})


def test_an_altered_archive_fails_the_build(site):
    folder, arguments = site
    (archive,) = folder.rglob("*.tar.gz")
    archive.write_bytes(archive.read_bytes() + bytes(512))  # tar alone would not mind.
    with pytest.raises(CommandError, match="BAD signature"):
        images.verify_release(IMAGE, folder, arguments)


def test_a_key_that_the_site_offers_is_not_trusted_unless_pinned(site):
    folder, arguments = site
    del arguments["MOUNTPOINT_KEYS"]
    with pytest.raises(CommandError, match="No public key"):
        images.verify_release(IMAGE, folder, arguments)
