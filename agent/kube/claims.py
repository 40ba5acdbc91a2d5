"""From a pod's spec to its CSI volumes, by the scheduler's rules."""

from typing import NamedTuple, Protocol

from agent.kube import intree
from agent.kube.client import Json, segment
from agent.kube.volumes import PersistentVolume, VolumeId

_CLASS_ANNOTATION = "volume.beta.kubernetes.io/storage-class"


class Use(NamedTuple):
    """One CSI volume in a pod's spec, or a claim that may yet become one."""

    name: str
    """In the pod's spec."""
    volume: PersistentVolume
    driver: str | None
    secrets: tuple[str, ...] = ()
    """Those that kubelet reads before it calls the driver, as namespace/name."""
    inline: bool = False

    @property
    def label(self) -> str:
        """The name that findings and kubelet's folders have for it."""
        return self.volume.pv or self.volume.claim or self.name


class BoundClaim(NamedTuple):
    """A claim, and the PV that it is bound to."""

    namespace: str
    name: str
    uid: str
    volume: str
    volume_uid: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def bound_claim(pv: Json | None) -> BoundClaim | None:
    """The PV's claim. A PV that is missing or released has none, and no pod can mount it."""
    if not pv or pv["status"].get("phase") != "Bound":
        return None
    ref, about = pv["spec"]["claimRef"], pv["metadata"]
    return BoundClaim(ref["namespace"], ref["name"], ref["uid"], about["name"], about["uid"])


def claim_names(pod: Json) -> list[str]:
    names = (_claim_name(pod, volume) for volume in pod["spec"].get("volumes") or ())
    return list(dict.fromkeys(filter(None, names)))


def _claim_name(pod: Json, volume: Json) -> str | None:
    if "persistentVolumeClaim" in volume:
        return str(volume["persistentVolumeClaim"]["claimName"])
    return f"{pod['metadata']['name']}-{volume['name']}" if "ephemeral" in volume else None


def _secrets(csi: Json, namespace: str) -> tuple[str, ...]:
    refs = filter(None, (csi.get("nodeStageSecretRef"), csi.get("nodePublishSecretRef")))
    return tuple(dict.fromkeys(f"{r.get('namespace') or namespace}/{r.get('name')}" for r in refs))


def in_tree_volumes(pod: Json) -> list[PersistentVolume]:
    ids = (intree.translate(volume) for volume in pod["spec"].get("volumes") or ())
    return [PersistentVolume(volume_id) for volume_id in ids if volume_id]


def volume_id_of(pv: Json) -> VolumeId | None:
    if csi := pv["spec"].get("csi"):
        return VolumeId(csi["driver"], csi["volumeHandle"])
    return intree.translate(pv["spec"], pv["metadata"].get("labels"))


class Objects(Protocol):
    def find(self, path: str) -> Json | None: ...


class VolumeLookup:
    """Finds the CSI volumes of pods.

    It reads each object at most once, so make a new one for each pass. Raises ApiError.
    """

    def __init__(self, api: Objects) -> None:
        self._api = api
        self._seen: dict[str, Json | None] = {}

    def volumes(self, pod: Json) -> tuple[PersistentVolume, ...]:
        namespace = pod["metadata"]["namespace"]
        return (*(self._volume(namespace, n) for n in claim_names(pod)), *in_tree_volumes(pod))

    def uses(self, pod: Json) -> list[Use]:
        """Like `volumes`, but with inline volumes, and with what the spec says of each."""
        namespace, uses = pod["metadata"]["namespace"], []
        for entry in pod["spec"].get("volumes") or ():
            if csi := entry.get("csi"):
                secrets = _secrets(csi, namespace)
                uses.append(
                    Use(entry["name"], PersistentVolume(None), csi["driver"], secrets, inline=True)
                )
            elif claim := _claim_name(pod, entry):
                volume = self._volume(namespace, claim)
                if volume.id and volume.pv:
                    csi = (self.pv(volume.pv) or {})["spec"].get("csi") or {}
                    uses.append(
                        Use(entry["name"], volume, volume.id.driver, _secrets(csi, namespace))
                    )
                elif not volume.settled:
                    uses.append(Use(entry["name"], volume, volume.provisioner))
            elif volume_id := intree.translate(entry):
                uses.append(Use(entry["name"], PersistentVolume(volume_id), volume_id.driver))
        return uses

    def pv(self, name: str) -> Json | None:
        return self._find(f"/api/v1/persistentvolumes/{segment(name)}")

    def claim(self, namespace: str, name: str) -> Json | None:
        scope = f"/api/v1/namespaces/{segment(namespace)}"
        return self._find(f"{scope}/persistentvolumeclaims/{segment(name)}")

    def storage_class(self, name: str) -> Json | None:
        return self._find(f"/apis/storage.k8s.io/v1/storageclasses/{segment(name)}")

    def csidriver(self, name: str) -> Json | None:
        return self._find(f"/apis/storage.k8s.io/v1/csidrivers/{segment(name)}")

    def _volume(self, namespace: str, name: str) -> PersistentVolume:
        label, claim = f"{namespace}/{name}", self.claim(namespace, name)
        if claim is None:
            return PersistentVolume(None, claim=label, settled=False)
        pv_name = claim["spec"].get("volumeName") or None
        pv = self.pv(pv_name) if pv_name else None
        if pv is None:
            return PersistentVolume(None, pv_name, label, self._provisioner(claim), settled=False)
        modes = pv["spec"].get("accessModes") or ()
        multi_node = "ReadWriteMany" in modes or "ReadOnlyMany" in modes
        return PersistentVolume(volume_id_of(pv), pv_name, label, multi_node=multi_node)

    def _provisioner(self, claim: Json) -> str | None:
        annotations = claim["metadata"].get("annotations") or {}
        name = annotations.get(_CLASS_ANNOTATION, claim["spec"].get("storageClassName"))
        found = name and self.storage_class(name)
        return intree.driver_of_provisioner(found["provisioner"]) if found else None

    def _find(self, path: str) -> Json | None:
        if path not in self._seen:
            self._seen[path] = self._api.find(path)
        return self._seen[path]
