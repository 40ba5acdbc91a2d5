"""Whether a daemon is outdated, whether that is acted on unasked, and what would succeed it."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from agent import __version__
from agent.s3.credentials.sources import PROFILE
from agent.s3.credentials.types import KEYS_FILE
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.etc import digest, read_trust
from agent.s3.daemons.planning import Plan, Planner, stamped
from agent.s3.daemons.run import Role
from agent.s3.daemons.safeguards import dangers, safeguarded
from agent.s3.model import IdentityUnavailable, Policy, VolumeError
from agent.s3.replace.swap import NotReplaced
from agent.s3.staged.launch import upgraded
from agent.s3.stored import Record, Trust
from agent.s3.volume import Authentication, parse_volume

_KEYS_CACHED = 15 * 60 + 30
"""With time for the requests that were signed just before."""
_WHOLE_LISTINGS_FROM = (1, 25)


class Cause(Enum):
    RELEASE = auto()
    """Another backend, or another release of the agent, started it."""
    KEYS = auto()
    """It may go on working for as long as the store takes the old ones."""
    TRUST = auto()
    """Its role, its kind of identity or its certificates have changed."""
    UNSAFE = auto()
    """It can give wrong results, destroy data or use an identity that is not its own."""


@dataclass(frozen=True)
class Outdated:
    cause: Cause
    words: str
    needs_plan: bool = False
    """Restarting the same command would not cure it."""
    towards: Trust | str = ""
    """What it would change to. A second change is a new reason, and is tried at once."""


def is_replaced_unasked(
    cause: Cause, policy: str, *, read_only: bool, refused: bool, keeps_folders: bool
) -> bool:
    """Whether an outdated daemon is replaced without a request.

    `policy` is --replace-outdated. It keeps no unsafe daemon, and none on a withdrawn identity.
    `keeps_folders` says that its empty folders are in the store, so new keys cost a writer nothing.
    """
    if cause in (Cause.TRUST, Cause.UNSAFE) or (cause is Cause.KEYS and refused):
        return True
    harmless = read_only or (cause is Cause.KEYS and keeps_folders)
    return policy == "all" or (policy == "read-only" and harmless)


def by_files(then: Trust | None, now: Trust) -> Outdated | None:
    if then is None:
        return None
    if (bool(then.keys), then.has_own_identity) != (bool(now.keys), now.has_own_identity):
        return Outdated(Cause.TRUST, "its identity has changed", needs_plan=True, towards=now)
    if (then.volume_ca, then.agent_ca) != (now.volume_ca, now.agent_ca):
        # Adding or removing ca.crt changes the command, so a new plan is needed.
        names_it = bool(then.volume_ca) != bool(now.volume_ca)
        return Outdated(Cause.TRUST, "its CA certificates have changed", names_it, towards=now)
    if then.keys != now.keys:
        return Outdated(Cause.KEYS, "its keys have changed", towards=now)
    return None


def unsafe(record: Record, copy_folder: Path, current: Copy, policy: Policy) -> Iterator[Outdated]:
    """Each way in which a running daemon can give wrong results, and a successor would not.

    `copy_folder` is the daemon's own copy of its backend. When a release mends such a fault in
    daemons, add it here, and those that earlier releases started are replaced unasked.
    """
    recipe = record.recipe
    for danger in dangers(recipe, policy, copy_folder):
        yield Outdated(Cause.UNSAFE, danger)
    is_mended = _numbers(recipe.version) < _WHOLE_LISTINGS_FROM <= _numbers(current.version)
    if recipe.backend == current.backend == "mountpoint" and is_mended:
        words = f"mount-s3 {recipe.version} can cut a listing short"
        # A read-only volume is due a newly planned daemon anyway, and one replacement is enough.
        yield Outdated(Cause.UNSAFE, words, needs_plan=recipe.read_only)
    if not record.release and "AWS_ROLE_ARN" in recipe.environment:
        words = "a daemon of release 0.1.0 can fall back to the node's role"
        yield Outdated(Cause.UNSAFE, words, needs_plan=True)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def by_release(record: Record, copy: Copy | None) -> Outdated | None:
    recipe = record.recipe
    if copy and (recipe.backend, recipe.version) != (copy.backend, copy.version):
        words = f"it ran {recipe.backend} {recipe.version} and the agent has {copy.version}"
    elif record.release != __version__:
        release = record.release.partition("+")[0] or "0.1.0"  # 0.3.0 stored "0.2.0+adopted".
        words = f"release {release} of the agent started it"
    elif copy and recipe.copy != copy.digest:
        words = "the agent has another build of its backend"
    else:
        return None
    return Outdated(Cause.RELEASE, words, needs_plan=True)


def old_keys(daemon: Daemon) -> str:
    """Why revoking the keys that the daemon's Secret had before could fail a call, or nothing."""
    record = daemon.record
    if not record.targets or not record.trust or not record.trust.keys:
        return ""
    try:
        if daemon.awaits_keys():
            return "some of its pods have yet to bring the new keys"
        wait = _seconds_until_reread(daemon)
        changed = record.trust.keys != read_trust(daemon.credentials.visible, None).keys
    except OSError:  # It is being removed.
        return ""
    if changed and wait > 0:
        unaided = (
            f"it takes the new keys within {math.ceil(wait / 60)} min" if wait < math.inf else ""
        )
        return unaided or "it has the old keys until it is replaced"
    is_draining = any(run.role is Role.DRAINING for run in daemon.earlier)
    return "a replaced daemon still serves open files" if is_draining and wait > 0 else ""


def _seconds_until_reread(daemon: Daemon) -> float:
    """How long the daemon may go on signing with what its keys file held before.

    mount-s3 reads the file again every 15 minutes, unless it assumes a role with those keys. A
    staged volume's daemon looks at it before each request.
    """
    recipe = daemon.record.recipe
    if recipe.staging:
        return 0
    if recipe.backend != "mountpoint" or recipe.environment.get("AWS_PROFILE") != PROFILE:
        return math.inf
    return (daemon.credentials.visible / KEYS_FILE).stat().st_mtime + _KEYS_CACHED - time.time()


class Assessor:
    """Judges whether a daemon is outdated, and plans its successor.

    A new plan comes from kubelet's latest publish, which a new agent lacks for up to 90 s.
    """

    def __init__(
        self,
        planner: Planner,
        copy: Callable[[], Copy | None],
        trust: Callable[[Daemon], Trust],
        leaving: Callable[[], Collection[str]],
    ) -> None:
        """`leaving` gives the UIDs of the Terminating pods, which kubelet publishes no more."""
        self._leaving = leaving
        self._planner = planner
        self._copy = copy
        self._trust = trust

    def takes_no_new_pod(self, daemon: Daemon) -> bool:
        return bool(daemon.outdated or self._by_fault(daemon) or self._by_recipe(daemon.record))

    def assess(self, daemon: Daemon) -> Outdated | None:
        """The most pressing reason why a daemon is outdated, or None. It asks no server."""
        daemon.stop_awaiting_keys_of(self._leaving())
        then, now = daemon.record.trust, self._trust(daemon)
        rotated = then and then.keys and now.keys not in ("", then.keys)
        if then and rotated and _seconds_until_reread(daemon) <= 0:
            then = replace(then, keys=now.keys)
            daemon.set_identity(_without_identity(daemon.record.key), then)
        outdated = by_files(then, now) or self._by_identity(daemon, now)
        if outdated and outdated.cause is Cause.TRUST:
            return outdated
        return self._by_fault(daemon) or outdated or self._by_recipe(daemon.record)

    def _by_fault(self, daemon: Daemon) -> Outdated | None:
        record, current = daemon.record, self._copy_for(daemon.record)
        own = daemon.folder.copy(record.recipe.copy)
        return next(unsafe(record, own, current, self._planner.policy), None) if current else None

    def _copy_for(self, record: Record) -> Copy | None:
        return (copy := self._copy()) and copy.serving(staged=bool(record.recipe.staging))

    def _by_recipe(self, record: Record) -> Outdated | None:
        copy, recipe = self._copy_for(record), record.recipe
        outdated = by_release(record, copy)
        if not outdated and copy and safeguarded(recipe, self._planner.policy, copy) != recipe:
            return Outdated(Cause.RELEASE, "what its store is declared to support has changed")
        return outdated

    def _by_identity(self, daemon: Daemon, now: Trust) -> Outdated | None:
        if daemon.authentication is Authentication.POD:
            return None
        try:
            plan = self._plan(daemon, now)
        except NotReplaced:
            return None
        record = daemon.record
        if not plan or plan.key == record.key:
            return None
        environment = record.recipe.environment
        if record.release != __version__:  # Releases spell the same identity differently.
            role = environment.get("AWS_ROLE_ARN", "")
            if role in plan.identity.provider or KEYS_FILE in plan.identity.files:
                return None
        elif record.key.endswith(":") and plan.identity.environment.items() <= environment.items():
            daemon.set_identity(plan.key, record.trust)
            return None
        return Outdated(Cause.TRUST, "its identity has changed", needs_plan=True, towards=plan.key)

    def successor(self, daemon: Daemon) -> Record:
        """The record of the process that would replace the serving one. Raises NotReplaced."""
        record, now = daemon.record, self._trust(daemon)
        copy, plan = self._copy_for(record), self._plan(daemon, now)
        if copy is None:
            raise NotReplaced("the S3 driver is not ready")
        had_identity = record.trust is not None and record.trust.has_own_identity
        if had_identity and not now.has_own_identity:
            raise NotReplaced(
                "the driver no longer has keys or a role, and a running pod is never moved to the "
                "node's role; give the driver its identity back, or restart the pod"
            )
        if plan is None:
            return self._restart_of(daemon, copy)
        try:
            for path, request in daemon.requests.items():
                if request is plan.request:  # This writes the files that name its roles.
                    daemon.offer(path, plan.identity)
            plan = self._planner.fitted(plan, copy, replacing=daemon)
            command = self._planner.command(plan, copy)
        except (VolumeError, IdentityUnavailable, OSError) as error:
            raise NotReplaced(str(error)) from error
        planned = self._planner.record(plan, copy, command, record.recipe.gid)
        recipe = replace(planned.recipe, staged_in=record.recipe.staged_in)
        return stamped(replace(planned, recipe=recipe), command)

    def _restart_of(self, daemon: Daemon, copy: Copy) -> Record:
        """The same command, which reads today's keys, on today's build of its backend."""
        record = daemon.record
        recipe = upgraded(record.recipe)
        if recipe.backend == copy.backend:
            argv = [copy.program, *recipe.argv[1:]]
            recipe = replace(recipe, version=copy.version, copy=copy.digest, argv=argv)
            recipe = safeguarded(recipe, self._planner.policy, copy)
        same = record.trust is None or record.trust.keys == self._trust(daemon).keys
        key = record.key if same else _without_identity(record.key)
        return replace(record, key=key, recipe=recipe)

    def _plan(self, daemon: Daemon, now: Trust) -> Plan | None:
        """The plan from kubelet's latest publish.

        None unless that is known, and for the very same volume: an edit never moves a pod. `now` is
        the caller's own look at the daemon's files, as a publish may change them at any moment.
        """
        request = next(reversed(daemon.requests.values()), None)
        if request is None:
            return None
        try:
            volume = parse_volume(request, self._planner.policy)
        except VolumeError:
            return None
        if volume.key != daemon.record.key.partition(":")[0]:
            return None
        try:
            plan = self._planner.plan(request)
        except (VolumeError, IdentityUnavailable) as error:
            raise NotReplaced(str(error)) from error
        # A Secret's new keys are used only once every pod has brought them.
        keys = digest(plan.identity.files.get(KEYS_FILE, "").encode())
        return plan if keys == now.keys else None


def _without_identity(key: str) -> str:
    """A sharing key whose second half is filled in at the next publish."""
    return f"{key.partition(':')[0]}:"
