"""Checks for the values of options and attributes.

Each returns the value as mount-s3 wants it, or raises ValueError that says what is wanted.
"""

import difflib
import re
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from agent.base.units import format_bytes, parse_bytes, parse_duration

Check = Callable[[str], str]

LARGEST_ID = 2**32 - 2
_LONGEST_KEY = 1024
_LONGEST_TTL = 100 * 365 * 86400
_HOST = r"(?:[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?"
_URL = re.compile(rf"(?i:https?)://{_HOST}(?:/[A-Za-z0-9._~%/-]*)?")
_BUCKET = r"[0-9A-Za-z._-]{3,255}"
_ARN = (
    r"(?=.{,255}$)arn:[a-z0-9-]+:s3[a-z-]*:[a-z0-9-]*:[0-9]+:"
    r"(?:outpost[:/][A-Za-z0-9-]+[:/])?accesspoint[:/][A-Za-z0-9.-]+"
)
# Customers' own servers have names under amazonaws.com too, such as those of load balancers.
_S3_HOST = re.compile(
    r"(?:.+\.)?s3(?:express)?(?:-[a-z0-9-]+)?(?:\.dualstack)?"
    r"(?:\.[a-z]{2,4}(?:-[a-z]+)+-[0-9]+)?(?:\.vpce)?\.amazonaws\.com(?:\.cn)?\.?"
)
_ABOUT_KEYS = re.compile(
    r"secret|accesskey|keyid$|passw|credential|sessiontoken|^token$|^(aws)?profile$|^a[ks]ia"
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def shown(text: str) -> str:
    """Users' text for a message: quoted, on one line, and short."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def folded(name: str) -> str:
    """A name without what people spell in several ways: case, '-' and '_'."""
    return name.strip().lower().replace("-", "").replace("_", "")


def is_about_keys(name: str) -> bool:
    """Whether the name of an option or an attribute is another program's for its credentials."""
    return bool(_ABOUT_KEYS.search(folded(name)))


def likely(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """The known name that was probably meant, or nothing."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower()[:80], by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else ""


def matching(pattern: str, wanted: str) -> Check:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{shown(value)} is not {wanted}")
        return value

    return check


def one_of(*choices: str) -> Check:
    def check(value: str) -> str:
        for choice in choices:
            if choice.lower() == value.lower():
                return choice
        raise ValueError(f"{shown(value)} is not one of {', '.join(choices)}")

    return check


def integer(least: int, most: int = 2**53) -> Check:
    def check(value: str) -> str:
        if not re.fullmatch(r"[0-9]{1,20}", value) or not least <= int(value) <= most:
            raise ValueError(f"{shown(value)} is not a whole number from {least} to {most}")
        return str(int(value))

    return check


def size(unit: int, unit_name: str, least: int, most: int | None = None) -> Check:
    """A check for a size.

    A bare number counts in the option's own unit. A quantity such as 8Mi is converted.
    """

    def check(value: str) -> str:
        try:
            count = parse_bytes(value) // unit if value[-1:].isalpha() else int(integer(0)(value))
        except ValueError:
            count = -1
        if most and not least <= count <= most:
            raise ValueError(
                f"{shown(value)} is not from {format_bytes(least * unit)} to "
                f"{format_bytes(most * unit)}; a bare number counts {unit_name}"
            )
        if count < least:
            raise ValueError(f"{shown(value)} is not a number of {unit_name}, {least} or more")
        return str(count)

    return check


def owner(value: str) -> str:
    if re.fullmatch("0+", value):
        raise ValueError("mount-s3 does not take 0; leave the option out, as root has access")
    return integer(1, LARGEST_ID)(value)


def mode(value: str) -> str:
    match = re.fullmatch(r"(?:0o|0*)([0-7]{1,3})", value)
    if not match:
        raise ValueError(f"{shown(value)} is not an octal mode up to 777, like 750")
    return match[1].zfill(3)


def time_to_live(value: str) -> str:
    if value.lower() in ("indefinite", "minimal"):
        return value.lower()
    try:
        seconds = parse_duration(value)
    except ValueError:
        seconds = -1
    if seconds < 0 or seconds != int(seconds):
        raise ValueError(f"{shown(value)} is not whole seconds, indefinite or minimal")
    if seconds > _LONGEST_TTL:
        raise ValueError(f"{shown(value)} is more than 100 years; write indefinite")
    return str(int(seconds))


def text(value: str) -> str:
    if _CONTROL.search(value):
        raise ValueError("the value holds a line break or another control character")
    return value


def prefix(value: str) -> str:
    if len(text(value).encode()) > _LONGEST_KEY:
        raise ValueError(f"it is longer than S3's limit of {_LONGEST_KEY} bytes")
    if value.endswith("/"):
        return value
    if "," in value:
        raise ValueError(f"{shown(value)} must end in '/'; a prefix takes the rest of its line")
    if value[:1] in ("'", '"'):
        raise ValueError(f"{shown(value)} must end in '/'; leave out the quotes")
    raise ValueError(f"it must end in '/'; write {shown(value + '/')}")


def url(value: str) -> str:
    """Check an endpoint's URL. The error never repeats it, as it may hold a password."""
    if not _URL.fullmatch(value):
        raise ValueError("write a URL like https://s3.example.com, with no user name or query")
    try:
        if urlsplit(value).port != 0:
            return value
    except ValueError:
        pass
    raise ValueError("the URL needs a valid address, and a port from 1 to 65535 if it has one")


def cache_bucket(value: str) -> str:
    """A bucket, which may be written as s3://NAME."""
    name, _, folder = re.sub(r"(?i)^s3://", "", value).partition("/")
    if folder and not name.startswith("arn:"):
        raise ValueError(f"{shown(value)} has a prefix; name the bucket alone")
    return bucket(value if value.startswith("arn:") else name)


def is_aws(endpoint: str) -> bool:
    """Whether the endpoint is Amazon S3 itself."""
    return bool(_S3_HOST.fullmatch(urlsplit(endpoint).hostname or ""))


def same_endpoint(one: str, other: str) -> bool:
    def parts(address: str) -> tuple[str, str | None, int, str]:
        split = urlsplit(address)
        port = split.port or (443 if split.scheme == "https" else 80)
        return split.scheme, split.hostname, port, split.path.rstrip("/")

    try:
        return parts(one) == parts(other)
    except ValueError:
        return False


def names_endpoint(typed: str, endpoint: str) -> bool:
    """Whether another driver's setting, which is often only host:port, means `endpoint`."""
    scheme = "" if "://" in typed else endpoint.partition("//")[0] + "//"
    return same_endpoint(scheme + typed, endpoint)


def names_aws(typed: str) -> bool:
    """Whether another driver's setting means Amazon S3 itself."""
    try:
        return is_aws(typed if "://" in typed else f"https://{typed}")
    except ValueError:
        return False


# A region and a bucket become part of a host name, so neither may hold a URL's punctuation.
region = matching(r"[A-Za-z0-9_-]{1,63}", "a region, like us-east-1")
bucket = matching(
    f"{_BUCKET}|{_ARN}",
    "a bucket's name (3 to 255 letters, digits, '.', '_' or '-') or an access point's ARN",
)
kms_key = matching(
    r"arn:[A-Za-z0-9:_-]+:key/[A-Za-z0-9/_-]+",
    "a KMS key's full ARN, like arn:aws:kms:REGION:ACCOUNT:key/ID; an alias does not work",
)
