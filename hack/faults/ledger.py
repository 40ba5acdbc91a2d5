"""Compares what writers were told with what their bucket holds, and with their pod's Events."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from os.path import basename
from typing import NamedTuple

from hack.lab.waiting import SLOWDOWN
from hack.lab.writers import BEGUN, UNCHECKED, Write, content

_LOSS_REASONS = ("OpenFilesLost", "WriteRefused")
"""The Events that tell a pod of a write that is not in the bucket."""
_UNNAMED = re.compile("may be lost|more in the agent's log")
TOLD_WITHIN = 15 * SLOWDOWN
"""Seconds from the end of a write to its Event. A heal or the agent's restart comes first."""


class Fault(NamedTuple):
    write: Write
    what: str
    excusable: bool = False
    """No call could have told the writer, so an Event may."""

    def __str__(self) -> str:
        began, ended = map(clock, (self.write.began, self.write.ended))
        return f"{self.write.name} ({self.write.state}, {began} to {ended}) {self.what}"


def clock(seconds: float) -> str:
    return time.strftime("%T", time.gmtime(seconds)) + f".{int(seconds % 1 * 1000):03}"


def audit(writes: Mapping[str, Write], read: Callable[[str], bytes | None]) -> Iterator[Fault]:
    """What is wrong with one pod's writes. `read` gives a file's object, if there is one."""
    for write in writes.values():
        versions = [write, *([writes[write.successor]] if write.successor else ())]
        wholes = [content(version.name, version.size) for version in versions]
        # A file that this write was to replace is judged with the write that made it.
        mine = [place for place in write.places if place == write.name or place not in writes]
        bodies = {place: read(place) for place in write.places}
        if any(not any(w.startswith(bodies[place] or b"") for w in wholes) for place in mine):
            yield Fault(write, "has wrong bytes")
        elif write.state != BEGUN and not any(body in wholes for body in bodies.values()):
            sizes = ", ".join("none" if b is None else f"{len(b)} bytes" for b in bodies.values())
            what = "was destroyed by a rename" if write.successor else "is lost"
            what += f": {sizes} of {write.size} in {', '.join(bodies)}"
            yield Fault(write, what, write.state == UNCHECKED)


def how_reported(write: Write, pod: str, events: Iterable[dict]) -> str | None:
    """How an Event on `pod` told of this loss at about its time, or None if none did.

    One that names only other files does not count. Stamps are whole seconds. mount-s3 names a
    failed upload without its folder.
    """
    messages = [
        event["message"]
        for event in events
        if event["reason"] in _LOSS_REASONS
        and event["involvedObject"]["name"] == pod
        and int(write.began) <= _stamp(event) <= write.ended + TOLD_WITHIN
    ]
    if any(basename(write.name) in message for message in messages):
        return "by name"
    return "without its name" if any(map(_UNNAMED.search, messages)) else None


def _stamp(event: dict) -> float:
    return datetime.fromisoformat(event["firstTimestamp"]).timestamp()
