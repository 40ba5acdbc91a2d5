"""The order of the faults, those that are alike on every node, and the verdict."""

import functools
import hashlib
import random
import secrets
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from hack.faults import ledger
from hack.lab import readers
from hack.lab.minio import Keys, Minio
from hack.lab.readers import Readers
from hack.lab.waiting import wait_until
from hack.lab.writers import BEGUN, WRITERS, Write
from hack.paths import say

SUBPATH = "part"
"""A folder of every bucket that has the readers' objects too."""
_TRIES_IN_A_ROW = 200


class Chaos(ABC):
    """A fault is a method. It returns what it hit, or None if there was nothing to hit."""

    ROUND: Mapping[str, int]
    """How often each fault comes in one round. A round is shuffled."""
    LONGEST_PAUSE: float

    def __init__(self, minio: Minio, volumes: Collection[str], seed: int) -> None:
        self.minio, self.random = minio, random.Random(seed)
        self.buckets = {volume: minio.bucket() for volume in volumes}
        self.keys: dict[str, Keys] = {}
        """Of the volumes that have a Secret."""
        self.acknowledged: dict[tuple[str, str], str] = {}
        """The MD5 of each finished write of a pod's own script, by bucket and key."""
        self.writes: dict[tuple[str, str, str], Mapping[str, Write]] = {}
        """What the writers that run beside the readers did, by pod, bucket and prefix."""
        self.problems: list[str] = []
        self.injected: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._longest_call = 0.0
        self._lasting: dict[str, threading.Thread] = {}
        for bucket in self.buckets.values():
            for prefix in ("", f"{SUBPATH}/"):
                readers.seed(minio, bucket, prefix)

    @abstractmethod
    def start(self) -> None:
        """Start the pods, and wait until they work."""

    @abstractmethod
    def finish(self) -> None:
        """Wait until every pod works again, then remove them."""

    @abstractmethod
    def daemons(self) -> list[dict]:
        """As `status` lists them."""

    @abstractmethod
    def send(self, pid: int, number: signal.Signals) -> None:
        """Signal a process of the node. It may have ended already."""

    @abstractmethod
    def ask_to_replace(self, volume: str) -> str:
        """Returns the agent's refusal, or "". It may refuse while other faults are at work."""

    @abstractmethod
    def hand_over_keys(self, volume: str) -> None:
        """Bring the volume's new keys to the node."""

    @abstractmethod
    def leftovers(self) -> list[str]:
        """What is on the node that should have gone with the last pod."""

    @abstractmethod
    def events(self) -> list[dict]:
        """The Events that the agent has posted."""

    def run(self, faults: int, only: Collection[str] = ()) -> list[str]:
        """Returns what went wrong. Faults overlap: the next does not wait for a recovery."""
        try:
            self.start()
            self._inject(faults, [n for n in Counter(self.ROUND).elements() if n in (only or [n])])
            for thread in self._lasting.values():
                thread.join()
            self.finish()
            self._verify()
        except TimeoutError as error:
            self.problems.append(str(error))
        say(f"Faults: {dict(self.injected)}")
        say(f"Events: {dict(Counter(event['reason'] for event in self.events()))}")
        say(f"{self.acknowledged_count()} acknowledged writes checked against the buckets.")
        say(f"Calls: {dict(self._calls)}; the longest took {self._longest_call:.1f} s.")
        return self.problems

    def acknowledged_count(self) -> int:
        states = (write.state for writes in self.writes.values() for write in writes.values())
        return len(self.acknowledged) + sum(state != BEGUN for state in states)

    def kill_daemon(self) -> str | None:
        return self._signal(signal.SIGKILL, lambda daemon: [daemon])

    def freeze_daemon(self) -> str | None:
        return self._signal(signal.SIGSTOP, lambda daemon: [daemon])

    def kill_relay(self) -> str | None:
        return self._signal(signal.SIGKILL, lambda daemon: _earlier(daemon, "relay"))

    def kill_draining(self) -> str | None:
        return self._signal(signal.SIGKILL, lambda daemon: _earlier(daemon, "draining"))

    def replace_daemon(self) -> str:
        volume = self.random.choice(list(self.buckets))
        refusal = self.ask_to_replace(volume)
        return f"{volume}, refused: {refusal}" if refusal else volume

    def rotate_keys(self) -> str:
        """The old keys stop working before the new ones reach the node."""
        volume = self.random.choice(list(self.keys))
        keys = self.keys[volume] = Keys(self.keys[volume].key_id, secrets.token_hex(16))
        self.minio.mc("admin", "user", "add", "lab", keys.key_id, keys.access_key)
        self.hand_over_keys(volume)
        return volume

    def slow_store(self) -> str | None:
        """For a while the store runs only in short bursts, so other faults meet long uploads."""
        pauses = [self.random.uniform(0.2, 0.8) for _ in range(3)]

        def stutter() -> None:
            for pause in pauses:
                self.minio.process.signal(signal.SIGSTOP)
                time.sleep(pause)
                self.minio.process.signal(signal.SIGCONT)
                time.sleep(0.05)

        return f"for {sum(pauses):.1f} s" if self.meanwhile("store", stutter) else None

    def meanwhile(self, what: str, fault: Callable[[], object]) -> bool:
        """Start a fault that lasts beside the next ones, unless one on `what` still does."""
        if what in self._lasting and self._lasting[what].is_alive():
            return False
        self._lasting[what] = threading.Thread(target=fault)
        self._lasting[what].start()
        return True

    def stop_readers(self, pod: str, running: Readers, bucket: str, prefix: str = "") -> None:
        """Take their results. A call may fail, as when its relay is killed; none may be wrong."""
        self._longest_call = max(self._longest_call, running.take_longest())
        running.stop()
        for kind, tally in running.tallies.items():
            if tally.wrong:
                self.problems.append(f"{pod} got {tally.wrong} wrong answers as {kind}")
            who = kind if kind in WRITERS else "readers"
            self._calls.update({who: tally.succeeded, f"{who} failed": tally.failed})
        self.writes[pod, bucket, prefix] = running.writes

    def _inject(self, faults: int, names: list[str]) -> None:
        waiting: list[str] = []
        misses = 0
        while (done := self.injected.total()) < faults:
            waiting = waiting or self.random.sample(names, len(names))
            name, began = waiting.pop(), time.time()
            if (hit := getattr(self, name)()) is None:
                if (misses := misses + 1) == _TRIES_IN_A_ROW:
                    raise TimeoutError(f"Found nothing to hit with {', '.join(set(names))}")
                time.sleep(0.05)
                continue
            say(f"{done + 1}/{faults} {ledger.clock(began)} {name.replace('_', ' ')} {hit}")
            self.injected[name] += 1
            misses = 0
            time.sleep(self.random.random() * self.LONGEST_PAUSE)

    def _signal(self, number: signal.Signals, pick: Callable[[dict], list[dict]]) -> str | None:
        choice = self.random.random()
        found = [(d["volume"], p["pid"]) for d in self.daemons() for p in pick(d) if p["pid"]]
        if not found:
            return None
        volume, pid = found[int(choice * len(found))]
        self.send(pid, number)
        return f"{pid} of {volume}"

    def _verify(self) -> None:
        """Leftovers come first: while a daemon runs, it may still be uploading."""
        try:
            wait_until(lambda: not self.leftovers(), timeout=90)
        except TimeoutError:
            self.problems += (f"leaked {item}" for item in self.leftovers())
        for (bucket, key), md5 in self.acknowledged.items():
            body = self.minio.get(bucket, key)
            if body is None or hashlib.md5(body).hexdigest() != md5:
                self.problems.append(f"{bucket}/{key} is {'damaged' if body else 'lost'}")
        events, excused = self.events(), Counter()
        for (pod, bucket, prefix), writes in self.writes.items():
            for fault in ledger.audit(writes, self._reader(bucket, prefix)):
                if fault.excusable and (how := ledger.how_reported(fault.write, pod, events)):
                    excused[how] += 1
                else:
                    untold = ", and no Event says so" if fault.excusable else ""
                    self.problems.append(f"{pod}: {fault}{untold}")
        say(f"Lost writes of a shell that an Event reported: {dict(excused)}")

    def _reader(self, bucket: str, prefix: str) -> Callable[[str], bytes | None]:
        return functools.lru_cache(8)(lambda name: self.minio.get(bucket, prefix + name))


def _earlier(daemon: dict, role: str) -> list[dict]:
    return [run for run in daemon["earlier"] if run["role"] == role]
