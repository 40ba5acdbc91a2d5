"""Gathers facts, asking the API server and the host only about what is stuck."""

import random
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path

from agent.base.sockets import is_listening
from agent.diagnosis.attachments import Attachment, Attachments
from agent.diagnosis.facts import Facts
from agent.diagnosis.inspector import Inspection, Inspector, Subject
from agent.diagnosis.inventory.model import Snapshot
from agent.diagnosis.inventory.pacing import Backoff, Stopwatch
from agent.diagnosis.pods import needs_survey
from agent.diagnosis.signals import drained_by, has_stalled
from agent.diagnosis.suspects import (
    Suspect,
    VolumeStage,
    find_strays,
    find_suspects,
    is_complete,
    leftover_mounts,
    volumes_wanted,
)
from agent.kube.client import ApiError
from agent.kube.volumes import VolumeId

_SLOWEST_SURVEY = 3600
_SLOWEST_INSPECTION = 300

DriverProblem = Callable[[str, Snapshot], str | None]
"""Why kubelet cannot reach that driver, or None if it can or nobody can tell."""


def driver_problem(driver: str, socket: Path | None, snapshot: Snapshot) -> str | None:
    if socket and not is_listening(socket):
        return f"the driver's socket {socket} is dead"
    if snapshot.node.exists and driver not in snapshot.limits and driver != "unknown":
        return "the driver is not registered with kubelet"
    return None


class Observer:
    def __init__(
        self,
        attachments: Attachments,
        inspector: Inspector,
        driver_problem: DriverProblem,
        *,
        patience: float,
        repair: str,
    ) -> None:
        self._attachments = attachments
        self._inspector = inspector
        self._driver_problem = driver_problem
        self._patience = patience
        self._repair = repair
        self._suspected: Stopwatch[Suspect] = Stopwatch()
        self._strays: set[str] = set()
        self._draining: Stopwatch[bool] = Stopwatch()
        self._once_attached: set[VolumeId] = set()
        self._stalled_after = patience * random.uniform(1, 1.5)  # Nodes drain in batches.
        self._surveyed_drain = False
        self._survey_gap = Backoff(patience / 2, patience / 2)
        self._survey_turns: dict[VolumeId, Backoff] = {}
        self._inspected: Hashable = None
        self._inspection_turns = Backoff(0, 0)
        self._inspections: Mapping[str, Inspection] = {}
        self._api_error: str | None = None
        self.drain_seconds = 0.0
        self.watchful = False
        """Whether something is timed, so the next pass should come soon."""

    def observe(self, snapshot: Snapshot, *, asked: bool = False) -> Facts:
        """Gather the facts for one diagnosis.

        If `asked`, a person waits, so everything is read now.
        """
        node = snapshot.node
        by = drained_by(node)
        self.drain_seconds = self._draining.update([True] if by else []).get(True, 0)
        self._surveyed_drain &= by is not None
        self._once_attached |= node.attached | node.in_use
        suspects = find_suspects(snapshot, self._once_attached, self._suspected.running())
        ages = self._suspected.update(suspects)
        stuck = {suspect: age for suspect, age in ages.items() if age >= self._patience}
        try:
            self._read_attachments(snapshot, by, stuck, asked)
        except ApiError as error:
            self._api_error = str(error)
        here = dict(self._attachments.here)
        for (volume, stage), age in stuck.items():
            name = volume.attachment_name(node.name)
            gone = here[name] is None if name in here else age > self._patience + _SLOWEST_SURVEY
            # The attachment has gone, or has been unreadable for so long that we give up.
            if stage is VolumeStage.DETACHING and gone:
                self._once_attached.discard(volume)

        now = time.time()
        settled = [a for a in here.values() if a and now - a.created >= self._patience]
        strays = find_strays(
            snapshot, settled, {s.id for s in ages if s not in stuck}, self._strays
        )
        self._strays = {stray.name for stray in strays}
        if is_complete(snapshot):
            self._attachments.note(find_strays(snapshot, settled, ()))
        unreleased = [
            s.id for s in stuck if s.stage in (VolumeStage.UNMOUNTING, VolumeStage.RELEASING)
        ]
        problems = {d: self._driver_problem(d, snapshot) for d in {v.driver for v in unreleased}}
        self.watchful = bool(ages or here or (by and self.drain_seconds < self._stalled_after))
        return Facts(
            snapshot=snapshot,
            now=now,
            patience=self._patience,
            drained_by=by,
            stuck=stuck,
            attachments=here,
            strays=tuple(strays),
            elsewhere=self._attachments.elsewhere,
            inspections=self._inspect(snapshot, unreleased, strays, asked),
            dead_drivers={driver: problem for driver, problem in problems.items() if problem},
            api_error=self._api_error,
            repair=self._repair,
        )

    def _read_attachments(
        self, snapshot: Snapshot, by: str | None, stuck: Collection[Suspect], asked: bool
    ) -> None:
        attachments, node = self._attachments, snapshot.node.name
        wanted = {volume.attachment_name(node) for volume in volumes_wanted(snapshot)}
        names = {s.id.attachment_name(node) for s in stuck if s.id in self._once_attached}
        names |= attachments.known() - wanted
        attachments.follow(names, now=asked)

        blocked = [
            volume
            for volume, stage in stuck
            if stage is VolumeStage.ATTACHING
            and (name := volume.attachment_name(node)) in attachments.here
            and needs_survey(attachments.here[name])
        ]
        turns = self._survey_turns = {
            volume: self._survey_turns.get(volume) or Backoff(2 * self._patience, _SLOWEST_SURVEY)
            for volume in blocked
        }
        stalled = self.drain_seconds >= self._stalled_after and has_stalled(by, snapshot.pods)
        due = (stalled and not self._surveyed_drain) or any(turn.due for turn in turns.values())
        if asked or (due and self._survey_gap.take_turn()):
            for turn in turns.values():
                turn.take_turn()
            attachments.survey(blocked, wanted)
            self._surveyed_drain |= stalled
        if asked or not names:
            self._api_error = None

    def _inspect(
        self, snapshot: Snapshot, unreleased: list[VolumeId], strays: list[Attachment], asked: bool
    ) -> Mapping[str, Inspection]:
        subjects = {a.name: Subject(a.id, a) for a in strays if a.at_rest}
        leftovers = leftover_mounts(snapshot) if unreleased else {}
        for volume in unreleased:
            name = volume.attachment_name(snapshot.node.name)
            mounted = frozenset(m.source for m in leftovers.get(volume, ()) if m.source)
            subjects[name] = Subject(volume, self._attachments.here.get(name), mounted)
        which = frozenset((name, subject.mounted) for name, subject in subjects.items())
        if which != self._inspected:
            self._inspected = which
            self._inspection_turns = Backoff(self._patience / 2, _SLOWEST_INSPECTION)
        if self._inspection_turns.take_turn() or asked:
            self._inspections = self._inspector.inspect(subjects) if subjects else {}
        return self._inspections
