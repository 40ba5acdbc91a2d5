"""From the last release to this one and back, with the real charts."""

import secrets

from hack.lab import objects, readers, released
from hack.lab.agent import AgentRelease
from hack.lab.readers import Readers
from hack.lab.waiting import wait_until
from hack.lab.writers import WRITER, content
from tests.support.fleet import wait_held

VALUES = {"s3": {"maxVolumes": 8, "mountHold": "1m", "mountDrain": "1s"}}
JOB = "until [ -e /tmp/go ]; do sleep 0.1; done; echo result >/data/result"


def daemon(agent, name):
    return next(daemon for daemon in agent.daemons() if daemon["volume"] == name)


def test_no_call_fails_and_no_pending_file_is_lost(lab):
    minio, agent = lab.minio, AgentRelease(lab).install(VALUES, tree=released.source())
    model, output, staged, once = (minio.bucket() for _ in range(4))
    one_node = {"attributes": {"writeMode": "staged"}, "access": "ReadWriteOnce"}
    for bucket in (model, output):
        readers.seed(minio, bucket)
    lab.apply(
        *objects.s3_volume("model", model, minio.endpoint, writable=False),
        *objects.s3_volume("output", output, minio.endpoint),
        *objects.s3_volume("once", once, minio.endpoint, **one_node),
        objects.pod("database", claims={"/data": "once"}),
        objects.pod("reader", claims={"/data": "model"}),
        objects.pod("writer", claims={"/data": "output"}),
    )
    lab.wait_running("database")
    wrap = lab.machine.wrap
    reading = Readers(lab.container_pid("reader"), pause=0.3, wrap=wrap)
    writing = Readers(lab.container_pid("writer"), kinds=[WRITER], pause=0.3, wrap=wrap)

    def is_relayed():
        """A change to the pod makes kubelet publish again, which a replacement waits for."""
        lab.kubectl("annotate", "--overwrite", "pod", "reader", f"nudge={secrets.token_hex(4)}")
        return [run["role"] for run in daemon(agent, "model")["earlier"]] == ["relay"]

    with reading, writing:
        agent.install(VALUES)
        wait_until(is_relayed, "a new daemon, and a relay for the mapping", interval=1)
        for pod in ("database", "writer"):  # They began under an agent that held no pod.
            wait_held(lab, agent, pod)
        [lease] = wait_until(lambda: lab.items("Lease"), "the Lease of the running mount")
        assert lease["metadata"]["ownerReferences"][0]["name"] == "once"
        lab.apply(
            objects.keys_secret("staged", minio.user(staged, staged, read_only=True)),
            *objects.s3_volume(
                "staged",
                staged,
                minio.endpoint,
                attributes={"writeMode": "staged"},
                nodePublishSecretRef={"name": "staged", "namespace": "default"},
            ),
            objects.pod("stager", claims={"/data": "staged"}),
            objects.pod("job", JOB, claims={"/data": "staged"}, restartPolicy="Never"),
        )
        wait_held(lab, agent, "stager")
        lab.exec("stager", "echo pending >/data/file")
        wait_held(lab, agent, "job")
        lab.exec("job", "touch /tmp/go", check=False)
        lab.wait_event("job", "UploadsPending")
        assert lab.get("Pod", "job")["status"]["phase"] == "Running"

        lab.helm("rollback", agent.name, "1", f"--namespace={agent.namespace}")
        agent.wait_ready()
        assert agent.status()["version"] == released.LAST
        for calls in (reading, writing):
            calls.wait_for_calls()
            assert calls.problems() == []
    lab.exec("database", "echo row >/data/table")
    assert wait_until(lambda: minio.get(once, "table")) == b"row\n"
    assert writing.written
    for name, size in writing.written.items():
        assert minio.get(output, name) == content(name, size)
    assert minio.objects(staged) == []
    minio.policy(staged, staged)
    assert wait_until(lambda: minio.get(staged, "file")) == b"pending\n"
    assert wait_until(lambda: minio.get(staged, "result")) == b"result\n"
    wait_until(lambda: lab.get("Pod", "job")["status"]["phase"] == "Succeeded", "the held pod")
