"""`csi-node-agent bundle`."""

import io
import os
import time

import click

from agent.cli.remote.bundle import write_bundle
from agent.cli.remote.flags import Remote, complete_node, with_remote
from agent.cli.terminal import gaps, printable, sections


@click.command()
@click.argument("file", required=False)
@click.option(
    "--node",
    "nodes",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_node,
    help="A node whose logs to include. Repeatable. Default: the first 20 that need attention.",
)
@with_remote
def command(file: str | None, nodes: tuple[str, ...], remote: Remote) -> None:
    """Write a .tar.gz for a bug report, with a kubeconfig. It reads no Secret."""
    file = file or time.strftime("csi-node-agent-%Y%m%d-%H%M%S.tar.gz")
    archive = io.BytesIO()  # So that a failed request leaves no file.
    with remote.reader() as reader:
        summary = write_bundle(reader, archive, nodes)
    try:
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            output.write(archive.getbuffer())
    except OSError as error:
        raise click.ClickException(printable(f"cannot write {file}: {error.strerror}")) from error
    covered = ", ".join(summary["nodes"]) or "none; name one with --node"
    done = printable(f"Wrote {file}. Nodes in detail: {covered}.")
    advice = "It names nodes, pods and buckets, so read it before you share it."
    click.echo(sections((gaps(summary), f"{done}\n{advice}")))
