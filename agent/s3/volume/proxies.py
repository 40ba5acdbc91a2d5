"""Which requests go through a daemon's proxy, by the rules of mount-s3's runtime."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit


def proxy_for(url: str, environment: Mapping[str, str]) -> str:
    """The proxy that a daemon with this environment uses for `url`, or nothing."""
    address, no_proxy = urlsplit(url), environment.get("NO_PROXY", "")
    host = (address.hostname or "").rstrip(".")
    patterns = (pattern.strip().lower() for pattern in no_proxy.split(","))
    is_exempt = no_proxy == "*" or any(_covers(pattern, host) for pattern in patterns)
    return "" if is_exempt or address.scheme != "https" else environment.get("HTTPS_PROXY", "")


def _covers(pattern: str, host: str) -> bool:
    """Whether a NO_PROXY entry matches the host.

    A name covers its subdomains too, and an address or a CIDR range covers addresses.
    """
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return bool(pattern.strip(".")) and f".{host}".endswith(f".{pattern.strip('.')}")
    try:
        return address in ipaddress.ip_network(pattern.removesuffix("/0"), strict=False)
    except ValueError:
        return False
