"""`csi-node-agent explain`."""

import json
import os
from collections.abc import Iterator
from typing import Any

import click

from agent.cli.options import with_settings
from agent.cli.remote.commands import NO_REMOTE, Remote, pod_text, with_remote
from agent.cli.status import drain_summary, drain_table
from agent.cli.terminal import finding, paragraph, printable, sections, table
from agent.report.control import ControlError, ask
from agent.settings.core import ControlSettings
from agent.settings.option import defaults_of

Json = dict[str, Any]


@click.command()
@click.argument("pod", metavar="[NAMESPACE/POD]", required=False)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="Default: text.",
)
@with_remote
@with_settings(control=ControlSettings)
def command(
    pod: str | None, output: str, control: ControlSettings, remote: Remote = NO_REMOTE
) -> None:
    """Say what is stuck on this node or for one pod, why, and what to do next.

    It reads everything afresh, which includes listing the cluster's VolumeAttachments.
    Where no agent runs, it uses a kubeconfig, and shows what your rights allow about the pod.
    """
    has_agent = control != defaults_of(ControlSettings) or os.path.exists(control.socket)
    from_afar = remote.asked_for or (not has_agent and remote.exists())
    try:
        answer = _from_afar(pod, remote) if from_afar else ask(control.socket, "explain", pod=pod)
    except ControlError as error:
        raise click.ClickException(printable(error)) from error
    if output == "json":
        click.echo(json.dumps(answer, indent=2))
    else:
        click.echo(pod_text(answer) if from_afar else as_text(answer, pod))


def _from_afar(pod: str | None, remote: Remote) -> Json:
    from agent.cli.remote.pod import explain_pod
    from agent.diagnosis.explain import parse_pod_name

    if pod is None:
        raise click.UsageError("with a kubeconfig, name a pod, or use `status --all-nodes`")
    namespace, name = parse_pod_name(pod)
    with remote.reader() as reader:
        return explain_pod(reader, namespace, name)


def as_text(answer: Json, pod: str | None) -> str:
    explained = {"{namespace}/{name}".format(**f["pod"]) for f in answer["findings"] if f["pod"]}
    parts = [_pod(entry, answer["node"], entry["pod"] in explained) for entry in answer["pods"]]
    if pod is None or any(entry["node"] is None for entry in answer["pods"]):
        parts.insert(0, "\n".join(_gate(answer["gate"], answer["node"])))
    if pod is None and answer["drain"]["by"]:
        summary = paragraph(f"The node is draining: {drain_summary(answer['drain'])}.")
        parts.append(f"{summary}\n{drain_table(answer['drain'])}".rstrip())
    # The table above says all that NodeDraining would.
    findings = [entry for entry in answer["findings"] if entry["reason"] != "NodeDraining"]
    parts += map(finding, sorted(findings, key=lambda entry: not entry["warning"]))
    parts += (paragraph(f"Could not check {gap}") for gap in answer["couldNotCheck"])
    if (
        not findings
        and not answer["couldNotCheck"]
        and not any(p["node"] != answer["node"] for p in answer["pods"])
    ):
        parts.append(f"No findings for this {'node' if pod is None else 'pod'}.")
    return sections(parts)


def _gate(gate: Json | None, node: str) -> Iterator[str]:
    if not gate:
        return
    waiting = [driver for driver in gate["drivers"] if not driver["ready"]]
    keys = [gate["taintKey"]] * gate["tainted"] + gate["driverTaints"]
    if keys:
        for key in keys:
            yield paragraph(f"Taint {key} is on the node (--gate {gate['mode']}).")
    elif waiting:
        yield paragraph(f"Taint {gate['taintKey']} is off the node, but storage is not ready.")
    else:
        return
    if not waiting or gate["mode"] == "observe":
        yield paragraph(gate["message"] or gate["reason"], "  ")
    for key in keys if gate["mode"] == "observe" else ():
        yield paragraph(f"To lift it yourself: kubectl taint node {node} {key}-", "  ")
    for driver in waiting:
        yield paragraph(f"{driver['name']} ({driver['step']}): {driver['message']}", "  - ")


def _pod(pod: Json, node: str, explained: bool) -> str:
    name = f"Pod {pod['pod']}"
    if pod["node"] == node:
        rows = ((volume["volume"], volume["driver"], volume["state"]) for volume in pod["volumes"])
        volumes = table(("VOLUME", "DRIVER", "STATE"), rows) or "It has no CSI volume."
        lines = [paragraph(f"{name} is {pod['phase']} on this node."), volumes]
        unmounted = any(volume["state"] != "mounted" for volume in pod["volumes"])
        if pod["phase"] == "Pending" and unmounted and not explained:
            namespace, _, short = pod["pod"].partition("/")
            where = f"kubectl -n {namespace} describe pod {short}"
            lines.append(paragraph(f"If a driver refuses a mount, its reason is in `{where}`."))
        return "\n".join(lines)
    if pod["node"]:
        return paragraph(f"{name} is on node {pod['node']}. Ask the agent there.")
    state = "is pinned to this node and" if pod["pinned"] else "is not pinned here and"
    obstacles = pod["obstacles"] or ["This node's taints, pod slots and volume slots allow it."]
    if pod["scheduler"]:
        obstacles = [*obstacles, f"The scheduler says: {pod['scheduler']}"]
    lines = [paragraph(obstacle, "  - ") for obstacle in obstacles]
    return "\n".join((paragraph(f"{name} {state} is not scheduled."), *lines))
