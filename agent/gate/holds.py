"""Why the node is held besides a required driver's checks, and for how long.

There are three causes: a driver that was found and has not registered yet, a driver whose CSIDriver
object is missing, and a driver that is restarting. Each holds the node until a time-out at most,
except the missing CSIDriver of the agent's own driver.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from agent.base.units import format_duration
from agent.gate.discovery import DriverNames, Fit, FoundPlugin, find_plugins, fit_of
from agent.gate.model import CsiNodeEntry, Fault, NodeHold, Required
from agent.gate.registry import Registry
from agent.gate.restarts import SETTLE_SECONDS, Restart, RestartTracker
from agent.gate.survey import Survey
from agent.gate.taints import has_taint
from agent.kube.client import Json
from agent.kube.cluster import Cluster
from agent.kube.plugins import DaemonSetName
from agent.report.findings import Finding

_REREAD_WHILE_HELD = 15.0
_REREAD_AFTERWARDS = 1200.0
_READ_ITS_LOGS = "Check the driver's pod on this node, and the log of its registrar container."


@dataclass
class Outlook:
    """What one pass has seen."""

    holds: list[NodeHold] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The problems that do not hold the node."""
    found: list[str] = field(default_factory=list)
    """The drivers that nobody listed, but that were found and have registered."""
    due: list[float] = field(default_factory=list)
    """The times at which it may change with no news from outside."""
    without_pod: dict[DaemonSetName, float] = field(default_factory=dict)
    """The DaemonSets whose pod is awaited, and how often to check that they still exist."""
    timed_out: bool = False
    """The time-out has passed since the agent found the taint on the Node."""


class NodeHolds:
    def __init__(
        self,
        cluster: Cluster,
        registry: Registry,
        survey: Survey,
        required: Collection[Required],
        *,
        own_driver: str | None,
        taint_key: str,
        discover: bool,
        timeout: float,
    ) -> None:
        self._cluster = cluster
        self._survey = survey
        self._required = {driver.name for driver in required}
        self._registered_by_agent = {driver.name for driver in required if driver.register}
        self._own_driver = own_driver
        self._key = taint_key
        self._discover = discover
        self._timeout = timeout
        self._names = DriverNames(registry)
        self._joined_at: float | None = None
        """When the agent first saw a taint that it had not added itself."""
        self._arrived: set[str] = set()
        """The found drivers that have registered at some time."""
        self._awaited: set[tuple[str, Fault]] = set()
        """What has held the node. Only that can be reported as having timed out."""
        self._own_missing_since: float | None = None
        self._restarts = RestartTracker(registry, timeout)
        self._last_found: dict[str, FoundPlugin] = {}

    def assess(
        self, node: Json, entries: Mapping[str, CsiNodeEntry], *, is_joining: bool
    ) -> Outlook:
        """`is_joining` says that the Node has the taint, and not by the agent's doing."""
        now, outlook = time.monotonic(), Outlook()
        if is_joining and self._joined_at is None:
            self._joined_at = now
        lists = self._discover and self._joined_at is not None
        daemonsets = self._survey.daemonsets() if lists else []
        plugins = find_plugins(self._cluster.pods.items(), daemonsets or (), node, self._key)
        found = self._names.name(plugins, entries.keys() - self._registered_by_agent)
        if not self._discover:
            found = {name: plugin for name, plugin in found.items() if name in self._required}
        self._arrived |= (found.keys() & entries.keys()) - self._required
        outlook.found = sorted(self._arrived & entries.keys())

        self._check_own_csidriver(outlook, now)
        if (since := self._joined_at) is not None:
            outlook.timed_out = now >= since + self._timeout
            waits = has_taint(node, self._key) and not outlook.timed_out
            outlook.due.append(since + self._timeout)
            if daemonsets is None:
                self._await_list(outlook, since, waits)
            for name in sorted(found.keys() - self._arrived - self._required):
                self._await_start(outlook, name, found[name], since, now, waits)
            for name in sorted((self._required & entries.keys()).union(outlook.found)):
                self._check_csidriver(outlook, name, since, waits)
        for name, restart in self._follow_restarts(found, entries, now).items():
            has_pod = name in found and bool(found[name].pods)
            self._await_restart(outlook, name, restart, node, now, has_pod)
        self._awaited.update((hold.driver, hold.fault) for hold in outlook.holds)
        self._survey.follow(outlook.without_pod)
        return outlook

    def _await_list(self, outlook: Outlook, since: float, waits: bool) -> None:
        error = self._survey.error
        if waits and not (error and error.status == 403):
            detail = "The agent is looking for this node's CSI drivers"
            detail += f", but cannot list DaemonSets: {error}." if error else "."
            outlook.holds.append(NodeHold("", Fault.UNCHECKED, detail, "", since))
        elif error:
            outlook.findings.append(
                Finding(
                    "DriverDiscoveryFailed",
                    "daemonsets",
                    f"The agent cannot list DaemonSets ({error}), so it does not wait for a "
                    "driver that has no pod here yet.",
                    "Let the agent's ClusterRole get and list daemonsets.",
                )
            )

    def _await_start(
        self,
        outlook: Outlook,
        name: str,
        plugin: FoundPlugin,
        since: float,
        now: float,
        waits: bool,
    ) -> None:
        source = f"DaemonSet {plugin.daemonset}" if plugin.daemonset else "a pod"
        if plugin.pods:
            detail = f"{source} runs it here, but it has not registered with kubelet"
        elif plugin.leaving and (
            not plugin.daemonset or self._survey.shows(plugin.daemonset, since, lambda d: not d)
        ):
            return  # Its last pod is leaving.
        elif plugin.tolerates_gate:
            detail = f"{source} is meant to run it here, but has no pod on this node"
        else:
            outlook.findings.append(self._lacks_toleration(name, source, "wait for it"))
            return
        if waits:
            outlook.holds.append(NodeHold(name, Fault.STARTING, detail, _READ_ITS_LOGS, since))
        elif (name, Fault.STARTING) not in self._awaited:
            return
        elif now >= since + self._timeout:
            outlook.findings.append(self._timed_out(name, detail))
        if plugin.daemonset and not plugin.pods:
            interval = _REREAD_WHILE_HELD if waits else _REREAD_AFTERWARDS
            outlook.without_pod[plugin.daemonset] = interval

    def _check_own_csidriver(self, outlook: Outlook, now: float) -> None:
        if not (name := self._own_driver) or not self._lacks_csidriver(name):
            self._own_missing_since = None
            return
        since = self._own_missing_since = self._own_missing_since or now
        detail = f"the CSIDriver object {name} does not exist, so no pod can mount its volumes"
        next_step = "Upgrade the chart with s3.csiDriver.create=true, which makes that object."
        outlook.holds.append(
            NodeHold(name, Fault.NO_CSIDRIVER, detail, next_step, since, endless=True)
        )

    def _check_csidriver(self, outlook: Outlook, name: str, since: float, waits: bool) -> None:
        """Without a CSIDriver, Kubernetes waits for an attacher. An old driver may have one."""
        if name == self._own_driver or not self._lacks_csidriver(name):
            return
        if not (waits or (name, Fault.NO_CSIDRIVER) in self._awaited):
            return  # Or deleting one object would make every node list VolumeAttachments.
        attachers = self._survey.attachers()
        if attachers and name in attachers:
            return
        hold = NodeHold(
            name,
            Fault.NO_CSIDRIVER,
            f"the CSIDriver object {name} does not exist, so its pods wait for an attacher, and "
            "no VolumeAttachment shows that it has one",
            "Create that object as the driver's manual or chart does.",
            since,
        )
        if waits:
            outlook.holds.append(hold)
        elif attachers is not None:
            outlook.findings.append(Finding(str(hold.fault), name, hold.message, hold.next_step))

    def _lacks_csidriver(self, name: str) -> bool:
        return self._cluster.csidrivers.synced.is_set() and self._csidriver(name) is None

    def _csidriver(self, name: str) -> Json | None:
        drivers = self._cluster.csidrivers.items()
        return next((each["spec"] for each in drivers if each["metadata"]["name"] == name), None)

    def _follow_restarts(
        self, found: Mapping[str, FoundPlugin], entries: Mapping[str, CsiNodeEntry], now: float
    ) -> dict[str, Restart]:
        """The restarts under way, of the drivers that have a limit and a registrar of their own."""
        running = {name: plugin for name, plugin in found.items() if plugin.pods or plugin.leaving}
        self._last_found |= running
        limited = {name for name, entry in entries.items() if entry.limit is not None}
        guarded = (limited & (self._required | running.keys())) - self._registered_by_agent
        return self._restarts.follow(guarded, running, entries, now)

    def _await_restart(
        self, outlook: Outlook, name: str, restart: Restart, node: Json, now: float, has_pod: bool
    ) -> None:
        outlook.due += restart.began + self._timeout, restart.socket_since + SETTLE_SECONDS
        scheduler_waits = (self._csidriver(name) or {}).get("preventPodSchedulingIfMissing")
        if scheduler_waits or "deletionTimestamp" in node["metadata"]:
            return
        waits, plugin = now < restart.began + self._timeout, self._last_found.get(name)
        if plugin and not (plugin.daemonset or has_pod or waits):
            return  # Nothing says that it was meant to come back.
        if plugin and (daemonset := plugin.daemonset):
            if self._survey.shows(
                daemonset, restart.began, lambda read: fit_of(read, node, self._key) != Fit.COMING
            ):
                return  # No new pod will come, or none can while the node has the taint.
            if not has_pod:
                outlook.without_pod[daemonset] = _REREAD_WHILE_HELD if waits else _REREAD_AFTERWARDS
        detail = "it is restarting, and the scheduler has no volume limit for it until it is back"
        if plugin and not plugin.tolerates_gate:
            outlook.findings.append(self._lacks_toleration(name, "its pod", "cover its restart"))
        elif waits:
            hold = NodeHold(name, Fault.RESTARTING, detail, _READ_ITS_LOGS, restart.began)
            outlook.holds.append(hold)
        else:
            outlook.findings.append(self._timed_out(name, detail))

    def _lacks_toleration(self, name: str, source: str, job: str) -> Finding:
        return Finding(
            "DriverLacksToleration",
            name,
            f"CSI driver {name} cannot start on a held node, as {source} does not tolerate taint "
            f"{self._key}. So the gate does not {job}, and pods may land here before its volume "
            "limit is known.",
            f"Give its DaemonSet the toleration {{key: {self._key}, operator: Exists}}.",
        )

    def _timed_out(self, name: str, detail: str) -> Finding:
        return Finding(
            "DriverWaitTimedOut",
            name,
            f"The gate stopped waiting for CSI driver {name} after "
            f"{format_duration(self._timeout)}: {detail}.",
            _READ_ITS_LOGS,
        )
