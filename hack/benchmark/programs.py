"""Everyday programs in a real pod: on a staged volume with default options, a disk and GeeseFS."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.helpers.stagedfs import BARRIER
from hack import apt
from hack.benchmark import buckets, peers
from hack.benchmark.in_a_pod import PROGRAMS
from hack.benchmark.rows import Row
from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.cluster import Lab, start_lab
from hack.lab.everyday import SIZES
from hack.lab.front import DISTANT, Front
from hack.lab.network import NODE_IP
from hack.lab.programs import libraries
from hack.lab.waiting import wait_until
from hack.paths import CACHE, REPO

_WAITS = {"disk": "true", "staged": f"cat /staged/{BARRIER}", "geesefs": "sync /geesefs"}
"""By the name of each mount in the pod, the command that waits until its files are stored."""
_PATIENCE = {"disk": 120, "staged": 120, "geesefs": 30}
"""In seconds. GeeseFS stores the whole database at each commit, which would take ten minutes."""
_LENT = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", sys.base_prefix, CACHE, REPO)
"""The pod runs the host's programs, so that it needs no image with them."""


def measure(options) -> Iterator[Row]:
    apt.install("fuse3", "git", "rsync")
    python_path = f"{libraries()}:{REPO}"
    mounts = ["disk", "staged", *({"geesefs"} & {*peers.installed(options.peer)})]
    cases = {
        str(number): (label, size)
        for number, (label, size) in enumerate(itertools.product(PROGRAMS, SIZES))
        if any(text in f"{label}, {size}" for text in options.program or [""])
    }
    with start_lab() as lab, Front(lab.minio, host=NODE_IP, **DISTANT) as store:
        AgentRelease(lab).install()
        _start_pod(lab, store, mounts, _make_inputs(lab.machine.folder / "disk", cases))
        with _timer(lab, python_path) as timed:
            for folder, (label, size) in cases.items():
                results = {}
                for mount in mounts:
                    since = len(store.requests)
                    results[mount] = timed(label, size, mount, folder)
                    results[mount]["requests"] = len(store.requests) - since
                if row := _row(f"{label}, {size}", results):
                    yield row


def _make_inputs(disk: Path, cases: dict[str, tuple[str, str]]) -> dict[str, bytes]:
    for folder, (label, size) in cases.items():
        (disk / folder).mkdir(parents=True)
        if make_input := PROGRAMS[label].make_input:
            make_input(disk / folder, SIZES[size])
    files = filter(Path.is_file, disk.rglob("*"))
    return {str(file.relative_to(disk)): file.read_bytes() for file in files}


def _start_pod(lab: Lab, store: Front, mounts: list[str], inputs: dict[str, bytes]) -> None:
    bucket, staged = buckets.filled(lab.minio, inputs), {"writeMode": "staged"}
    lab.apply(*objects.s3_volume("staged", bucket, store.endpoint, attributes=staged))
    sources = {str(path): str(path) for path in _LENT if os.path.exists(path)}
    sources["/disk"] = str(lab.machine.folder / "disk")
    if "geesefs" in mounts:
        lab.path(path := sources.setdefault("/geesefs", "/var/lib/geesefs")).mkdir()
        argv = peers.command("geesefs", store.endpoint, buckets.filled(lab.minio, inputs), path, "")
        lab.spawn(*argv, env=peers.environment(lab.minio.keys))
        wait_until(lambda: any(path in line for line in lab.mounts()), "geesefs to mount")
    pod = objects.pod("programs", claims={"/staged": "staged"})
    for number, (path, source) in enumerate(sources.items()):
        name, is_lent = f"host-{number}", path == source
        pod["spec"]["volumes"].append({"name": name, "hostPath": {"path": source}})
        mount = {"name": name, "mountPath": path, "readOnly": is_lent}
        pod["spec"]["containers"][0]["volumeMounts"].append(mount)
    lab.apply(pod)
    lab.wait_running("programs")


@contextmanager
def _timer(lab: Lab, python_path: str) -> Iterator[Callable[..., dict]]:
    def timed(label: str, size: str, mount: str, folder: str) -> dict:
        order = {"label": label, "size": size, "folder": f"/{mount}/{folder}"}
        order |= {"wait": _WAITS[mount], "patience": _PATIENCE[mount]}
        print(json.dumps(order), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"The pod's program ended at {label}, on {mount}.")
        return json.loads(answer)

    inside = ["env", "PATH=/usr/bin:/bin", f"PYTHONPATH={python_path}", "HOME=/tmp"]
    inside += [sys.executable, "-m", "hack.benchmark.in_a_pod"]
    command = lab.machine.wrap(["kubectl", "exec", "--stdin", "programs", "--", *inside])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=lab.machine.env, text=True, **pipes) as process:
        yield timed


def _row(title: str, results: dict[str, dict]) -> Row | None:
    disk, ours = results.pop("disk"), results["staged"]
    if failure := disk.get("failure") or ours.get("failure"):
        where = "a plain disk" if "failure" in disk else "a staged volume"
        print(f"{title} FAILS on {where}: {failure}", file=sys.stderr)
        return None
    notes = [
        f"{mount} fails ({result['failure']!r})"
        if "failure" in result
        else f"{mount}: ran {result['ran']:.2f} s, stored after {result['stored']:.2f} s, "
        f"{result['requests']:,} requests"
        for mount, result in results.items()
    ]
    return Row(title, "s", [ours["stored"]], "a plain disk", [disk["ran"]], note="; ".join(notes))
