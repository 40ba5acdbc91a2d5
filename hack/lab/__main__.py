"""The lab by hand: hack/labctl --help, or python -m hack.lab."""

import sys
from pathlib import Path

import click

from hack.lab.machine import Machine
from hack.lab.reaper import MACHINES, is_running
from hack.lab.sandbox import run_attached, run_in_sandbox

_PASS_THROUGH = {"ignore_unknown_options": True, "allow_interspersed_args": False}


@click.group()
def cli() -> None:
    """A real one-node cluster and MinIO, in namespaces with no route out. Needs root."""


@cli.command()
@click.option("--agent", is_flag=True, help="Install the chart, with MinIO as the default store.")
@click.option("--max-pods", default=20, show_default=True)
@click.option("--taint", "taints", multiple=True, metavar="KEY:EFFECT")
@click.option("--node/--no-node", default=True, help="--no-node starts only the control plane.")
def up(agent: bool, max_pods: int, taints: tuple[str, ...], node: bool) -> None:
    """Start a lab, leave it running and print its name."""
    from hack.lab.agent import AgentRelease
    from hack.lab.cluster import start_lab
    from hack.lab.options import Options

    if agent and not node:
        raise click.UsageError("--agent needs a node")
    with start_lab(Options(max_pods=max_pods, taints=taints, node=node)) as lab:
        if agent:
            store = {"endpoint": lab.minio.endpoint, "mountOptions": ["force-path-style"]}
            AgentRelease(lab).install({"s3": {"defaults": store}})
        click.echo(lab.keep(), err=True)
        click.echo(lab.machine.folder.name)


@cli.command(context_settings=_PASS_THROUGH)
@click.argument("name")
@click.argument("command", nargs=-1, required=True)
def run(name: str, command: tuple[str, ...]) -> None:
    """Run a command, such as kubectl, on the node of the lab NAME."""
    from hack.lab.cluster import client_environment

    machine = _attach(name)
    sys.exit(run_attached(machine, command, **client_environment(machine)))


@cli.command()
@click.argument("name")
def down(name: str) -> None:
    """Stop the lab NAME and remove all of it."""
    _attach(name).stop()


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
