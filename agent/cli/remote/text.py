"""The answers from a kubeconfig, as text."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from agent.base.units import format_duration
from agent.cli.terminal import a_few, explanation, gaps, is_wide, paragraph, sections, table

_Json = dict[str, Any]
_MOST_FULL = 10


def age_of(stamp: str) -> str:
    return format_duration((datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds())


def usage(slots: _Json) -> str:
    return str(slots["used"]) + ("" if slots["limit"] is None else f"/{slots['limit']}")


def _summary(answer: _Json, *sentences: str) -> str:
    return paragraph(" ".join((f"Context {answer['context']}.", *sentences)))


def overview(answer: _Json) -> str:
    troubled, full = (len({row["node"] for row in answer[key]}) for key in ("attention", "full"))
    agents = "unknown" if answer["agents"] is None else answer["agents"]
    counts = f"Nodes: {answer['nodes']}. Agents: {agents}. Nodes that need attention: {troubled}."
    if troubled:
        counts += " `kubectl csi-node-agent explain node/NAME` gives the cause and the next step."
    if full:
        counts += f" Nodes with no free slot: {full}; see `kubectl csi-node-agent status --slots`."
    rows = answer["attention"] + answer["full"][: None if is_wide() else _MOST_FULL]
    return sections((_rows(rows), gaps(answer), _summary(answer, counts)))


def _rows(rows: list[_Json]) -> str:
    def details(row: _Json) -> str:
        names = [
            v["volume"] + (f" (claim {v['claim']})" if v["claim"] else "") for v in row["volumes"]
        ]
        return str(row["message"]) + (f" Volumes: {a_few(names)}." if names else "")

    return table(
        ("NODE", "REASON", "DETAILS"), ((r["node"], r["reason"], details(r)) for r in rows)
    )


def slots(answer: _Json) -> str:
    counts = f"Nodes: {len(answer['slots'])}."
    return sections((_slots(answer["slots"]), gaps(answer), _summary(answer, counts)))


def _slots(nodes: list[_Json]) -> str:
    """A row for each driver of each node. As in kubectl's tables, no row is wrapped."""
    rows: list[tuple[object, ...]] = []
    for node in nodes:
        drivers = [(d["name"], usage(d), a_few(d["mounted"])) for d in node["drivers"]]
        rows += ((node["node"], usage(node["pods"]), *each) for each in drivers or [("", "", "")])
    return table(("NODE", "PODS", "DRIVER", "VOLUMES", "MOUNTED"), rows, wraps=False)


def explained(answer: _Json) -> str:
    told = " ".join(finding["evidence"] for finding in answer["findings"])
    # The pod's own status has the scheduler's last word.
    last = {
        (e["about"], e["reason"]): e for e in answer["events"] if e["reason"] != "FailedScheduling"
    }
    events = [
        paragraph(f"{age_of(e['time'])} ago, {e['reason']} on {e['about']}: {e['message']}", "  - ")
        for e in last.values()
        if (e["message"] or "") not in told + answer["verdict"]["message"]
    ]
    details = (
        "\n".join(_state(answer)),
        "\n".join(("Earlier Events:", *events)) if events else "",
    )
    return sections((explanation(answer, details), _summary(answer)))


def _state(answer: _Json) -> Iterator[str]:
    for pod in answer["pods"]:
        where = f"on node {pod['node']}" if pod["node"] else "and is not scheduled"
        yield paragraph(f"Pod {pod['pod']} is {pod['phase']} {where}.")
    if (said := answer["scheduler"]) and said not in answer["verdict"]["message"]:
        yield paragraph(f"The scheduler says: {said}", "  ")
    for volume in answer["volumes"]:  # No table, which would break an address across lines.
        name = f"Claim {volume['claim']}" if volume["claim"] else "Volume"
        facts = (f"{key} {volume[key]}" for key in ("volume", "driver", "address") if volume[key])
        yield paragraph(f"{name}: {', '.join((volume['state'] or 'Unknown', *facts))}", "  - ")
