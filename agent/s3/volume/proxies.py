"""Which proxy a daemon has, and which requests go through it by mount-s3's rules."""

import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from agent.s3.model import Policy

_PROXY = re.compile(r"(?i)(?:(https?)://)?((?:[^\s/@]+@)?[\w.\[\]:-]+)/?")


def parse_proxy(typed: str) -> str:
    """The proxy's URL with its scheme and its port, without which mount-s3 cannot use it."""
    try:
        if match := _PROXY.fullmatch(typed):
            url = urlsplit(f"{match[1] or 'http'}://{match[2]}")
            usual = "" if url.port else ":443" if url.scheme == "https" else ":80"
            return url.geturl() + usual
    except ValueError:
        pass
    raise ValueError("write an HTTP proxy like http://proxy.example.com:3128")


def default_proxy(policy: Policy, own: Mapping[str, str], *, declined: bool) -> dict[str, str]:
    """The cluster's proxy variables to add to a volume's `own`.

    A volume that names its own proxy has `declined` them all.
    """
    if declined or own.get("NO_PROXY") == "*":
        return {}
    return {name: value for name, value in policy.default_proxy if name not in own}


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
