"""The agent's life: start the outlets, take the node, start the features, wait for a signal."""

import gc
import os
import random
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from prometheus_client import CollectorRegistry

from agent import __version__
from agent.app import drain, gate, s3
from agent.app.context import Context
from agent.base import logs
from agent.kube.client import Api
from agent.kube.cluster import Cluster
from agent.kube.kubeconfig import ConfigError
from agent.linux import memory
from agent.linux.lock import NodeLock
from agent.report import metrics
from agent.report.control import SCHEMA_VERSION, ControlError, ControlServer
from agent.report.events import Events
from agent.report.findings import Findings
from agent.report.health import STARTING, Checks
from agent.report.web import WebServer
from agent.settings import Settings
from agent.settings.core import NodeSettings
from agent.settings.option import SettingError

log = logs.Log(__name__)

_CHORES_EVERY = 60.0


class _StopSignal:
    """SIGTERM and SIGINT as a flag. The handler takes no lock, so it cannot deadlock a waiter."""

    def __init__(self) -> None:
        self._read, write = os.pipe()
        os.set_blocking(write, False)
        signal.set_wakeup_fd(write)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)

    def wait(self, seconds: float | None = None) -> bool:
        return bool(select.select([self._read], [], [], seconds)[0] and os.read(self._read, 1))


def connect(settings: NodeSettings) -> Cluster:
    try:
        return Cluster(Api(settings.kubeconfig), settings.node_name)
    except ConfigError as error:
        cause = "cannot use it" if settings.kubeconfig else "not set, and this is not a pod"
        raise SettingError(f"--kubeconfig: {cause}: {error}") from error


def run(settings: Settings) -> NoReturn:
    logs.configure(settings.process.log_level, as_json=settings.process.log_format == "json")
    memory.share_one_heap()
    stop = _StopSignal()
    cluster = connect(settings.node)
    events = Events(cluster.api, cluster.node_name)
    findings = Findings(events)
    context = Context(settings, cluster, events, findings)
    starting: str | None = STARTING
    context.ready.add("started", lambda: starting)
    context.ready.add("api", cluster.problem)
    context.ready.add("loops", context.loop_problem)
    metrics.register_agent_metrics(context.registry, cluster.api, context.ready)
    metrics.register(context.registry, findings.collect)
    metrics.register(context.registry, lambda: metrics.loop_metrics(context.loops))
    metrics.register(context.registry, lambda: metrics.event_metrics(events))

    lock, outlets = NodeLock(settings.node.kubelet_dir), [_serve_web, _serve_control]
    if not lock.acquire():
        starting = "another agent holds this node; waiting for it to exit"
        log.warning(starting)
        for serve in outlets.copy():
            with suppress(SettingError):  # The other agent may have our port and socket too.
                serve(context)
                outlets.remove(serve)
        while not lock.acquire():
            if stop.wait(0.5):
                _exit(context)
        time.sleep(0.5)  # The last agent's lock may go a moment before its sockets do.
    for serve in outlets:
        serve(context)
    log.info("starting", version=__version__, node=cluster.node_name)
    context.run_loop(events.loop)
    _start_watches(context)
    own = s3.start(context)
    gate.start(context, own)
    drain.start(context, own)
    starting = None

    gc.freeze()  # What is here by now lives for ever, so collections need not walk it.
    while not stop.wait(_CHORES_EVERY):
        findings.remind()
        memory.return_free_memory()
    _linger(context, stop)
    _exit(context)


def serve_web(settings: Settings, live: Checks, ready: Checks, registry: CollectorRegistry) -> None:
    host, port = settings.process.listen
    try:
        WebServer(host, port, live, ready, registry).start()
    except OSError as error:
        raise SettingError(f"--listen: cannot listen on {host}:{port}: {error.strerror}") from error


def _serve_web(context: Context) -> None:
    serve_web(context.settings, context.live, context.ready, context.registry)


def _start_watches(context: Context) -> None:
    """Start the watches after the start jitter. Daemons are adopted and healed meanwhile."""

    def start() -> None:
        for watch in (*context.cluster.watches, context.cluster.csidrivers):
            context.run_loop(watch.loop)

    if jitter := context.settings.process.start_jitter:
        threading.Timer(random.uniform(0, jitter), start).start()
    else:
        start()


def _serve_control(context: Context) -> None:
    def status(_: dict[str, Any]) -> dict[str, Any]:
        return {
            "schemaVersion": SCHEMA_VERSION,
            "version": __version__,
            "node": context.cluster.node_name,
            "checks": context.ready.results(),
            **{key: section() for key, section in context.status.copy().items()},
            "findings": [finding.as_json() for finding in context.findings.all()],
        }

    def too_early(_: dict[str, Any]) -> NoReturn:
        raise ControlError(f"the agent has not started: {context.ready.results()['started']}")

    context.commands |= {"status": status, "explain": too_early}
    path = context.settings.control.socket
    try:
        ControlServer(path, context.commands).start()
    except OSError as error:
        reason = error.strerror or error
        raise SettingError(f"--control-socket: cannot listen on {path}: {reason}") from error
    context.on_exit.append(lambda: path.unlink(missing_ok=True))


def _linger(context: Context, stop: _StopSignal) -> None:
    """Keep serving while a feature has a reason to. A second signal ends the wait."""
    deadline = time.monotonic() + context.settings.process.shutdown_grace
    logged = None
    while reason := next(filter(None, (check() for check in context.linger)), None):
        if reason != logged:
            log.info("delaying exit", reason=reason)
            logged = reason
        if time.monotonic() > deadline or stop.wait(0.25):
            log.warning("exiting anyway", reason=reason)
            return


def _exit(context: Context) -> NoReturn:
    """Run the shutdown steps and exit.

    It joins no thread: one may be waiting for a daemon, and the next agent finishes its work.
    """
    for step in reversed(context.on_exit):
        try:
            step()
        except Exception:
            log.exception("a shutdown step failed")
    log.info("stopped")
    sys.stderr.flush()
    os._exit(0)
