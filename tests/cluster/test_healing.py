"""Healing and limits, seen from inside real pods, on a node whose kubelet folder is a symlink."""

import signal

import pytest

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.options import QUICK_RESTARTS, Options
from hack.lab.waiting import wait_until

pytestmark = pytest.mark.usefixtures("node_is_left_clean")

LAB = Options(**QUICK_RESTARTS)
VALUES = {"s3": {"mountBudget": "512Mi"}, "extraArgs": ["--mount-max-backoff=100ms"]}

WRITER = """
while :; do
  name=$(cat /proc/sys/kernel/random/uuid)
  echo $name | dd of=/data/$name status=none 2>/dev/null && echo $name >>/acks/all
  sleep 0.05
done
"""


@pytest.fixture(scope="module")
def agent(lab):
    lab.node.kubelet.kill()
    move = "mkdir -p disk/var/lib && mv kubelet disk/var/lib && ln -s disk/var/lib/kubelet kubelet"
    lab.run("sh", "-c", f"cd /var/lib && umount -q kubelet; {move}")
    lab.restart_kubelet()
    return AgentRelease(lab).install(VALUES)


def volume(lab, name, **keywords):
    bucket = lab.minio.bucket()
    lab.minio.put(bucket, "sub/file", "inside")
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint, **keywords))
    return bucket


def daemon_pid(lab, bucket):
    return lab.run("pgrep", "-n", "-u", "1000", "-f", bucket, check=False).stdout.strip()


def heals(agent):
    return agent.metric("csi_node_agent_s3_heal_duration_seconds_count")


def hurt(lab, agent, bucket, how="-KILL"):
    before = heals(agent)
    lab.run("kill", how, daemon_pid(lab, bucket))
    wait_until(lambda: heals(agent) > before, "the heal", interval=0.05)


def restarts(lab, pod):
    return sum(c["restartCount"] for c in lab.get("Pod", pod)["status"]["containerStatuses"])


def test_every_container_reads_again_with_the_same_subtree_and_flags(lab, agent):
    bucket = volume(lab, "kinds", options=["allow-other"])
    lab.minio.put(bucket, "emptied/last", "x")
    pod = objects.pod("kinds", claims={"/data": "kinds"})
    [main] = pod["spec"]["containers"]
    main["volumeMounts"] += [
        {"name": "kinds", "mountPath": "/ro", "readOnly": True},
        {"name": "kinds", "mountPath": "/follows", "mountPropagation": "HostToContainer"},
        {"name": "kinds", "mountPath": "/sub", "subPath": "sub"},
        {"name": "kinds", "mountPath": "/emptied", "subPath": "emptied"},
    ]
    side = main | {"name": "side", "securityContext": {"runAsUser": 2000}}
    pod["spec"]["containers"].append(side)
    lab.apply(pod)
    lab.wait_running("kinds")
    # Root, mount point, ro or rw, and whether it has a master.
    columns = "$4, $5, substr($6, 1, 2), $7 ~ /^master/"
    # rclone forgets an idle folder after two seconds, and the kernel then marks its binds so.
    unmarked = "sed 's,//deleted,,' /proc/self/mountinfo"
    table = f"{unmarked} | awk '/ - fuse /{{print {columns}}}' | sort"
    before = lab.exec("kinds", table, container="main").stdout
    assert "/ /follows rw 1" in before
    lab.exec("kinds", "rm /emptied/last; rmdir /data/emptied", container="main", check=False)

    for how in ("-KILL", "-STOP"):
        hurt(lab, agent, bucket, how)
        for container in ("main", "side"):
            read = "cat /data/sub/file /ro/sub/file /follows/sub/file /sub/file"
            assert lab.exec("kinds", read, container=container).stdout == "inside" * 4
            assert lab.exec("kinds", table, container=container).stdout == before
    refused = lab.exec("kinds", "echo no >/ro/new", container="main", check=False)
    assert "Read-only file system" in refused.stderr
    lab.exec("kinds", "echo again | dd of=/emptied/new", container="main")
    assert lab.minio.get(bucket, "emptied/new") == b"again\n"
    assert restarts(lab, "kinds") == 0
    for reason in ("MountDaemonDied", "MountHealed"):
        wait_until(lambda reason=reason: lab.events("kinds", reason=reason), reason)
    # mount-s3 tells a writer from its children by PID, so both ends need the node's numbers.
    pids = (
        "1",
        daemon_pid(lab, bucket),
        lab.run("pgrep", "-f", "csi-node-agent run").stdout.split()[0],
    )
    assert (
        len(set(lab.run("readlink", *(f"/proc/{pid}/ns/pid" for pid in pids)).stdout.split())) == 1
    )


def test_twenty_crashes_with_container_restarts_lose_no_write_and_add_no_mount(lab, agent):
    bucket = volume(lab, "busy")
    pod = objects.pod("busy", WRITER, claims={"/data": "busy"})
    pod["spec"]["volumes"].append({"name": "acks", "emptyDir": {}})
    [main] = pod["spec"]["containers"]
    main["volumeMounts"].append({"name": "acks", "mountPath": "/acks"})
    victim = {"name": "victim", "command": ["sh", "-c", "ls /data; exec sleep 424242"]}
    pod["spec"]["containers"].append(main | victim)
    lab.apply(pod)
    lab.wait_running("busy")

    def victim_pid():
        return lab.run("pgrep", "-f", "^sleep 424242", check=False).stdout.strip()

    def s3_mounts():
        return [line for line in lab.mounts() if " - fuse " in line]

    for crash in range(20):
        if crash % 7 == 0:  # kubelet takes ten seconds over each. The node tests make twenty.
            lab.run("kill", "-KILL", wait_until(victim_pid, "the container", interval=0.1))
        hurt(lab, agent, bucket)
        assert len(s3_mounts()) < 25
    wait_until(lambda: len(s3_mounts()) == 2, "only the source and the target to remain")
    # The pod's status may still be from before the last kill, and name the old container.
    wait_until(lambda: lab.exec("busy", "true", container="victim", check=False).returncode == 0)
    for container in ("main", "victim"):
        check = "cat /data/sub/file; grep -c ' - fuse ' /proc/self/mountinfo"
        assert lab.exec("busy", check, container=container).stdout == "inside1\n"
    acknowledged = set(lab.exec("busy", "cat /acks/all", container="main").stdout.split())
    assert acknowledged
    assert acknowledged <= set(lab.minio.objects(bucket))


def test_pods_restart_and_end_after_their_subpaths_have_left_the_bucket(lab, agent):
    """Only mount-s3 drops such a folder or file from under its bind. rclone keeps it."""
    bucket, keys = volume(lab, "vanishing"), ["sub/file", "file", "to-folder", "to-file/inside"]
    for key in keys:
        lab.minio.put(bucket, key, "text")
    paths = [key.partition("/")[0] for key in keys]
    mounts = [{"name": "vanishing", "mountPath": f"/{path}", "subPath": path} for path in paths]
    script = "until [ -e /tmp/end ]; do sleep 0.1; done"
    for name, mine in (("ends", mounts), ("restarts", mounts[:1])):
        container = {"volumeMounts": [*mine, {"name": "vanishing", "mountPath": "/all"}]}
        lab.apply(objects.pod(name, script, claims={"/all": "vanishing"}, container=container))
    lab.wait_running("ends", "restarts")
    for key in keys:
        lab.minio.s3.delete_object(Bucket=bucket, Key=key)
    lab.minio.put(bucket, "to-folder/inside", "text")
    lab.minio.put(bucket, "to-file", "text")
    gone = "! ls /all/sub/file && ! ls /all/file && ls /all/to-folder/inside && cat /all/to-file"
    wait_until(lambda: not lab.exec("ends", gone, check=False).returncode, "the mount to notice")

    lab.exec("restarts", "touch /tmp/end", check=False)
    lab.delete("Pod", "ends")
    wait_until(lambda: restarts(lab, "restarts"), "the container to restart")
    lab.wait_running("restarts")
    lab.exec("restarts", "echo again | dd of=/sub/new")
    assert lab.minio.get(bucket, "sub/new") == b"again\n"


def test_a_stalled_store_is_waited_for(lab, agent):
    bucket = volume(lab, "stalled")
    lab.apply(*(objects.pod(name, claims={"/data": "stalled"}) for name in ("writer", "leaver")))
    lab.wait_running("writer", "leaver")
    pid = daemon_pid(lab, bucket)
    lab.minio.process.signal(signal.SIGSTOP)
    try:
        write = "echo $n | dd of=/data/$n && touch /tmp/done-$n"
        lab.exec("writer", f"for n in $(seq 32); do ({write}) >/dev/null 2>&1 & done")
        lab.delete("Pod", "leaver")
        assert agent.http("/healthz")[0] == 200
        assert lab.exec("writer", "ls /tmp").stdout == ""
    finally:
        lab.minio.process.signal(signal.SIGCONT)
    wait_until(lambda: len(lab.exec("writer", "ls /tmp").stdout.split()) == 32, "the uploads")
    assert lab.minio.get(bucket, "32") == b"32\n"
    assert daemon_pid(lab, bucket) == pid


def test_a_daemon_that_outgrows_its_limit_dies_alone_and_the_event_says_so(lab, agent):
    small = volume(lab, "small", attributes={"mountpointContainerResourcesLimitsMemory": "100Mi"})
    other = volume(lab, "other")
    lab.apply(objects.pod("hungry", claims={"/small": "small", "/other": "other"}))
    lab.wait_running("hungry")
    small_pid, other_pid = daemon_pid(lab, small), daemon_pid(lab, other)
    upload = "dd if=/dev/zero of=/small/$n bs=1M count=40"
    lab.exec("hungry", f"for n in $(seq 24); do {upload} & done; wait", check=False)

    [event, *_] = wait_until(lambda: lab.events("hungry", reason="MountDaemonOOMKilled"))
    assert "ran out of memory" in event["message"]
    wait_until(lambda: lab.exec("hungry", "cat /small/sub/file", check=False).stdout == "inside")
    assert daemon_pid(lab, small) != small_pid
    assert (daemon_pid(lab, other), restarts(lab, "hungry")) == (other_pid, 0)


def test_more_daemons_than_volumes_mount_until_the_spare_slots_are_used(lab, agent):
    assert lab.csi_drivers()[objects.S3_DRIVER]["allocatable"]["count"] == 2
    volume(lab, "shared")

    def pod(group):
        security = {"fsGroup": 2000 + group}
        return objects.pod(f"group-{group}", claims={"/data": "shared"}, securityContext=security)

    # Of four slots, one is kept for the other volume that the scheduler may place.
    lab.apply(*map(pod, range(3)))
    lab.wait_running(*(f"group-{group}" for group in range(3)))
    lab.apply(pod(3))
    refusal = lab.wait_event("group-3", "FailedMount", "ResourceExhausted")
    assert "needs a spare daemon slot" in refusal
    assert "--max-daemons" in refusal
    volume(lab, "placed")
    lab.apply(objects.pod("placed", claims={"/data": "placed"}))
    lab.wait_running("placed")
    lab.delete("Pod", "group-0")
    lab.wait_running("group-3")


def test_after_every_process_and_mount_is_lost_as_in_a_reboot_pods_mount_again(lab, agent):
    volume(lab, "kept")
    lab.apply(*(objects.pod(name, claims={"/data": "kept"}) for name in ("kept", "deleted")))
    lab.wait_running("kept", "deleted")
    lab.node.kubelet.kill()
    lab.api.delete("Pod", "deleted", "default")
    lose_everything = """
        pids=$(find /sys/fs/cgroup -name cgroup.procs | grep -E 'kubepods|csi-node' | xargs cat)
        kill -STOP $pids; kill -KILL $pids
        findmnt -rno TARGET | grep -E 'plugins/.*/daemons|~csi' | sort -r | xargs -n1 umount -lc
    """
    lab.run("sh", "-c", lose_everything, check=False)
    assert not [line for line in lab.mounts() if " - fuse " in line]
    lab.restart_kubelet()
    wait_until(lambda: lab.exec("kept", "cat /data/sub/file", check=False).stdout == "inside")
    wait_until(lambda: not lab.get("Pod", "deleted"), "the deleted pod to go")
