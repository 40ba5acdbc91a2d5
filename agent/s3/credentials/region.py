"""The node's AWS region, the last resort for a role whose volume names none."""

import http.client
import threading
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from agent.s3.volume import values

NO_METADATA = "AWS_EC2_METADATA_DISABLED"

_DEFAULT_ENDPOINT = "http://169.254.169.254"
_TIMEOUT = 2.0
_RETRY_AFTER = 60.0


def metadata_is_off(environ: Mapping[str, str]) -> bool:
    """Whether instance metadata is turned off. As for mount-s3, any value but `false` does that."""
    return environ.get(NO_METADATA, "false").lower() != "false"


def is_ec2(node: Mapping[str, Any] | None) -> bool:
    return bool(node and node["spec"].get("providerID", "").startswith("aws://"))


def labelled_region(node: Mapping[str, Any] | None) -> str:
    """The region in an EC2 Node's labels. Empty elsewhere, where the label is no AWS region."""
    labels = node["metadata"].get("labels", {}) if node and is_ec2(node) else {}
    return str(labels.get("topology.kubernetes.io/region", ""))


class InstanceRegion:
    """Asks instance metadata (IMDSv2) once, under the variables that AWS's own tools obey."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._disabled = metadata_is_off(environ)
        self._endpoint = environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", _DEFAULT_ENDPOINT)
        self._lock = threading.Lock()
        self._region = ""
        self._next_try = 0.0

    def __call__(self) -> str:
        """The region, or empty if there is no answer."""
        with self._lock:
            if not self._disabled and not self._region and time.monotonic() >= self._next_try:
                try:
                    self._region = self._ask()
                except (OSError, ValueError, http.client.HTTPException):
                    self._next_try = time.monotonic() + _RETRY_AFTER
            return self._region

    def _ask(self) -> str:
        token = self._send("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        answer = self._send(
            "GET", "meta-data/placement/region", {"X-aws-ec2-metadata-token": token}
        )
        return values.region(answer)

    def _send(self, method: str, path: str, headers: dict[str, str]) -> str:
        host = urlsplit(self._endpoint).netloc
        with closing(http.client.HTTPConnection(host, timeout=_TIMEOUT)) as connection:
            connection.request(method, f"/latest/{path}", headers=headers)
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}")
            return response.read(4096).decode().strip()
