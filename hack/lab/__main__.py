"""The lab by hand: hack/labctl --help, or python -m hack.lab."""

import sys
from pathlib import Path

import click

from hack.lab.machine import Machine
from hack.lab.network import MAX_NODES, NODE_NAME
from hack.lab.reaper import MACHINES, is_running
from hack.lab.sandbox import run_attached, run_in_sandbox

_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}


@click.group()
def cli() -> None:
    """A real cluster and MinIO, in namespaces with no route out. Needs root."""


@cli.command()
@click.option("--agent", is_flag=True, help="Install the chart, with MinIO as the default store.")
@click.option("--max-pods", default=20, show_default=True)
@click.option("--taint", "taints", multiple=True, metavar="KEY:EFFECT")
@click.option("--node/--no-node", default=True, help="--no-node starts only the control plane.")
@click.option("--nodes", default=1, show_default=True, type=click.IntRange(1, MAX_NODES))
def up(agent: bool, max_pods: int, taints: tuple[str, ...], node: bool, nodes: int) -> None:
    """Start a lab, leave it running and print its name."""
    from hack.lab.agent import AgentRelease
    from hack.lab.cluster import start_lab
    from hack.lab.options import Options

    if agent and not node:
        raise click.UsageError("--agent needs a node")
    if nodes > 1 and not node:
        raise click.UsageError("--nodes and --no-node contradict each other")
    with start_lab(Options(max_pods=max_pods, taints=taints, node=node, workers=nodes - 1)) as lab:
        if agent:
            store = {"endpoint": lab.minio.endpoint, "mountOptions": ["force-path-style"]}
            AgentRelease(lab).install({"s3": {"defaults": store}})
        click.echo(lab.keep(), err=True)
        click.echo(lab.machine.folder.name)


@cli.command(context_settings=_PASS_THROUGH)
@click.option("--node", default=NODE_NAME, show_default=True, help="Give it before NAME.")
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
def run(node: str, name: str, command: tuple[str, ...]) -> None:
    """Run a command, such as kubectl, on a node of the lab NAME."""
    from hack.lab.cluster import client_environment
    from hack.lab.worker import running_workers

    first = _attach(name)
    machines = {NODE_NAME: first} | running_workers(first)
    if node not in machines:
        raise click.ClickException(f"The lab has no node {node}. It has: {' '.join(machines)}")
    sys.exit(run_attached(machines[node], command, **client_environment(first)))


@cli.command()
@click.argument("name")
def down(name: str) -> None:
    """Stop the lab NAME and remove all of it."""
    from hack.lab.worker import running_workers

    first = _attach(name)
    for machine in (*running_workers(first).values(), first):
        machine.stop()


@cli.command(context_settings=_PASS_THROUGH)
@click.argument("command", nargs=-1, required=True)
def sandbox(command: tuple[str, ...]) -> None:
    """Run a command in the same isolation, without Kubernetes."""
    sys.exit(run_in_sandbox(command))


def _attach(name: str) -> Machine:
    running = [folder.name for folder in MACHINES.glob("*") if is_running(folder)]
    if Path(name).name not in running:
        raise click.ClickException(f"No lab {name} is running. Running: {' '.join(running) or '-'}")
    return Machine(MACHINES / Path(name).name)


if __name__ == "__main__":
    cli()
