"""`status` and `explain` from a laptop, against a real API server, as simulated nodes are added.

Every agent's pod has the address of one local server, which gives the metrics of a busy node.
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from hack.benchmark.gate import NO_KUBELET
from hack.benchmark.rows import Row
from hack.lab import objects
from hack.lab.agent import PORT
from hack.lab.cluster import Lab, start_lab
from hack.lab.network import NODE_IP
from hack.lab.options import Options
from hack.lab.scrape import fetch
from hack.lab.waiting import wait_until

_FEW, _MANY = 100, 1000
_VOLUMES = 10
_CLAIMS = 3
_DRIVER = "disk.csi.test"
_READ = re.compile(r'resource="(\w*nodes|pods|\w*volume\w+|events|daemonsets)"')
_LABELS = {"app.kubernetes.io/part-of": "csi-node-agent", "app.kubernetes.io/component": "agent"}
_SERVER = """
import http.server as h, sys
h.ThreadingHTTPServer.request_queue_size = 128
h.SimpleHTTPRequestHandler.protocol_version = "HTTP/1.1"
serve = lambda *a: h.SimpleHTTPRequestHandler(*a, directory=sys.argv[1])
h.ThreadingHTTPServer(("", int(sys.argv[2])), serve).serve_forever()
"""
_WITH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""


def measure(options) -> Iterator[Row]:
    with start_lab(Options(**NO_KUBELET)) as lab:
        lab.control_plane.controller_manager.stop()
        lab.control_plane.scheduler.stop()
        folder = lab.machine.folder / "port"
        folder.mkdir()
        (folder / "metrics").write_text(_page())
        lab.spawn(sys.executable, "-c", _SERVER, folder, str(PORT), name="metrics")
        url = f"http://{NODE_IP}:{PORT}/metrics"
        wait_until(lambda: fetch(url, timeout=5), "the metrics", ignore=OSError)
        few, many = _grow_and_ask(lab, 0, _FEW), _grow_and_ask(lab, _FEW, _MANY)
    for command, cost in many.items():
        name, before = f"`{command}`, {_MANY:,} nodes", few[command]
        for what, unit, field in (("", "s", 0), (": CPU time", "s", 1), (": requests", "", 2)):
            yield Row(
                name + what, unit, [cost[field]], f"{_FEW} nodes", [before[field]], at_most=10
            )
        yield Row(f"{name}: peak memory", "MiB", [cost.mebibytes], at_most=200)


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    requests: float
    mebibytes: float


def _grow_and_ask(lab: Lab, start: int, nodes: int) -> dict[str, _Cost]:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _add_node(lab, f"node-{number:04}"), range(start, nodes)))
    is_right = {
        "status --all-nodes": lambda answer: (
            [row["reason"] for row in answer["attention"]] == ["VolumeFailing"] * nodes
        ),
        "status --slots": lambda answer: (
            [row["drivers"][0]["used"] for row in answer["slots"]] == [_CLAIMS] * nodes
        ),
        "explain pod/node-0000-user": lambda answer: answer["verdict"]["state"] == "fine",
    }
    program, costs = Path(sys.executable).with_name("csi-node-agent"), {}
    for command, check in is_right.items():
        arguments = [*command.split(), "-o", "json", "--agent-namespace=default"]
        before, started = _requests(lab), time.perf_counter()
        result = lab.run(sys.executable, "-c", _WITH_PEAK, program, *arguments)
        seconds, answer = time.perf_counter() - started, json.loads(result.stdout)
        if not check(answer) or answer["couldNotCheck"]:
            raise RuntimeError(f"`{command}` gave a wrong answer: {result.stdout[:2000]}")
        cpu, peak = map(float, result.stderr.split()[-2:])
        costs[command] = _Cost(seconds, cpu, _requests(lab) - before, peak / 1024)
    return costs


def _requests(lab: Lab) -> float:
    """The requests so far for the kinds that the commands read, by the API server's own count."""
    lines = lab.api.request("GET", "/metrics").text.splitlines()
    counts = (line for line in lines if line.startswith("apiserver_request_total{"))
    return sum(float(line.split()[-1]) for line in counts if _READ.search(line))


def _add_node(lab: Lab, name: str) -> None:
    # Most of a real Node's size is its list of images.
    images = [{"names": [f"example.com/{n}@sha256:{n:064}"], "sizeBytes": n} for n in range(50)]
    node = objects.resource("Node", name, status={"images": images})
    ports = [{"name": "http", "containerPort": PORT}]
    spec = {"nodeName": name, "containers": [{"name": "agent", "image": "none", "ports": ports}]}
    pod = objects.resource("Pod", name, spec=spec)
    pod["metadata"]["labels"] = _LABELS
    lab.api.request("POST", "/api/v1/nodes", json=node)
    lab.api.request("POST", "/api/v1/namespaces/default/pods", json=pod)
    lab.patch("Pod", name, {"status": {"phase": "Running", "podIP": NODE_IP}}, subresource="status")
    entry = {"name": _DRIVER, "nodeID": name, "allocatable": {"count": 25}}
    csinode = objects.resource("CSINode", name, api="storage.k8s.io/v1", spec={"drivers": [entry]})
    lab.api.request("POST", "/apis/storage.k8s.io/v1/csinodes", json=csinode)
    claims = {f"/{number}": f"{name}-{number}" for number in range(_CLAIMS)}
    for pv, claim in (objects.volume(each, _DRIVER) for each in claims.values()):
        lab.api.request("POST", "/api/v1/persistentvolumes", json=pv)
        lab.api.request("POST", "/api/v1/namespaces/default/persistentvolumeclaims", json=claim)
    volumes = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims.values()]
    user = objects.resource("Pod", f"{name}-user", spec=spec | {"volumes": volumes})
    lab.api.request("POST", "/api/v1/namespaces/default/pods", json=user)
    lab.patch("Pod", f"{name}-user", {"status": {"phase": "Running"}}, subresource="status")


def _page() -> str:
    """A node with ten volumes of which one fails, and with 60 series of I/O for each."""
    lines = ['build_info{version="0"} 1.0', 'findings{reason="VolumeFailing"} 1.0']
    for number in range(_VOLUMES):
        labels = f'daemon="{number}",volume="pv-{number}"'
        lines.append(f"s3_volume_failing{{{labels}}} {float(number == 0)}")
        lines += (f's3_first_byte_seconds_bucket{{{labels},le="{n}"}} 1.0' for n in range(60))
    return "".join(f"csi_node_agent_{line}\n" for line in lines)
