"""Parsers for the kinds of value that settings share."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from agent.base.units import parse_duration

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_SUBDOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_LONGEST_DURATION = 30 * 86400


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def absolute_path(text: str) -> Path:
    """The path made absolute. Symlinks are kept: kubelet must be told the path that it knows."""
    return Path(os.path.abspath(text))


def positive_int(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number from 1 to 999999999")
    return int(text)


def duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds > _LONGEST_DURATION:
        raise ValueError(f"{text!r} is longer than the limit of 720h")
    return seconds


def positive_duration(text: str) -> float:
    seconds = duration(text)
    if seconds <= 0:
        raise ValueError("it must be longer than zero")
    return seconds


def subdomain(text: str) -> str:
    if len(text) > 253 or not _SUBDOMAIN.fullmatch(text):
        raise ValueError(f"{text!r} is not a DNS name (lower-case letters, digits, '-' and '.')")
    return text


def driver_name(text: str) -> str:
    if len(text) > 63 or not _SUBDOMAIN.fullmatch(text.lower()):
        raise ValueError(
            f"{text!r} is not a CSI driver name (like ebs.csi.aws.com, at most 63 characters)"
        )
    return text


def listen_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(f"{text!r} is not an address; write it like :9807 or 127.0.0.1:9807")
    return host.removeprefix("[").removesuffix("]"), int(port)
