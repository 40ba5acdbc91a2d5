"""Who makes a call: its process, its pod, and the terms on which that pod has the volume."""

import os
import signal
from collections.abc import Callable
from functools import cached_property

from agent.helpers.fuse.access import groups_of, is_relay, process_of, status_of
from agent.helpers.stagedfs.terms import Terms
from agent.helpers.stagedfs.waiting import now

_KNOWN_SECONDS = 1.0
_SHARED_SECONDS = 600.0
_NOT_FATAL = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, signal.SIGSTOP)
_NOT_FATAL += (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)  # type: ignore[assignment]
_NOT_FATAL_MASK = sum(1 << number - 1 for number in _NOT_FATAL)


class Caller:
    """One thread. Each fact is read from /proc only if a call needs it."""

    def __init__(
        self, thread: int, uid: int, pod_of: Callable[[int], str], all_terms: list[Terms]
    ) -> None:
        self.thread, self.uid = thread, uid
        self._pod_of, self._all_terms = pod_of, all_terms

    @cached_property
    def pod(self) -> str:
        return self._pod_of(self.thread)

    @cached_property
    def process(self) -> int:
        return int(process_of(self.thread) or self.thread)

    @cached_property
    def _groups(self) -> set[int]:
        return groups_of(self.thread)

    def groups(self) -> set[int]:
        return self._groups

    @property
    def is_relay(self) -> bool:
        return bool(self.uid) and is_relay(self._groups)

    @cached_property
    def terms(self) -> Terms:
        """Its pod's. A caller in no known pod has the best of all.

        A call does not say which of a pod's mounts it came through. So a pod may delete or
        overwrite only if each of its writable PVs allows that.
        """
        if len(self._all_terms) == 1:
            return self._all_terms[0]

        def worth(terms: Terms) -> tuple[int, ...]:
            is_member = terms.owner.gives_member(self.uid, self.groups, 0o40000, os.R_OK)
            rights = terms.allow_delete + terms.allow_overwrite
            return is_member, not terms.read_only, rights, terms.folder_mode

        own = [terms for terms in self._all_terms if terms.pod == self.pod]
        best = max(own or self._all_terms, key=worth)
        writable = [terms for terms in own if not terms.read_only] or [best]
        return best._replace(
            allow_delete=all(terms.allow_delete for terms in writable),
            allow_overwrite=all(terms.allow_overwrite for terms in writable),
        )


class Callers:
    def __init__(self, pod_of: Callable[[int], str]) -> None:
        self._pod_of = pod_of
        self._all_terms: list[Terms] = []
        self.have_one_owner = True
        self._known: dict[tuple[int, int], Caller] = {}
        self._known_until = 0.0
        self._last_viewer: int | None = None
        self._shared_until = 0.0

    def set_terms(self, all_terms: list[Terms]) -> None:
        alike = {terms._replace(pod="") for terms in all_terms}
        self._all_terms = list(alike) if len(alike) == 1 else all_terms
        self.have_one_owner = len({terms.owner for terms in all_terms}) == 1
        self._known.clear()

    def get(self, thread: int, uid: int) -> Caller:
        if now() > self._known_until:
            self._known, self._known_until = {}, now() + _KNOWN_SECONDS
        if not (caller := self._known.get((thread, uid))):
            caller = self._known[thread, uid] = Caller(thread, uid, self._pod_of, self._all_terms)
        return caller

    def is_only_viewer(self, uid: int) -> bool:
        """Note that a user is shown a file as their own. False if another user was too, lately."""
        if self._last_viewer not in (None, uid):
            self._shared_until = now() + _SHARED_SECONDS
        self._last_viewer = uid
        return now() >= self._shared_until


def is_dying(thread: int) -> bool:
    """Whether a caller has got a signal that ends it. One that it handles fails no call."""
    if not (status := status_of(thread)):
        return True
    own, shared, blocked, ignored, caught = (
        int(status[name], 16) for name in ("SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt")
    )
    return bool((own | shared) & ~(blocked | ignored | caught | _NOT_FATAL_MASK))
