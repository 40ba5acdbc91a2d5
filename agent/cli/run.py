"""`csi-node-agent run`."""

from typing import Any, get_type_hints

import click

from agent.cli.options import with_settings
from agent.settings import Settings


@click.command()
@with_settings(**get_type_hints(Settings))
def command(**groups: Any) -> None:
    """Run the agent on this node.

    Each flag has an environment twin: --taint-key is CSI_NODE_AGENT_TAINT_KEY. The flag wins.
    """
    from agent.app.main import run

    run(Settings(**groups))
