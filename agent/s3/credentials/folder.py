"""One daemon's credential files, kept current for as long as any pod uses the daemon."""

import os
from collections.abc import Mapping
from pathlib import Path

from agent.base.logs import Log
from agent.linux.files import write_atomic
from agent.s3 import stored
from agent.s3.credentials.identities import Identities
from agent.s3.credentials.redaction import redact
from agent.s3.credentials.sources import Keys
from agent.s3.credentials.types import (
    CA_FILE,
    CONFIG_FILE,
    KEYS_FILE,
    POD_IDENTITY_TOKEN_FILE,
    STS_TOKEN_FILE,
    Credentials,
    Identity,
    identity_changed,
)
from agent.s3.model import IdentityUnavailable, VolumeError
from agent.s3.volume import Authentication

log = Log(__name__)

_REMEMBERED_SECRETS = 12
_DRIVER_SOURCES = (KEYS_FILE, STS_TOKEN_FILE, POD_IDENTITY_TOKEN_FILE)
# A daemon that was started without `--profile` goes on to the node's role if it finds no keys.
_WITHDRAWN = {CONFIG_FILE: Keys("withdrawn", "withdrawn", "").files[KEYS_FILE]}


class CredentialFolder:
    """The folder that holds one daemon's keys and tokens.

    The daemon sees `visible`. Beside it, for root only, is what each target last brought. The
    caller serializes calls. A later agent carries on from the files alone.
    """

    def __init__(self, path: Path, gid: int) -> None:
        self.visible = path / "visible"
        self._gid = gid
        self._state_file = path / "state.json"
        self.visible.mkdir(parents=True, exist_ok=True)
        os.chown(self.visible, -1, gid)
        self.visible.chmod(0o750)
        self._owner = ""
        self._offers: dict[str, Credentials] = {}
        self._secrets: list[str] = []
        self._load()
        self._shown = {
            file.name: file.read_text(errors="replace")
            for file in self.visible.iterdir()
            if not file.name.startswith(".")
        }

    @property
    def authentication(self) -> Authentication | None:
        """How the daemon was mounted. None until the first `put`, or after a lost record."""
        kind = self._owner.partition("/")[0]
        return next((known for known in Authentication if known == kind), None)

    @property
    def pod_tokens(self) -> Credentials | None:
        """The tokens that the daemon has now, if its identity is a pod's."""
        return self._chosen() if self.authentication is Authentication.POD else None

    @property
    def is_changing(self) -> bool:
        """Whether some pods have brought a Secret's new keys, and others have yet to."""
        return bool(self._offers) and self._chosen() is None

    def put(self, target_id: str, identity: Credentials) -> None:
        """Take what a publish or republish brought."""
        if self._owner not in ("", identity.owner):
            raise IdentityUnavailable(identity_changed(self._owner, identity.owner))
        offer = Credentials(identity.owner, identity.files, identity.secrets, identity.expires)
        if self._offers.get(target_id) != offer:
            self._refuse_other_keys(target_id, offer)
            self._save(offer.owner, self._offers | {target_id: offer}, offer.secrets)
        if isinstance(identity, Identity):
            self._write(identity.profiles)
        if offer.owner == Authentication.DRIVER:
            self._show_driver(offer)
        else:
            self._show(self._chosen())
        self._withdraw_ca()

    def drop(self, target_id: str) -> None:
        """Forget what a target brought.

        A token dies with its pod, so a remaining pod's takes over.
        """
        if target_id in self._offers:
            rest = {name: offer for name, offer in self._offers.items() if name != target_id}
            self._save(self._owner, rest, ())
        if self._owner != Authentication.DRIVER:
            self._show(self._chosen())
        self._withdraw_ca()

    def refresh_driver(self, identities: Identities) -> None:
        """Write the driver's current credentials, if the daemon has the driver's identity.

        The daemon outlives the agent's pod, to which the driver's tokens were issued.
        """
        if self._owner != Authentication.DRIVER:
            return
        try:
            current = identities.driver()
        except (IdentityUnavailable, VolumeError) as error:
            log.warning("a daemon keeps the driver's earlier credentials", reason=error)
            return
        if not set(current.secrets) <= set(self._secrets):
            self._save(self._owner, self._offers, current.secrets)
        self._show_driver(current)

    def redact(self, text: str) -> str:
        """The text without secrets.

        That covers the last few replaced values too, which the daemon may still hold.
        """
        offered = (secret for offer in self._offers.values() for secret in offer.secrets)
        return redact(text, {*self._secrets, *offered})

    def _refuse_other_keys(self, target_id: str, offer: Credentials) -> None:
        """Refuse a new target whose Secret has keys that the daemon has not been given.

        A daemon is found by the keys that it started with, and may have moved on since.
        """
        joins = self._offers and target_id not in self._offers
        if joins and offer.owner == Authentication.SECRET:
            offered = (known.files for known in self._offers.values())
            if offer.files != self._shown and offer.files not in offered:
                raise IdentityUnavailable(
                    "the volume's Secret has changed and its running daemon has not caught up; "
                    "this passes within two minutes"
                )

    def _chosen(self) -> Credentials | None:
        offers = list(self._offers.values())
        if not offers:
            return None
        if self._owner == Authentication.SECRET:
            # Keys change only once every pod has brought the same ones, so that no pod ever
            # runs on the keys of a Secret that is not its own.
            return offers[0] if all(offer == offers[0] for offer in offers) else None
        return max(offers, key=lambda offer: offer.expires)

    def _show(self, credentials: Credentials | None) -> None:
        self._write(credentials.files if credentials else {})

    def _show_driver(self, current: Credentials) -> None:
        """Write the driver's keys and tokens, and remove those that it no longer has."""
        self._show(current)
        for name in _DRIVER_SOURCES:
            if name in self._shown and name not in current.files:
                if name == KEYS_FILE:
                    self._write(_WITHDRAWN)
                self._remove(name)

    def _withdraw_ca(self) -> None:
        """Remove a certificate authority once no pod brings it any more."""
        offers = self._offers.values()
        if offers and CA_FILE in self._shown and not any(CA_FILE in each.files for each in offers):
            self._remove(CA_FILE)

    def _remove(self, name: str) -> None:
        (self.visible / name).unlink(missing_ok=True)
        del self._shown[name]

    def _write(self, files: Mapping[str, str]) -> None:
        for name, content in files.items():
            if self._shown.get(name) != content:
                write_atomic(self.visible / name, content.encode(), mode=0o640, gid=self._gid)
                self._shown[name] = content

    def _save(self, owner: str, offers: dict[str, Credentials], new: tuple[str, ...]) -> None:
        secrets = [*(known for known in self._secrets if known not in new), *new]
        contents = dict.fromkeys(text for offer in offers.values() for text in offer.files.values())
        index = {text: number for number, text in enumerate(contents)}
        kept = {
            name: stored.Offer(
                offer.owner,
                {file: index[text] for file, text in offer.files.items()},
                offer.secrets,
                offer.expires,
            )
            for name, offer in offers.items()
        }
        state = stored.CredentialState(owner, list(contents), kept, secrets[-_REMEMBERED_SECRETS:])
        stored.write(self._state_file, state)
        self._owner, self._offers, self._secrets = owner, offers, secrets[-_REMEMBERED_SECRETS:]

    def _load(self) -> None:
        try:
            state = stored.read(self._state_file, stored.CredentialState)
        except FileNotFoundError:
            return
        except stored.Unreadable as error:
            # The daemon keeps its files, and the next republish of each pod rebuilds the rest.
            log.warning("a credentials record is unreadable", path=self._state_file, why=error)
            return
        self._owner, self._secrets = state.owner, state.secrets
        for name, offer in state.offers.items():
            files = {file: state.contents[index] for file, index in offer.files.items()}
            self._offers[name] = Credentials(offer.owner, files, offer.secrets, offer.expires)
