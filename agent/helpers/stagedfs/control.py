"""Answers the agent's questions, which come as JSON on a socket in the daemon's folder."""

import asyncio
import json
import os
import socket
from contextlib import suppress
from typing import Any, NoReturn

from agent.helpers.stagedfs import CONTROL
from agent.helpers.stagedfs.calls.recorder import is_of
from agent.helpers.stagedfs.kernel.serving import Calls
from agent.helpers.stagedfs.local.changes import Change
from agent.helpers.stagedfs.terms import Terms
from agent.helpers.stagedfs.upload.schedule import refused_with_dependants
from agent.helpers.stagedfs.volume import StagedVolume
from agent.helpers.stagedfs.waiting import now, start

_NAMES_SHOWN = 10
_MOST_REQUESTS = 1000
_RELEASE_SECONDS = 5.0


class Control:
    def __init__(self, volume: StagedVolume, calls: Calls) -> None:
        self._volume, self._calls = volume, calls
        with suppress(FileNotFoundError):
            os.unlink(CONTROL)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.bind(CONTROL)
        self._listener.listen()

    async def run(self) -> NoReturn:
        while True:
            agent, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            start(self._serve(agent))

    async def _serve(self, agent: socket.socket) -> None:
        loop, journal = asyncio.get_running_loop(), self._volume.journal
        with agent, suppress(json.JSONDecodeError):
            text = b""
            while more := await loop.sock_recv(agent, 65536):
                if (text := text + more).endswith(b"}") and text.count(b"{") == text.count(b"}"):
                    break
            question = json.loads(text)
            # The kernel tells of a file's release only after its `close` has returned.
            self._calls.serve(_MOST_REQUESTS)
            answer = self._answer(question)
            with suppress(OSError):  # A power cut must not bring back what is said to be stored.
                await journal.reach(journal.write())
            await loop.sock_sendall(agent, json.dumps(answer).encode())

    def _answer(self, question: dict[str, Any]) -> object:
        volume, command = self._volume, question["command"]
        if command == "terms":
            volume.set_terms([Terms.of(fields) for fields in question["terms"]])
            return None
        if command == "notices":
            return volume.notices.take()
        if command in ("files", "discard"):
            return self._discard(really=command == "discard")
        is_busy = volume.files.has_writers() or self._calls.has_unconfirmed_changes()
        if command == "stop" and not is_busy:
            volume.journal.write()
            os._exit(0)
        return self._describe(question["before"], question.get("pod", ""))

    def _describe(self, before: float, pod: str) -> dict[str, Any]:
        """The fields of the agent's `Pending`."""
        volume, queue = self._volume, self._volume.queue
        holding_up = [each for each in queue if _holds_up(each, before, pod)]
        if holding_up:
            queue.hurry()
        told = holding_up or list(queue)
        refusal = next((each for each in told if each.is_refused and each.failure), None)
        sizes = _sizes(list(queue))
        drafts = self._drafts()
        names = [*([refusal.key] if refusal else ()), *_sizes(told)]
        since = min((each.since for each in queue), default=now())
        oldest_draft = min((each.since for each in volume.files.unsaved.values()), default=since)
        return {
            "files": len(sizes | drafts),
            "bytes": sum((sizes | drafts).values()),
            "open": len(drafts),
            "holding_up": len(holding_up),
            "seconds": now() - since,
            "unsaved_seconds": now() - min(since, oldest_draft if drafts else since),
            "names": list(dict.fromkeys(names))[:_NAMES_SHOWN],
            "failure": (queue and volume.uploads.trouble()) or (refusal.failure if refusal else ""),
            "refused": volume.room.refused,
        }

    def _drafts(self) -> dict[str, int]:
        nodes = map(self._volume.tree.showing, self._volume.files.unsaved)
        return {node.key: node.content.size for node in nodes if node and node.is_named}

    def _discard(self, *, really: bool) -> dict[str, Any]:
        """Give up what the store refuses or, if it refuses nothing, all that is pending."""
        volume = self._volume
        refused = refused_with_dependants(volume.queue)
        changes = refused or list(volume.queue)
        lost = _sizes(changes) | ({} if refused else self._drafts())
        if really:
            contents = {change.content for change in changes if change.content}
            contents |= set() if refused else set(volume.files.unsaved)
            volume.files.forget_drafts(contents)
            volume.uploads.discard(changes, contents)
            volume.writers.note_any_moved()
            volume.recorder.end_call()
        pods = {pod for change in changes for pod in change.pods} if refused else {""}
        return {"files": lost, "pods": sorted(pods)}


def _holds_up(change: Change, before: float, pod: str) -> bool:
    """A file's release can complete it a moment after its pod has ended."""
    grace = _RELEASE_SECONDS if pod and pod in change.pods else 0
    return change.since <= before + grace and is_of(change, pod)


def _sizes(changes: list[Change]) -> dict[str, int]:
    """The size of each file that the changes store or delete. Folders count if there is no file."""
    sizes = {each.key: each.content.size_at(each.number) if each.content else 0 for each in changes}
    return {key: size for key, size in sizes.items() if not key.endswith("/")} or sizes
