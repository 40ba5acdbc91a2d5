"""Reads keys, certificates and tokens out of what kubelet sends. Errors never show a value."""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from agent.s3.credentials.types import (
    CONFIG_FILE,
    KEYS_FILE,
    POD_IDENTITY_TOKEN_FILE,
    STS_TOKEN_FILE,
)
from agent.s3.model import VolumeError, VolumeRequest
from agent.s3.volume.parse import CA_KEY, KUBELET_PREFIX
from agent.s3.volume.values import shown

PROFILE = "default"
AUDIENCES = {STS_TOKEN_FILE: "sts.amazonaws.com", POD_IDENTITY_TOKEN_FILE: "pods.eks.amazonaws.com"}

_TOKENS = f"{KUBELET_PREFIX}serviceAccount.tokens"
_LONGEST_VALUE = 16384
_LONGEST_CA = 512 * 1024
# One word, so that a value cannot add a setting such as credential_process to the profile.
_ONE_WORD = re.compile(rf"[!-~]{{1,{_LONGEST_VALUE}}}")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
# Names in lower case without '-' and '_'. `accesskey` is the secret half, except beside another.
_ID_NAMES = ("keyid", "awsaccesskeyid", "accesskeyid")
_SECRET_NAMES = ("awssecretaccesskey", "secretaccesskey", "secretkey")
_SESSION_NAMES = ("sessiontoken", "awssessiontoken")


@dataclass(frozen=True, repr=False)
class Keys:
    key_id: str
    access_key: str
    session_token: str

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.key_id, self.access_key, self.session_token)))

    @property
    def files(self) -> dict[str, str]:
        lines = [
            f"[{PROFILE}]",
            f"aws_access_key_id = {self.key_id}",
            f"aws_secret_access_key = {self.access_key}",
        ]
        if self.session_token:
            lines.append(f"aws_session_token = {self.session_token}")
        # After a space, # and ; would start a comment. The other spaces must stay, because this
        # text is part of the key by which running daemons are found.
        text = re.sub("= (?=[#;])", "=", "\n".join(lines))
        return {KEYS_FILE: text + "\n", CONFIG_FILE: f"[{PROFILE}]\n"}


def checked_keys(origin: str, key_id: str, access_key: str, session_token: str) -> Keys:
    """The keys, or VolumeError if one is missing or malformed.

    Space around a value is dropped: `echo key | base64` leaves a line break.
    """
    keys = Keys(key_id.strip(), access_key.strip(), session_token.strip())
    for name, value in vars(keys).items():
        if not value and name != "session_token":
            raise VolumeError(f"{origin} has no {name}; it needs key_id and access_key")
        if value and not _ONE_WORD.fullmatch(value):
            raise VolumeError(
                f"{name} in {origin} must be one word of at most {_LONGEST_VALUE} ASCII characters"
            )
    return keys


def secret_keys(secret: Mapping[str, str]) -> Keys:
    data = {name.lower().replace("_", "").replace("-", ""): secret[name] for name in secret}

    def first(*names: str) -> str:
        return next((data[name] for name in names if name in data), "")

    key_id, access_key = first(*_ID_NAMES), first(*_SECRET_NAMES)
    if access_key:
        key_id = key_id or first("accesskey")
    else:
        access_key = first("accesskey")
    if not key_id and not access_key:
        names = sorted(name for name in secret if not name.startswith(KUBELET_PREFIX))
        found = f"it has only {shown(', '.join(names))}" if names else "it is empty or not named"
        raise VolumeError(
            f"the Secret in nodePublishSecretRef needs key_id and access_key, but {found}; add "
            "them, or set authenticationSource to pod or driver"
        )
    return checked_keys("the volume's Secret", key_id, access_key, first(*_SESSION_NAMES))


def certificates(secret: Mapping[str, str]) -> str:
    """The certificates in a Secret's CA entry. A private key pasted with them stays behind."""
    return _certificates_in(secret[CA_KEY]) if CA_KEY in secret else ""


@functools.lru_cache(maxsize=8)  # A bundle is large, and all of a volume's pods bring the same.
def _certificates_in(text: str) -> str:
    found = _CERTIFICATE.findall(text) if len(text) <= _LONGEST_CA else []
    if not found:
        raise VolumeError(
            f"{CA_KEY} in the volume's Secret must be PEM certificates, at most 512Ki of them"
        )
    return "\n".join(found).replace("\r", "") + "\n"


def service_account(request: VolumeRequest) -> tuple[str, str]:
    namespace = request.context.get(f"{KUBELET_PREFIX}pod.namespace")
    account = request.context.get(f"{KUBELET_PREFIX}serviceAccount.name")
    if not namespace or not account:
        raise VolumeError(
            "the pod's identity needs its service account, which kubelet did not name; "
            "set podInfoOnMount: true in the CSIDriver object"
        )
    return namespace, account


def pod_tokens(request: VolumeRequest) -> tuple[dict[str, str], float]:
    """The tokens by file name, and when the first of them expires."""
    text = request.secrets.get(_TOKENS) or request.context.get(_TOKENS) or "{}"
    tokens, expiries = {}, []
    try:
        by_audience = json.loads(text)
        for file, audience in AUDIENCES.items():
            if entry := by_audience.get(audience):
                if not _ONE_WORD.fullmatch(entry["token"]):
                    raise ValueError
                tokens[file] = entry["token"]
                expiry = entry.get("expirationTimestamp")
                expiries.append(datetime.fromisoformat(expiry).timestamp() if expiry else 0.0)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise VolumeError(f"{_TOKENS} is not in the form that kubelet sends") from None
    if not tokens:
        raise missing_token(*AUDIENCES.values())
    return tokens, min(expiries)


def missing_token(*audiences: str) -> VolumeError:
    return VolumeError(
        f"the pod's identity needs a token for {' or '.join(audiences)}, which kubelet did not "
        "send; add that audience to tokenRequests in the CSIDriver object"
    )
