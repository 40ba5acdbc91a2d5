"""The command line. Each command is a module with a `command`, imported only when it is needed."""

import importlib
import sys

import click
from click.shell_completion import ShellComplete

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

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """As with kubectl, a command's flags may come before its name."""
        if args and args[0].startswith("-"):
            named = (i for i, word in enumerate(args) if word in _COMMANDS)
            takers = (i for i in named if not self._takes_value(ctx, args[i - 1], args[i:]))
            if index := next(takers, 0):
                args = [args[index], *args[:index], *args[index + 1 :]]
        return super().parse_args(ctx, args)

    def _takes_value(self, ctx: click.Context, flag: str, words: list[str]) -> bool:
        """Whether the flag has a value in one of the commands that `words` name."""
        commands = filter(None, (self.get_command(ctx, word) for word in words))
        options = (o for each in commands for o in each.params if isinstance(o, click.Option))
        return any(flag in option.opts and not option.is_flag for option in options)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="csi-node-agent", message="%(prog)s %(version)s")
def cli() -> None:
    """Hold a node until its storage works, serve S3 volumes on it, and explain stuck volumes."""


def complete() -> None:
    """Answer kubectl's request to complete the last argument."""
    *words, incomplete = sys.argv[1:] or [""]
    for item in ShellComplete(cli, {}, "csi-node-agent", "").get_completions(words, incomplete):
        click.echo(f"{item.value}\t{item.help}" if item.help else item.value)
    click.echo(":4")  # kubectl's directive for "offer no file names".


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
