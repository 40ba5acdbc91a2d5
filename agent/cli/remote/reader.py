"""Reads what the user's rights allow, and remembers what they did not."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from agent.kube.claims import VolumeLookup
from agent.kube.client import Api, ApiError, Json, segment
from agent.settings.option import Option

_T = TypeVar("_T")
_R = TypeVar("_R")

Progress = Callable[[int, int], None]
"""Is told how many agents have been asked, and of how many."""

AT_ONCE = 32
_PATIENCE = 5.0
_OURS = "app.kubernetes.io/part-of=csi-node-agent,app.kubernetes.io/component="
_BINDINGS = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
_USUAL = "kube-system"
_NOT_FOUND = (
    f"none is in {_USUAL}, and no ClusterRoleBinding that you may list names another namespace. "
    "If they run elsewhere, give --agent-namespace"
)


class Reader:
    """For one answer, since it reads claims and PVs only once. `namespace` is the user's own."""

    def __init__(
        self, api: Api, namespace: str, agent_namespace: str | None, progress: Progress
    ) -> None:
        self.api = api
        self.lookup = VolumeLookup(api)
        self.namespace = namespace
        self._agent_namespace = agent_namespace
        self._progress = progress
        self._gaps: dict[str, str] = {}

    @property
    def gaps(self) -> list[str]:
        """A sentence for each cause, with all that it kept from the answer."""
        by_cause: dict[str, list[str]] = {}
        for what, why in self._gaps.items():
            by_cause.setdefault(why, []).append(what)
        return [f"{', or '.join(whats)}: {why}" for why, whats in by_cause.items()]

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A failed request ends the block, and becomes a gap in the answer."""
        try:
            yield
        except ApiError as error:
            self.note_gap(what, str(error))

    def note_gap(self, what: str, why: str) -> None:
        self._gaps.setdefault(what, why)

    def items(self, path: str, **query: str) -> Iterator[Json]:
        return self.api.items(path, **query)

    def ours(self, resource: str, component: str = "agent", **query: str) -> Iterator[Json]:
        """The chart's pods, daemonsets or deployments, of any release."""
        group = "/api/v1" if resource == "pods" else "/apis/apps/v1"
        if not self._namespaces:
            raise ApiError(0, _NOT_FOUND)
        for namespace in self._namespaces:
            path = f"{group}/namespaces/{segment(namespace)}/{resource}"
            yield from self.items(path, labelSelector=_OURS + component, **query)

    @cached_property
    def _namespaces(self) -> list[str]:
        """Where agents run, by the word of an administrator. Anyone can put labels on a pod."""
        if self._agent_namespace:
            return [self._agent_namespace]
        try:
            bindings = list(self.items(_BINDINGS, labelSelector=_OURS + "agent"))
        except ApiError as error:
            if error.status != 403:
                raise
            bindings = []
        subjects = (subject for each in bindings for subject in each.get("subjects") or ())
        if named := {each["namespace"] for each in subjects if each["kind"] == "ServiceAccount"}:
            return sorted(named)
        usual = self.items(f"/api/v1/namespaces/{_USUAL}/pods", labelSelector=_OURS + "agent")
        return [_USUAL] if any(usual) else []

    @cached_property
    def templates(self) -> list[Json]:
        """The pod specs of the agent's DaemonSets."""
        return [each["spec"]["template"]["spec"] for each in self.ours("daemonsets")]

    def metrics(self, agent: str, port: int) -> str:
        """The metrics of the pod NAMESPACE/NAME, through the API server."""
        return self.api.text(f"{pod_path(agent)}:{port}/proxy/metrics", _PATIENCE)

    def each(
        self, ask: Callable[[_T], _R], agents: list[_T], is_hopeless: Callable[[_R], bool]
    ) -> list[_R]:
        """The answers, of which several are awaited at once.

        A sample from all over the list goes first. If all of it is hopeless, the rest is left out.
        """
        step = -(-len(agents) // AT_ONCE) or 1
        rest = [agent for index, agent in enumerate(agents) if index % step]
        answers: list[_R] = []
        with ThreadPoolExecutor(AT_ONCE) as pool:
            for batch in (agents[::step], rest):
                for answer in pool.map(ask, batch):
                    answers.append(answer)
                    self._progress(len(answers), len(agents))
                if all(map(is_hopeless, answers)):
                    break
        return answers


def name_of(item: Json) -> str:
    """NAMESPACE/NAME of an object's metadata, or of a reference to one."""
    return "/".join(filter(None, (item.get("namespace"), item.get("name"))))


def pod_path(pod: str) -> str:
    namespace, name = map(segment, pod.split("/"))
    return f"/api/v1/namespaces/{namespace}/pods/{name}"


def port_of(pod: Json) -> int:
    """The agent's open port, or 0. The API server's proxy does not know ports by name."""
    ports = pod["spec"]["containers"][0].get("ports") or ()
    return next((int(port["containerPort"]) for port in ports if port.get("name") == "http"), 0)


def flag_of(spec: Json, option: Option) -> str:
    """The value that an agent's pod spec gives a flag, or else its default."""
    flags = dict(arg.partition("=")[::2] for arg in spec["containers"][0].get("args") or ())
    return str(flags.get(option.flag, option.default))


def time_of(event: Json) -> str:
    repeated = (event.get("series") or {}).get("lastObservedTime")
    stamp = repeated or event.get("lastTimestamp") or event.get("eventTime")
    return str(stamp or event["metadata"]["creationTimestamp"])
