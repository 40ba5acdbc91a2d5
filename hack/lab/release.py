"""A local stand-in for Mountpoint's download site: an archive, signed with a throwaway key."""

import platform
import re
import tarfile
import tempfile
from pathlib import Path

from hack import apt
from hack.lab.process import run
from hack.paths import REPO


def publish(program: Path, site: Path) -> dict[str, str]:
    """Offer `program` as mount-s3. Returns the build arguments that fetch and trust it."""
    apt.install("gpg", "gpg-agent")
    version = re.search(r"MOUNTPOINT_VERSION=(\S+)", (REPO / "Dockerfile").read_text())[1]
    arch = "arm64" if platform.machine() == "aarch64" else "x86_64"
    archive = site / version / arch / f"mount-s3-{version}-{arch}.tar.gz"
    archive.parent.mkdir(parents=True)
    (site / "public_keys").mkdir()
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar, program.open("rb") as content:
        entry = tarfile.TarInfo("bin/mount-s3")
        entry.size, entry.mode = program.stat().st_size, 0o755
        tar.addfile(entry, content)
    with tempfile.TemporaryDirectory() as home:
        gpg = ["gpg", "--batch", f"--homedir={home}"]
        try:
            run([*gpg, "--passphrase=", "--quick-generate-key", "lab", "ed25519", "sign", "never"])
            run([*gpg, "--armor", "--detach-sign", archive])
            run([*gpg, "--armor", f"--output={site}/public_keys/KEYS", "--export"])
            listing = run([*gpg, "--with-colons", "--list-keys"]).stdout
        finally:
            run(["gpgconf", f"--homedir={home}", "--kill", "gpg-agent"])
    key = re.search(r"^fpr:+(\w+):", listing, re.MULTILINE)[1]
    return {"MOUNTPOINT_URL": f"file://{site}", "MOUNTPOINT_KEYS": key}
