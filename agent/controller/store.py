"""Reaches a volume's store as its daemons do. Nothing else imports the S3 library."""

import os
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import AssumeRoleWithWebIdentityProvider, create_credential_resolver
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

from agent import __version__
from agent.base.buckets import fits_host_name
from agent.controller.folder import ClaimStoreError, Folder
from agent.s3.credentials import providers, sources
from agent.s3.credentials.redaction import redact
from agent.s3.credentials.region import metadata_is_off
from agent.s3.volume import Authentication, Volume
from agent.s3.volume.proxies import proxy_for

_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_USUAL_REGION = "us-east-1"
_GUESSED_REGION = (
    f". No region is set, so {_USUAL_REGION} was assumed; give the class the mount option region, "
    "or the controller AWS_REGION"
)
# Object Lock refuses a write with no checksum, and this is the one that every store takes.
_MD5_OF_NOTHING = "1B2M2Y8AsgTpgAmY7PhCfg=="


def role_source(environ: Mapping[str, str]) -> str:
    """The library's name for the one source of the controller's role, or nothing.

    As on a node, it is the first that is set up. The library's own chain would pass over one
    that is half set up, and end at the node's role.
    """
    if environ.get("AWS_ROLE_ARN", "").strip():
        return "assume-role-with-web-identity"
    if environ.get(providers.CONTAINER_URI, "").strip():
        return "container-role"
    return "" if metadata_is_off(environ) else "iam-role"


def _own_session(proxy: Mapping[str, str], trust: str) -> boto3.Session:
    """A session with the controller's role, which it asks STS for by that proxy and trust."""
    core = botocore.session.Session()
    region = os.environ.get("AWS_REGION") or core.get_config_variable("region") or _USUAL_REGION

    def sts_client(service: str, config: Config) -> Any:
        endpoint = _sts_endpoint()
        route: dict[str, Any] = {
            "proxies": _proxies(service, endpoint, region, proxy),
            "ignore_configured_endpoint_urls": True,
        }
        return core.create_client(
            service,
            region,
            endpoint_url=endpoint or None,
            verify=trust or None,
            config=config.merge(Config(**route)),
        )

    chain, source = create_credential_resolver(core, region_name=region), role_source(os.environ)
    by_token = AssumeRoleWithWebIdentityProvider(dict, sts_client, "default")
    chain.providers = [p for p in (by_token, *chain.providers) if source == p.METHOD][:1]
    core.register_component("credential_provider", chain)
    return boto3.Session(botocore_session=core)


def _sts_endpoint() -> str:
    typed = os.environ.get(providers.STS_ENDPOINT, "").strip()
    return providers.sts_url(typed) if typed else ""


def _proxies(service: str, endpoint: str, region: str, given: Mapping[str, str]) -> dict[str, str]:
    proxy = proxy_for(endpoint or f"https://{service}.{region}.amazonaws.com", given)
    return {"https": proxy} if proxy else {}


def _own_keys() -> sources.Keys | None:
    given = [os.environ.get(name, "").strip() for name in _KEY_VARIABLES]
    return sources.checked_keys("the driver's Secret", *given) if any(given) else None


class Stores:
    def __init__(self, ca_bundle: Path | None, proxy: Mapping[str, str]) -> None:
        """`proxy` is the cluster's HTTPS_PROXY and NO_PROXY."""
        self._trusted = ca_bundle.read_text() if ca_bundle else ""
        self._for_life = ExitStack()
        trust = self._for_life.enter_context(self._trust(""))
        # One session, since each loads the S3 model anew. It is not safe for threads.
        self._session = _own_session(proxy, trust)
        self._lock = threading.Lock()

    @contextmanager
    def open(self, volume: Volume, secret: Mapping[str, str]) -> Iterator[Folder]:
        """The volume's folder, with the Secret's keys or else the controller's own identity.

        Whatever the library raises within the block comes out as ClaimStoreError, without secrets.
        """
        keys = None
        if volume.authentication is Authentication.SECRET:
            keys = sources.secret_keys(secret)
        elif volume.authentication is Authentication.DRIVER:
            keys = _own_keys()
        hidden = keys.secrets if keys else ()
        try:
            with self._trust(sources.certificates(secret)) as trust:
                if volume.role_arn:
                    keys = self._assume_role(volume, keys, trust)
                    hidden += keys.secrets
                endpoint, region = volume.value("endpoint-url"), volume.value("region")
                with closing(self._client("s3", endpoint, region, volume, keys, trust)) as client:
                    yield Folder(_BotoBucket(client, volume), volume.value("prefix"))
        except (BotoCoreError, ClientError) as error:
            is_placed = volume.has("endpoint-url") or volume.has("region") or self._own_region()
            raise _store_error(error, hidden, "" if is_placed else _GUESSED_REGION) from None

    def _own_region(self) -> str:
        return os.environ.get("AWS_REGION") or self._session.region_name

    def _assume_role(self, volume: Volume, keys: sources.Keys | None, trust: str) -> sources.Keys:
        """Assume the volume's role, and return its keys.

        They last an hour. A deletion that outlasts them fails, and the next carries on.
        """
        endpoint, region = _sts_endpoint(), volume.sts_region or volume.value("region")
        wanted = _present(RoleArn=volume.role_arn, ExternalId=volume.external_id)
        with closing(self._client("sts", endpoint, region, volume, keys, trust)) as client:
            given = client.assume_role(**wanted, RoleSessionName="csi-node-agent")["Credentials"]
        return sources.Keys(given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"])

    def _client(
        self,
        service: Any,
        endpoint: str,
        region: str,
        volume: Volume,
        keys: sources.Keys | None,
        trust: str,
    ) -> Any:
        region = region or self._own_region() or _USUAL_REGION
        in_host = fits_host_name(volume.bucket) and not volume.has("force-path-style")
        settings: dict[str, Any] = {
            "s3": {"addressing_style": "virtual" if in_host else "path"},
            "use_dualstack_endpoint": volume.has("dual-stack") and not endpoint,
            "proxies": _proxies(service, endpoint, region, dict(volume.environment)),
            # The volume alone says where the store is: its defaults have been applied.
            "ignore_configured_endpoint_urls": True,
            # Many other stores refuse the checksums that the library would add unasked.
            "request_checksum_calculation": "when_required",
            "connect_timeout": 3,
            "read_timeout": 60,
            "retries": {"mode": "standard", "total_max_attempts": 3},
            "user_agent_extra": f"csi-node-agent/{__version__}",
        }
        if volume.authentication is Authentication.ANONYMOUS:
            settings["signature_version"] = UNSIGNED
        with self._lock:
            return self._session.client(
                service,
                endpoint_url=endpoint or None,
                region_name=region,
                aws_access_key_id=keys.key_id if keys else None,
                aws_secret_access_key=keys.access_key if keys else None,
                aws_session_token=keys.session_token or None if keys else None,
                verify=trust or None,
                config=Config(**settings),
            )

    @contextmanager
    def _trust(self, own: str) -> Iterator[str]:
        """The path of the certificates to trust, or nothing for the usual ones."""
        if not own and not self._trusted:
            yield ""
            return
        usual = ssl.get_default_verify_paths().cafile
        # As for a daemon, a Secret's certificates replace all others.
        text = own or f"{Path(usual).read_text() if usual else ''}\n{self._trusted}"
        with open(os.memfd_create("ca.crt"), "w") as file:  # The root file system is read-only.
            file.write(text)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"


class _BotoBucket:
    """The requests that a Folder makes."""

    def __init__(self, client: Any, volume: Volume) -> None:
        self._client = client
        self._always = _present(
            Bucket=volume.bucket,
            ExpectedBucketOwner=volume.value("expected-bucket-owner"),
            RequestPayer="requester" if volume.has("requester-pays") else "",
        )
        self._encryption = _present(
            ServerSideEncryption=volume.value("sse"), SSEKMSKeyId=volume.value("sse-kms-key-id")
        )
        self._in_batches = True

    def pages(self, prefix: str, size: int) -> Iterator[list[str]]:
        listing = self._client.get_paginator("list_objects_v2")
        for page in listing.paginate(**self._always, Prefix=prefix, MaxKeys=size):
            yield [item["Key"] for item in page.get("Contents", ())]

    def metadata(self, key: str, *, if_allowed: bool = False) -> Mapping[str, str]:
        try:
            found = self._client.head_object(**self._always, Key=key)["Metadata"]
        except ClientError as error:
            if _status(error) == 404 or (if_allowed and _status(error) == 403):
                return {}
            raise
        return {name.lower(): value for name, value in found.items()}

    def put_empty(self, key: str, metadata: Mapping[str, str]) -> None:
        self._client.put_object(
            **self._always,
            **self._encryption,
            Key=key,
            Metadata=metadata,
            ContentMD5=_MD5_OF_NOTHING,
        )

    def delete(self, keys: list[str]) -> dict[str, str]:
        # A batch is XML, which cannot hold every key, and some stores take no batches.
        batch = [key for key in keys if key.isprintable()] if self._in_batches else []
        failures = {}
        try:
            if batch:
                wanted = {"Objects": [{"Key": key} for key in batch], "Quiet": True}
                answer = self._client.delete_objects(**self._always, Delete=wanted)
                failures = {item["Key"]: item["Code"] for item in answer.get("Errors", ())}
        except ClientError as error:
            if _status(error) not in (400, 405, 501):
                raise
            self._in_batches, batch = False, []
        for key in sorted(set(keys).difference(batch)):
            if reason := self._delete_one(key):
                failures[key] = reason
        return {key: code for key, code in failures.items() if code != "NoSuchKey"}

    def _delete_one(self, key: str) -> str:
        if ".." in key.split("/"):  # In a URL, a proxy could resolve it to another folder.
            return "its name holds '..'"
        try:
            self._client.delete_object(**self._always, Key=key)
        except ClientError as error:
            return error.response["Error"].get("Code", "refused")
        return ""


def _present(**arguments: str) -> dict[str, str]:
    return {name: value for name, value in arguments.items() if value}


def _status(error: ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _store_error(
    error: BotoCoreError | ClientError, secrets: tuple[str, ...], advice: str
) -> ClaimStoreError:
    if isinstance(error, NoCredentialsError):
        return ClaimStoreError(
            "the controller has no identity; give it the driver's keys or a role, or name a "
            "Secret in the parameter csi.storage.k8s.io/provisioner-secret-name",
            denied=True,
        )
    text = redact(str(error), secrets) + advice
    if not isinstance(error, ClientError):
        return ClaimStoreError(text)
    no_bucket = error.response.get("Error", {}).get("Code") == "NoSuchBucket"
    return ClaimStoreError(text, denied=_status(error) in (401, 403), no_bucket=no_bucket)
