"""Where a daemon's requests go, read from its command, and one request of the same kind."""

import configparser
import hashlib
import hmac
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, quote

from agent import __version__
from agent.base import buckets
from agent.s3.credentials.sources import PROFILE
from agent.s3.credentials.types import KEYS_FILE
from agent.s3.model import CA_BUNDLE, CREDENTIALS_DIR
from agent.s3.volume import values
from agent.s3.volume.proxies import proxy_for

ABSENT_NAME = ".csi-node-agent-preflight"
"""A name that no object has. It is looked for below the prefix, where the volume has rights."""

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


@dataclass(frozen=True)
class Store:
    endpoint: str
    """The volume's, or AWS's for its region."""
    bucket: str
    bucket_in_host: bool
    prefix: str
    region: str
    proxy: str
    """Empty if requests go straight to the store. It may hold a password."""
    trust: Path
    """The certificates that the daemon trusts."""
    keys: Path | None
    """The file of the keys that the daemon signs with, if the agent has them."""
    anonymous: bool

    @property
    def url(self) -> SplitResult:
        """The bucket's address."""
        return buckets.bucket_url(self.endpoint, self.bucket, self.bucket_in_host)

    @property
    def is_aws(self) -> bool:
        return values.is_aws(self.endpoint)

    @property
    def no_bucket(self) -> str:
        return f"the bucket does not exist at {self.endpoint}; create it, or correct bucketName"

    def listing(self, *, signed: bool) -> bytes:
        """An HTTP request for at most one key."""
        url = self.url
        query = f"list-type=2&max-keys=1&prefix={quote(f'{self.prefix}{ABSENT_NAME}/', safe='')}"
        headers = {"host": url.netloc}
        if signed and self.keys:
            headers = _signed(url.path, query, headers, self.region, self.keys)
        headers |= {"user-agent": f"csi-node-agent/{__version__}", "connection": "close"}
        lines = [f"GET {url.path}?{query} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode()


def store_of(
    argv: Sequence[str], environment: Mapping[str, str], *, credentials: Path, etc: Path
) -> Store | None:
    """The store of a mount-s3 command, or None if the agent could not take the same way to it.

    `credentials` and `etc` are the folders that the daemon has its keys and certificates from.
    """
    end = argv.index("--")
    flags = {name[2:]: value for name, _, value in (flag.partition("=") for flag in argv[1:end])}
    bucket = argv[end + 1]
    if "bind" in flags or re.search(r"^arn:|--(?:x-s3|xa-s3|op-s3)$", bucket):
        return None
    region = flags.get("region") or environment.get("AWS_REGION", "")
    if "endpoint-url" not in flags and not buckets.is_public_region(region):
        return None  # The daemon finds the region itself, or that is of a closed partition.
    endpoint = flags.get("endpoint-url") or buckets.aws_endpoint(
        region,
        bucket,
        dual_stack="dual-stack" in flags,
        accelerated="transfer-acceleration" in flags,
    )
    in_host = "force-path-style" not in flags and buckets.goes_in_host(bucket, endpoint)
    bundle = Path(environment.get("AWS_CA_BUNDLE", CA_BUNDLE))
    return Store(
        endpoint=endpoint,
        bucket=bucket,
        bucket_in_host=in_host,
        prefix=flags.get("prefix", ""),
        region=region or "us-east-1",
        proxy=proxy_for(buckets.bucket_url(endpoint, bucket, in_host).geturl(), environment),
        trust=(credentials if bundle.is_relative_to(CREDENTIALS_DIR) else etc) / bundle.name,
        keys=credentials / KEYS_FILE if environment.get("AWS_PROFILE") == PROFILE else None,
        anonymous="no-sign-request" in flags,
    )


def _signed(
    path: str, query: str, headers: Mapping[str, str], region: str, keys_file: Path
) -> dict[str, str]:
    """The headers of a GET with Signature Version 4. botocore would double the agent's memory."""
    profiles = configparser.ConfigParser(interpolation=None)
    profiles.read(keys_file)
    if PROFILE not in profiles:
        return dict(headers)
    keys, now = profiles[PROFILE], time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    signed = {**headers, "x-amz-content-sha256": _EMPTY_SHA256, "x-amz-date": now}
    if token := keys.get("aws_session_token"):
        signed["x-amz-security-token"] = token
    names, lines = ";".join(signed), "".join(f"{k}:{v}\n" for k, v in signed.items())
    canonical = "\n".join(("GET", path, query, lines, names, _EMPTY_SHA256))
    scope = (now[:8], region, "s3", "aws4_request")
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    signature = f"AWS4{keys['aws_secret_access_key']}".encode()
    for part in (*scope, f"AWS4-HMAC-SHA256\n{now}\n{'/'.join(scope)}\n{digest}"):
        signature = hmac.digest(signature, part.encode(), "sha256")
    credential = "/".join((keys["aws_access_key_id"], *scope))
    fields = f"Credential={credential}, SignedHeaders={names}, Signature={signature.hex()}"
    return signed | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}
