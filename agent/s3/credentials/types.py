"""An identity, and the part of it that rotates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from agent.s3.credentials.redaction import redact

# File names in a daemon's credentials folder. Running daemons know them, so they never change.
KEYS_FILE = "credentials"
CONFIG_FILE = "config"
STS_TOKEN_FILE = "sts-token"
POD_IDENTITY_TOKEN_FILE = "pod-identity-token"
CA_FILE = "ca.crt"


@dataclass(frozen=True)
class Credentials:
    owner: str
    """`driver`, `secret`, `anonymous` or `pod/NAMESPACE/ACCOUNT`. A daemon keeps its owner."""
    files: Mapping[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    """The values in `files` that no message may show."""
    expires: float
    """When a pod's tokens expire, in seconds since the epoch; otherwise 0."""

    def redact(self, text: str) -> str:
        return redact(text, self.secrets)


@dataclass(frozen=True)
class Identity(Credentials):
    key: str
    """Equal for identities that may share a daemon."""
    environment: Mapping[str, str]
    """Points at the files, and holds no secret."""
    profiles: Mapping[str, str]
    """More files that `environment` points at. They name roles, and do not rotate."""
    provider: str
    """Where the credentials come from, in words for an error message."""
    sts_beside_proxy: bool
    """Whether the daemon needs STS and has a proxy."""

    def explain(self, failure: str) -> str:
        """A failed start's message without secrets, and with the provider if that gave nothing.

        mount-s3 tells which provider failed, and why, only in its runtime's debug log.
        """
        if self.sts_beside_proxy and re.search("No signing credentials|--mount-timeout", failure):
            failure += ". STS needs a direct route: mount-s3 never asks it through HTTPS_PROXY"
        if "No signing credentials" in failure:
            failure += (
                f". It could not get credentials from {self.provider}. Check the trust policy or "
                "the association, and the node's way there; mount option debug-crt logs more."
            )
        return self.redact(failure)


def identity_changed(mounted_as: str, asked: str) -> str:
    """The message for a republish that asks for another identity than its mount has."""
    return (
        f"it was mounted with the identity '{mounted_as}' and now asks for '{asked}'; "
        "restart the pod to change it"
    )
