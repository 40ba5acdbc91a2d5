"""`csi-node-agent replace`."""

from typing import Any

import click

from agent.cli.options import with_settings
from agent.cli.remote.flags import Remote, node_option, with_remote
from agent.cli.terminal import paragraph, printable
from agent.report.control import ControlError, ask
from agent.settings.core import ControlSettings

_LONGEST_WAIT = 3600


@click.command()
@click.argument("volumes", metavar="[VOLUME]...", nargs=-1)
@click.option("--outdated", is_flag=True, help="Only the daemons that `status` shows as outdated.")
@click.option("--all", "every", is_flag=True, help="Every daemon on this node.")
@node_option
@with_remote
@with_settings(control=ControlSettings)
def command(
    volumes: tuple[str, ...],
    outdated: bool,
    every: bool,
    node: str | None,
    remote: Remote,
    control: ControlSettings,
) -> None:
    """Move the running pods of S3 volumes to new daemons, and wait for the swap.

    VOLUME is a PV's name, or an inline volume's. Files that are open stay on the old daemon until
    they close. If a new daemon does not start, nothing changes and the exit status is 1. Just after
    an upgrade this waits for kubelet's next call about each volume, which takes up to 90 seconds.
    A staged volume's daemon is replaced only at a moment when no file is open for writing.

    With a kubeconfig this runs on `--node`, or else on each node whose pods use the volumes. VOLUME
    may then be pvc/NAME.
    """
    if every and (volumes or outdated):
        raise click.UsageError("--all goes with neither a volume nor --outdated")
    if not (volumes or outdated or every):
        raise click.UsageError("name a volume, or pass --outdated or --all")
    if node or remote.is_meant(control):
        remote.run_for_volumes(volumes, node, on_several_nodes=True)
        return
    names = [name.removeprefix("persistentvolume/").removeprefix("pv/") for name in volumes]
    try:
        answer = ask(
            control.socket, "replace", _LONGEST_WAIT, volumes=names, outdated=outdated, all=every
        )
    except ControlError as error:
        raise click.ClickException(printable(error)) from error
    daemons = answer["daemons"]
    click.echo("\n".join(map(_describe, daemons)) or "No daemon needs replacing.")
    if unfinished := sum(not d["replaced"] or bool(d["podsLeft"]) for d in daemons):
        raise click.ClickException(f"{unfinished} of {len(daemons)} daemons still have their pods")


def _describe(daemon: dict[str, Any]) -> str:
    if not daemon["replaced"]:
        return paragraph(f"{daemon['volume']}: not replaced: {daemon['problem']}", rest="  ")
    head = f"{daemon['volume']}: replaced; PID {daemon['pid']} serves it ({daemon['version']})"
    left = (f"pod {pod} keeps the old mount ({why})" for pod, why in daemon["podsLeft"].items())
    return "\n".join((printable(head), *(paragraph(line, "  ") for line in left)))
