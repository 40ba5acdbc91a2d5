"""DaemonSets shaped like those of well-known drivers' charts, in all that the gate reads."""

from dataclasses import dataclass, field

from hack.lab import objects

LINUX = {"kubernetes.io/os": "linux"}
EVERY_TAINT = [{"operator": "Exists"}]


def _not_on(key, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": "NotIn", "values": list(values)}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


@dataclass(frozen=True)
class Chart:
    name: str
    driver: str
    spec: dict = field(default_factory=dict)
    folder: str = ""
    """The folder of its socket, where that is not named after the driver."""
    by_variable: bool = True

    def socket(self, kubelet_dir="/var/lib/kubelet"):
        return f"{kubelet_dir}/plugins/{self.folder or self.driver}/csi.sock"

    def daemonset(self, kubelet_dir="/var/lib/kubelet", **changes):
        socket = self.socket(kubelet_dir)
        path = "$(DRIVER_REG_SOCK_PATH)" if self.by_variable else socket
        registrar = {
            "name": "node-driver-registrar",
            "image": "registrar",
            "args": ["--csi-address=/csi/csi.sock", f"--kubelet-registration-path={path}"],
            "env": [{"name": "DRIVER_REG_SOCK_PATH", "value": socket}] * self.by_variable,
        }
        folders = {
            "kubelet-dir": str(kubelet_dir),
            "plugin-dir": socket.removesuffix("csi.sock"),
            "registration-dir": f"{kubelet_dir}/plugins_registry/",
        }
        spec = {
            "containers": [{"name": "plugin", "image": "plugin"}, registrar],
            "volumes": [{"name": name, "hostPath": {"path": at}} for name, at in folders.items()],
            "nodeSelector": LINUX,
            "tolerations": EVERY_TAINT,
        }
        return objects.daemonset(self.name, spec | self.spec | changes)


_COMPUTE = "eks.amazonaws.com/compute-type"
_VIRTUAL = _not_on("type", "virtual-kubelet")
EBS = Chart("ebs-csi-node", "ebs.csi.aws.com", _not_on(_COMPUTE, "fargate", "auto", "hybrid"))
EFS = Chart("efs-csi-node", "efs.csi.aws.com", _not_on(_COMPUTE, "fargate", "hybrid"))
FSX = Chart("fsx-csi-node", "fsx.csi.aws.com", _not_on(_COMPUTE, "fargate"))
AZURE = Chart("csi-azuredisk-node", "disk.csi.azure.com", _VIRTUAL)
GCE = Chart("csi-gce-pd-node", "pd.csi.storage.gke.io", by_variable=False)
SECRETS = Chart(
    "secrets-store", "secrets-store.csi.k8s.io", _VIRTUAL, "csi-secrets-store", by_variable=False
)
CEPH = Chart(
    "csi-rbdplugin", "rbd.csi.ceph.com", {"nodeSelector": {}, "tolerations": []}, by_variable=False
)
TOLERANT = (EBS, EFS, FSX, AZURE, GCE, SECRETS)
"""Ceph's chart tolerates no taint by default."""
