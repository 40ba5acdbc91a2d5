"""The answer to `status --all-nodes`. Lists are read a page at a time, and only rows are kept."""

from collections import defaultdict
from dataclasses import dataclass, field

from agent.cli.remote.attention import FULL, Row, of_metrics, of_node, without_repeats
from agent.cli.remote.late_files import with_late_files
from agent.cli.remote.reader import Reader, name_of, port_of, time_of
from agent.cli.remote.text import age_of
from agent.kube.claims import claim_names
from agent.kube.client import ApiError, Json
from agent.kube.fields import condition
from agent.kube.leases import Lease, Leases, Purpose
from agent.report.control import SCHEMA_VERSION

EVENTS = "source=csi-node-agent"
"""Selects the Events that agents post."""

_MOST_READ_BY_NAME = 10


@dataclass(frozen=True)
class _AgentPod:
    name: str
    node: str
    port: int
    is_ready: bool
    stopped: str
    """Why it is not running, if it is not."""


@dataclass(frozen=True)
class _Reply:
    rows: list[Row] = field(default_factory=list)
    is_heard: bool = False
    silence: str = ""
    """The error of the API server's proxy, if that did not reach the agent."""


@dataclass(frozen=True)
class NodeReport:
    rows: list[Row]
    is_heard: bool
    """Whether the node's agent answered, so that the rows have every open finding."""


def overview(reader: Reader) -> Json:
    """What needs attention on all nodes. Raises ApiError if it sees no Nodes."""
    agents, templates = _agents(reader, "spec.nodeName!="), _templates(reader)
    attached: dict[str, list[str]] = defaultdict(list)
    with reader.trying("attachments"):  # Before the Nodes, or a new node would seem to have gone.
        for item in reader.items("/apis/storage.k8s.io/v1/volumeattachments"):
            volume = item["spec"]["source"].get("persistentVolumeName")
            attached[item["spec"]["nodeName"]].append(volume or item["metadata"]["name"])
    late: list[Lease] = []
    with reader.trying("late staged files"):
        late = list(Leases(reader.api).all(Purpose.LATE_FILES))

    rows: list[Row] = []
    nodes: dict[str, str] = {}
    served = {agent.node for agent in agents or ()}
    for node in reader.items("/api/v1/nodes"):
        name = node["metadata"]["name"]
        nodes[name] = node["metadata"].get("uid")
        rows += of_node(node, templates, None if agents is None else name in served)
    for name in attached.keys() - nodes:
        rows.append(Row(name, "NodeGone", "Volumes are still attached to it.", attached[name]))

    present = [agent for agent in agents or () if agent.node in nodes]
    reported = [row for reply in _ask_all(reader, present) for row in reply.rows]
    quote_events(reader, reported)
    rows = with_late_files(without_repeats(rows + reported), late, nodes)
    rows.sort(key=lambda row: (row.node, row.reason))
    described = with_claims(reader, rows)
    return {
        "schemaVersion": SCHEMA_VERSION,
        "nodes": len(nodes),
        "agents": None if agents is None else len(present),
        "attention": _without_mended_mounts(
            reader, [row for row in described if row["reason"] not in FULL]
        ),
        "full": [row for row in described if row["reason"] in FULL],
        "couldNotCheck": reader.gaps,
    }


def node_report(reader: Reader, node: Json) -> NodeReport:
    """The rows of one node, with no Event quoted."""
    agents = _agents(reader, f"spec.nodeName={node['metadata']['name']}")
    rows = list(of_node(node, _templates(reader), None if agents is None else bool(agents)))
    replies = _ask_all(reader, agents or [])
    rows += (row for reply in replies for row in reply.rows)
    return NodeReport(without_repeats(rows), any(reply.is_heard for reply in replies))


def _templates(reader: Reader) -> list[Json]:
    with reader.trying("which nodes should have an agent"):
        return reader.templates
    return []


def _agents(reader: Reader, selector: str) -> list[_AgentPod] | None:
    with reader.trying("the agents"):
        return list(map(_agent, reader.ours("pods", fieldSelector=selector)))
    return None


def _agent(pod: Json) -> _AgentPod:
    containers = pod["status"].get("containerStatuses") or ()
    waiting = [c["state"]["waiting"].get("reason") for c in containers if "waiting" in c["state"]]
    phase = pod["status"].get("phase")
    return _AgentPod(
        name_of(pod["metadata"]),
        pod["spec"]["nodeName"],
        port_of(pod),
        is_ready=condition(pod, "Ready").get("status") == "True",
        stopped=next(filter(None, waiting), "" if phase == "Running" else str(phase)),
    )


def _ask_all(reader: Reader, agents: list[_AgentPod]) -> list[_Reply]:
    """kubelet reaches a ready agent. So if the API server does not, the way there is closed."""
    ready = [agent for agent in agents if agent.is_ready]
    replies = reader.each(lambda agent: _ask(reader, agent), ready, lambda r: not r.is_heard)
    if silent := [reply.silence for reply in replies if reply.silence]:
        count = len(silent) + len(ready) - len(replies)
        reader.note_gap(
            f"the findings of {count} of {len(agents)} agents",
            f"they are ready, but the API server does not reach port {ready[0].port} of their pods "
            f"({silent[0]}). Open that port to the control plane, or ask one agent with --node",
        )
    unready = [agent for agent in agents if not agent.is_ready]
    if silent and not any(reply.is_heard for reply in replies):
        return replies + [_down(agent, "is not ready.") for agent in unready]
    return replies + reader.each(lambda agent: _ask(reader, agent), unready, lambda _: False)


def _down(agent: _AgentPod, state: str) -> _Reply:
    state = f"is not running: {agent.stopped}." if agent.stopped else state
    return _Reply([Row(agent.node, "AgentDown", f"Pod {agent.name} {state}")])


def _ask(reader: Reader, agent: _AgentPod) -> _Reply:
    if agent.stopped:
        return _down(agent, "")
    with reader.trying("the agents' findings"):
        try:
            page = reader.metrics(agent.name, agent.port)
            return _Reply(list(of_metrics(agent.node, page)), is_heard=True)
        except ApiError as error:
            if error.status in (401, 403, 429):  # That says nothing about the node.
                raise
            why = str(error).removeprefix("cannot reach the API server: ")[:300]
            if agent.is_ready:
                return _Reply(silence=why)
        except (ValueError, KeyError) as error:
            why = f"its metrics cannot be read: {error}"[:300]
        return _down(agent, f"does not answer: {why}")
    return _Reply()


def quote_events(reader: Reader, rows: list[Row]) -> None:
    """Adds to each row its last Event, since metrics count findings but do not have their words."""
    wanted = {(row.node, row.reason): row for row in rows if row.reason not in FULL}
    latest: dict[tuple[str, str], Json] = {}
    with reader.trying("the findings' Events"):
        for event in reader.items("/api/v1/events", fieldSelector=EVENTS) if wanted else ():
            if (key := (event["source"].get("host"), event.get("reason"))) in wanted:
                latest[key] = max(latest.get(key, event), event, key=time_of)
    for key, event in latest.items():
        about = event["involvedObject"]
        where = f", on pod {name_of(about)}" if about.get("kind") == "Pod" else ""
        wanted[
            key
        ].message += f" Last Event, {age_of(time_of(event))} ago{where}: {event.get('message')}"


def with_claims(reader: Reader, rows: list[Row]) -> list[Json]:
    """The rows as JSON, with the claim of each volume."""
    claims = {}
    wanted = {volume for row in rows for volume in row.volumes}
    with reader.trying("the volumes' claims"):
        is_few = len(wanted) <= _MOST_READ_BY_NAME
        for pv in (
            map(reader.lookup.pv, wanted) if is_few else reader.items("/api/v1/persistentvolumes")
        ):
            if pv and (name := pv["metadata"]["name"]) in wanted and "claimRef" in pv["spec"]:
                claims[name] = name_of(pv["spec"]["claimRef"])
    return [
        {"node": row.node, "reason": row.reason, "message": row.message}
        | {"volumes": [{"volume": v, "claim": claims.get(v)} for v in row.volumes]}
        for row in rows
    ]


def _without_mended_mounts(reader: Reader, rows: list[Json]) -> list[Json]:
    """Metrics name each volume that has ever failed to mount. This keeps those that pods await."""
    failing = [row for row in rows if row["reason"] == "PublishFailed"]
    with reader.trying("which mounts still fail"):
        pods = reader.items("/api/v1/pods", fieldSelector="status.phase=Pending") if failing else ()
        awaited = {
            (pod["spec"].get("nodeName"), f"{pod['metadata']['namespace']}/{claim}")
            for pod in pods
            for claim in claim_names(pod)
        }
        for row in failing:
            row["volumes"] = [
                v for v in row["volumes"] if not v["claim"] or (row["node"], v["claim"]) in awaited
            ]
    return rows
