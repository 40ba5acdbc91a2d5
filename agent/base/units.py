"""Durations and quantities as Kubernetes users write them."""

import math
import re
from decimal import Decimal

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|s|m|h)\s*", re.ASCII)
_QUANTITY = re.compile(rf"\+?({_NUMBER}(?:[eE][+-]?\d{{1,2}})?)\s*([A-Za-z]*)", re.ASCII)
_FACTORS = {"": Decimal(1), "m": Decimal("0.001"), "k": Decimal(1000)}
for _power, _letter in enumerate("KMGTPE", start=1):
    _FACTORS[_letter] = Decimal(1000**_power)
    _FACTORS[_letter + "i"] = Decimal(1024**_power)


def parse_duration(text: str) -> float:
    """Seconds in `30s`, `1m30s`, `250ms` or a bare number of seconds."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text, re.ASCII):
        return float(text)
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{text!r} is not a duration; write it like 30s, 5m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def parse_quantity(text: str) -> Decimal:
    """The value of a Kubernetes quantity such as `2Gi`, `500m` or `1e3`. `2GiB` works too."""
    match = _QUANTITY.fullmatch(text.strip())
    suffix = match[2].removesuffix("B") if match else ""
    if not match or suffix not in _FACTORS or match[2] == "mB":
        raise ValueError(f"{text!r} is not a quantity; write it like 512Mi, 2Gi or 500m")
    return Decimal(match[1]) * _FACTORS[suffix]


def parse_bytes(text: str) -> int:
    if text.strip().endswith("m"):
        raise ValueError(f"{text!r} means thousandths of a byte; write Mi for mebibytes")
    size = math.ceil(parse_quantity(text))
    if size >= 1 << 63:
        raise ValueError(f"{text!r} is too large; the limit is just under 8Ei")
    return size


def format_bytes(size: int) -> str:
    for suffix in ("Ti", "Gi", "Mi", "Ki"):
        if size >= _FACTORS[suffix]:
            return f"{size / int(_FACTORS[suffix]):.1f}".removesuffix(".0") + suffix
    return str(size)


def format_duration(seconds: float) -> str:
    """A duration in its two largest units, as kubectl shows an age."""
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours}h"
    if hours:
        return f"{hours}h{minutes}m"
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
