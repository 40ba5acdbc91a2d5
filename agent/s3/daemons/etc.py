"""The resolver files and CA bundle that daemons see. They follow the current agent's."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from agent.linux.files import write_atomic
from agent.s3.credentials.types import CA_FILE, KEYS_FILE, POD_IDENTITY_TOKEN_FILE, STS_TOKEN_FILE
from agent.s3.model import CA_BUNDLE
from agent.s3.stored import Trust

ETC_DIR = "/run/etc"
_RESOLVER_FILES = ("/etc/resolv.conf", "/etc/hosts")
LINKED_FILES = (*_RESOLVER_FILES, CA_BUNDLE)
"""In a daemon's root each is a symlink to the file of the same name in ETC_DIR."""

_TOKEN_FILES = (STS_TOKEN_FILE, POD_IDENTITY_TOKEN_FILE)
_SYSTEM_BUNDLES = (CA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt")


def _read(path: Path | str) -> bytes:
    with suppress(FileNotFoundError):
        return Path(path).read_bytes()
    return b""


def write_etc(folder: Path, extra_ca: Path | None) -> None:
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    contents = {path: _read(path) for path in _RESOLVER_FILES}
    contents[CA_BUNDLE] = next(filter(None, map(_read, _SYSTEM_BUNDLES)), b"")
    if extra_ca:
        contents[CA_BUNDLE] += b"\n" + _read(extra_ca)
    for path, data in contents.items():
        write_atomic(folder / os.path.basename(path), data, mode=0o444)


def read_trust(credentials: Path, extra_ca: Path | None) -> Trust:
    """The keys and certificates that a process would start with now.

    `credentials` is the folder that it sees.
    """
    files = _read(credentials / KEYS_FILE), _read(credentials / CA_FILE)
    keys, volume_ca = map(digest, files)
    has_token = any((credentials / name).exists() for name in _TOKEN_FILES)
    return Trust(keys, volume_ca, digest(_read(extra_ca) if extra_ca else b""), has_token)


def guess_trust(credentials: Path, folder: Path, extra_ca: Path | None) -> Trust:
    """`read_trust` for a process whose record does not say.

    It goes by the files that the process was last given.
    """
    had_it = extra_ca and _read(extra_ca) in _read(folder / os.path.basename(CA_BUNDLE))
    return read_trust(credentials, extra_ca if had_it else None)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32] if data else ""
