"""`csi-node-agent cleanup`."""

import sys
from typing import Any, get_type_hints

import click

from agent.cli.options import with_settings
from agent.settings import Settings


@click.command()
@click.option(
    "--wait",
    is_flag=True,
    help="For a DaemonSet: run the agent until nothing needs it, clean up, then answer /readyz "
    "until stopped.",
)
@with_settings(**get_type_hints(Settings))
def command(wait: bool, **groups: Any) -> None:
    """Remove the agent's taint, condition, registration, daemons and files from this node.

    Give it the flags that `run` had. It refuses, and changes nothing, while an agent is running,
    a pod uses an S3 volume, or another plugin is registered through the agent.
    """
    from agent.app.cleanup import Cleanup, Unfinished

    cleanup = Cleanup(Settings(**groups))
    try:
        if wait:
            flags = sys.argv[sys.argv.index("cleanup") + 1 :]
            cleanup.until_stopped([flag for flag in flags if flag != "--wait"])
        else:
            cleanup.once()
            click.echo("This node is clean.")
    except Unfinished as error:
        raise click.ClickException(str(error)) from error
