"""Which files a program needs in order to run in an otherwise empty root."""

import os
import re
import struct
import subprocess
from collections.abc import Iterable
from pathlib import Path

_PT_INTERP = 3
_LIBRARY = re.compile(r"(?:^\t|=> )(/.*) \(0x", re.MULTILINE)
# Older C libraries load these by name when they resolve a host.
_RESOLVER_LIBRARIES = ("libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2")


def files_needed(paths: Iterable[Path]) -> set[Path]:
    """The files at or under `paths`, with their interpreters, loaders and shared libraries."""
    files: set[Path] = set()
    for path in paths:
        files.update(filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]))
        if path.is_file() and (interpreter := _script_interpreter(path)):
            files.add(interpreter)
    binaries = [file for file in files if _head(file, 4) == b"\x7fELF"]
    files.update(filter(None, map(_loader, binaries)))
    if binaries:
        # ldd exits 1 for a static program, which needs nothing more.
        listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, timeout=60)
        files.update(Path(os.path.normpath(found)) for found in _LIBRARY.findall(listing.stdout))
    optional = [Path("/etc/ld.so.cache")]
    for libc in (file for file in files if file.name == "libc.so.6"):
        optional += (libc.with_name(name) for name in _RESOLVER_LIBRARIES)
    return files | set(filter(Path.exists, optional))


def _head(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _script_interpreter(path: Path) -> Path | None:
    match = re.match(rb"#!\s*(/\S+)", _head(path, 256))
    return Path(os.fsdecode(match[1])) if match else None


def _loader(path: Path) -> Path | None:
    """The loader that a 64-bit little-endian ELF program names.

    ldd omits it for a program with no libraries.
    """
    with path.open("rb") as file:
        header = file.read(64)
        if len(header) < 64 or header[4:6] != b"\x02\x01":
            return None
        table, entry_size, entries = struct.unpack_from("<Q14xHH", header, 32)
        for index in range(entries):
            file.seek(table + index * entry_size)
            kind, offset, size = struct.unpack("<I4xQ16xQ", file.read(40))
            if kind == _PT_INTERP:
                file.seek(offset)
                return Path(os.fsdecode(file.read(size).rstrip(b"\0")))
    return None
