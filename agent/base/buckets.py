"""Where a bucket is: the rules by which mount-s3 turns a name and options into an address."""

import re
from urllib.parse import SplitResult, urlsplit

_PUBLIC_REGION = re.compile(r"(?:us|us-gov|eu|ap|sa|ca|me|af|il|mx|cn)-[a-z]+-[0-9]+")
_DIRECTORY_BUCKET = re.compile(r".+--([a-z0-9]+(?:-[a-z0-9]+)+)--xa?-s3")
_ACCESS_POINT = re.compile(
    r"arn:aws[a-z-]*:s3:([a-z0-9-]+):([0-9]{12}):accesspoint[/:]([a-z0-9-]+)"
)


def fits_host_name(bucket: str) -> bool:
    """Whether mount-s3 puts this bucket before the endpoint's name, unless told not to."""
    return bool(re.fullmatch(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]", bucket))


def goes_in_host(bucket: str, endpoint: str) -> bool:
    """A dotted name does only on http://, where no certificate has to cover it."""
    url = urlsplit(endpoint)
    if url.scheme == "http" and not re.fullmatch(r"(?:[0-9]{1,3}\.){3}[0-9]{1,3}", bucket):
        bucket = re.sub(r"\.(?=[a-z0-9])", "-", bucket)
    is_address = re.fullmatch(r"[0-9.]+|.*:.*", url.hostname or "")
    return fits_host_name(bucket) and not is_address


def bucket_url(endpoint: str, bucket: str, in_host: bool) -> SplitResult:
    url = urlsplit(endpoint)
    if in_host:
        return url._replace(netloc=f"{bucket}.{url.netloc}", path=f"{url.path.rstrip('/')}/")
    return url._replace(path=f"{url.path.rstrip('/')}/{bucket}/")


def is_public_region(region: str) -> bool:
    return bool(_PUBLIC_REGION.fullmatch(region))


def aws_endpoint(region: str, bucket: str, *, dual_stack: bool, accelerated: bool) -> str:
    """AWS's endpoint for a bucket or an access point in a public region."""
    stack = ".dualstack" if dual_stack else ""
    host = f"s3-accelerate{stack}" if accelerated else f"s3{stack}.{region}"
    if zone := directory_zone(bucket):
        host = f"s3express-{zone}{stack}.{region}"
    elif access_point(bucket):
        host = f"s3-accesspoint{stack}.{region}"
    return f"https://{host}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"


def directory_zone(bucket: str) -> str:
    """The zone of a directory bucket, or empty text for any other."""
    return match[1] if (match := _DIRECTORY_BUCKET.fullmatch(bucket)) else ""


def access_point(bucket: str) -> tuple[str, str] | None:
    """The region of an access point's ARN, and the name that stands for it in an address."""
    match = _ACCESS_POINT.fullmatch(bucket)
    return match and (match[1], f"{match[3]}-{match[2]}")
