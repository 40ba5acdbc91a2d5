"""The flags that choose a cluster, and the way into it.

The Kubernetes client is imported only where it is used, so that asking an agent's socket does not
wait for it.
"""

import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from subprocess import CompletedProcess
from typing import TYPE_CHECKING, Any, Self

import click
from click.core import ParameterSource

from agent.cli.target import KINDS
from agent.cli.terminal import printable
from agent.settings.core import ControlSettings
from agent.settings.option import ENV_PREFIX, defaults_of

if TYPE_CHECKING:
    from agent.cli.remote.reader import Reader
    from agent.kube.kubeconfig import Login

_Json = dict[str, Any]
_OF_CLUSTER = ("kubeconfig", "context", "as_user", "as_groups", "agent_namespace")
_NOT_FORWARDED = (*_OF_CLUSTER, "namespace", "node")
_RESOURCES = {"pod": "pods", "claim": "persistentvolumeclaims"}


@dataclass(frozen=True)
class Remote:
    kubeconfig: str
    context: str | None
    as_user: str | None
    as_groups: Sequence[str] | None
    agent_namespace: str | None
    namespace: str | None
    asked_for: bool
    """A flag chose the cluster. An environment twin does not count: it may be set for `run`."""

    @classmethod
    def of(cls, context: click.Context) -> Self:
        given = {name: context.params.get(name) for name in (*_OF_CLUSTER, "namespace")}
        path = given.pop("kubeconfig") or os.environ.get("KUBECONFIG") or "~/.kube/config"
        sources = map(context.get_parameter_source, _OF_CLUSTER)
        return cls(path, **given, asked_for=ParameterSource.COMMANDLINE in sources)

    def is_meant(self, control: ControlSettings) -> bool:
        """Whether a command should use the kubeconfig, and not the socket of an agent here."""
        has_agent = control != defaults_of(ControlSettings) or os.path.exists(control.socket)
        return self.asked_for or (not has_agent and any(map(os.path.exists, self._paths)))

    @property
    def _paths(self) -> list[str]:
        return [os.path.expanduser(path) for path in self.kubeconfig.split(os.pathsep)]

    @functools.cached_property
    def _login(self) -> "Login":
        from agent.kube.kubeconfig import Login

        with self._reporting():
            user, groups = self.as_user or "", self.as_groups or ()
            return Login.of_kubeconfig(self.kubeconfig, self.context, user, groups)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        from agent.kube.client import ApiError
        from agent.kube.kubeconfig import ConfigError

        try:
            yield
        except ConfigError as error:
            raise click.UsageError(printable(f"kubeconfig {self.kubeconfig}: {error}")) from error
        except ApiError as error:
            hint = "; log in again, as for kubectl" if error.status == 401 else ""
            message = f"context {self._login.context}: {error}{hint}"
            raise click.ClickException(printable(message)) from error

    def default_namespace(self) -> str:
        return self.namespace or self._login.namespace

    @contextmanager
    def reader(self) -> Iterator["Reader"]:
        from agent.cli.remote.reader import AT_ONCE, Reader
        from agent.kube.client import Api

        # The API adapter's advice is meant for the agent, not for a laptop.
        logging.getLogger("agent.kube").setLevel(logging.CRITICAL)
        with self._reporting():
            api = Api(self._login, connections=AT_ONCE, waits_if_throttled=True)
            yield Reader(api, self.default_namespace(), self.agent_namespace, _progress)

    def read(self, answer: Callable[["Reader"], _Json]) -> _Json:
        """A fresh answer, with the name of the context that it is about."""
        with self.reader() as reader:
            return answer(reader) | {"context": self._login.context}

    def run_on(self, node: str, arguments: list[str]) -> None:
        """Runs the current command in that node's agent, and exits as it does."""
        click.get_current_context().exit(self._run(node, [*_typed_flags(), *arguments]).returncode)

    def ask_on(self, node: str, arguments: list[str]) -> _Json:
        """That agent's answer to the current command.

        `--watch` repeats this, since a loop in the agent would outlive an interrupted kubectl.
        """
        run = self._run(node, ["--output=json", *arguments], captures=True)
        try:
            return dict(json.loads(run.stdout))
        except ValueError as error:
            raise click.ClickException(printable(f"the agent of {node} gave no answer")) from error

    def run_for_volumes(
        self, volumes: Sequence[str], node: str | None, *, on_several_nodes: bool
    ) -> None:
        """Like `run_on`. Without `node`, it runs where pods use the volumes."""
        from agent.cli.remote.agents import volumes_by_node

        with self.reader() as reader:
            by_node = volumes_by_node(reader, volumes, node, or_late_files=not on_several_nodes)
        if len(by_node) > 1 and not on_several_nodes:
            nodes = ", ".join(by_node)
            raise click.UsageError(f"several nodes have the volume; choose with --node: {nodes}")
        codes = []
        for name, there in by_node.items():
            click.echo(f"On node {name} of context {printable(self._login.context)}:", err=True)
            codes.append(self._run(name, [*_typed_flags(), "--", *there]).returncode)
        click.get_current_context().exit(max(codes))

    def _run(
        self, node: str, arguments: list[str], *, captures: bool = False
    ) -> CompletedProcess[bytes]:
        from agent.cli.remote.agents import run_in_agent

        flags = [
            f"--context={self._login.context}",
            *(f"--as-group={g}" for g in self.as_groups or ()),
        ]
        flags += [f"--as={self.as_user}"] if self.as_user else []
        command = [str(click.get_current_context().info_name), *arguments]
        kubeconfig = os.pathsep.join(self._paths)
        with self.reader() as reader:
            return run_in_agent(reader, node, command, kubeconfig, flags, captures=captures)


def _typed_flags() -> Iterator[str]:
    """The flags that the user typed, but for those that say where the command runs."""
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        is_typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if isinstance(option, click.Option) and is_typed and name not in _NOT_FORWARDED:
            flag, value = option.opts[-1], context.params[name]
            for each in value if option.multiple else [value]:
                yield flag if option.is_flag else f"{flag}={each}"


def _progress(done: int, total: int) -> None:
    """A counter on a terminal, and otherwise a line for every hundred agents."""
    if total > 1 and sys.stderr.isatty():
        click.echo(
            f"Asked {done} of {total} agents\r" if done < total else "\x1b[K", err=True, nl=False
        )
    elif done % 100 == 0:
        click.echo(f"Asked {done} of {total} agents", err=True)


def _names(context: click.Context, resource: str, start: str, prefix: str = "") -> list[str]:
    """The names that complete `start`. A shell is no place for an error, so one gives none."""
    with suppress(click.ClickException), Remote.of(context).reader() as reader:
        scope = f"/namespaces/{reader.namespace}" if resource in _RESOURCES.values() else ""
        names = (prefix + i["metadata"]["name"] for i in reader.items(f"/api/v1{scope}/{resource}"))
        return [name for name in names if name.startswith(start)]
    return []


def complete_node(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    return _names(context, "nodes", start)


def complete_target(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    word, slash, _name = start.rpartition("/")
    kind = KINDS.get(word or context.params.get("pod") or "pod")
    return _names(context, _RESOURCES.get(kind, "nodes"), start, word + slash) if kind else []


def _complete_context(context: click.Context, _: click.Parameter, start: str) -> list[str]:
    from agent.kube.kubeconfig import ConfigError, Kubeconfig

    with suppress(ConfigError):
        names = Kubeconfig.read(Remote.of(context).kubeconfig).entries["context"]
        return [name for name in names if name.startswith(start)]
    return []


node_option = click.option(
    "--node",
    metavar="NAME",
    shell_complete=complete_node,
    help="With a kubeconfig, run this in that node's agent, by `kubectl exec`.",
)


def with_remote(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that choose a cluster and a namespace, and passes them as `remote`."""

    @click.option(
        "-n",
        "--namespace",
        metavar="NAME",
        shell_complete=lambda context, _, start: _names(context, "namespaces", start),
        help="The namespace of a pod or claim that you name. Default: the context's.",
    )
    @click.option(
        "--kubeconfig",
        metavar="FILE",
        envvar=f"{ENV_PREFIX}KUBECONFIG",
        help="Default: $KUBECONFIG, or else ~/.kube/config.",
    )
    @click.option(
        "--context",
        metavar="NAME",
        envvar=f"{ENV_PREFIX}CONTEXT",
        shell_complete=_complete_context,
        help="The kubeconfig's context. Default: its current one.",
    )
    @click.option("--as", "as_user", metavar="USER", help="A user to impersonate.")
    @click.option(
        "--as-group", "as_groups", metavar="GROUP", multiple=True, help="Their group. Repeatable."
    )
    @click.option(
        "--agent-namespace",
        metavar="NAME",
        envvar=f"{ENV_PREFIX}AGENT_NAMESPACE",
        help="Where the agents' pods are. Default: where the chart put them.",
    )
    @functools.wraps(function)
    def command(**given: Any) -> None:
        rest = {
            key: value for key, value in given.items() if key not in (*_OF_CLUSTER, "namespace")
        }
        function(remote=Remote.of(click.get_current_context()), **rest)

    return command
