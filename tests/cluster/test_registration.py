"""Volume limits and registration, with the real kubelet and the real scheduler."""

import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from agent.kube.volumes import VolumeId
from hack.lab import images, objects
from hack.lab.agent import AgentProcess
from hack.lab.csi_plugin import KUBELET_DIR, PluginProcess
from hack.lab.gated_node import taint
from hack.lab.network import NODE_NAME
from hack.lab.options import STARTUP_TAINT, Options
from hack.lab.waiting import wait_until
from tests.support import sidecars
from tests.support.node_history import history, limit, story

LAB = Options(minio=False, max_pods=30)
QUICK = ("--no-s3", "--driver-probe-interval=200ms", "--gate-debounce=500ms")
ROLLOUTS = int(os.environ.get("DRIVER_ROLLOUTS", "1"))


def set_taints(lab, *taints):
    lab.patch("Node", NODE_NAME, {"spec": {"taints": list(taints)}})


def findings(agent):
    return {finding["reason"] for finding in agent.status()["findings"]}


@contextmanager
def ten_pods(lab, driver):
    """Each has a volume of its own. Yields a function that counts those on the node."""
    names = [f"{driver.split('.')[0]}-{number}" for number in range(10)]
    lab.apply(objects.csi_driver(driver))
    volumes, claims = zip(*(objects.volume(name, driver) for name in names), strict=True)
    lab.apply(*volumes, *claims)
    wait_until(lambda: {claim["status"]["phase"] for claim in lab.items("pvc")} == {"Bound"})
    lab.apply(*(objects.pod(name, claims={"/data": name}) for name in names))

    def landed():
        pods = lab.items("Pod")
        return sum("nodeName" in pod["spec"] for pod in pods if pod["metadata"]["name"] in names)

    try:
        yield landed
    finally:
        for name in names:
            lab.api.delete("Pod", name, grace=0)


def wait_refused(lab, count, text):
    """Until the scheduler's last word on `count` pods has been `text`."""

    def refused():
        statuses = [pod["status"].get("conditions", []) for pod in lab.items("Pod")]
        return sum(any(text in each.get("message", "") for each in one) for one in statuses)

    wait_until(lambda: refused() == count, f"{count} pods to be refused for {text}")


def test_an_empty_new_node_waits_for_its_csidriver_and_raises_its_limit_for_a_pod(lab):
    driver, claims = "buckets.test", {f"/data/{number}": f"many-{number}" for number in range(3)}
    for claim in claims.values():
        lab.apply(*objects.volume(claim, driver))
    flags = [f"--s3-driver-name={driver}", f"--s3-backend={images.default_backend()}"]
    flags += ["--mount-budget=512Mi", "--stuck-after=2s", "--gate-debounce=500ms"]
    wait_until(lambda: {claim["status"]["phase"] for claim in lab.items("pvc")} == {"Bound"})
    set_taints(lab, taint())
    lab.apply(objects.pod("many", claims=claims))
    with AgentProcess(lab, *flags, env={"AWS_EC2_METADATA_DISABLED": "true"}) as agent:
        agent.wait_ready()
        assert f"object {driver} does not exist" in lab.wait_event(NODE_NAME, "CSIDriverMissing")
        assert lab.taints() == [STARTUP_TAINT]
        lab.apply(objects.csi_driver(driver))
        assert "from 2 to 3" in lab.wait_event(NODE_NAME, "VolumeLimitRaised")
        wait_until(lambda: "nodeName" in lab.get("Pod", "many")["spec"], "the pod to be placed")
        lab.api.delete("Pod", "many", grace=0)
        agent.process.restart()
        agent.wait_ready()
        assert limit(lab, driver) == agent.status()["s3"]["maxVolumes"] == 3
    lab.run("rm", f"{KUBELET_DIR}/plugins_registry/{driver}-agent.sock")


def test_without_the_agent_pods_overrun_a_limit_of_one(lab):
    with ten_pods(lab, "ungated.test") as landed:
        wait_until(lambda: landed() > 1, "pods to land before the driver is there")
        with PluginProcess(lab, "ungated.test", limit=1):
            wait_until(lambda: limit(lab, "ungated.test") == 1, "the limit")
            assert landed() > 1


def test_with_the_agent_exactly_one_lands(lab):
    set_taints(lab, taint())
    # Not the usual path, so the agent has to learn it from the plugin's registrar.
    socket = f"{KUBELET_DIR}/plugins/elsewhere/plugin.sock"
    with (
        AgentProcess(lab, *QUICK, "--driver=gated.test") as agent,
        ten_pods(lab, "gated.test") as landed,
    ):
        agent.wait_ready()
        wait_refused(lab, 10, "untolerated taint")
        with PluginProcess(lab, "gated.test", limit=1, socket=socket):
            wait_refused(lab, 9, "exceed max volume count")
            assert (landed(), lab.taints()) == (1, [])
            agent.process.stop()  # It would take the plugin's end for a restart.


def test_in_continuous_mode_a_restart_of_the_plugin_closes_the_node_and_evicts_nothing(lab):
    with PluginProcess(lab, "busy.test", limit=5) as plugin:
        wait_until(lambda: limit(lab, "busy.test"), "the limit")
        with AgentProcess(lab, *QUICK, "--driver=busy.test", "--gate=continuous") as agent:
            agent.wait_ready()
            lab.apply(objects.pod("resident"))
            lab.wait_running("resident")
            plugin.process.stop()
            wait_until(lambda: lab.taints() == [STARTUP_TAINT], "the taint")
            plugin.restart()
            wait_until(lambda: not lab.taints(), "the taint to go")
    assert "deletionTimestamp" not in lab.get("Pod", "resident")["metadata"]
    lab.api.delete("Pod", "resident", grace=0)


@contextmanager
def arriving_pods(lab, claim):
    """Gives the scheduler a new pod with that claim ten times a second. Yields those placed."""
    placed, stop = [], threading.Event()

    def arrive():
        for number in itertools.count():
            lab.apply(objects.pod(f"arrival-{number}", claims={"/data": claim}))
            stopped = stop.wait(0.1)
            path = f"/api/v1/namespaces/default/pods/arrival-{number}"
            pod = lab.api.request("DELETE", path, params={"gracePeriodSeconds": 0}).json()
            if "nodeName" in pod["spec"]:
                placed.append(number)
            if stopped:
                return

    with ThreadPoolExecutor(1) as pool:
        arrivals = pool.submit(arrive)
        try:
            yield placed
        finally:
            stop.set()
        arrivals.result()


@pytest.mark.timeout(400 + 30 * ROLLOUTS)
def test_rollouts_of_a_driver_that_nobody_listed_never_overfill_the_node(lab):
    name = "rolled.test"
    daemonset = sidecars.daemonset(lab, name, limit=2)
    lab.run("mkdir", "-p", f"{KUBELET_DIR}/plugins/{name}")
    lab.apply(daemonset, *objects.volume("one-more", name))
    wait_until(lambda: limit(lab, name), "the limit")
    with AgentProcess(lab, "--no-s3") as agent, ten_pods(lab, name) as landed:
        agent.wait_ready()
        wait_refused(lab, 8, "exceed max volume count")
        with arriving_pods(lab, "one-more") as placed:
            for done in range(0, ROLLOUTS, 5):  # The API server keeps only a short history.
                count = min(5, ROLLOUTS - done)
                with history(lab) as writes:
                    for _ in range(count):
                        sidecars.roll_out(lab, daemonset)
                assert (landed(), placed) == (2, [])
                assert story(writes, name) == ["taint", "gap", 2, "lift"] * count
        lab.api.delete("DaemonSet", daemonset["metadata"]["name"], "kube-system")
        wait_until(lambda: not limit(lab, name) and not lab.taints(), "no driver and no taint")


def test_the_taint_covers_the_way_from_the_stock_registrar_and_back(lab):
    name = "stock.test"

    def wait_open():
        wait_until(lambda: limit(lab, name) == 3 and not lab.taints(), "the limit and no taint")

    def revive_sidecar():
        if sidecar.poll() is not None:
            sidecar.start()

    # In both directions the driver's pod is replaced, with or without the sidecar.
    with sidecars.plugin(lab, name, limit=3) as plugin, sidecars.registrar(lab, name) as sidecar:
        wait_open()
        with AgentProcess(lab, *QUICK, f"--register={name}") as agent, history(lab) as there:
            agent.wait_ready()
            wait_until(lambda: "RegistrarConflict" in findings(agent), "the agent to see it")
            sidecar.stop()
            plugin.stop()
            wait_until(lambda: not limit(lab, name) and lab.taints(), "the gap, under the taint")
            plugin.start()
            wait_open()
        with AgentProcess(lab, *QUICK) as agent, history(lab) as back:
            agent.wait_ready()
            wait_until(lambda: "RegistrarAwaited" in findings(agent), "the agent to wait")
            plugin.stop()
            plugin.start()
            sidecar.start()
            wait_until(lab.taints, "the taint")
            wait_until(lambda: revive_sidecar() or not lab.taints(), "the lift")
            wait_open()
    # kubelet can, rarely, drop the entry in the moment that the taint takes to arrive.
    assert story(there, name) in (["taint", "gap", 3, "lift"], ["gap", "taint", 3, "lift"])
    first, *between, count, last = story(back, name)
    assert (first, count, last) == ("taint", 3, "lift")
    assert set(between) <= {"gap", 3}


@pytest.mark.skipif(
    not (shutil.which(sidecars.ATTACHER) and shutil.which(sidecars.HOSTPATH)),
    reason="needs the real csi-attacher and hostpathplugin on PATH; stand-ins cover these findings",
)
def test_findings_hold_against_the_real_attacher_and_hostpath_driver(lab):
    name = "hostpath.test"

    def attachment(pv):
        return VolumeId(name, pv).attachment_name(NODE_NAME)

    def finding(reason, subject):
        def said():
            found = json.loads(agent.cli("explain", "-o", "json").stdout)["findings"]
            mine = (f for f in found if (f["reason"], f["subject"]) == (reason, subject))
            return " ".join(f"{f['evidence']} {f['next_step']}" for f in mine)

        return wait_until(said, f"{reason} about {subject}", interval=1)

    for pv in ("good", "leak", "unknown"):
        lab.apply(*objects.volume(pv, name, access="ReadWriteOnce"))
    spec = {"attacher": name, "nodeName": NODE_NAME, "source": {"persistentVolumeName": "leak"}}
    leak = objects.resource(
        "VolumeAttachment", attachment("leak"), api="storage.k8s.io/v1", spec=spec
    )
    set_taints(lab, taint())
    lab.apply(objects.csi_driver(name, attachRequired=True))
    lab.apply(*(objects.pod(pv, claims={"/data": pv}) for pv in ("good", "unknown")))
    with (
        AgentProcess(lab, *QUICK, f"--driver={name}", "--stuck-after=2s") as agent,
        sidecars.plugin(lab, name, limit=5, volumes=["good", "leak"]),
        sidecars.registrar(lab, name),
        sidecars.attacher(lab, name),
    ):
        lab.wait_running("good")
        lab.apply(leak)
        assert "does not exist" in finding("AttachFailed", "unknown")
        wait_until(lambda: lab.get("VolumeAttachment", attachment("leak"))["status"]["attached"])
        advice = finding("AttachmentLeaked", "leak")
        assert ("no block device" in advice, "hostAccess" in advice) == (True, False)
        lab.delete("VolumeAttachment", attachment("leak"))
        lab.delete("Pod", "good", "unknown")


# From here on, one agent is the registrar of one plugin, through all that can happen to them.
NAME = "adopted.test"
LINK = f"{KUBELET_DIR}/plugins_registry/{NAME}-agent.sock"


@pytest.fixture(scope="module")
def plugin(lab):
    lab.apply(objects.csi_driver(NAME))
    with PluginProcess(lab, NAME, limit=2) as plugin:
        wait_until(lambda: limit(lab, NAME), "the limit")
        yield plugin


@pytest.fixture(scope="module")
def registrar(lab, plugin):
    with AgentProcess(lab, *QUICK, f"--register={NAME}") as agent:
        agent.wait_ready()
        yield agent


def wait_settled(lab, agent, count):
    def settled():
        ready = agent.metric("csi_node_agent_driver_ready", driver=NAME)
        return ready and limit(lab, NAME) == count and not lab.taints()

    wait_until(settled, f"a limit of {count} and no taint", ignore=OSError, timeout=200)


def test_the_agent_refuses_while_the_sidecar_lives_and_takes_over_from_a_dead_one(
    lab, plugin, registrar
):
    wait_until(lambda: "RegistrarConflict" in findings(registrar), "the refusal")
    assert not os.path.lexists(lab.path(LINK))
    with history(lab) as writes:
        plugin.process.kill()
        plugin.process.command = [a for a in plugin.process.command if a != "--registrar"]
        plugin.restart()
        wait_until(lambda: "kubelet registered" in registrar.logs(), "the registration")
        wait_settled(lab, registrar, 2)
    assert story(writes, NAME) == ["taint", "gap", 2, "lift"]


def test_ten_restarts_of_the_plugin_never_exceed_its_limit(lab, plugin, registrar):
    with ten_pods(lab, NAME) as landed, history(lab) as writes:
        wait_refused(lab, 8, "exceed max volume count")
        for _ in range(10):
            asked = plugin.calls("NodeGetInfo")
            plugin.restart()
            wait_until(lambda n=asked: plugin.calls("NodeGetInfo") > n, interval=0.05)
        assert landed() == 2
    assert story(writes, NAME) == []


def test_a_new_limit_goes_in_under_the_taint(lab, plugin, registrar):
    with history(lab) as writes:
        plugin.set(limit=3)
        plugin.restart()
        wait_settled(lab, registrar, 3)
    assert story(writes, NAME) == ["taint", "gap", 3, "lift"]


def test_the_entry_survives_kubelet_restarting_while_agent_and_plugin_are_down(
    lab, plugin, registrar
):
    registrations = registrar.logs().count("kubelet registered")
    with history(lab) as writes:
        registrar.process.kill()
        plugin.process.kill()
        lab.restart_kubelet()
        registrar.process.start()
        registrar.wait_ready()
        plugin.restart()
        wait_settled(lab, registrar, 3)
    assert registrar.logs().count("kubelet registered") == registrations + 1
    assert story(writes, NAME) == []


def test_the_next_agent_finishes_a_registration_that_one_died_in(lab, plugin, registrar):
    registrar.process.kill()
    set_taints(lab, taint())
    lab.run("rm", LINK)
    plugin.set(limit=4)
    registrar.process.start()
    wait_settled(lab, registrar, 4)


def test_a_link_that_dangled_when_kubelet_started_is_made_again(lab, plugin, registrar):
    registrar.process.kill()
    lab.run("rm", lab.run("readlink", LINK).stdout.strip())
    lab.restart_kubelet()
    lab.apply(objects.pod("proof-that-kubelet-has-started"))
    lab.wait_running("proof-that-kubelet-has-started")
    registrations = registrar.logs().count("kubelet registered")
    registrar.process.start()
    wait_settled(lab, registrar, 4)
    assert registrar.logs().count("kubelet registered") == registrations + 1


def test_the_name_goes_back_to_the_sidecar_when_it_leaves_the_flags(lab, plugin, registrar):
    registrar.process.stop()
    plugin.process.command.append("--registrar")
    registered = plugin.calls("Registered")
    with AgentProcess(lab, *QUICK, f"--driver={NAME}") as agent:
        agent.wait_ready()
        wait_until(lambda: "RegistrarAwaited" in findings(agent), "the agent to wait")
        assert (limit(lab, NAME), os.path.lexists(lab.path(LINK))) == (4, True)
        plugin.restart()
        wait_until(lambda: plugin.calls("Registered") > registered, "the sidecar")
    folder = lab.path(f"{KUBELET_DIR}/plugins/{NAME}")
    assert [path.name for path in folder.iterdir()] == ["csi.sock"]
