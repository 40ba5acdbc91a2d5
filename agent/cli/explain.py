"""`csi-node-agent explain`."""

from collections.abc import Iterator
from typing import Any

import click

from agent.cli.options import with_settings
from agent.cli.output import ATTENTION, UNSURE, OutputFlags, with_output
from agent.cli.remote import text
from agent.cli.remote.flags import Remote, complete_target, node_option, with_remote
from agent.cli.status import drain_summary, drain_table
from agent.cli.target import ObjectName
from agent.cli.terminal import explanation, paragraph, table
from agent.report.control import ask
from agent.settings.core import ControlSettings

Json = dict[str, Any]


@click.command()
@click.argument(
    "pod", metavar="[POD | TYPE/NAME | TYPE", required=False, shell_complete=complete_target
)
@click.argument("name", metavar="NAME]", required=False, shell_complete=complete_target)
@node_option
@with_output("text")
@with_remote
@with_settings(control=ControlSettings)
def command(
    pod: str | None,
    name: str | None,
    node: str | None,
    output: OutputFlags,
    remote: Remote,
    control: ControlSettings,
) -> None:
    """Say whether the storage of a pod, a claim or a node is fine, or why not and what to do.

    TYPE is pod, pvc or node, and a pod may be written NAMESPACE/POD. Without a name it explains
    the agent's node. An agent reads afresh, which includes listing the cluster's
    VolumeAttachments. Where no agent runs, it uses a kubeconfig, and shows what your rights allow.
    """
    words = [word for word in (pod, name) if word is not None]
    target = ObjectName.parse(words, remote.namespace) if words else None
    if node:
        arguments = target.arguments(remote.default_namespace()) if target else ["--"]
        if output.watch:
            output.show(lambda: remote.ask_on(node, arguments), as_text, _exit_code)
        else:
            remote.run_on(node, arguments)
    elif not remote.is_meant(control):
        request: Json = {target.kind: target.label("default")} if target else {}
        output.show(lambda: ask(control.socket, "explain", **request), as_text, _exit_code)
    elif target:
        from agent.cli.remote.explain import explain

        output.show(
            lambda: remote.read(lambda reader: explain(reader, target)), text.explained, _exit_code
        )
    else:
        raise click.UsageError("with a kubeconfig, name a pod, pvc/NAME or node/NAME")


def _exit_code(answer: Json) -> int:
    return {"fine": 0, "problem": ATTENTION, "unknown": UNSURE}[answer["verdict"]["state"]]


def as_text(answer: Json) -> str:
    is_about_node = answer["about"].startswith("node ")
    parts = [_pod(entry, answer["node"]) for entry in answer["pods"]]
    if is_about_node or any(entry["node"] is None for entry in answer["pods"]):
        parts.insert(0, "\n".join(_gate(answer["gate"], answer["node"])))
    if is_about_node and answer["drain"]["by"]:
        summary = paragraph(f"The node is draining: {drain_summary(answer['drain'])}.")
        parts.append(f"{summary}\n{drain_table(answer['drain'])}".rstrip())
    return explanation(answer, parts)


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
        yield paragraph(f"To lift it yourself: `kubectl taint node {node} {key}-`", "  ")
    for driver in waiting:
        yield paragraph(f"{driver['name']} ({driver['step']}): {driver['message']}", "  - ")


def _pod(pod: Json, node: str) -> str:
    name = f"Pod {pod['pod']}"
    if pod["node"] == node:
        rows = ((volume["volume"], volume["driver"], volume["state"]) for volume in pod["volumes"])
        volumes = table(("VOLUME", "DRIVER", "STATE"), rows) or "It has no CSI volume."
        return "\n".join((paragraph(f"{name} is {pod['phase']} on this node."), volumes))
    if pod["node"]:
        return paragraph(f"{name} is on node {pod['node']}.")
    state = "is pinned to this node and" if pod["pinned"] else "is not pinned here and"
    obstacles = pod["obstacles"] or ["This node's taints, pod slots and volume slots allow it."]
    if pod["scheduler"]:
        obstacles = [*obstacles, f"The scheduler says: {pod['scheduler']}"]
    lines = [paragraph(obstacle, "  - ") for obstacle in obstacles]
    return "\n".join((paragraph(f"{name} {state} is not scheduled."), *lines))
