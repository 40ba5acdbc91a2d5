"""An API server in a dictionary, for the failures and the clocks that a real one will not give."""

import threading
from types import SimpleNamespace

from agent.kube.client import ApiError
from agent.kube.trim import trim_pod
from agent.kube.volumes import VolumeId

NODE, DRIVER = "node1", "disk.test"
ATTACHMENTS = "/apis/storage.k8s.io/v1/volumeattachments"


class FakeApi:
    def __init__(self):
        self.objects, self.requests = {}, []
        self.broken = None
        """Requests whose path has this text fail."""

    def _note(self, verb, path):
        self.requests.append((verb, path))
        if self.broken is not None and self.broken in f"{verb} {path}":
            raise ApiError(503, "unavailable")

    def find(self, path):
        self._note("GET", path)
        return self.objects.get(path)

    def pages(self, path, **_):
        self._note("LIST", path)
        kind = path.rsplit("/", 1)[1]
        items = [item for at, item in self.objects.items() if at.split("/")[-2] == kind]
        yield {"metadata": {}, "items": items}

    def items(self, path, **query):
        return (item for page in self.pages(path, **query) for item in page["items"])

    def delete(self, path, options):
        self._note("DELETE", path)
        metadata = self.objects[path]["metadata"]
        if options["preconditions"] != {key: metadata[key] for key in ("uid", "resourceVersion")}:
            raise ApiError(409, "precondition failed")
        del self.objects[path]


class _Cache:
    error = None

    def __init__(self, items=()):
        self.objects = list(items)
        self.synced = threading.Event()
        self.synced.set()

    def items(self):
        return self.objects

    def one(self):
        return next(iter(self.objects), None)


class FakeCluster(SimpleNamespace):
    def __init__(self):
        conditions = [{"type": "Ready", "status": "True"}]
        node = {"metadata": {"name": NODE}, "spec": {}, "status": {"conditions": conditions}}
        csinode = {"spec": {"drivers": [{"name": DRIVER}]}}
        super().__init__(api=FakeApi(), node_name=NODE, pods=_Cache())
        self.api.objects[f"/apis/storage.k8s.io/v1/csidrivers/{DRIVER}"] = {"spec": {}}
        self.node, self.csinode = _Cache([node]), _Cache([csinode])

    def problem(self):
        return None

    def read_node(self):
        self.api.find(f"/api/v1/nodes/{NODE}")
        return self.node.one()

    def read_pods(self):
        return [trim_pod(pod) for page in self.api.pages("/api/v1/pods") for pod in page["items"]]

    def list_volumes(self, *, in_use=(), attached=()):
        def unique(pv):
            return f"kubernetes.io/csi/{DRIVER}^{volume_id(pv).handle}"

        self.node.one()["status"] |= {
            "volumesInUse": [unique(pv) for pv in in_use],
            "volumesAttached": [{"name": unique(pv)} for pv in attached],
        }

    def add_volume(self, pv):
        csi = {"driver": DRIVER, "volumeHandle": volume_id(pv).handle}
        self.api.objects[f"/api/v1/persistentvolumes/{pv}"] = {
            "metadata": {"name": pv},
            "spec": {"csi": csi},
        }
        claim = {"metadata": {}, "spec": {"volumeName": pv}}
        self.api.objects[f"/api/v1/namespaces/default/persistentvolumeclaims/{pv}"] = claim

    def add_pod(self, name, *claims, phase="Running", watched=True, **metadata):
        volumes = [{"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims]
        containers = [{"name": "main", "state": {"running": {}}}] if phase == "Running" else []
        pod = {
            "metadata": {"namespace": "default", "name": name, "uid": f"uid-{name}", **metadata},
            "spec": {"volumes": volumes},
            "status": {"phase": phase, "containerStatuses": containers},
        }
        self.api.objects[f"/api/v1/namespaces/default/pods/{name}"] = pod
        if watched:
            self.pods.objects.append(trim_pod(pod))

    def add_attachment(self, pv, node=NODE, **status):
        name = volume_id(pv).attachment_name(node)
        metadata = {"name": name, "uid": f"uid-{pv}", "resourceVersion": "1"}
        item = self.api.objects[f"{ATTACHMENTS}/{name}"] = {
            "metadata": metadata | {"creationTimestamp": "2020-01-01T00:00:00Z"},
            "spec": {"nodeName": node, "attacher": DRIVER, "source": {"persistentVolumeName": pv}},
            "status": {"attached": True} | status,
        }
        return item


def volume_id(pv):
    return VolumeId(DRIVER, f"handle-{pv}")
