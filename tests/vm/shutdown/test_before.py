"""Leaves pods writing under a kubelet that shuts down gracefully. The machine then powers off."""

from hack.lab import objects
from hack.lab.agent import AgentRelease
from hack.lab.cluster import start_lab
from hack.lab.network import NODE_IP
from hack.lab.options import Options
from hack.lab.process import run
from hack.lab.waiting import wait_until
from hack.vm.guest import POWEROFF

GRACE = {"shutdownGracePeriod": "1200s", "shutdownGracePeriodCriticalPods": "600s"}
# A critical pod is told to end together with the agent. Its last files come well after that.
WRITER = """
save() {
    for mode in direct staged; do
        file=$mode/$(hostname)-$1
        echo $file | dd of=/$file conv=fsync && echo $file >>/notes/ledger
    done
}
trap 'sleep 30; save last; exit' TERM
while :; do save $((number += 1)); sleep 5 & wait; done
"""


def test_pods_are_writing_when_the_machine_powers_off(lasting, start_store, monkeypatch):
    notes, bus = lasting / "shutdown", lasting / "bus"
    for folder in (notes, bus):
        folder.mkdir()
    run(["mount", "--bind", "/run/dbus", bus])  # kubelet asks logind, and a lab has its own /run.
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", f"unix:path={bus}/system_bus_socket")
    with start_lab(Options(minio=False, kubelet_config=GRACE)) as lab:
        store = start_store(machine=lab.machine, host=NODE_IP)
        lab.apply(objects.keys_secret("aws-secret", store.keys, "kube-system"))
        AgentRelease(lab).install()
        for mode in ("direct", "staged"):
            how = {"writeMode": mode}
            lab.apply(*objects.s3_volume(mode, store.bucket(mode), store.endpoint, attributes=how))
        for name, priority in (("ordinary", ""), ("critical", "system-node-critical")):
            claims = {"/direct": "direct", "/staged": "staged"}
            pod = objects.pod(name, WRITER, claims=claims, terminationGracePeriodSeconds=600)
            spec = pod["spec"]
            spec["priorityClassName"] = priority
            spec["volumes"].append({"name": "notes", "hostPath": {"path": str(notes)}})
            spec["containers"][0]["volumeMounts"].append({"name": "notes", "mountPath": "/notes"})
            lab.apply(pod)
        first = {"staged/ordinary-1", "staged/critical-1"}
        wait_until(lambda: first <= set((notes / "ledger").read_text().split()), ignore=OSError)
        assert "kubelet" in run(["systemd-inhibit", "--list"]).stdout
        logs = "/var/log/pods/kube-system_csi-node-agent-*/*/*.log"
        lab.spawn("sh", "-c", f"tail -n +1 -f {logs} >{notes}/agent.log")
        lab.spawn("sh", "-c", f"tail -n 0 -f {lab.node.kubelet.log} >{notes}/kubelet.log")
        lab.keep()
    POWEROFF.touch()
