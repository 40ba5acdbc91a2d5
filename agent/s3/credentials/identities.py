"""Works out which identity a publish gets. There is no falling back from one to another."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from agent.s3.credentials import sources
from agent.s3.credentials.region import InstanceRegion
from agent.s3.credentials.types import (
    CA_FILE,
    CONFIG_FILE,
    KEYS_FILE,
    POD_IDENTITY_TOKEN_FILE,
    STS_TOKEN_FILE,
    Credentials,
    Identity,
)
from agent.s3.model import CREDENTIALS_DIR, IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume

_POD_IDENTITY_URI = "EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI"
_NO_METADATA = "AWS_EC2_METADATA_DISABLED"
_INHERITED = (
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_STS_REGIONAL_ENDPOINTS",
    "AWS_ENDPOINT_URL_STS",
    _NO_METADATA,
)
# For each token: the variable that says where to exchange it, and the one that names its file.
_TOKEN_VARIABLES = {
    STS_TOKEN_FILE: ("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    POD_IDENTITY_TOKEN_FILE: (
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    ),
}
_PROFILE_ENVIRONMENT = {
    "AWS_PROFILE": sources.PROFILE,
    "AWS_CONFIG_FILE": f"{CREDENTIALS_DIR}/{CONFIG_FILE}",
    "AWS_SHARED_CREDENTIALS_FILE": f"{CREDENTIALS_DIR}/{KEYS_FILE}",
}


class Identities:
    def __init__(
        self, environ: Mapping[str, str], role_of: Callable[[str, str], str | None]
    ) -> None:
        self._environ = {name: value for name, value in environ.items() if value.strip()}
        self._role_of = role_of
        self._instance_region = InstanceRegion(self._environ)

    def resolve(self, request: VolumeRequest, volume: Volume) -> Identity:
        """For a new target. Raises VolumeError or IdentityUnavailable."""
        credentials = self.renew(request, volume.authentication)
        files = credentials.files
        own = dict(_PROFILE_ENVIRONMENT) if KEYS_FILE in files else {}
        if CA_FILE in files:
            own["AWS_CA_BUNDLE"] = f"{CREDENTIALS_DIR}/{CA_FILE}"
        if volume.authentication is Authentication.DRIVER:
            for file, (where, _) in _TOKEN_VARIABLES.items():
                if file in files:
                    own |= _exchange(file, self._environ[where])
        else:
            own[_NO_METADATA] = "true"  # Or a failed exchange would end at the node's role.
        if volume.authentication is Authentication.POD:
            own |= self._pod_environment(request, volume, files)

        # kubelet does not say which Secret it read, so Secrets are told apart by their content.
        # The driver's keys count too: a running daemon may never read new ones.
        parts = [credentials.owner, own, files.get(KEYS_FILE), files.get(CA_FILE)]
        inherited = {name: self._environ[name] for name in _INHERITED if name in self._environ}
        return Identity(
            **vars(credentials),
            key=hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
            environment=inherited | own,
        )

    def renew(self, request: VolumeRequest, authentication: Authentication) -> Credentials:
        """For a republish: today's keys and tokens, with no request to any server."""
        ca = sources.certificates(request.secrets)
        trust = {CA_FILE: ca} if ca else {}
        match authentication:
            case Authentication.DRIVER:
                driver = self.driver()
                return Credentials(driver.owner, {**driver.files, **trust}, driver.secrets, 0)
            case Authentication.SECRET:
                keys = sources.secret_keys(request.secrets)
                return Credentials(Authentication.SECRET, keys.files | trust, keys.secrets, 0)
            case Authentication.POD:
                owner = "/".join((Authentication.POD, *sources.service_account(request)))
                tokens, expires = sources.pod_tokens(request)
                return Credentials(owner, tokens | trust, tuple(tokens.values()), expires)
            case Authentication.ANONYMOUS:
                return Credentials(Authentication.ANONYMOUS, trust, (), 0)

    def driver(self) -> Credentials:
        """Every source that the agent has. With none, the daemon asks for the instance profile."""
        files: dict[str, str] = {}
        secrets: list[str] = []
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
        given = [self._environ.get(name, "") for name in names]
        if any(given):
            keys = sources.checked_keys("the driver's Secret", *given)
            files |= keys.files
            secrets += keys.secrets
        for file, (where, path) in _TOKEN_VARIABLES.items():
            if where in self._environ and path in self._environ:
                files[file] = _read_token(path, Path(self._environ[path]))
                secrets.append(files[file])
        return Credentials(Authentication.DRIVER, files, tuple(secrets), 0)

    def _pod_environment(
        self, request: VolumeRequest, volume: Volume, files: Mapping[str, str]
    ) -> dict[str, str]:
        namespace, account = sources.service_account(request)
        role = self._role_of(namespace, account)
        file = STS_TOKEN_FILE if role else POD_IDENTITY_TOKEN_FILE
        if file not in files:
            raise sources.missing_token(sources.AUDIENCES[file])
        if role:
            region = self._sts_region(volume)
            return _exchange(file, role) | {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        if _POD_IDENTITY_URI not in self._environ:
            raise VolumeError(
                f"service account {namespace}/{account} has no eks.amazonaws.com/role-arn "
                f"annotation, and the agent has no {_POD_IDENTITY_URI} for EKS Pod Identity; "
                "add the annotation, or set the chart's s3.podIdentityEndpoint"
            )
        return _exchange(file, self._environ[_POD_IDENTITY_URI])

    def _sts_region(self, volume: Volume) -> str:
        region = (
            volume.sts_region
            or volume.value("region")
            or self._environ.get("AWS_REGION")
            or self._environ.get("AWS_DEFAULT_REGION")
            or self._instance_region()
        )
        if not region:
            raise VolumeError(
                "the pod's role needs a region for STS, and none is known; set the attribute "
                "stsRegion, the mount option region, or AWS_REGION for the agent"
            )
        return region


def _exchange(file: str, where: str) -> dict[str, str]:
    where_variable, file_variable = _TOKEN_VARIABLES[file]
    return {where_variable: where, file_variable: f"{CREDENTIALS_DIR}/{file}"}


def _read_token(variable: str, path: Path) -> str:
    try:
        token = path.read_bytes().decode(errors="replace").strip()
    except OSError as error:
        raise IdentityUnavailable(
            f"cannot read the driver's token at {path} ({variable}): {error.strerror}"
        ) from None
    if not token:
        raise IdentityUnavailable(f"the driver's token at {path} ({variable}) is empty")
    return token
