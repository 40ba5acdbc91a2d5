"""Wires the S3 driver.

Where two objects need each other, the first gets a lambda that names the second. Nothing runs until
the loops are started at the end, and by then both exist.
"""

import os
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import psutil

from agent.app.context import Context, OwnDriver
from agent.base.sockets import is_listening
from agent.diagnosis.inventory.model import KubeNode
from agent.diagnosis.signals import drained_by
from agent.gate.registry import Registry
from agent.helpers.probes import MountProber
from agent.kube.client import Json
from agent.linux.cgroups import Cgroups
from agent.report.health import STARTING
from agent.report.metrics import register
from agent.s3.capacity.budget import NodeBudget, plan_budget
from agent.s3.credentials import Identities, SecretReferences, ServiceAccountRoles
from agent.s3.daemons import copies
from agent.s3.daemons.collector import Collector
from agent.s3.daemons.planning import Planner
from agent.s3.daemons.pool import Pool
from agent.s3.daemons.runner import Runner
from agent.s3.driver import Driver, Readiness, Upkeep, host_problem
from agent.s3.holds.holder import Holder
from agent.s3.holds.pods import Holds
from agent.s3.layout import Layout
from agent.s3.model import AWS_DRIVER
from agent.s3.observe.metrics import Metrics, describe_daemon
from agent.s3.observe.token_expiry import TokenWatch
from agent.s3.observe.traffic.monitor import TrafficMonitor
from agent.s3.publish.failures import PublishFailures
from agent.s3.publish.head_start import HeadStart
from agent.s3.publish.joining import Joiner
from agent.s3.publish.service import Service
from agent.s3.publish.targets import Publisher
from agent.s3.publish.uploaders import FolderDaemons, Uploaders
from agent.s3.recovery.healing import Healer
from agent.s3.recovery.losses import Losses
from agent.s3.recovery.low_memory import LowMemory
from agent.s3.recovery.supervisor import Supervisor
from agent.s3.replace.aws_driver import AwsDriver
from agent.s3.replace.outdated import Assessor
from agent.s3.replace.schedule import Schedule
from agent.s3.replace.swap import Replacer
from agent.s3.selftest import SelfTest
from agent.s3.staged.backlog import Backlog
from agent.s3.staged.exclusive import ExclusiveClaims
from agent.s3.staged.folder import StagingFolder
from agent.s3.staged.late_files import LateFiles
from agent.s3.staged.receipts import Receipts


def start(context: Context) -> OwnDriver | None:
    node, s3, volumes = context.settings.node, context.settings.s3, context.settings.volumes
    if not s3.enabled:
        return None
    events, findings, name = context.events, context.findings, volumes.driver_name
    lifecycle = context.settings.daemons
    layout = Layout(node.kubelet_dir, name, s3.cache_dir)
    planned = plan_budget(psutil.virtual_memory().total, s3.budget, s3.max_volumes, s3.max_daemons)
    budget = NodeBudget(planned, layout.volume_limit, may_rise=s3.max_volumes is None)
    cluster = context.cluster
    identities = Identities(os.environ, ServiceAccountRoles(cluster.api), cluster.node.one)

    cgroups = Cgroups(planned.memory)
    readiness = Readiness(findings)
    pool: Pool = Pool(
        layout,
        cgroups,
        findings,
        budget,
        linger=lifecycle.linger,
        changed=lambda: supervisor.wake(),
        tend=lambda daemon: supervisor.tend(daemon),
        is_outdated=lambda daemon: assessor.takes_no_new_pod(daemon),
        on_output=lambda daemon, line: traffic.hear(daemon, line),
    )
    low_memory = LowMemory(pool, cgroups)
    traffic: TrafficMonitor = TrafficMonitor(
        pool,
        findings,
        s3.metrics_port or 0,
        s3.probe_interval,
        on_refused=lambda: schedule.loop.wake(),
        on_failed_upload=lambda daemon, name: losses.at_failed_upload(daemon, name),
    )
    metrics = Metrics(context.registry, pool, budget, traffic)
    runner = Runner(
        layout,
        cgroups,
        s3.mount_timeout,
        s3.ca_bundle,
        node.node_name,
        volumes.policy,
        hold=lifecycle.hold > 0,
        explain_kill=low_memory.explain_kill,
        reporting=traffic.reporting,
    )
    prober = MountProber(pool.helper_cgroups)
    losses = Losses(events, findings, metrics.lost)
    healer = Healer(
        pool,
        runner,
        cgroups,
        events,
        findings,
        timeout=s3.mount_timeout,
        max_backoff=s3.max_backoff,
        on_death=metrics.died,
        on_heal=metrics.healed,
        on_oom=low_memory.after_kill,
        hold=lifecycle.hold,
        drain=lifecycle.drain,
        losses=losses,
    )
    supervisor = Supervisor(
        pool,
        healer,
        prober,
        findings,
        probe_interval=s3.probe_interval,
        replace_after=s3.replace_after,
        hold=lifecycle.hold,
    )
    collector = Collector(layout, pool, runner, cgroups, findings, losses.after_adoption)
    references = SecretReferences(cluster.api)
    ceiling = volumes.memory_limit or planned.default_limit
    planner = Planner(
        volumes.policy,
        identities,
        ceiling,
        planned.memory,
        layout.root,
        references,
        s3.cache_dir,
        pool.active,
        staged=layout.staged,
    )

    def is_ready() -> bool:
        return not readiness.problem()

    receipts, folder_daemons = Receipts(layout.receipts), FolderDaemons(pool)
    claims = ExclusiveClaims(
        layout.staged, receipts, cluster, folder_daemons, findings, events, is_ready
    )
    joiner = Joiner(pool, runner, planner, readiness.backend, claims, lambda: backlog.loop.wake())
    uploaders = Uploaders(pool, planner, joiner)
    backlog = Backlog(layout.staged, uploaders, cluster.api, findings, events, is_ready)
    readiness.subscribe(backlog.loop.wake)
    register(context.registry, backlog.collect)

    def is_drained(item: Json) -> bool:
        return drained_by(KubeNode.parse(node.node_name, item)) is not None

    def mounted_from(folder: str) -> set[str]:
        return folder_daemons.mounted_volumes(StagingFolder(layout.staged / folder))

    late_files = LateFiles(cluster, backlog.status, mounted_from, is_drained, events, is_ready)
    for source in (readiness, cluster.node, cluster.pods):
        source.subscribe(claims.loop.wake)
        source.subscribe(late_files.loop.wake)

    def leaving() -> set[str]:
        pods = (pod["metadata"] for pod in cluster.pods.items())
        return {pod["uid"] for pod in pods if "deletionTimestamp" in pod}

    assessor = Assessor(planner, lambda: readiness.copy, runner.trust, leaving)
    replacer = Replacer(runner, healer, events, pool.changed)
    schedule = Schedule(
        pool,
        assessor,
        replacer,
        prober,
        findings,
        lifecycle.replace_outdated,
        traffic.is_refused,
        is_starting=lambda: readiness.problem() == STARTING,
    )
    holder = Holder(layout, cgroups)
    holds = Holds(pool, holder, backlog, losses, cluster.pods, findings, lambda: driver.has_adopted)
    cluster.pods.subscribe(holds.loop.wake)
    register(context.registry, holds.collect)
    failures = PublishFailures(findings)
    cluster.pods.subscribe(lambda: failures.keep_only(cluster.pods.items()))
    publisher = Publisher(
        pool,
        planner,
        joiner,
        healer,
        prober,
        events,
        lambda: driver.loop.wake(),
        on_news=schedule.reassess,
        on_leaving=losses.before_leaving,
        failures=failures,
        let_go=backlog.let_go,
        on_published=holds.loop.wake,
        on_unpublished=holds.catch_up,
    )
    upkeep = Upkeep(pool, cgroups, collector, publisher, identities, readiness, schedule.reassess)
    tokens = TokenWatch(pool, cluster.pods.items, findings)
    cluster.pods.subscribe(tokens.loop.wake)
    service = Service(name, node.node_name, budget, readiness.problem, publisher, pool, traffic)

    def rival() -> str | None:
        socket = Registry(node.kubelet_dir).sidecar_socket(name)
        return str(socket) if not socket.is_symlink() and is_listening(socket) else None

    driver = Driver(
        layout.socket,
        readiness,
        service.methods(),
        metrics.called,
        rival=rival,
        check_host=lambda: host_problem(layout, cgroups),
        install=lambda: copies.install(layout, volumes.backend, s3.backend_extras),
        recover=upkeep.recover,
        tidy=upkeep.tidy,
        self_test=SelfTest(layout, cgroups, findings).problem,
    )

    def status() -> dict[str, Any]:
        daemons = (describe_daemon(daemon, traffic) for daemon in pool.all())
        return {
            "driver": name,
            "backend": volumes.backend,
            "version": readiness.copy and readiness.copy.version,
            "problem": readiness.problem(),
            "maxVolumes": budget.current.max_volumes,
            "maxDaemons": budget.current.max_daemons,
            "budgetBytes": planned.memory,
            "daemons": sorted(daemons, key=itemgetter("volume", "id")),
            "staged": backlog.status(),
            "holds": holds.status(),
        }

    def pods_served() -> set[str]:
        return {uid for daemon in pool.all() for uid in daemon.pod_uids()}

    def subscribe(listener: Callable[[], None]) -> None:
        readiness.subscribe(listener)
        budget.subscribe(listener)

    context.status["s3"] = status
    context.commands["replace"] = schedule.command
    context.commands["discard"] = backlog.discard
    context.ready.add("s3-driver", readiness.problem)
    context.on_exit.append(driver.stop)
    context.run_loop(losses.loop)
    context.run_loop(supervisor.loop)
    context.run_loop(driver.loop)
    context.run_loop(low_memory.loop)
    context.run_loop(traffic.loop)
    context.run_loop(schedule.loop)
    context.run_loop(tokens.loop)
    context.run_loop(backlog.loop)
    context.run_loop(holds.loop)
    for loop in (claims.loop, late_files.loop):
        context.run_loop(loop)
        # A node that shuts down has no next agent to give up the claims of its last pods.
        context.on_exit.append(partial(loop.run_once_more, patience=3))
    if lifecycle.head_start:
        head_start = HeadStart(cluster, name, publisher.expect)
        cluster.pods.subscribe(head_start.loop.wake)
        context.run_loop(head_start.loop)
    if name == AWS_DRIVER:  # The agent has taken that driver's name, and sees its leftovers out.
        predecessor = AwsDriver(node.kubelet_dir, cluster.pods.items, readiness.problem)
        cluster.pods.subscribe(predecessor.loop.wake)
        readiness.subscribe(predecessor.loop.wake)
        context.status["previousDriver"] = predecessor.remains
        context.run_loop(predecessor.loop)
    return OwnDriver(
        name, layout.socket, readiness.problem, subscribe, budget.raise_limit, pods_served, prober
    )
