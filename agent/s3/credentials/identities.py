"""Works out which identity a publish gets. There is no falling back from one to another."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agent.s3.credentials import providers, sources
from agent.s3.credentials.providers import CONTAINER_TOKEN, CONTAINER_URI, STS_ENDPOINT, Provider
from agent.s3.credentials.region import (
    NO_METADATA,
    InstanceRegion,
    is_ec2,
    labelled_region,
    metadata_is_off,
)
from agent.s3.credentials.types import (
    CA_FILE,
    KEYS_FILE,
    POD_IDENTITY_TOKEN_FILE,
    STS_TOKEN_FILE,
    Credentials,
    Identity,
)
from agent.s3.model import CREDENTIALS_DIR, IdentityUnavailable, VolumeError, VolumeRequest
from agent.s3.volume import Authentication, Volume, values

_POD_IDENTITY_URI = "EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI"
_ROLE = "AWS_ROLE_ARN"
_INHERITED = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_STS_REGIONAL_ENDPOINTS", NO_METADATA)
# For each token: the variable that says where to exchange it, and the one that names its file.
_TOKEN_VARIABLES = {
    STS_TOKEN_FILE: (_ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE"),
    POD_IDENTITY_TOKEN_FILE: (CONTAINER_URI, CONTAINER_TOKEN),
}


class Identities:
    """Gives each publish its identity.

    `node` returns this Node as last seen, from memory, or None.
    """

    def __init__(
        self,
        environ: Mapping[str, str],
        role_of: Callable[[str, str], str | None],
        node: Callable[[], Mapping[str, Any] | None],
    ) -> None:
        self._environ = {name: value.strip() for name, value in environ.items() if value.strip()}
        self._role_of = role_of
        self._node = node
        self._instance_region = InstanceRegion(self._environ)

    def resolve(self, request: VolumeRequest, volume: Volume) -> Identity:
        """The identity for a new target or daemon. Raises VolumeError or IdentityUnavailable.

        It asks a server only for a pod's identity.
        """
        credentials = self.renew(request, volume.authentication)
        files = credentials.files
        provider = self._provider(request, volume, files)
        own = provider.environment
        if provider.roles:
            own |= self._sts_environment(volume)
        if CA_FILE in files:
            own["AWS_CA_BUNDLE"] = f"{CREDENTIALS_DIR}/{CA_FILE}"
        if volume.authentication is not Authentication.DRIVER:
            own[NO_METADATA] = "true"

        # kubelet does not say which Secret it read, so Secrets are told apart by their content.
        # The driver's keys count too: a running daemon may never read new ones.
        parts = [credentials.owner, own, files.get(KEYS_FILE), files.get(CA_FILE)]
        key = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
        # What is known of the Node stays out of the key: it is missing just after a start.
        if self._learns_from_metadata(volume):
            own.pop(NO_METADATA, None)
        inherited = {name: self._environ[name] for name in _INHERITED if name in self._environ}
        region = labelled_region(self._node()) or volume.value("region") or "us-east-1"
        return Identity(
            **vars(credentials),
            key=key,
            environment=inherited | own,
            profiles=provider.profiles(region),
            provider=provider.description,
            sts_beside_proxy=bool(provider.roles and dict(volume.environment).get("HTTPS_PROXY")),
        )

    def renew(self, request: VolumeRequest, authentication: Authentication) -> Credentials:
        """Today's keys and tokens for a republish, with no request to any server."""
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
        """The driver's credentials, from every source: a running daemon may use any of them."""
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

    def _provider(
        self, request: VolumeRequest, volume: Volume, files: Mapping[str, str]
    ) -> Provider:
        match volume.authentication:
            case Authentication.ANONYMOUS:
                return providers.NO_SIGNING
            case Authentication.SECRET:
                base = providers.static_keys("the volume's Secret")
            case Authentication.POD:
                base = self._pod_provider(request, files)
            case Authentication.DRIVER:
                base = self._driver_provider(files)
        if not volume.role_arn:
            return base
        # mount-s3 would ask instance metadata anyway: a profile's source ignores the variable.
        if base is providers.INSTANCE_PROFILE and metadata_is_off(self._environ):
            raise VolumeError(
                "attribute roleArn needs an identity to assume the role from, but the driver has "
                f"no keys or role, and {NO_METADATA} turns its instance profile off"
            )
        return base.assuming(volume.role_arn, volume.external_id)

    def _driver_provider(self, files: Mapping[str, str]) -> Provider:
        """The driver's first provider that is set up, whether or not it works."""
        if KEYS_FILE in files:
            return providers.static_keys("the driver")
        for file, (where, path) in _TOKEN_VARIABLES.items():
            if where not in self._environ:
                continue
            value, setting = self._environ[where], f"the agent's {where}"
            if file not in files:
                raise VolumeError(f"the agent has {where} but no {path}; set both or neither")
            if where == _ROLE:
                return providers.web_identity(providers.checked_role(value, setting), "the driver")
            return providers.pod_identity(value, setting, "the driver")
        return providers.INSTANCE_PROFILE

    def _pod_provider(self, request: VolumeRequest, files: Mapping[str, str]) -> Provider:
        namespace, account = sources.service_account(request)
        whose = f"service account {namespace}/{account}"
        role = self._role_of(namespace, account)
        file = STS_TOKEN_FILE if role else POD_IDENTITY_TOKEN_FILE
        if file not in files:
            raise sources.missing_token(sources.AUDIENCES[file])
        if role:
            return providers.web_identity(role, whose)
        if _POD_IDENTITY_URI not in self._environ:
            raise VolumeError(
                f"{whose} has no eks.amazonaws.com/role-arn annotation, and the agent has no "
                f"{_POD_IDENTITY_URI} for EKS Pod Identity; add the annotation, or set the "
                "chart's s3.podIdentityEndpoint"
            )
        url = self._environ[_POD_IDENTITY_URI]
        return providers.pod_identity(url, "the chart's s3.podIdentityEndpoint", whose)

    def _sts_environment(self, volume: Volume) -> dict[str, str]:
        environment = {}
        if STS_ENDPOINT in self._environ:
            environment[STS_ENDPOINT] = providers.sts_url(self._environ[STS_ENDPOINT])
        if volume.authentication is Authentication.POD:
            region = self._pod_sts_region(volume)
        else:
            region = volume.sts_region if volume.role_arn else ""
        if region:
            environment |= {"AWS_REGION": region, "AWS_DEFAULT_REGION": region}
        return environment

    def _pod_sts_region(self, volume: Volume) -> str:
        region = (
            volume.sts_region
            or volume.value("region")
            or self._environ.get("AWS_REGION")
            or self._environ.get("AWS_DEFAULT_REGION")
            or labelled_region(self._node())
            or self._instance_region()
        )
        if not region:
            raise VolumeError(
                "the pod's role needs a region for STS, and none is known; set the attribute "
                "stsRegion, the mount option region, or AWS_REGION for the agent"
            )
        return region

    def _learns_from_metadata(self, volume: Volume) -> bool:
        """Whether the daemon may ask for the node's region and bandwidth.

        The daemon's provider still keeps it from the node's role. Passing the region would not do,
        as mount-s3 follows a bucket to another region only if it found the first one itself. Off
        EC2, asking only delays the start, and another vendor's store has regions of its own.
        """
        store = volume.value("endpoint-url")
        return is_ec2(self._node()) and (not store or values.is_aws(store))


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
