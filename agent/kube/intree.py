"""In-tree volume sources that the scheduler counts against the CSI driver that replaced them."""

from typing import NamedTuple

from agent.kube.client import Json
from agent.kube.volumes import VolumeId


class _InTreePlugin(NamedTuple):
    name: str
    driver: str
    handle_field: str


_PLUGINS = {
    "awsElasticBlockStore": _InTreePlugin("kubernetes.io/aws-ebs", "ebs.csi.aws.com", "volumeID"),
    "gcePersistentDisk": _InTreePlugin("kubernetes.io/gce-pd", "pd.csi.storage.gke.io", "pdName"),
    "azureDisk": _InTreePlugin("kubernetes.io/azure-disk", "disk.csi.azure.com", "diskURI"),
    "cinder": _InTreePlugin("kubernetes.io/cinder", "cinder.csi.openstack.org", "volumeID"),
    "portworxVolume": _InTreePlugin(
        "kubernetes.io/portworx-volume", "pxd.portworx.com", "volumeID"
    ),
}
_ZONE_LABELS = ("topology.kubernetes.io/zone", "failure-domain.beta.kubernetes.io/zone")

UNCOUNTED_DRIVERS = frozenset({"file.csi.azure.com", "csi.vsphere.vmware.com"})
"""These serve in-tree PVs too, but the scheduler counts only their own."""


def driver_of_provisioner(provisioner: str) -> str:
    return next((p.driver for p in _PLUGINS.values() if p.name == provisioner), provisioner)


def translate(source: Json, labels: Json | None = None) -> VolumeId | None:
    """The CSI volume behind a PV's spec or a pod's volume, if it has an in-tree source."""
    for key, plugin in _PLUGINS.items():
        if key in source:
            handle = source[key][plugin.handle_field]
            if key == "awsElasticBlockStore":  # Also written aws://ZONE/vol-ID.
                handle = handle.rsplit("/", 1)[-1]
            elif key == "gcePersistentDisk":
                handle = f"projects/UNSPECIFIED/{_gce_location(labels or {})}/disks/{handle}"
            return VolumeId(plugin.driver, handle)
    return None


def _gce_location(labels: Json) -> str:
    zones = next((labels[key] for key in _ZONE_LABELS if labels.get(key)), "UNSPECIFIED")
    first, *others = zones.split("__")
    return f"regions/{first.rpartition('-')[0]}" if others else f"zones/{first}"
