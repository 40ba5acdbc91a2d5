"""How `status` and `explain` show an answer: `-o`, `--watch` and `--exit-code`."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, sleep, strftime
from typing import Any, NoReturn

import click
import yaml

from agent.cli.terminal import printable
from agent.report.control import ControlError

_Json = dict[str, Any]
_Command = Callable[..., None]

ATTENTION, UNSURE = 3, 4
"""The exit codes of --exit-code. A command that fails exits with 1 or 2."""

_SHORTEST_PAUSE = 5.0
_PAUSE_PER_SECOND = 4  # A large cluster takes longer to ask, and so is asked less often.
_AGES = re.compile(r"\b(\d+[dhms])+\b")


@dataclass(frozen=True)
class OutputFlags:
    form: str
    watch: bool
    exit_code: bool

    def show(
        self,
        fetch: Callable[[], _Json],
        as_text: Callable[[_Json], str],
        exit_code_of: Callable[[_Json], int],
    ) -> None:
        answer = _fetched(fetch)
        click.echo(self._page(answer, as_text))
        if self.watch:
            self._follow(fetch, as_text, answer)
        if self.exit_code:
            click.get_current_context().exit(exit_code_of(answer))

    def _page(self, answer: _Json, as_text: Callable[[_Json], str]) -> str:
        if self.form == "yaml":
            return yaml.safe_dump(answer, sort_keys=False, explicit_start=self.watch).rstrip("\n")
        return json.dumps(answer, indent=2) if self.form == "json" else as_text(answer)

    def _follow(
        self, fetch: Callable[[], _Json], as_text: Callable[[_Json], str], shown: _Json
    ) -> NoReturn:
        """Shows each answer that differs from the last in more than its ages."""
        took = 0.0
        while True:
            sleep(max(_SHORTEST_PAUSE, took * _PAUSE_PER_SECOND))
            began = monotonic()
            try:
                answer = _fetched(fetch)
            except click.ClickException as error:
                click.echo(f"csi-node-agent: {error.format_message()}", err=True)
                continue
            took = monotonic() - began
            if _AGES.sub("", as_text(answer)).split() != _AGES.sub("", as_text(shown)).split():
                if self.form not in ("json", "yaml", "line"):
                    click.echo(f"\n--- {strftime('%H:%M:%S')}")
                click.echo(self._page(shown := answer, as_text))


def _fetched(fetch: Callable[[], _Json]) -> _Json:
    try:
        return fetch()
    except ControlError as error:
        raise click.ClickException(printable(error)) from error


def with_output(*forms: str) -> Callable[[_Command], _Command]:
    """Adds the flags, and passes them as `output`. The first of `forms` is the default."""

    def decorate(function: _Command) -> _Command:
        @click.option(
            "-o",
            "--output",
            type=click.Choice([*forms, "wide", "json", "yaml"], case_sensitive=False),
            default=forms[0],
            help=f"`wide` wraps and shortens nothing. Default: {forms[0]}.",
        )
        @click.option("-w", "--watch", is_flag=True, help="Keep asking, and show each change.")
        @click.option(
            "--exit-code",
            is_flag=True,
            help=f"Exit with {ATTENTION} if something needs attention, or else with {UNSURE} if "
            "something could not be checked.",
        )
        @functools.wraps(function)
        def command(output: str, watch: bool, exit_code: bool, **given: Any) -> None:
            if watch and exit_code:
                raise click.UsageError("--watch never ends, so it does not go with --exit-code")
            function(output=OutputFlags(output, watch, exit_code), **given)

        return command

    return decorate
