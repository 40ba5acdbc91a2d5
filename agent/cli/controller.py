"""`csi-node-agent controller`."""

import click

from agent.cli.options import with_settings
from agent.settings.controller import ControllerSettings
from agent.settings.s3 import VolumeSettings


@click.command()
@with_settings(settings=ControllerSettings, volumes=VolumeSettings)
def command(settings: ControllerSettings, volumes: VolumeSettings) -> None:
    """Serve the CSI Controller service, which gives each claim a folder in a bucket.

    It runs beside csi-provisioner. Give it the same volume settings as the nodes' agents.
    """
    from agent.app.controller import run

    run(settings, volumes)
