"""The keys that requests are signed with, from the one provider that the environment names."""

import asyncio
import os
import time
from contextlib import suppress

from awscrt.auth import AwsCredentials, AwsCredentialsProvider
from awscrt.exceptions import AwsCrtError
from awscrt.io import ClientBootstrap

from agent.helpers.stagedfs.store.bucket import StoreError, Trouble
from agent.helpers.stagedfs.waiting import SharedTasks

_RENEW_EVERY = 600.0
_RENEW_BEFORE = 300.0
_RETRY_AFTER = 5.0
_PATIENCE = 20.0
_NO_KEY = "(no key)"


class SigningKeys:
    """A role's keys are used until they expire, so they outlast the token of a pod that ends."""

    def __init__(self, bootstrap: ClientBootstrap) -> None:
        self._bootstrap = bootstrap
        self._file = os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "")
        self._file_version: object = None
        self._keys: AwsCredentials | None = None
        self._renew_at = self._expires = 0.0
        self._renewal = SharedTasks()

    async def current(self) -> AwsCredentials:
        """The same object for as long as the keys stay. A changed Secret counts at once."""
        if self._version_of_file() != self._file_version or time.time() >= self._expires:
            await self._renewal.join(None, self._renew)
        elif time.time() >= self._renew_at:
            self._renewal.join(None, self._renew)
        return self._keys

    def doubt(self) -> None:
        """The store has not taken the keys, so ask for new ones soon."""
        self._renew_at = min(self._renew_at, time.time() + _RETRY_AFTER)

    def _version_of_file(self) -> object:
        with suppress(FileNotFoundError):
            about = os.stat(self._file)
            return about.st_ino, about.st_mtime_ns
        return None

    async def _renew(self) -> None:
        version, self._renew_at = self._version_of_file(), time.time() + _RETRY_AFTER
        try:
            asking = asyncio.wrap_future(self._provider().get_credentials())
            keys = await asyncio.wait_for(asyncio.shield(asking), _PATIENCE)
        except TimeoutError:
            raise StoreError(Trouble.PASSING, "No signing credentials: no answer in time") from None
        except (AwsCrtError, RuntimeError) as error:
            reason = f"No signing credentials: {getattr(error, 'name', error)}"
            raise StoreError(Trouble.PASSING, reason) from None
        if keys.access_key_id == _NO_KEY:
            raise StoreError(Trouble.PASSING, "No signing credentials: their source gave none")
        self._keys, self._file_version = keys, version
        self._expires = keys.expiration.timestamp() if keys.expiration else float("inf")
        self._renew_at = min(time.time() + _RENEW_EVERY, self._expires - _RENEW_BEFORE)
        self._renew_at = max(self._renew_at, time.time() + _RETRY_AFTER)

    def _provider(self) -> AwsCredentialsProvider:
        """When STS cannot be reached, awscrt's provider fails with no error code, on which awscrt
        aborts the process. So the chain ends with a provider that cannot fail.
        """
        last = AwsCredentialsProvider.new_static(_NO_KEY, _NO_KEY)
        return AwsCredentialsProvider.new_chain([self._source(), last])

    def _source(self) -> AwsCredentialsProvider:
        """As for mount-s3, keys and roles are a profile, from which there is no falling back.

        With no profile, the chain has only EKS Pod Identity's endpoint or, without that, the
        instance's profile.
        """
        if profile := os.environ.get("AWS_PROFILE"):
            config = os.environ["AWS_CONFIG_FILE"]
            return AwsCredentialsProvider.new_profile(self._bootstrap, profile, config, self._file)
        return AwsCredentialsProvider.new_default_chain(self._bootstrap)
