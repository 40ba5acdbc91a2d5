"""Stuck volumes under the real kubelet and attach-detach controller, with the chart's own RBAC.

The troubles are set up at once, so that their waits overlap. The tests pass alone and in any order:
each asks for the agent's settings that it needs, and changes only a trouble that is its own.
"""

import json
import re
from types import SimpleNamespace

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.csi_plugin import PluginProcess
from hack.lab.network import NODE_NAME
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.paths import REPO
from tests.support.disk_driver import (
    FINALIZER,
    Attacher,
    DiskPlugin,
    attachment,
    disk_volume,
    handle_of,
)

LAB = Options(
    minio=False,
    max_pods=30,
    kubelet_config={"nodeStatusUpdateFrequency": "2s"},
    controller_flags=("--pvclaimbinder-sync-period=2s", "--kube-api-qps=100"),
)
DRIVER, DOOMED_DRIVER = "disk.test", "doomed.test"
MANAGED = "controller-managed-attach-detach"
EVERYWHERE = [{"operator": "Exists"}]
NO_ACCESS = {}
DRY_RUN = {"hostAccess": True, "repair": {"mode": "dry-run", "grace": "2s"}}
REPAIR = {"hostAccess": True, "repair": {"mode": "on", "grace": "2s"}}


class Release(AgentRelease):
    values = None

    def use(self, values):
        """Rolls the agent out with these values, unless it has them."""
        usual = {"s3": {"enabled": False}, "stuckAfter": "4s"}
        usual["nodeSelector"] = {"kubernetes.io/hostname": NODE_NAME}
        if values != self.values:
            self.install(usual | values)
            self.values = values
        return self


def user(name, *claims, **spec):
    return objects.pod(name, claims={f"/{claim}": claim for claim in claims or [name]}, **spec)


def name_of(pv, node=NODE_NAME):
    return attachment(pv, DRIVER, node)["metadata"]["name"]


def finding(agent, reason, subject, text=""):
    """From `status`, which unlike `explain` makes the agent read nothing."""

    def found():
        seen[:] = agent.status()["findings"]
        for entry in seen:
            if (entry["reason"], entry["subject"]) == (reason, subject):
                message = f"{entry['evidence']} {entry['next_step']}"
                return message if text in message else None
        return None

    seen = []
    try:
        return wait_until(found, f"{reason} about {subject} with {text!r}", interval=1)
    except TimeoutError as error:
        error.add_note(json.dumps(seen, indent=1))
        raise


def event(lab, about, reason, text):
    def found():
        return [e["message"] for e in lab.events(about, reason=reason) if text in e["message"]]

    return wait_until(found, f"a {reason} Event with {text!r}")[0]


def hold(lab, script, *before):
    """A process on the node that runs `script` and then stays."""
    process = lab.spawn(
        *before, "sh", "-ec", f"{script}; echo held; exec sleep 3600", name="holder"
    )
    wait_until(lambda: "held" in process.output(), "the holder")
    return process


def staging_path(lab, attacher, pv):
    lines = (line for line in lab.mounts() if f" {attacher.disks[pv].path} " in line)
    return next(line.split()[4] for line in lines if "/globalmount " in line)


@pytest.fixture(scope="module")
def world(lab):
    with (
        Attacher(lab) as attacher,
        PluginProcess(lab, DRIVER, kind=DiskPlugin, limit=20),
        PluginProcess(lab, DOOMED_DRIVER, kind=DiskPlugin) as doomed,
    ):
        ordinary = ["healthy", "busy", "slow", "undetachable", "mended", "daemon"]
        elsewhere = ["away", "returns"]
        for name in (*ordinary, *elsewhere, "leak-held", "deleted", "taken"):
            lab.apply(*disk_volume(name, DRIVER))
        lab.apply(*disk_volume("orphan", DOOMED_DRIVER), *disk_volume("raw", DRIVER, block=True))
        for twin in ("twin-a", "twin-b"):
            lab.apply(*disk_volume(twin, DRIVER, handle="one-handle"))
        lab.apply(
            attachment("leak-held", DRIVER), *(attachment(pv, DRIVER, "node2") for pv in elsewhere)
        )
        node = objects.resource("Node", "node3")
        node["metadata"]["annotations"] = {f"volumes.kubernetes.io/{MANAGED}": "true"}
        lab.apply(node, user("squatter", "taken", nodeName="node3", tolerations=EVERYWHERE))
        wait_until(
            lambda: {*elsewhere, "leak-held", "taken"} <= attacher.disks.keys(), "the attachments"
        )
        wait_until(lambda: lab.get("PersistentVolume", "deleted")["status"]["phase"] == "Bound")
        lab.api.delete("PersistentVolume", "deleted")
        disk = attacher.disks["leak-held"].path
        holder = hold(lab, f"mkdir /run/hidden; mount {disk} /run/hidden", "unshare", "--mount")

        subpath = [{"name": "healthy", "mountPath": "/part", "subPath": "part"}]
        device = {"volumeMounts": [], "volumeDevices": [{"name": "raw", "devicePath": "/dev/raw"}]}
        template = {"metadata": {"labels": {"app": "daemon"}}, "spec": user("daemon")["spec"]}
        daemon = {"selector": {"matchLabels": {"app": "daemon"}}, "template": template}
        template["spec"]["nodeSelector"] = {"kubernetes.io/hostname": NODE_NAME}
        template["spec"]["tolerations"] = EVERYWHERE
        lab.apply(
            user("healthy", container={"volumeMounts": subpath}),
            user("raw", container=device),
            user("slow", script="trap '' TERM; sleep 3600", terminationGracePeriodSeconds=7200),
            user("twins", "twin-a", "twin-b"),
            *map(
                user, ("busy", "undetachable", "mended", "orphan", "deleted", "taken", *elsewhere)
            ),
            objects.resource("DaemonSet", "daemon", "default", "apps/v1", spec=daemon),
        )
        lab.wait_running("raw")
        attacher.release_kubelets_loops()
        agent = Release(lab).use(NO_ACCESS)
        lab.wait_running("healthy", "slow", "busy", "undetachable", "mended", "orphan")
        wait_until(lambda: agent.metric("csi_node_agent_mounts", kind="subpath"), "the inventory")

        path = staging_path(lab, attacher, "busy")
        busy = hold(lab, f"exec 3>{path}/ledger")
        attacher.faults = dict.fromkeys(("undetachable", "mended"), "the cloud says no")
        doomed.process.kill()
        lab.patch("Pod", "slow", {"metadata": {"finalizers": ["example.com/backup"]}})
        for pod in ("busy", "undetachable", "mended", "orphan", "slow"):
            lab.api.delete("Pod", pod)
        for pv in attacher.faults:  # Only then does a later agent inherit them.
            finding(agent, "DetachFailed", pv)
        yield SimpleNamespace(agent=agent, attacher=attacher, busy=busy, holder=holder, path=path)


@pytest.fixture
def leak(lab, world):
    """Makes an attachment that nothing uses, and has the agent find it. None outlives its test."""
    made = []

    def leak(pv, *, keep_pv=True):
        made.append(name_of(pv))
        lab.apply(*disk_volume(pv, DRIVER), attachment(pv, DRIVER))
        wait_until(lambda: pv in world.attacher.disks, "the attachment")
        if not keep_pv:
            lab.delete("PersistentVolumeClaim", pv)
            lab.delete("PersistentVolume", pv)
        world.agent.cli("explain")
        return made[-1]

    yield leak
    lab.delete("VolumeAttachment", *(name for name in made if lab.get("VolumeAttachment", name)))


@pytest.fixture
def start_drain(lab, world):
    def set_taints(*taints):
        lab.patch("Node", NODE_NAME, {"spec": {"taints": list(taints)}})

    yield lambda: set_taints({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"})
    set_taints()
    wait_until(lambda: world.agent.metric("csi_node_agent_draining") == 0, "the drain to end")


def test_mounts_of_any_driver_are_tracked(world):
    mounts = wait_until(lambda: world.agent.status()["inventory"], "the inventory")["mounts"]
    kinds = {(m["kind"], m["pod"]) for m in mounts if m["handle"] == handle_of("healthy")}
    assert kinds == {
        ("staging", None),
        ("target", "default/healthy"),
        ("subpath", "default/healthy"),
    }
    raw = [(m["kind"], m["pod"]) for m in mounts if m["handle"] == handle_of("raw")]
    assert raw == [("block", "default/raw")]
    assert world.agent.metric("csi_node_agent_volume_slots_limit", driver=DRIVER) == 20


def test_two_pvs_with_one_handle_are_both_named_on_the_pod(lab, world):
    assert "twin-a and twin-b" in event(lab, "twins", "DuplicateVolumeHandle", "one-handle")


def test_a_pv_that_is_being_deleted_cannot_attach(lab, world):
    assert "Retain" in event(lab, "deleted", "VolumeMarkedForDeletion", name_of("deleted"))


@pytest.mark.parametrize(
    ("pod", "node"),
    [
        pytest.param("taken", "node3", id="the-controller-refuses-a-second-attachment"),
        pytest.param("away", "node2", id="the-cloud-refuses-it"),
    ],
)
def test_a_waiting_pod_learns_which_node_has_its_volume(lab, world, pod, node):
    assert f"node {node}" in event(lab, pod, "VolumeAttachedElsewhere", name_of(pod, node))


def test_a_failing_detach_is_quoted(world):
    message = finding(world.agent, "DetachFailed", "undetachable", "the cloud says no")
    assert name_of("undetachable") in message


def test_a_dead_driver_is_why_kubelet_cannot_unmount(world):
    finding(world.agent, "VolumeDriverDown", "orphan", f"{DOOMED_DRIVER}/csi.sock is dead")


def test_without_host_access_the_holder_could_not_be_checked(world, leak):
    world.agent.use(NO_ACCESS)
    leak("unchecked")
    message = finding(world.agent, "VolumeStillMounted", "busy", world.path)
    assert "could not check what holds it: the agent is not in the host's PID namespace" in message
    assert world.agent.metric("csi_node_agent_host_access") == 0
    finding(world.agent, "AttachmentLeaked", "unchecked", "could not check that the disk is unused")


def test_a_drain_names_the_terminating_pod_and_passes_over_the_daemonset(lab, world, start_drain):
    assert not lab.events("slow", reason="PodStuckTerminating")  # It is within its grace period.
    start_drain()
    message = event(lab, "slow", "PodStuckTerminating", name_of("slow"))
    assert "container main still runs" in message
    assert "finalizer example.com/backup" in message
    event(lab, NODE_NAME, "NodeDraining", "karpenter")
    held = {volume["volume"]: volume for volume in world.agent.status()["drain"]["volumes"]}
    assert held["slow"]["heldBy"] == "pod default/slow (terminating)"
    assert held["healthy"]["blocking"]
    assert not held["daemon"]["blocking"]

    explained = " ".join(world.agent.cli("explain", "default/slow").stdout.split())
    assert "PodStuckTerminating" in explained
    assert "DetachFailed" not in explained
    assert "is fine" in world.agent.cli("explain", "healthy").stdout


def test_the_documented_command_shows_every_node(lab, world):
    blocks = (REPO / "docs/troubleshooting.md").read_text().split("```")
    (script,) = [block.removeprefix("sh") for block in blocks if "xargs" in block]
    finding(world.agent, "DetachFailed", "undetachable")
    (line,) = lab.run("sh", "-ec", script).stdout.splitlines()
    assert re.match(r"node1 agent=ready taint=off drain=- pods=\d+/30 volumes=disk\.", line)
    assert "DetachFailed" in line


def test_with_host_access_the_holder_is_named_and_a_dry_run_deletes_nothing(lab, world, leak):
    world.agent.use(DRY_RUN)
    name = leak("spared")
    leak("spared-no-pv", keep_pv=False)
    holder = f"process {world.busy.node_pid} (sleep) has {world.path}/ledger open"
    finding(world.agent, "VolumeStillMounted", "busy", holder)
    finding(world.agent, "AttachmentLeaked", "spared-no-pv", "gone")
    event(lab, NODE_NAME, "RepairDryRun", name)
    assert "deletionTimestamp" not in lab.get("VolumeAttachment", name)["metadata"]


def test_repair_frees_a_leak_for_a_pod_on_another_node_and_touches_nothing_else(lab, world, leak):
    def status():
        return (lab.get("VolumeAttachment", name_of("leak", "node3")) or {}).get("status", {})

    world.agent.use(DRY_RUN)
    names = [leak("leak"), leak("leak-no-pv", keep_pv=False)]
    lab.apply(user("heir", "leak", nodeName="node3", tolerations=EVERYWHERE))
    wait_until(lambda: status().get("attachError"), "the leak to block the other node")
    finding(world.agent, "AttachmentLeaked", "leak-no-pv")
    world.agent.use(REPAIR)
    wait_until(lambda: status().get("attached"), "the waiting pod's attachment")
    for name in names:
        event(lab, NODE_NAME, "AttachmentDeleted", name)

    assert world.agent.metric("csi_node_agent_repairs_total", outcome="deleted") == 2
    kept = [name_of(pv) for pv in ("healthy", "raw", "busy", "slow", "deleted")]
    for name in (*kept, name_of("away", "node2")):
        assert "deletionTimestamp" not in lab.get("VolumeAttachment", name)["metadata"]
    failing = lab.get("VolumeAttachment", name_of("undetachable"))
    assert failing["metadata"]["finalizers"] == [FINALIZER]


def test_repair_refuses_while_another_mount_namespace_has_the_disk(lab, world):
    name = name_of("leak-held")
    world.agent.use(REPAIR).cli("explain")
    wait_until(lambda: world.agent.metric("csi_node_agent_repairs_total", outcome="refused"))
    assert "private mount at /run/hidden" in event(lab, NODE_NAME, "RepairRefused", name)
    assert "deletionTimestamp" not in lab.get("VolumeAttachment", name)["metadata"]
    world.holder.kill()
    wait_until(lambda: not lab.get("VolumeAttachment", name), "the repair")


def test_findings_clear_when_their_causes_do(lab, world):
    def still_open():
        answer = json.loads(world.agent.cli("explain", "-o", "json").stdout)
        return troubles.intersection((f["reason"], f["subject"]) for f in answer["findings"])

    troubles = {("VolumeAttachedElsewhere", "returns"), ("DetachFailed", "mended")}
    wait_until(lambda: still_open() == troubles, "both findings", interval=1)
    del world.attacher.faults["mended"]
    lab.delete("VolumeAttachment", name_of("returns", "node2"))
    wait_until(lambda: not still_open(), "the findings to clear", interval=1)
