"""Removes the agent from a node: once, or as the DaemonSet's last rollout."""

import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from prometheus_client import CollectorRegistry

from agent.app.main import connect, serve_web
from agent.base import logs
from agent.base.sockets import is_listening
from agent.diagnosis.inventory.local import read_local
from agent.diagnosis.notes import Notes
from agent.gate import uninstall as gate
from agent.gate.registry import Registry
from agent.kube.client import ApiError
from agent.linux.lock import NodeLock
from agent.report.health import STARTING, Checks
from agent.s3 import uninstall as s3
from agent.settings import Settings

log = logs.Log(__name__)

_POLL_SECONDS = 2.0
_RETRY_SECONDS = 10.0


class Unfinished(Exception):
    """Why the node is not clean yet."""


class Cleanup:
    def __init__(self, settings: Settings) -> None:
        logs.configure(settings.process.log_level, as_json=settings.process.log_format == "json")
        self._settings = settings
        self._kubelet_dir = settings.node.kubelet_dir
        self._driver = settings.volumes.driver_name
        self._cluster = connect(settings.node)
        self._registry = Registry(self._kubelet_dir)
        self._lock = NodeLock(self._kubelet_dir)
        self._problem: str | None = STARTING

    def once(self) -> None:
        """Clean the node, or raise Unfinished.

        A refusal changes nothing. Success keeps the lock, so no agent can undo the work.
        """
        if not self._lock.acquire():
            raise Unfinished(
                "an agent is running on this node and would undo the cleanup; stop it first, or "
                "set the chart's value cleanup=true"
            )
        try:
            if reason := self._still_needed():
                raise Unfinished(reason)
            self._remove()
        except (Unfinished, s3.InUse, ApiError, OSError) as error:
            self._lock.release()
            raise Unfinished(str(error)) from error

    def until_stopped(self, agent_flags: Sequence[str]) -> NoReturn:
        """Clean the node as soon as it allows that, then idle until SIGTERM.

        The pod is ready only once the node is clean, so a finished rollout means a clean fleet.
        """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        self._serve_health()
        while self._problem:
            try:
                if self._still_needed():
                    self._serve_while_needed(agent_flags)
                self.once()
                self._problem = None
            except Unfinished as error:
                self._waiting(str(error))
                time.sleep(_RETRY_SECONDS)
        log.info("this node is clean")
        while True:
            time.sleep(_POLL_SECONDS)

    def _serve_health(self) -> None:
        ready = Checks()  # The port is the host's, and the reason can name pods.
        ready.add("clean", lambda: self._problem and "not yet; the log says why")
        serve_web(self._settings, Checks(), ready, CollectorRegistry())

    def _serve_while_needed(self, flags: Sequence[str]) -> None:
        """Run an agent until no pod needs it.

        A pod cannot let go of a volume without its driver.
        """
        with _agent(flags) as agent:
            while reason := self._still_needed():
                self._waiting(reason)
                time.sleep(_POLL_SECONDS)
                if agent.poll() is not None:
                    raise Unfinished(f"{reason}; the agent that should serve them has exited")

    def _still_needed(self) -> str | None:
        if others := [name for name in self._registry.linked_drivers() if name != self._driver]:
            return (
                f"kubelet knows {', '.join(others)} only through this agent; run the agent "
                "without --register for each, and then give it its own registrar back"
            )
        try:
            if self._has_s3_driver():
                s3.check_unused(self._kubelet_dir, self._driver)
                if pods := ", ".join(self._pods_awaiting_unpublish()):
                    return f"kubelet has yet to release the S3 volumes of {pods}"
        except (s3.InUse, ApiError) as error:
            return str(error)
        return None

    def _pods_awaiting_unpublish(self) -> list[str]:
        """The pods for which kubelet still keeps one of our volumes.

        With nothing mounted, a pod still cannot terminate until kubelet has had our answer.
        """
        volumes, _ = read_local(self._kubelet_dir)
        if not (uids := {each.pod_uid for each in volumes if each.id.driver == self._driver}):
            return []
        pods = [pod["metadata"] for pod in self._cluster.read_pods()]
        return [f"{pod['namespace']}/{pod['name']}" for pod in pods if pod["uid"] in uids]

    def _has_s3_driver(self) -> bool:
        """Whether the driver's plugin folder exists and is ours.

        Under a borrowed name it may be another plugin's again.
        """
        folder_exists = self._registry.default_socket(self._driver).parent.exists()
        return folder_exists and not self._registry.live_registrar(self._driver)

    def _remove(self) -> None:
        self._cluster.read_node()  # An API server that is out of reach should stop us here.
        linked = self._driver in self._registry.linked_drivers()
        taken = is_listening(self._registry.default_socket(self._driver))
        if self._has_s3_driver() and not taken:
            s3.remove_everything(self._kubelet_dir, self._driver, self._settings.s3.cache_dir)
        if self._settings.s3.enabled:
            s3.withdraw_from_cluster(self._cluster)
        self._registry.our_files(self._driver).remove()
        Notes(self._kubelet_dir).path.unlink(missing_ok=True)
        gate.clear_node(self._cluster, self._settings.gate.taint_key)
        if linked and not taken and not gate.wait_until_deregistered(self._cluster, self._driver):
            log.warning(
                "CSINode still lists the driver: kubelet is down, or restarted while no agent ran",
                driver=self._driver,
            )

    def _waiting(self, reason: str) -> None:
        if reason != self._problem:
            log.warning("cannot clean this node yet", reason=reason)
        self._problem = reason


@contextmanager
def _agent(flags: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    """Run an agent on another port during the block, which leaves the usual port to us."""
    command = [sys.executable, "-P", "-m", "agent", "run", *flags, "--listen=127.0.0.1:0"]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()
