"""Runs a command in a node's agent. kubectl makes the connection, as for any `kubectl exec`."""

import os
import subprocess
from collections.abc import Sequence

import click

from agent.cli.remote.reader import Reader, name_of
from agent.cli.target import KINDS
from agent.cli.terminal import printable
from agent.diagnosis.causes import Causes
from agent.kube.leases import Leases, Purpose


def run_in_agent(
    reader: Reader,
    node: str,
    command: list[str],
    kubeconfig: str,
    flags: list[str],
    *,
    captures: bool,
) -> subprocess.CompletedProcess[bytes]:
    """Runs `csi-node-agent COMMAND` there. `flags` are kubectl's own."""
    pods = reader.ours("pods", fieldSelector=f"spec.nodeName={node},status.phase=Running")
    if not (pod := next(pods, None)):
        raise click.ClickException(printable(f"no agent runs on a node named {node}"))
    where = [f"--namespace={pod['metadata']['namespace']}", pod["metadata"]["name"]]
    kubectl = ["kubectl", *flags, "exec", *where, "--container=agent", "--", "csi-node-agent"]
    env, stdout = os.environ | {"KUBECONFIG": kubeconfig}, subprocess.PIPE if captures else None
    try:
        return subprocess.run([*kubectl, *command], env=env, stdout=stdout, check=False)
    except OSError as error:
        raise click.ClickException(f"cannot run kubectl: {error.strerror}") from error


def volumes_by_node(
    reader: Reader, typed: Sequence[str], node: str | None, *, or_late_files: bool
) -> dict[str, list[str]]:
    """The names of the volumes that the user typed, on `node` or else where pods use them.

    With `or_late_files`, a node that has a volume's late files counts too.
    """
    volumes = [_volume_name(reader, text) for text in typed]
    if node:
        return {node: volumes}
    if not volumes:
        raise click.UsageError("with a kubeconfig, name a volume or give --node")
    by_node: dict[str, list[str]] = {}
    causes = Causes(reader.api, reader.lookup, reader.trying)
    late = list(Leases(reader.api).all(Purpose.LATE_FILES)) if or_late_files else []
    for volume in volumes:
        if not (pv := reader.lookup.pv(volume)):
            message = (
                f"there is no PV {volume}; write pvc/NAME, or give --node for an inline volume"
            )
            raise click.ClickException(printable(message))
        claim = pv["spec"].get("claimRef")
        pods = causes.users(claim["namespace"], claim["name"]) if claim else []
        nodes = {pod["spec"].get("nodeName") for pod in pods} - {None}
        nodes |= {lease.node for lease in late if lease.claim.volume == volume}
        if not nodes:
            unused = f"claim {name_of(claim)}" if claim else f"PV {volume}"
            raise click.ClickException(printable(f"no running pod uses {unused}; give --node"))
        for name in nodes:
            by_node.setdefault(name, []).append(volume)
    return dict(sorted(by_node.items()))


def _volume_name(reader: Reader, text: str) -> str:
    word, _, name = text.rpartition("/")
    if KINDS.get(word.lower()) != "claim":
        return name if word in ("pv", "persistentvolume") else text
    claim = reader.lookup.claim(reader.namespace, name)
    if not (claim and claim["spec"].get("volumeName")):
        raise click.ClickException(printable(f"there is no bound claim {reader.namespace}/{name}"))
    return str(claim["spec"]["volumeName"])
