"""`status --all-nodes` against a real API server, as the number of simulated nodes grows.

Every agent's pod has the address of one local server, which gives the metrics of a busy node.
"""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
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
        few, _ = _grow_and_ask(lab, 0, _FEW)
        many, peak = _grow_and_ask(lab, _FEW, _MANY)
    name = f"`status --all-nodes`, {_MANY:,} nodes"
    yield Row(name, "s", [many], f"{_FEW} nodes", [few], at_most=10)
    yield Row(f"{name}: peak memory", "MiB", [peak], at_most=200)


def _grow_and_ask(lab: Lab, start: int, nodes: int) -> tuple[float, float]:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: _add_node(lab, f"node-{number:04}"), range(start, nodes)))
    command = [Path(sys.executable).with_name("csi-node-agent"), "status", "-A", "-o", "json"]
    started = time.perf_counter()
    result = lab.run(sys.executable, "-c", _WITH_PEAK, *command)
    seconds, answer = time.perf_counter() - started, json.loads(result.stdout)
    reasons = [row["reason"] for row in answer["attention"]]
    if reasons != ["VolumeFailing"] * nodes or answer["couldNotCheck"]:
        raise RuntimeError(f"Not every node was heard: {set(reasons)} {answer['couldNotCheck']}")
    return seconds, int(result.stderr.split()[-1]) / 1024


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


def _page() -> str:
    """A node with ten volumes of which one fails, and with 60 series of I/O for each."""
    lines = ['build_info{version="0"} 1.0', 'findings{reason="VolumeFailing"} 1.0']
    for number in range(_VOLUMES):
        labels = f'daemon="{number}",volume="pv-{number}"'
        lines.append(f"s3_volume_failing{{{labels}}} {float(number == 0)}")
        lines += (f's3_first_byte_seconds_bucket{{{labels},le="{n}"}} 1.0' for n in range(60))
    return "".join(f"csi_node_agent_{line}\n" for line in lines)
