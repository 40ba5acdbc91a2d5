"""Which CSI plugins are meant for this node, from its pods and the cluster's DaemonSets."""

import posixpath
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from agent.gate.registry import Registry
from agent.kube.client import Json
from agent.kube.fields import is_finished
from agent.kube.plugins import DaemonSetName, PluginDaemonSet
from agent.kube.scheduling import is_startup_taint, selects, taints_against_daemonset, tolerates


class Fit(Enum):
    """What a DaemonSet means for this node."""

    ELSEWHERE = auto()
    COMING = auto()
    BLOCKED = auto()
    """It is meant for this node, but the agent's own taint keeps it away."""


@dataclass(frozen=True)
class FoundPlugin:
    """A plugin that is meant for this node."""

    folder: str
    daemonset: DaemonSetName | None
    tolerates_gate: bool
    pods: frozenset[str] = frozenset()
    """The UIDs of its pods here that have not ended and are not being deleted."""
    leaving: frozenset[str] = frozenset()
    """The UIDs of those that are being deleted, if it has no other pod here."""


def fit_of(daemonset: PluginDaemonSet | None, node: Json, key: str) -> Fit:
    """Whether the DaemonSet will run here once the node has lost its startup taints."""
    if daemonset is None:
        return Fit.ELSEWHERE
    spec, name = daemonset.placement, node["metadata"]["name"]
    others = set(taints_against_daemonset(spec, node)) - {key}
    is_kept_away = not all(map(is_startup_taint, others))
    if is_kept_away or not selects(spec, node) or spec.get("nodeName", name) != name:
        return Fit.ELSEWHERE
    return Fit.COMING if _tolerates_gate(spec, node, key) else Fit.BLOCKED


def find_plugins(
    pods: Iterable[Json], daemonsets: Iterable[PluginDaemonSet], node: Json, key: str
) -> list[FoundPlugin]:
    """The plugins that have a pod here, and those whose DaemonSet has yet to make one."""
    found: dict[str, FoundPlugin] = {}
    for daemonset in daemonsets:
        fit, folder = fit_of(daemonset, node, key), daemonset.folder
        if fit is Fit.COMING or (fit is Fit.BLOCKED and folder not in found):
            found[folder] = FoundPlugin(folder, daemonset.name, fit is Fit.COMING)
    for pod in sorted(filter(_runs_plugin, pods), key=is_live_plugin):
        metadata, folder = pod["metadata"], pod["pluginFolder"]
        owners = (
            o["name"] for o in metadata.get("ownerReferences", ()) if o["kind"] == "DaemonSet"
        )
        owner = next((DaemonSetName(metadata["namespace"], name) for name in owners), None)
        plugin = FoundPlugin(folder, owner, _tolerates_gate(pod["spec"], node, key))
        known, uid = found.get(folder, plugin), {metadata["uid"]}
        if is_live_plugin(pod):
            found[folder] = replace(plugin, pods=known.pods | uid)
        else:
            found[folder] = replace(known, leaving=known.leaving | uid)
    return list(found.values())


def _runs_plugin(pod: Json) -> bool:
    return "pluginFolder" in pod and not is_finished(pod)


def is_live_plugin(pod: Json) -> bool:
    return _runs_plugin(pod) and "deletionTimestamp" not in pod["metadata"]


def _tolerates_gate(spec: Json, node: Json, key: str) -> bool:
    ours = [taint for taint in node["spec"].get("taints") or () if taint["key"] == key]
    return all(
        taint["effect"] == "PreferNoSchedule" or tolerates(spec.get("tolerations") or (), taint)
        for taint in ours or [{"key": key, "effect": "NoSchedule"}]
    )


class DriverNames:
    """Names each plugin after its registration, or until it has one, after its socket's folder."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._by_folder: dict[str, str] = {}

    def name(
        self, plugins: list[FoundPlugin], registered: Collection[str]
    ) -> dict[str, FoundPlugin]:
        """The plugins by name. `registered` has the drivers that registered themselves here."""
        named = self._named(plugins)
        if named.keys() - registered and set(registered) - named.keys():
            self._by_folder |= self._registry.drivers_by_folder()
            return self._named(plugins)
        return named

    def _named(self, plugins: list[FoundPlugin]) -> dict[str, FoundPlugin]:
        return {self._by_folder.get(p.folder, posixpath.basename(p.folder)): p for p in plugins}
