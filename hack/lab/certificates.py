"""Short-lived certificates from a private authority."""

import ipaddress
from collections.abc import Iterable
from pathlib import Path

from hack.lab.process import run

_NEW = ["openssl", "req", "-x509", "-nodes", "-days", "30", "-newkey", "ec"]
_NEW += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]


def issue(certificate: Path, key: Path, names: Iterable[str]) -> Path:
    """Write a server certificate for these names and addresses; return its authority's."""
    ca, ca_key = certificate.with_name("ca.crt"), certificate.with_name("ca.key")
    if not ca.exists():
        usage = ["-addext", "keyUsage=critical,keyCertSign"]
        run([*_NEW, "-subj", "/CN=lab authority", "-out", ca, "-keyout", ca_key, *usage])
    signed = ["-CA", ca, "-CAkey", ca_key, "-addext", "basicConstraints=critical,CA:FALSE"]
    named = ["-subj", "/CN=lab", "-addext", f"subjectAltName={','.join(map(_typed, names))}"]
    run([*_NEW, *signed, *named, "-out", certificate, "-keyout", key])
    return ca


def _typed(name: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(name)}"
    except ValueError:
        return f"DNS:{name}"
