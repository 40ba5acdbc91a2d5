"""Nodes that share an API server in a dictionary, for the races and deaths of staged claims."""

import copy
import uuid
from types import SimpleNamespace

from agent.kube.client import ApiError
from tests.support.fake_cluster import FakeApi, FakeCluster

PV = "/api/v1/persistentvolumes/data"


class LeaseApi(FakeApi):
    def __init__(self):
        super().__init__()
        self.unanswered = None
        """While this is a list, writes time out, and wait in it to be carried out."""
        claim = {"namespace": "team", "name": "data", "uid": "claim-uid"}
        self.objects[PV] = {
            "metadata": {"name": "data", "uid": "pv-uid"},
            "spec": {"accessModes": ["ReadWriteOnce"], "claimRef": claim},
            "status": {"phase": "Bound"},
        }

    def holders(self):
        leases = (item for path, item in self.objects.items() if "/leases/" in path)
        return [lease["spec"]["holderIdentity"] for lease in leases]

    def items(self, path, labelSelector="", fieldSelector="", **_):
        labels = dict(each.split("=") for each in labelSelector.split(",") if each)
        return [
            item
            for item in next(self.pages(path))["items"]
            if labels.items() <= item["metadata"].get("labels", {}).items()
            and fieldSelector in ("", f"spec.nodeName={item['spec'].get('nodeName')}")
        ]

    def create(self, path, body):
        def store():
            if (at := f"{path}/{body['metadata']['name']}") in self.objects:
                raise ApiError(409, "already exists")
            self.objects[at] = copy.deepcopy(body)
            self.objects[at]["metadata"]["uid"] = str(uuid.uuid4())
            return self.objects[at]

        return self._write("POST", path, store)

    def delete(self, path, options):
        def remove():
            if path not in self.objects:
                raise ApiError(404, "not found")
            if self.objects[path]["metadata"]["uid"] != options["preconditions"]["uid"]:
                raise ApiError(409, "precondition failed")
            del self.objects[path]

        self._write("DELETE", path, remove)

    def patch(self, path, patch, _kind):
        metadata = self.objects[path]["metadata"]
        self._write("PATCH", path, lambda: metadata.update(annotations=patch[-1]["value"]))

    def _write(self, verb, path, effect):
        self._note(verb, path)
        if self.unanswered is not None:
            self.unanswered.append(effect)
            raise ApiError(0, "timed out")
        return effect()


def join(api, name):
    """A Ready node's view of the cluster."""
    cluster = FakeCluster()
    cluster.api, cluster.node_name, cluster.node_path = api, name, f"/api/v1/nodes/{name}"
    node = api.objects[cluster.node_path] = cluster.node.one()
    node["metadata"] = {"name": name, "uid": str(uuid.uuid4()), "resourceVersion": "1"}
    return cluster


def recorder(said):
    """Stands in for `Events`, and appends each reason to `said`."""

    def post(reason, *_):
        said.append(reason)

    return SimpleNamespace(warning=post, normal=post)
