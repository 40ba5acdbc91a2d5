"""Chaos for a staged volume on a distant store, whose bucket is judged all along."""

import threading
import time
from collections.abc import Collection
from typing import ClassVar

from hack.faults import ledger
from hack.faults.bare import BareChaos, Volume
from hack.faults.promises import CONFLICT, SEEDS, Objects, Promises
from hack.lab.bare_node import BareNode
from hack.lab.front import DISTANT, Fault, Front
from hack.lab.readers import Readers
from hack.lab.s3_wire import Request
from hack.lab.savers import REST, SAVERS, SAVERS_ELSEWHERE
from hack.lab.waiting import wait_until
from hack.paths import say

_HERE, _ELSEWHERE = "staged", "staged-elsewhere"


class StagedChaos(BareChaos):
    """Two daemons with an identity each share one bucket, as those of two nodes would."""

    VOLUMES: ClassVar = {
        _HERE: Volume((SAVERS,), SAVERS, {"writeMode": "staged"}),
        _ELSEWHERE: Volume((SAVERS_ELSEWHERE,), SAVERS_ELSEWHERE, {"writeMode": "staged"}),
    }
    ROUND: ClassVar = {
        "lose_node": 10,
        "kill_daemon": 3,
        "replace_daemon": 2,
        "hold_request": 3,
        "refuse_requests": 1,
        "lose_answer": 2,
        "late_request": 1,
        "kill_relay": 1,
        "kill_draining": 1,
        "rotate_keys": 1,
        "slow_store": 1,
        "kill_agent": 1,
    }
    LONGEST_PAUSE = 0.8

    def __init__(self, node: BareNode, seed: int, without: Collection[str] = ()) -> None:
        self._store = Front(node.minio, **DISTANT)
        super().__init__(node, seed, without, options=[self._store.option])
        self._bucket = self.buckets[_ELSEWHERE] = self.buckets[_HERE]
        self.keys[_ELSEWHERE] = self.minio.user(f"other-user-of-{self._bucket}", self._bucket)
        for key, body in SEEDS.items():
            self.minio.put(self._bucket, key, body)
        self._promises, self._steps = Promises(), []
        self._holds: list[Fault] = []
        self._late: list[Fault] = []
        self._still = threading.Lock()
        """Held while the bucket must not change, and so to let a held request go."""
        self._bodies: dict[tuple[str, str], bytes] = {}
        """The objects of the last look, by key and ETag."""

    def run(self, faults: int, only: Collection[str] = ()) -> list[str]:
        with self._store:
            return super().run(faults, only)

    def finish(self) -> None:
        for fault in self._holds:
            fault.ended.wait()
        for workload in self._workloads:
            workload.readers.wait_for_calls()
            (workload.pod.containers[0].root / REST).touch()
        super().finish()

    def stop_readers(self, pod: str, running: Readers, bucket: str, prefix: str = "") -> None:
        super().stop_readers(pod, running, bucket, prefix)
        self._steps += self.writes.pop((pod, bucket, prefix))

    def acknowledged_count(self) -> int:
        return len(self._steps)

    def lose_node(self) -> str | None:
        """Cuts the nodes off from the store, and judges the bucket that their loss would leave.

        The bucket cannot tell that from a real loss, and the run can go on afterwards.
        """
        with self._still, self._store.silence(when=_is_change) as cut:
            try:
                wait_until(lambda: self._has_settled(cut), interval=0.02, timeout=3)
            except TimeoutError:
                return None
            objects = self._objects()
        self._promises.look(objects, ledger.clock(time.time()))
        return f"with {len(objects)} objects stored"

    def hold_request(self) -> str:
        """One change is slow to arrive, so any that does not wait for it overtakes it."""
        return self._for_a_while(self._store.silence(when=_is_change, times=1))

    def refuse_requests(self) -> str:
        return self._for_a_while(self._store.refuse(503, "SlowDown", when=_is_change, times=3))

    def lose_answer(self) -> str:
        return self._for_a_while(self._store.lose_answers(when=_is_change, times=1))

    def late_request(self) -> str:
        """No deletion comes late, since this store takes no condition on one."""
        fault = self._store.carry_out_late(
            when=lambda request: request.kind in ("PUT", "COPY", "COMPLETE"), times=1
        )
        self._late.append(fault)
        return self._for_a_while(fault)

    def _for_a_while(self, fault: Fault) -> str:
        def end() -> None:
            with self._still:
                fault.end()

        self._holds = [each for each in (*self._holds, fault) if not each.ended.is_set()]
        threading.Timer(seconds := self.random.uniform(0.5, 4), end).start()
        return f"for {seconds:.1f} s"

    def _has_settled(self, cut: Fault) -> bool:
        """Whether every change that has not ended is held back from the store."""
        under_way = [r for r in self._store.requests if not r.ended and r.changes_objects]
        holds = [each for each in (cut, *self._holds) if each.holds and not each.ended.is_set()]
        return {*map(id, under_way)} <= {id(request) for each in holds for request in each.caught}

    def _objects(self) -> Objects:
        pages = self.minio.s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket)
        listed = [(item["Key"], item["ETag"]) for page in pages for item in page["Contents"]]
        self._bodies = {
            each: self._bodies[each]
            if each in self._bodies
            else self.minio.get(self._bucket, each[0])
            for each in listed
        }
        return {key: body for (key, _), body in self._bodies.items()}

    def _verify(self) -> None:
        super()._verify()
        objects = self._objects()
        late = [request.key for fault in self._late for request in fault.caught]
        self.problems += self._promises.verdict(objects, self._steps, late)
        is_told = any(event["reason"] == "WriteConflict" for event in self.events())
        if any(CONFLICT in key for key in objects) and not is_told:
            self.problems.append("the bucket has a conflict's copy, and no Event says so")
        say(f"Requests: {dict(self._store.counts())}")


def _is_change(request: Request) -> bool:
    return request.changes_objects
