"""Crashes, replacements, upgrades and key rotations, as real pods see them: not at all."""

import secrets
import signal

import pytest

from hack.lab import objects, readers
from hack.lab.options import Options
from hack.lab.readers import Readers
from hack.lab.waiting import wait_until

pytestmark = pytest.mark.usefixtures("node_is_left_clean")

LAB = Options()
VALUES = {
    "s3": {"maxVolumes": 8, "mountHold": "1m"},
    "extraArgs": ["--mount-max-backoff=100ms"],
}
NOBODY = {"runAsUser": 65534, "runAsGroup": 65534, "capabilities": {"drop": ["ALL"]}}
_AGENT = "app.kubernetes.io/instance=csi-node-agent"
_NOWHERE = '{"spec": {"template": {"spec": {"nodeSelector": {"nowhere": "true"}}}}}'
_ANYWHERE = '{"spec": {"template": {"spec": {"nodeSelector": {"nowhere": null}}}}}'


def volume(lab, name, **keywords):
    bucket = lab.minio.bucket()
    lab.minio.put(bucket, "seed", name)
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, **keywords))
    return bucket


def daemon(agent, name):
    [found] = [daemon for daemon in agent.daemons() if daemon["volume"] == name]
    return found


def crash(lab, agent, name):
    before = daemon(agent, name)
    lab.run("kill", "-KILL", str(before["pid"]))

    def restarts():
        return agent.metric("csi_node_agent_s3_daemon_restarts_total", volume=name)

    wait_until(lambda: restarts() > before["restarts"], "the heal", interval=0.05)


def wait_replaced(lab, agent, pod, name):
    """A change to a pod makes kubelet publish its volumes again, as it does each minute or so."""

    def is_replaced():
        lab.kubectl("annotate", "--overwrite", "pod", pod, f"nudge={secrets.token_hex(4)}")
        return agent.metric("csi_node_agent_s3_daemon_replacements_total", volume=name)

    wait_until(is_replaced, f"volume {name} to be replaced", interval=1)


def test_a_non_root_pod_sees_no_crash_replacement_or_upgrade(lab, agent):
    bucket = volume(lab, "model", writable=False, options=["allow-other"])
    readers.seed(lab.minio, bucket, "sub/")
    pod = objects.pod("reader", claims={"/data": "model"}, container={"securityContext": NOBODY})
    part = {"name": "model", "mountPath": "/sub", "subPath": "sub"}
    pod["spec"]["containers"][0]["volumeMounts"].append(part)
    lab.apply(pod)
    lab.wait_running("reader")
    # The pod's own user holds a working directory and a file, and goes on once it is told to.
    later = "until [ -e /tmp/go ]; do sleep 0.2; done; cat ../seed >/tmp/a; wc -c <&3 >/tmp/b"
    lab.exec("reader", f"(cd /data/sub; exec 3<../seed; {later}) >/dev/null 2>&1 &")
    pid, wrap = lab.container_pid("reader"), lab.machine.wrap
    with Readers(pid, "/data/sub", wrap=wrap) as whole, Readers(pid, "/sub", wrap=wrap) as sub:
        crash(lab, agent, "model")
        assert lab.wait_event("reader", "MountHealed") == "Volume model works again."
        # With one more file in it, the backend's copy is another build.
        extra = [*VALUES["extraArgs"], "--s3-backend-extra=/etc/debian_version"]
        agent.install(VALUES | {"extraArgs": extra})
        wait_replaced(lab, agent, "reader", "model")
        assert "another build" in lab.wait_event("reader", "MountReplaced")
        crash(lab, agent, "model")
        assert "model: replaced" in agent.cli("replace", "model").stdout
        whole.wait_for_calls()
        sub.wait_for_calls()
        assert whole.problems() + sub.problems() == []
        assert "a relay serves open files" in agent.cli("status").stdout
    lab.exec("reader", "touch /tmp/go")
    wait_until(lambda: lab.exec("reader", "cat /tmp/a /tmp/b", check=False).stdout == "model5\n")
    assert not lab.events("reader", reason="OpenFilesLost")


def test_an_upload_outlives_a_rotation_and_a_crash_tells_its_pod_what_it_lost(lab, agent):
    bucket = lab.minio.bucket()
    old, new = (lab.minio.user(name, bucket) for name in ("old-keys", "new-keys"))
    secret = {"name": "keys", "namespace": "default"}
    lab.apply(
        objects.keys_secret("keys", old),
        *objects.s3_volume("out", bucket, lab.minio.endpoint, nodePublishSecretRef=secret),
        objects.pod("writer", claims={"/data": "out"}),
    )
    lab.wait_running("writer")

    def begin_upload(name):
        halves = f"echo first; until [ -e /tmp/{name} ]; do sleep 0.2; done; echo second"
        upload = f"({halves}) | dd of=/data/{name} bs=6; echo $? >/tmp/{name}.status"
        lab.exec("writer", f"({upload}) >/dev/null 2>&1 &")
        wait_until(
            lambda: lab.exec("writer", f"stat -c %s /data/{name}", check=False).stdout == "6\n"
        )

    def end_upload(name):
        lab.exec("writer", f"touch /tmp/{name}")
        return wait_until(lambda: lab.exec("writer", f"cat /tmp/{name}.status", check=False).stdout)

    begin_upload("lost")
    crash(lab, agent, "out")
    assert end_upload("lost") != "0\n"
    assert "writing are lost" in lab.wait_event("writer", "OpenFilesLost")
    assert not lab.events("writer", reason="MountHealed")

    lab.minio.mc("admin", "user", "remove", "lab", old.key_id)
    lab.apply(objects.keys_secret("keys", new))
    wait_replaced(lab, agent, "writer", "out")
    begin_upload("kept")
    agent.cli("replace", "out")
    assert end_upload("kept") == "0\n"
    assert lab.minio.get(bucket, "kept") == b"first\nsecond\n"
    wait_until(lambda: not daemon(agent, "out")["earlier"], "the old daemon to go")


def test_inner_mounts_survive_and_a_tenants_namespace_gains_nothing(lab, agent):
    open_to_all = ["allow-other", "dir-mode=777", "file-mode=666"]
    # rclone forgets an idle folder, and the kernel then drops the mounts on it.
    steady = ["metadata-ttl=indefinite"] if agent.backend == "rclone" else []
    bucket = volume(lab, "outer", options=open_to_all + steady)
    volume(lab, "second")
    script = (
        "while :; do cat /data/config/key /data/second/seed; echo x >/data/in/f; usleep 50000; done"
    )
    nested = objects.pod("nested", script, claims={"/data": "outer", "/data/second": "second"})
    nested["spec"]["volumes"] += [
        {"name": "config", "configMap": {"name": "config"}},
        {"name": "scratch", "emptyDir": {}},
    ]
    nested["spec"]["containers"][0]["volumeMounts"] += [
        {"name": "config", "mountPath": "/data/config"},
        {"name": "scratch", "mountPath": "/data/in"},
    ]
    tenant = objects.pod("tenant", claims={"/data": "outer"}, container={"securityContext": NOBODY})
    tenant["spec"]["containers"][0]["volumeMounts"][0]["readOnly"] = True
    lab.apply(objects.resource("ConfigMap", "config", "default", data={"key": "value"}))
    lab.apply(nested, tenant)
    lab.wait_running("nested", "tenant")
    attack = """
        mkdir /tmp/own; mount --bind /data /tmp/own; touch /tmp/ready
        until [ -e /tmp/go ]; do sleep 0.2; done
        mount -o remount,bind,rw /tmp/own; echo x | dd of=/tmp/own/written; rm /tmp/own/seed
        cat /tmp/own/seed >/tmp/read
    """
    lab.exec("tenant", f"unshare -Urm sh -c '{attack}' >/dev/null 2>&1 &")
    wait_until(lambda: lab.exec("tenant", "ls /tmp/ready", check=False).stdout)

    def works():
        table = "awk '$5 ~ /^.data/ {print $5, substr($6, 1, 2)}' /proc/self/mountinfo | sort"
        read = f"cat /data/seed /data/config/key /data/second/seed; {table}"
        return lab.exec("nested", read, check=False).stdout == (
            "outervaluesecond/data rw\n/data/config ro\n/data/in rw\n/data/second rw\n"
        )

    assert works()
    agent.cli("replace", "outer")
    assert works()
    crash(lab, agent, "outer")
    assert works()
    errors = [line for line in lab.logs("nested").splitlines() if "can't" in line]
    assert errors == []
    lab.exec("tenant", "touch /tmp/go")
    wait_until(lambda: lab.exec("tenant", "cat /tmp/read", check=False).stdout == "outer")
    lab.delete("Pod", "tenant")

    pid = daemon(agent, "outer")["pid"]
    lab.kubectl("patch", "daemonset", agent.name, "-n", agent.namespace, "-p", _NOWHERE)
    wait_until(lambda: not lab.items("Pod", agent.namespace, labels=_AGENT), "the agent to go")
    lab.run("kill", "-KILL", str(pid))
    if not steady:  # On rclone's dead mount, a call fails before the kernel looks the name up.
        table = "cat /proc/self/mountinfo"
        wait_until(lambda: " /data/in " not in lab.exec("nested", table).stdout)
    lab.kubectl("patch", "daemonset", agent.name, "-n", agent.namespace, "-p", _ANYWHERE)
    agent.wait_ready()
    wait_until(works, "the inner mounts to come back")
    assert [key for key in lab.minio.objects(bucket) if not key.endswith("/")] == ["seed"]


def test_a_daemon_starts_before_kubelet_asks_and_goes_if_it_never_does(lab, agent):
    volume(lab, "early")
    lab.node.kubelet.signal(signal.SIGSTOP)
    try:
        claims, group = {"/data": "early"}, {"fsGroup": 2000}
        lab.apply(objects.pod("never", claims=claims, securityContext=group))
        wait_until(lambda: agent.metric("csi_node_agent_s3_daemon_state", volume="early"))
        wait_until(lambda: agent.metric("csi_node_agent_s3_daemons") == 0, "the daemon to go")
    finally:
        lab.node.kubelet.signal(signal.SIGCONT)
    lab.wait_running("never")
    lab.apply(objects.pod("second", claims=claims, securityContext=group))
    lab.wait_running("second")
    assert len(daemon(agent, "early")["targets"]) == 2  # One key, so no second daemon.
