"""Starts a volume's daemon as soon as a new pod is bound to the node, before kubelet asks for it.

kubelet takes about 200 ms to get to the publish, and looks at the result only every 300 ms. A
daemon that starts in that time saves the pod one such wait. Nothing is mounted for the pod here.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from agent.base.loop import Loop
from agent.kube.claims import VolumeLookup
from agent.kube.client import ApiError, Json
from agent.kube.cluster import Cluster
from agent.report.events import PodRef
from agent.s3.model import ACCESS_MODES, VolumeRequest
from agent.s3.volume.parse import KUBELET_PREFIX

_IDLE = 600.0
_TOO_LATE = 5.0
_REMEMBER_CLAIMS = 600.0


def expected_request(pod: Json, entry: Json, pv: Json, driver: str) -> VolumeRequest | None:
    """What kubelet will send for the pod's `volumes` entry, unless that takes a Secret."""
    spec, claim, name = pv["spec"], entry["persistentVolumeClaim"], pv["metadata"]["name"]
    csi, bound_to = spec.get("csi") or {}, spec.get("claimRef") or {}
    wanted = pod["metadata"]["namespace"], claim["claimName"]
    has_secret = csi.get("nodePublishSecretRef") or csi.get("nodeStageSecretRef")
    if csi.get("driver") != driver or has_secret or spec.get("volumeMode") == "Block":
        return None
    if (bound_to.get("namespace"), bound_to.get("name")) != wanted:
        return None
    return VolumeRequest(
        volume_id=csi["volumeHandle"],
        name=name,
        context=(csi.get("volumeAttributes") or {}) | {f"{KUBELET_PREFIX}ephemeral": "false"},
        secrets={},
        mount_flags=tuple(spec.get("mountOptions") or ()),
        access_mode=ACCESS_MODES[spec["accessModes"][0]],
        read_only=bool(csi.get("readOnly") or claim.get("readOnly")),
        fs_group=str(pod["spec"].get("fsGroup", "")),
    )


class HeadStart:
    def __init__(
        self, cluster: Cluster, driver: str, start: Callable[[VolumeRequest, PodRef], None]
    ) -> None:
        self._cluster = cluster
        self._driver = driver
        self._start = start
        self._seen: set[str] | None = None
        self._known: dict[tuple[str, str], float] = {}
        """Until when each claim is left alone. A burst of pods with one claim costs one lookup."""
        # It only saves time, so an API server that hangs must not fail the liveness check.
        self.loop = Loop("s3-head-start", self._step, stuck_after=math.inf)

    def _step(self) -> float:
        if not self._cluster.pods.synced.is_set():
            return _IDLE
        pods = {pod["metadata"]["uid"]: pod for pod in self._cluster.pods.items()}
        # Not those of the first list: a whole fleet may just have restarted.
        new = pods.keys() - self._seen if self._seen is not None else set()
        self._seen, now = set(pods), time.monotonic()
        self._known = {c: at for c, at in self._known.items() if now < at}
        for pod in (pods[uid] for uid in new):
            if pod["status"].get("phase") == "Pending" and time.monotonic() - now < _TOO_LATE:
                with suppress(ApiError):  # The publish does all this again, and reports failures.
                    self._prepare(pod)
        return _IDLE

    def _prepare(self, pod: Json) -> None:
        about = pod["metadata"]
        for entry in pod["spec"]["volumes"]:
            claim = about["namespace"], entry.get("persistentVolumeClaim", {}).get("claimName")
            if not claim[1] or claim in self._known:
                continue
            self._known[claim] = time.monotonic() + 1
            lookup = VolumeLookup(self._cluster.api)
            [volume] = lookup.volumes(pod | {"spec": {"volumes": [entry]}})
            pv = lookup.pv(volume.pv) if volume.pv else None
            if pv and (request := expected_request(pod, entry, pv, self._driver)):
                ref = PodRef(about["namespace"], about["name"], about["uid"])
                threading.Thread(target=self._start, args=(request, ref), daemon=True).start()
            elif pv:
                self._known[claim] += _REMEMBER_CLAIMS
