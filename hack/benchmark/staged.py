"""A staged volume beside its peers, on a distant store. A change is timed until it is stored."""

import os
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from hack import apt
from hack.benchmark import buckets, peers
from hack.benchmark.bare import on_a_bare_node
from hack.benchmark.file_jobs import COMPARED, JOBS
from hack.benchmark.rows import MIB, Row
from hack.lab.bare_node import BareNode
from hack.lab.front import DISTANT, Front

ROWS = (*COMPARED, "memory", "scale")
_OURS, _ROUNDS = "staged", 3
_SHORTEST = 0.25
"""The worst row counts fewer seconds as this many."""
_FAR_BEHIND = 2
"""A peer that takes this many times as long as the best one does not get another round."""


class _Sample(NamedTuple):
    seconds: float
    requests: Counter[str]
    cpu: float


def measure(options) -> Iterator[Row]:
    apt.install("fuse3")
    others = peers.installed(options.peer)
    print(f"The peers are: {', '.join(others) or 'none'}.", file=sys.stderr)
    rows, rounds = options.row or ROWS, options.rounds or _ROUNDS
    return on_a_bare_node(_compare, rows=rows, others=others, rounds=rounds)


def _compare(node: BareNode, rows: list[str], others: list[str], rounds: int) -> Iterator[Row]:
    with Front(node.minio, **DISTANT) as store:
        race = _Race(node.start(), store, others)
        names = [name for name in COMPARED if name in rows]
        for _ in range(rounds):
            race.run_round(names)
        compared = [race.row(name) for name in names]
        yield from compared
        if len(compared) == len(COMPARED) and all(row.baseline for row in compared):
            yield from _targets(compared)
        if "memory" in rows:
            yield race.idle_memory()
        if "scale" in rows:
            yield from race.scale()


def _targets(rows: list[Row]) -> Iterator[Row]:
    medians = {r.name: (statistics.median(r.samples), statistics.median(r.baseline)) for r in rows}
    mean = statistics.geometric_mean(ours / best for ours, best in medians.values())
    yield Row("The geometric mean of those ratios", "x", [mean], at_most=0.5)
    ratio, name = max(
        (max(ours, _SHORTEST) / max(best, _SHORTEST), name)
        for name, (ours, best) in medians.items()
    )
    title = f"The worst of them, counting {_SHORTEST} s at least"
    yield Row(title, "x", [ratio], at_most=1.25, note=name)


def _family(pid: int) -> list[psutil.Process]:
    return [daemon := psutil.Process(pid), *daemon.children(recursive=True)]


class _Race:
    def __init__(self, node: BareNode, store: Front, others: list[str]) -> None:
        self._node, self._store, self._others = node, store, others
        self._samples: dict[str, dict[str, list[_Sample]]] = defaultdict(lambda: defaultdict(list))
        """By job, and then by file system."""

    def run_round(self, names: list[str]) -> None:
        for first in dict.fromkeys(JOBS[name].after or name for name in names):
            chain = [name for name in names if first in (name, JOBS[name].after)]
            plans = {
                system: [name for name in chain if self._competes(system, name)]
                for system in (_OURS, *self._others)
            }
            self._run_chain(first, plans)

    def row(self, name: str) -> Row:
        samples, times = self._samples[name], self._peers_times(name)
        best = min(times, key=times.get, default="")
        ours, theirs = ([s.seconds for s in samples.get(system, ())] for system in (_OURS, best))
        kinds = ", ".join(f"{n:,} {kind}" for kind, n in samples[_OURS][-1].requests.most_common())
        notes = [f"Ours: {kinds or 'no request'}"]
        for peer, seconds in times.items():
            requests = statistics.median_low(s.requests.total() for s in samples[peer])
            notes.append(f"{peer}: {seconds:.2f} s, {requests:,} requests")
        return Row(JOBS[name].title, "s", ours, best, theirs, note="; ".join(notes))

    def idle_memory(self) -> Row:
        used, bucket = {}, buckets.filled(self._node.minio, JOBS["small"].stored())
        for system in (_OURS, *self._others):
            with self._mounted(system, bucket) as (path, pid):
                os.listdir(path)
                time.sleep(2)
                used[system] = sum(each.memory_full_info().pss for each in _family(pid)) / MIB
        ours, best = used.pop(_OURS), min(used, key=used.get, default="")
        note = "; ".join(f"{peer}: {size:.0f} MiB" for peer, size in used.items())
        theirs, target = ([used[best]], 1) if best else ([], None)
        return Row("An idle volume's memory (PSS)", "MiB", [ours], best, theirs, target, note=note)

    def scale(self) -> Iterator[Row]:
        few, many = ["tar", "rm"], ["tar-many", "rm-many"]
        for names in (few, many):
            if not self._samples[names[-1]][_OURS]:
                self._run_chain(names[0], {_OURS: names})
        costs = {
            ("The daemon's CPU time", "s"): lambda sample: sample.cpu,
            ("Requests", "requests"): lambda sample: sample.requests.total(),
        }
        for (what, unit), cost in costs.items():
            large, small = (
                [sum(statistics.median(map(cost, self._samples[n][_OURS])) for n in names)]
                for names in (many, few)
            )
            title = f"{what} for `tar x` and `rm -r` of 20,000 files"
            yield Row(title, unit, large, "2,000 files", small, at_most=11)

    def _peers_times(self, name: str) -> dict[str, float]:
        return {
            system: statistics.median(sample.seconds for sample in samples)
            for system, samples in self._samples[name].items()
            if system != _OURS
        }

    def _competes(self, system: str, name: str) -> bool:
        if system in peers.ONLY_READS and JOBS[name].leaves:
            return False
        times = self._peers_times(name)
        return system not in times or times[system] <= _FAR_BEHIND * min(times.values()) + 1

    def _run_chain(self, first: str, plans: dict[str, list[str]]) -> None:
        """Each file system runs `first` and then its plan, on a new mount."""
        minio, bucket = self._node.minio, None
        for system in filter(plans.get, plans):
            if bucket is None:
                bucket = buckets.filled(minio, JOBS[first].stored())
            with self._mounted(system, bucket) as (path, pid):
                for name in dict.fromkeys([first, *plans[system]]):
                    self._samples[name][system].append(self._time(name, bucket, path, pid))
            if JOBS[first].leaves:
                minio.mc("rb", "--force", f"lab/{bucket}")
                bucket = None
        if bucket:
            minio.mc("rb", "--force", f"lab/{bucket}")

    def _time(self, name: str, bucket: str, path: Path, pid: int) -> _Sample:
        def cpu() -> float:
            return sum(sum(process.cpu_times()[:4]) for process in _family(pid))

        job, store = JOBS[name], self._store
        action = job.prepare(path)
        os.sync()
        since, used, started = len(store.requests), cpu(), time.monotonic()
        result = action()
        ended = time.monotonic()
        if job.leaves:
            stored = buckets.stored_at(self._node.minio, store, since, bucket, job.leaves())
            ended = max(ended, stored)
        elif not result():
            raise RuntimeError(f"{job.title}: {path} gave wrong bytes.")
        return _Sample(ended - started, store.counts(since), cpu() - used)

    @contextmanager
    def _mounted(self, system: str, bucket: str) -> Iterator[tuple[Path, int]]:
        if system == _OURS:
            options = self._store.option, f"metadata-ttl={peers.TRUST_SECONDS}"
            pod = self._node.pod(bucket, *options, writeMode="staged").publish()
            yield pod.target, pod.daemon["pid"]
            pod.unpublish()
        else:
            with peers.mounted(system, self._store.endpoint, bucket, self._node.minio.keys) as peer:
                yield peer
