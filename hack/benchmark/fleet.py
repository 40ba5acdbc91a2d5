"""What many agents ask of one real API server, from its audit log, scaled to a large cluster."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from hack.benchmark.gate import NO_KUBELET
from hack.benchmark.rows import Row
from hack.lab import objects
from hack.lab.agent import AgentProcess
from hack.lab.cluster import Lab, start_lab
from hack.lab.options import Options

_NODES = 5000
_PODS, _CLAIMS = 10, 3
_START_UP = 45
_OUTAGE = 20
_JITTER = 30


def measure(options) -> Iterator[Row]:
    with start_lab(Options(audit=True, **NO_KUBELET)) as lab:
        names = [f"fleet-{number:04}" for number in range(options.agents)]
        accounts = "--group=system:serviceaccounts:default"
        lab.kubectl(
            "create", "clusterrolebinding", "fleet", "--clusterrole=cluster-admin", accounts
        )
        for name in names:
            _make_node(lab, name)
        # A first run leaves each Node as a restart finds it: with its condition set.
        for name in names:
            _start(lab, name).process.stop()
        started = time.time()
        agents = [_start(lab, name) for name in names]
        time.sleep(_START_UP)
        resting = time.time()
        time.sleep(options.idle)
        requests, ended = _requests(lab, started), time.time()

        at_rest = {name: [t for t, _ in requests[name] if t > resting] for name in names}
        rates = [len(times) / (ended - resting) * 60 for times in at_rest.values()]
        mean = sum(rates) / len(rates)
        fleet = f"{len(names)} agents"
        yield Row(f"Requests at rest per agent, watches too (mean of {fleet})", "a minute", [mean])
        yield Row(f"{_NODES:,} nodes at rest", "requests/s", [mean / 60 * _NODES])

        # This machine cannot start them all at once, so each is timed from its own first request.
        offsets = [[(t - each[0][0], verb) for t, verb in each] for each in requests.values()]
        early = [[request for request in each if request[0] < _START_UP] for each in offsets]
        yield Row(f"Requests in one agent's first {_START_UP} s", "requests", list(map(len, early)))
        yield from _peaks("restart in the same instant", early)

        lab.stop_apiserver()
        time.sleep(_OUTAGE)
        back = time.time()
        lab.start_apiserver()
        time.sleep(_START_UP)
        after = [[(t - back, verb) for t, verb in each] for each in _requests(lab, back).values()]
        yield from _peaks(f"reconnect after a {_OUTAGE} s outage", after)

        for agent in agents:
            agent.process.stop()
        stopped, up_at = time.time(), {}
        for name in names:
            _start(lab, name, f"--start-jitter={_JITTER}s", until="/livez")
            up_at[name] = time.time()
        time.sleep(_JITTER + _START_UP)
        spread = [
            [(t - up_at[name], verb) for t, verb in each]
            for name, each in _requests(lab, stopped).items()
        ]
        yield from _peaks(f"restart together with --start-jitter={_JITTER}s", spread)


def _peaks(situation: str, agents: list[list[tuple[float, str]]]) -> Iterator[Row]:
    seconds = Counter(int(offset) for each in agents for offset, verb in each if verb != "watch")
    peak = max(seconds.values()) / len(agents) * _NODES
    yield Row(f"{_NODES:,} nodes {situation}: busiest second", "requests besides watches", [peak])


def _make_node(lab: Lab, name: str) -> None:
    driver = {"name": "disks.example.com", "nodeID": name, "allocatable": {"count": 25}}
    csinode = objects.resource("CSINode", name, api="storage.k8s.io/v1", spec={"drivers": [driver]})
    lab.apply(objects.resource("Node", name), csinode)
    lab.apply(objects.resource("ServiceAccount", name, "default"))
    for number in range(_PODS):
        item = f"{name}-{number}"
        if number < _CLAIMS:
            lab.apply(*objects.volume(item, driver["name"]))
        lab.apply(
            objects.pod(item, claims={"/data": item} if number < _CLAIMS else {}, nodeName=name)
        )


def _start(lab: Lab, name: str, *more: str, until: str = "/readyz") -> AgentProcess:
    folder = lab.machine.folder / name
    (folder / "plugins_registry").mkdir(parents=True, exist_ok=True)
    flags = ["--no-s3", f"--kubelet-dir={folder}", f"--control-socket={folder}/control.sock"]
    port, kubeconfig = 20000 + int(name[-4:]), lab.kubeconfig_for(name)
    agent = AgentProcess(lab, *flags, *more, node=name, port=port, kubeconfig=kubeconfig)
    agent.wait_ready(until)
    return agent


def _requests(lab: Lab, since: float) -> dict[str, list[tuple[float, str]]]:
    """Times and verbs by node. Each agent has a service account with its node's name."""
    by_node, seen = defaultdict(list), set()
    for event in lab.control_plane.audit_events():
        when = datetime.fromisoformat(event["requestReceivedTimestamp"]).timestamp()
        node = re.search(r"fleet-\d{4}", event["user"].get("username", ""))
        ours = event.get("userAgent", "").startswith("csi-node-agent")
        if ours and node and when >= since and event["auditID"] not in seen:
            seen.add(event["auditID"])
            by_node[node[0]].append((when, event["verb"]))
    return {node: sorted(requests) for node, requests in by_node.items()}
