"""Tells a daemon to take its credentials from one provider, and from no other.

Left to itself, mount-s3 tries each provider in turn and ends at the node's role. So keys and roles
are put in a profile, and `--profile` limits mount-s3 to that. EKS Pod Identity fits no profile,
but mount-s3 never asks instance metadata once it has that endpoint.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from agent.s3.credentials.sources import PROFILE
from agent.s3.credentials.types import (
    CONFIG_FILE,
    KEYS_FILE,
    POD_IDENTITY_TOKEN_FILE,
    STS_TOKEN_FILE,
)
from agent.s3.model import CREDENTIALS_DIR, VolumeError
from agent.s3.volume.types import Option

STS_ENDPOINT = "AWS_ENDPOINT_URL_STS"
CONTAINER_URI = "AWS_CONTAINER_CREDENTIALS_FULL_URI"
CONTAINER_TOKEN = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"

_HOST = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_URL = re.compile(rf"https?://(?:{_HOST}|\[[0-9A-Fa-f:]+\])(?::[0-9]{{1,5}})?(?:/[!-~]*)?")
_HOST_WITH_TLS = re.compile(rf"https://({_HOST})(?::443)?/?")
_ARN = re.compile(r"arn:[!-~]{1,2044}")

_Settings = Mapping[str, str]


@dataclass(frozen=True)
class Provider:
    description: str
    """Where the credentials come from, in words for an error message."""
    as_source: _Settings
    """How the profile of a role says that it is assumed from this provider."""
    variables: _Settings = field(default_factory=dict)
    roles: Mapping[str, _Settings] = field(default_factory=dict)
    """A profile for each role to get from STS, in order. The daemon signs as the last."""

    @property
    def environment(self) -> dict[str, str]:
        if not self.roles:
            return dict(self.variables)
        return {**self.variables, **_profile_variables(list(self.roles)[-1], self._file_name)}

    def profiles(self, region: str) -> dict[str, str]:
        """The file that `environment` names, if any. AWS_REGION wins over `region`."""
        lines = []
        for name, settings in self.roles.items():
            lines.append(f"[profile {name}]\n")
            lines += [f"{key} = {text}\n" for key, text in {**settings, "region": region}.items()]
        return {self._file_name: "".join(lines)} if lines else {}

    @property
    def _file_name(self) -> str:
        """The profile file's name.

        It follows the roles, so that a daemon and its replacement can share one folder.
        """
        return f"{CONFIG_FILE}-{hashlib.sha256(repr(self.roles).encode()).hexdigest()[:32]}"

    def assuming(self, role: str, external_id: str) -> "Provider":
        settings = {"role_arn": role, "role_session_name": "csi-node-agent", **self.as_source}
        if external_id:
            settings["external_id"] = external_id
        return replace(
            self,
            description=f"role {role}, assumed at STS from {self.description}",
            as_source={"source_profile": "volume"},
            roles={**self.roles, "volume": settings},
        )


def _profile_variables(profile: str, config_file: str) -> dict[str, str]:
    return {
        "AWS_PROFILE": profile,
        "AWS_CONFIG_FILE": f"{CREDENTIALS_DIR}/{config_file}",
        "AWS_SHARED_CREDENTIALS_FILE": f"{CREDENTIALS_DIR}/{KEYS_FILE}",
    }


NO_SIGNING = Provider("no credentials", {})
INSTANCE_PROFILE = Provider(
    "the node's instance profile", {"credential_source": "Ec2InstanceMetadata"}
)


def static_keys(whose: str) -> Provider:
    variables = _profile_variables(PROFILE, CONFIG_FILE)
    return Provider(f"the keys of {whose}", {"source_profile": PROFILE}, variables)


def web_identity(role: str, whose: str) -> Provider:
    settings = {"role_arn": role, "web_identity_token_file": f"{CREDENTIALS_DIR}/{STS_TOKEN_FILE}"}
    return Provider(
        f"role {role}, assumed at STS with the token of {whose}",
        {"source_profile": "irsa"},
        roles={"irsa": settings},
    )


def pod_identity(url: str, setting: str, whose: str) -> Provider:
    """The provider for EKS Pod Identity.

    Raises VolumeError for a URL that mount-s3 could not parse, and would therefore pass over.
    """
    if not _URL.fullmatch(url):
        raise VolumeError(f"{setting} must be a URL like http://169.254.170.23/v1/credentials")
    return Provider(
        f"the EKS Pod Identity association of {whose}",
        {"credential_source": "EcsContainer"},
        {CONTAINER_URI: url, CONTAINER_TOKEN: f"{CREDENTIALS_DIR}/{POD_IDENTITY_TOKEN_FILE}"},
    )


def checked_role(role: str, setting: str) -> str:
    """Returns the ARN if it is one word, which cannot add a setting to a profile."""
    if not _ARN.fullmatch(role):
        raise VolumeError(
            f"{setting} is not an ARN; write it like arn:aws:iam::111122223333:role/NAME"
        )
    return role


def sts_url(typed: str) -> str:
    """The agent's AWS_ENDPOINT_URL_STS as a URL. A bare host name means TLS."""
    url = typed if "://" in typed else f"https://{typed}"
    if not _URL.fullmatch(url):
        raise VolumeError(f"the agent's {STS_ENDPOINT} must be like https://sts.example.com")
    return url


def for_mount_s3(identity_environment: _Settings) -> tuple[list[Option], dict[str, str]]:
    """The options and the environment that give mount-s3 this identity. Raises VolumeError."""
    environment = dict(identity_environment)
    if url := environment.get(STS_ENDPOINT):
        if not (match := _HOST_WITH_TLS.fullmatch(url)):
            raise VolumeError(
                f"the agent's {STS_ENDPOINT} is {url}, but mount-s3 reaches STS only with TLS, on "
                "port 443 and with no path; serve it there, and write https://HOST"
            )
        environment[STS_ENDPOINT] = match[1]  # mount-s3 takes the whole value for a host name.
    profile = environment.get("AWS_PROFILE")
    return [("profile", profile)] if profile else [], environment
