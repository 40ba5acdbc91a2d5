"""Which files a daemon's death has cost, those that no process has open any more included."""

import threading
from collections.abc import Collection, Container

from agent.helpers.fuse.requests import Flush, Release, Request
from agent.helpers.relay.report import Loss
from agent.helpers.relay.survey import HeldFiles

_RELEASE_SECONDS = 0.5


class LossFinder:
    """Adds to the survey's losses what the `early` requests show.

    A FLUSH among them is a `close` under way. Only the RELEASE that follows it says how the file
    was opened. A writer's RELEASE among them is an upload that goes on after its `close`.
    """

    def __init__(self, survey: HeldFiles, early: list[Request], readable: Container[int]) -> None:
        self._survey = survey
        self._readable = readable
        self._written = {r.node for r in early if isinstance(r, Release) and r.was_writer}
        flushes = (r for r in early if isinstance(r, Flush) and survey["writers"])
        self._in_doubt = {(request.node, request.handle) for request in flushes}
        self._released = threading.Condition()

    def see(self, request: Request) -> None:
        if isinstance(request, Release) and (request.node, request.handle) in self._in_doubt:
            with self._released:
                self._in_doubt.discard((request.node, request.handle))
                if request.was_writer:
                    self._written.add(request.node)
                self._released.notify()

    def losses(self, saved: Collection[int], patience: float = _RELEASE_SECONDS) -> list[Loss]:
        """The losses, but for the `saved` nodes, whose writers go on.

        It waits a moment for the releases, which never come for a shared file.
        """
        with self._released:
            self._released.wait_for(lambda: not self._in_doubt, patience)
            nodes = self._written | {n for n, _ in self._in_doubt if n not in self._readable}
        losses = [Loss(*entry) for entry in self._survey["losses"]]
        named = {loss.path for loss in losses if loss.path}
        closed = (Loss(*self._survey["closed"].get(node, ())) for node in nodes)
        losses += (loss for loss in closed if loss.path not in named)
        if self._survey["writers"] and not any(loss.written for loss in losses):
            losses.append(Loss())
        paths = {Loss(*self._survey["closed"].get(node, ())).path for node in saved} - {""}
        return [loss for loss in losses if loss.path not in paths]
