"""From a CSINode entry to the taint gone, against a real API server."""

import itertools
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from agent.kube.client import JSON_PATCH, Api, ApiError
from agent.kube.cluster import Cluster
from hack.benchmark.rows import Row, milliseconds
from hack.lab.agent import AgentProcess
from hack.lab.cluster import Lab, start_lab
from hack.lab.gated_node import KEY, GatedNode, entry, taint
from hack.lab.options import Options
from hack.lab.waiting import wait_until

# With no kubelet, this controller would taint and drain the nodes under the benchmark.
NO_KUBELET = {
    "node": False,
    "minio": False,
    "controller_flags": ("--controllers=*,-nodelifecycle",),
}

_DRIVER = "bench.example.com"
_JOINS = 200
_STUCK_AFTER = 30


def measure(_options: object) -> Iterator[Row]:
    with start_lab(Options(**NO_KUBELET)) as lab, GatedNode(lab, lab.machine.folder) as node:
        node.plugin(_DRIVER, limit=5)
        flags = ["--no-s3", f"--driver={_DRIVER}", f"--kubelet-dir={node.kubelet_dir}"]
        flags.append(f"--control-socket={lab.machine.folder}/control.sock")
        joins, direct = _Joins(lab, node), Api(str(lab.kubeconfig))
        bare = [joins.by_hand(direct) for _ in range(_JOINS)]
        with AgentProcess(lab, *flags, node=node.name) as agent:
            agent.wait_ready()
            plain = [joins.by_agent() for _ in range(_JOINS)]
        yield Row("CSINode entry to taint gone", "ms", plain, "a bare GET and PATCH", bare, 3)

        node.proxy.before = joins.race
        model = [joins.by_hand(Api(str(node.proxy.kubeconfig)), conflicts=3) for _ in range(3)]
        with AgentProcess(lab, *flags, node=node.name, kubeconfig=node.proxy.kubeconfig) as agent:
            agent.wait_ready()
            raced = [joins.by_agent(conflicts=3) for _ in range(_JOINS)]
        name = "a model of the AWS drivers' schedule"
        yield Row("The same, after three conflicts", "ms", raced, name, model, 1 / 20)
        stuck = sum(ms >= _STUCK_AFTER * 1000 for ms in raced)
        yield Row(f"Joins stuck, of {_JOINS}", "joins", [stuck], at_most=0)


class _Joins:
    """Makes the one Node join again and again.

    A join is the taint put back and the entry taken away, on the one Node.
    """

    def __init__(self, lab: Lab, node: GatedNode) -> None:
        self._node, self._conflicts, self._values = node, 0, itertools.count()
        self._api = Api(str(lab.kubeconfig))
        self._path = Cluster(self._api, node.name).node_path
        self._changes: queue.Queue[tuple[float, bool]] = queue.Queue()
        threading.Thread(target=self._watch, daemon=True).start()

    def race(self, request) -> None:
        """Edit the taints between the agent's read and its patch, as another controller would."""
        if request.patches_taints and self._conflicts:
            self._conflicts -= 1
            other = taint("example.com/other", value=str(next(self._values)))
            self._node.set_taints(other, taint())

    def by_agent(self, conflicts: int = 0) -> float:
        self._node.set_entries()
        wait_until(lambda: not self._node.status()["gate"]["drivers"][0]["ready"], interval=0.005)
        self._arrive(conflicts)
        self._node.set_entries(entry(_DRIVER, 5))
        written = time.perf_counter()
        try:
            lifted = self._lifted_at()
        except queue.Empty:
            assert self._node.taints(), "the taint went, but the benchmark's watch missed it"
            return _STUCK_AFTER * 1000
        assert self._conflicts == 0
        return (lifted - written) * 1000

    def by_hand(self, api: Api, conflicts: int = 0) -> float:
        def lift() -> None:
            for attempt in itertools.count():
                taints = api.get(self._path)["spec"]["taints"]
                kept = [each for each in taints if each["key"] != KEY]
                patch = [
                    {"op": "test", "path": "/spec/taints", "value": taints},
                    {"op": "replace", "path": "/spec/taints", "value": kept},
                ]
                try:
                    api.patch(self._path, patch, JSON_PATCH)
                    return
                except ApiError:
                    time.sleep(2 * 1.5**attempt)

        self._arrive(conflicts)
        return milliseconds(lift)

    def _arrive(self, conflicts: int) -> None:
        self._node.set_taints(taint())
        time.sleep(0.1)  # Until whatever the change set off is over.
        while not self._changes.empty():
            self._changes.get()
        self._conflicts = conflicts

    def _lifted_at(self) -> float:
        while True:
            when, tainted = self._changes.get(timeout=_STUCK_AFTER)
            if not tainted:
                return when

    def _watch(self) -> None:
        version = self._node.read()["metadata"]["resourceVersion"]
        query = {"fieldSelector": f"metadata.name={self._node.name}", "resourceVersion": version}
        with suppress(ApiError):  # The lab has gone.
            for event in self._api.watch("/api/v1/nodes", 3600, **query):
                if event["type"] == "MODIFIED":
                    keys = [each["key"] for each in event["object"]["spec"].get("taints", [])]
                    self._changes.put((time.perf_counter(), KEY in keys))
