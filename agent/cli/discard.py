"""`csi-node-agent discard`."""

import click

from agent.base.units import format_bytes
from agent.cli.options import with_settings
from agent.cli.remote.flags import Remote, node_option, with_remote
from agent.cli.terminal import printable
from agent.report.control import ControlError, ask
from agent.settings.core import ControlSettings


@click.command()
@click.argument("volume")
@click.option("--yes", is_flag=True, help="Delete them. Without it they are only listed.")
@click.option("--folder", metavar="NAME", help="Which folder, if the volume has several here.")
@node_option
@with_remote
@with_settings(control=ControlSettings)
def command(
    volume: str,
    yes: bool,
    folder: str | None,
    node: str | None,
    remote: Remote,
    control: ControlSettings,
) -> None:
    """Give up the staged files of a volume that are not in its bucket, so that its pods can go.

    VOLUME is a PV's name, or an inline volume's. The files are lost for good, and the bucket keeps
    whatever it had under their names. A program that has one open gets an error.
    If the store refuses some files, only those are given up, with what depends on them.

    With a kubeconfig this runs on `--node`, or else on the one node that has the volume's pods or
    late files. VOLUME may then be pvc/NAME.
    """
    if node or remote.is_meant(control):
        remote.run_for_volumes([volume], node, on_several_nodes=False)
        return
    name = volume.removeprefix("persistentvolume/").removeprefix("pv/")
    try:
        answer = ask(control.socket, "discard", volume=name, folder=folder, confirmed=yes)
    except ControlError as error:
        raise click.ClickException(printable(error)) from error
    files = answer["files"]
    for path, size in sorted(files.items()):
        click.echo(f"{format_bytes(size):>8}  {printable(path)}")
    total = f"{len(files)} file{'s' * (len(files) != 1)} ({format_bytes(sum(files.values()))}B)"
    if yes or not files:
        click.echo(f"Discarded {total}.")
    else:
        raise click.ClickException(
            f"nothing was discarded; --yes would lose {total}. To keep a copy, take it from "
            "the volume, in a pod on that node."
        )
