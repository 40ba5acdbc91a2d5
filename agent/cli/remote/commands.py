"""The flags and the text of the commands that use a kubeconfig."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from agent.cli.terminal import paragraph, printable, sections, table
from agent.settings.option import ENV_PREFIX

if TYPE_CHECKING:
    from agent.cli.remote.reader import Reader

_Json = dict[str, Any]
_FLAGS = {
    "kubeconfig": ("FILE", "Default: $KUBECONFIG, or else ~/.kube/config."),
    "context": ("NAME", "The kubeconfig's context. Default: its current one."),
    "agent_namespace": ("NAME", "Where the agents' pods are. Default: where the chart put them."),
}


@dataclass(frozen=True)
class Remote:
    kubeconfig: str
    context: str | None
    agent_namespace: str | None
    asked_for: bool
    """One of these was a flag. A twin does not count: it may be set for `run`."""

    def exists(self) -> bool:
        paths = self.kubeconfig.split(os.pathsep)
        return any(os.path.exists(os.path.expanduser(path)) for path in paths)

    @contextmanager
    def reader(self) -> Iterator["Reader"]:
        # Not at the top: asking the agent's socket should not wait for the Kubernetes client.
        from agent.cli.remote.reader import AT_ONCE, Reader
        from agent.kube.client import Api, ApiError, ConfigError

        logging.getLogger("agent.kube").setLevel(logging.CRITICAL)  # Its advice is for the agent.
        try:
            api = Api(self.kubeconfig, context=self.context, connections=AT_ONCE)
            yield Reader(api, self.agent_namespace, _progress)
        except ConfigError as error:
            raise click.UsageError(printable(f"kubeconfig {self.kubeconfig}: {error}")) from error
        except ApiError as error:
            raise click.ClickException(printable(error)) from error


NO_REMOTE = Remote("", None, None, asked_for=False)


def with_remote(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that choose a cluster, and passes them as `remote`."""

    @functools.wraps(function)
    def command(**given: Any) -> None:
        source = click.get_current_context().get_parameter_source
        asked_for = any(source(name) is ParameterSource.COMMANDLINE for name in _FLAGS)
        path, context, namespace = (given.pop(name) for name in _FLAGS)
        path = path or os.environ.get("KUBECONFIG") or "~/.kube/config"
        function(remote=Remote(path, context, namespace, asked_for), **given)

    for name, (metavar, text) in reversed(_FLAGS.items()):
        flag = f"--{name.replace('_', '-')}"
        click.option(flag, metavar=metavar, help=text, envvar=ENV_PREFIX + name.upper())(command)
    return command


def _progress(done: int, total: int) -> None:
    """A counter on a terminal, and otherwise a line for every hundred agents."""
    if total > 1 and sys.stderr.isatty():
        click.echo(f"\rAsked {done} of {total} agents", err=True, nl=done == total)
    elif done % 100 == 0:
        click.echo(f"Asked {done} of {total} agents", err=True)


def gaps_text(answer: _Json) -> str:
    return "\n".join(
        paragraph(f"Could not check {gap}", rest="  ") for gap in answer["couldNotCheck"]
    )


def overview_text(answer: _Json) -> str:
    troubled = len({row["node"] for row in answer["attention"]})
    agents = "unknown" if answer["agents"] is None else answer["agents"]
    summary = f"Nodes: {answer['nodes']}. Agents: {agents}. Nodes that need attention: {troubled}."
    return sections((_attention(answer["attention"]), gaps_text(answer), summary))


def _attention(rows: list[_Json]) -> str:
    def details(row: _Json) -> str:
        names = (
            v["volume"] + (f" (claim {v['claim']})" if v["claim"] else "") for v in row["volumes"]
        )
        return str(row["message"]) + (f" Volumes: {', '.join(names)}." if row["volumes"] else "")

    return table(
        ("NODE", "REASON", "DETAILS"), ((r["node"], r["reason"], details(r)) for r in rows)
    )


def pod_text(answer: _Json) -> str:
    where = f"on node {answer['node']}" if answer["node"] else "and is not scheduled"
    lines = [paragraph(f"Pod {answer['pod']} is {answer['phase']} {where}.")]
    if answer["scheduler"]:
        lines.append(paragraph(f"The scheduler says: {answer['scheduler']}", "  "))
    lines += (paragraph(obstacle, "  ") for obstacle in answer["obstacles"])
    for volume in answer["volumes"]:  # No table, which would break an address across lines.
        name = f"Claim {volume['claim']}" if volume["claim"] else "Volume"
        facts = (f"{key} {volume[key]}" for key in ("volume", "driver", "address") if volume[key])
        lines.append(
            paragraph(f"{name}: {', '.join((volume['state'] or 'Unknown', *facts))}", "  - ")
        )
    events = (
        paragraph("{time} {reason} on {about}: {message}".format_map(event), rest="  ")
        for event in answer["events"]
    )
    told = "\n".join(events) or "No warning was found among its Events."
    return sections(("\n".join(lines), told, _attention(answer["attention"]), gaps_text(answer)))
