"""The answer to `status --all-nodes`. Lists are read a page at a time, and only rows are kept."""

from collections import defaultdict
from dataclasses import dataclass

from agent.cli.remote.attention import Row, of_metrics, of_node
from agent.cli.remote.reader import Reader, name_of, port_of, time_of
from agent.kube.client import ApiError, Json
from agent.report.control import SCHEMA_VERSION

EVENTS = "source=csi-node-agent"
"""Selects the Events that agents post."""


@dataclass(frozen=True)
class _Agent:
    pod: str
    node: str
    port: int
    stopped: str
    """Why it is not running, if it is not."""


def overview(reader: Reader, only: str = "") -> Json:
    """What needs attention on all nodes, or on `only` one. Raises ApiError if it sees no Nodes."""
    templates: list[Json] = []
    agents: list[_Agent] | None = None
    attached: dict[str, list[str]] = defaultdict(list)
    with reader.trying("which nodes should have an agent"):
        templates = reader.templates()
    with reader.trying("the agents"):
        pods = reader.ours("pods", fieldSelector=f"spec.nodeName{'=' if only else '!='}{only}")
        agents = list(map(_agent, pods))
    with reader.trying("attachments"):  # Before the Nodes, or a new node would seem to have gone.
        for item in () if only else reader.items("/apis/storage.k8s.io/v1/volumeattachments"):
            volume = item["spec"]["source"].get("persistentVolumeName")
            attached[item["spec"]["nodeName"]].append(volume or item["metadata"]["name"])

    rows: list[Row] = []
    nodes, served = set(), {agent.node for agent in agents or ()}
    for node in reader.items("/api/v1/nodes", fieldSelector=only and f"metadata.name={only}"):
        nodes.add(name := node["metadata"]["name"])
        rows += of_node(node, templates, None if agents is None else name in served)
    for name in attached.keys() - nodes:
        rows.append(Row(name, "NodeGone", "Volumes are still attached to it.", attached[name]))
    if only and not nodes:
        rows.append(Row(only, "NodeGone", "The cluster has no such Node."))

    present = [agent for agent in agents or () if agent.node in nodes]
    answers = reader.each(lambda agent: _ask(reader, agent), present)
    reported = [row for answer in answers for row in answer]
    _quote_events(reader, reported)
    rows = sorted(rows + reported, key=lambda row: (row.node, row.reason))
    return {
        "schemaVersion": SCHEMA_VERSION,
        "nodes": len(nodes),
        "agents": None if agents is None else len(present),
        "attention": _with_claims(reader, rows),
        "couldNotCheck": reader.gaps,
    }


def _agent(pod: Json) -> _Agent:
    containers = pod["status"].get("containerStatuses") or ()
    waiting = [c["state"]["waiting"].get("reason") for c in containers if "waiting" in c["state"]]
    phase = pod["status"].get("phase")
    stopped = next(filter(None, waiting), "" if phase == "Running" else str(phase))
    return _Agent(name_of(pod["metadata"]), pod["spec"]["nodeName"], port_of(pod), stopped)


def _ask(reader: Reader, agent: _Agent) -> list[Row]:
    if agent.stopped:
        return [Row(agent.node, "AgentDown", f"Pod {agent.pod} is not running: {agent.stopped}.")]
    with reader.trying("the agents' findings"):
        try:
            return list(of_metrics(agent.node, reader.metrics(agent.pod, agent.port)))
        except ApiError as error:
            if error.status in (401, 403):  # That says nothing about the node.
                raise
            why = str(error).removeprefix("cannot reach the API server: ")
        except (ValueError, KeyError) as error:
            why = f"its metrics cannot be read: {error}"
        return [Row(agent.node, "AgentDown", f"Pod {agent.pod} does not answer: {why[:300]}")]
    return []


def _quote_events(reader: Reader, rows: list[Row]) -> None:
    """Metrics only count findings. Their words and their pods are in Events."""
    latest: dict[tuple[str, str], tuple[str, str]] = {(r.node, r.reason): ("", "") for r in rows}
    with reader.trying("the findings' Events"):
        for event in reader.items("/api/v1/events", fieldSelector=EVENTS) if rows else ():
            key, about = (event["source"].get("host"), event.get("reason")), event["involvedObject"]
            if key in latest:
                where = f", on pod {name_of(about)}" if about.get("kind") == "Pod" else ""
                said = f" Last Event{where}: {event.get('message')}"
                latest[key] = max(latest[key], (time_of(event), said))
    for row in rows:
        row.message += latest[row.node, row.reason][1]


def _with_claims(reader: Reader, rows: list[Row]) -> list[Json]:
    claims = {}
    wanted = {volume for row in rows for volume in row.volumes}
    with reader.trying("the volumes' claims"):
        for pv in reader.items("/api/v1/persistentvolumes") if wanted else ():
            if (name := pv["metadata"]["name"]) in wanted and "claimRef" in pv["spec"]:
                claims[name] = name_of(pv["spec"]["claimRef"])
    return [
        vars(row) | {"volumes": [{"volume": v, "claim": claims.get(v)} for v in row.volumes]}
        for row in rows
    ]
