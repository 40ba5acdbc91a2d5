"""When the agent's pod is told to stop: at once in a rollout, after the last writer in a drain."""

from hack.lab import objects
from hack.lab.network import NODE_NAME
from hack.lab.waiting import wait_until

# Once told to end, it keeps one upload open until the test lets it go.
WRITER = """
speak() { echo begun; until [ -e /finish ]; do sleep 0.2; done; echo ended; }
trap 'speak | cat >/data/last; exit' TERM
while :; do sleep 0.2; done
"""


def test_the_agent_outlasts_a_terminating_writer_but_not_a_rollout(lab, agent):
    bucket = lab.minio.bucket()
    lab.apply(*objects.s3_volume("data", bucket, lab.minio.endpoint))
    claims = {"/data": "data"}
    lab.apply(objects.pod("writer", WRITER, claims=claims, terminationGracePeriodSeconds=600))
    lab.apply(objects.pod("bystander", claims=claims))
    lab.wait_running("writer", "bystander")
    lab.kubectl("cordon", NODE_NAME)
    wait_until(lambda: agent.metric("csi_node_agent_drain_blocking_volumes") == 1, "the cordon")

    # Waiting for pods that nobody evicts would take all of --shutdown-grace, and time out.
    agent.restart()

    lab.api.delete("Pod", "writer")
    wait_until(lambda: "(terminating)" in agent.cli("status").stdout, "status to name the writer")
    name = agent.pod()["metadata"]["name"]
    # No successor comes, as when the node is about to go.
    nowhere = {"spec": {"template": {"spec": {"nodeSelector": {"no-node": "has-this"}}}}}
    lab.patch("DaemonSet", agent.name, nowhere, agent.namespace)
    wait_until(lambda: "delaying exit" in lab.logs(name, agent.namespace), "the agent to wait")
    assert "default/writer" in lab.logs(name, agent.namespace)

    lab.exec("writer", "touch /finish")
    wait_until(lambda: not lab.get("Pod", "writer"), "the writer's volume to be unpublished")
    assert lab.minio.get(bucket, "last") == b"begun\nended\n"
    wait_until(lambda: not lab.get("Pod", name, agent.namespace), "the agent to exit")
    assert sum("kubernetes.io~csi/data/mount" in line for line in lab.mounts()) == 1
