"""The command line. Each command is a module with a `command`, imported only when it is needed."""

import importlib
import sys

import click

from agent import __version__
from agent.settings.option import SettingError

_COMMANDS = ["run", "status", "explain", "bundle", "replace", "discard"]
_COMMANDS += ["check", "cleanup", "controller"]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"agent.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="csi-node-agent", message="%(prog)s %(version)s")
def cli() -> None:
    """Hold a node until its storage works, serve S3 volumes on it, and explain stuck volumes."""


def main() -> None:
    """Run the command line.

    An error is one line; a bad setting or usage exits 2, any other failure 1.
    """
    try:
        sys.exit(cli.main(prog_name="csi-node-agent", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        message, code = error.format_message(), error.exit_code
    except click.ClickException as error:
        message, code = f"csi-node-agent: {error.format_message()}", error.exit_code
    except SettingError as error:
        message, code = f"csi-node-agent: {error}", 2
    except click.Abort:
        message, code = "csi-node-agent: interrupted", 130
    click.echo(message, err=True)
    sys.exit(code)
