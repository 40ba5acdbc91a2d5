"""Stands in for csi-provisioner in the controller's pod, when the real one is not on PATH.

It makes the same CSI calls, with the same fields and Secrets, and writes the same PVs and Events
under the same permissions. It polls, and elects no leader. The image holds csi_pb2 beside it.
"""

import argparse
import os
import signal
import ssl
import sys
import threading
import time
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import csi_pb2 as pb
import grpc
import urllib3

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
OWN = "csi.storage.k8s.io/"
MADE_BY = "pv.kubernetes.io/provisioned-by"
DELETION_SECRET = "volume.kubernetes.io/provisioner-deletion-secret-"
MODES = {"ReadWriteOnce": 7, "ReadWriteOncePod": 6, "ReadOnlyMany": 3, "ReadWriteMany": 5}


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


class Provisioner:
    def __init__(self, address, server, metadata):
        trust = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")
        self._pool, self._server = urllib3.PoolManager(ssl_context=trust), server
        self._channel, self._metadata = grpc.insecure_channel(f"unix:{address}"), metadata
        self._told = set()
        assert self.call("Identity", "Probe").ready.value
        self.driver = self.call("Identity", "GetPluginInfo").name
        services = self.call("Identity", "GetPluginCapabilities").capabilities
        assert 1 in [entry.service.type for entry in services]
        calls = self.call("Controller", "ControllerGetCapabilities").capabilities
        assert {1, 13} <= {entry.rpc.type for entry in calls}

    def call(self, service, method, **fields):
        send = self._channel.unary_unary(f"/csi.v1.{service}/{method}")
        request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        answer = send(request, timeout=120, wait_for_ready=True)
        return getattr(pb, f"{method}Response").FromString(answer)

    def api(self, path, method="GET", body=None):
        headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}"}
        response = self._pool.request(method, self._server + path, json=body, headers=headers)
        if response.status >= 300:
            raise OSError(response.json()["message"])
        return response.json()

    def step(self):
        volumes = {v["metadata"]["name"]: v for v in self.api("/api/v1/persistentvolumes")["items"]}
        for claim in self.api("/api/v1/persistentvolumeclaims")["items"]:
            notes, name = (
                claim["metadata"].get("annotations", {}),
                f"pvc-{claim['metadata']['uid']}",
            )
            ours = notes.get("volume.kubernetes.io/storage-provisioner") == self.driver
            if ours and not claim["spec"].get("volumeName") and name not in volumes:
                self.attempt(self.provision, claim, "PersistentVolumeClaim", "ProvisioningFailed")
        for volume in volumes.values():
            if (
                volume["metadata"].get("annotations", {}).get(MADE_BY) == self.driver
                and volume["status"].get("phase") == "Released"
                and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            ):
                self.attempt(self.delete, volume, "PersistentVolume", "VolumeFailedDelete")

    def attempt(self, action, item, kind, reason):
        try:
            action(item)
        except (grpc.RpcError, OSError) as error:
            message = error.details() if isinstance(error, grpc.RpcError) else str(error)
            about = reference(item, kind)
            if (about["uid"], message) not in self._told:
                self._told.add((about["uid"], message))
                event = {"metadata": {"generateName": "failed-"}, "involvedObject": about}
                event |= {"type": "Warning", "reason": reason, "message": message}
                namespace = about.get("namespace", "default")
                self.api(f"/api/v1/namespaces/{namespace}/events", "POST", event)

    def provision(self, claim):
        about, spec = reference(claim, "PersistentVolumeClaim"), claim["spec"]
        made_from = self.api(f"/apis/storage.k8s.io/v1/storageclasses/{spec['storageClassName']}")
        given, options = made_from.get("parameters", {}), made_from.get("mountOptions", [])
        name = f"pvc-{about['uid']}"
        names = {"pvc/name": about["name"], "pvc/namespace": about["namespace"], "pv/name": name}

        def secret_for(call):
            found = {
                part: given.get(f"{OWN}{call}-secret-{part}") for part in ("name", "namespace")
            }
            for key, value in names.items():
                variable = f"${{{key.replace('/', '.')}}}"
                found = {
                    part: text.replace(variable, value) for part, text in found.items() if text
                }
            return found

        parameters = {key: value for key, value in given.items() if not key.startswith(OWN)}
        if self._metadata:
            parameters |= {OWN + key: value for key, value in names.items()}
        volume = self.call(
            "Controller",
            "CreateVolume",
            name=name,
            parameters=parameters,
            secrets=self.secret(**secret_for("provisioner")),
            capacity_range={"required_bytes": 2**30},
            volume_capabilities=[
                {"mount": {"mount_flags": options}, "access_mode": {"mode": MODES[mode]}}
                for mode in spec["accessModes"]
            ],
        ).volume
        attributes = {"storage.kubernetes.io/csiProvisionerIdentity": "stand-in"}
        csi = {"driver": self.driver, "volumeHandle": volume.volume_id}
        csi["volumeAttributes"] = attributes | dict(volume.volume_context)
        csi["nodePublishSecretRef"] = secret_for("node-publish") or None
        notes = {DELETION_SECRET + part: text for part, text in secret_for("provisioner").items()}
        offer = {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "claimRef": about,
            "csi": csi,
            "mountOptions": options,
            "persistentVolumeReclaimPolicy": made_from["reclaimPolicy"],
            "storageClassName": spec["storageClassName"],
        }
        metadata = {"name": name, "annotations": notes | {MADE_BY: self.driver}}
        self.api("/api/v1/persistentvolumes", "POST", {"metadata": metadata, "spec": offer})

    def delete(self, volume):
        notes = volume["metadata"]["annotations"]
        try:
            secret = self.secret(*(notes.get(DELETION_SECRET + p) for p in ("name", "namespace")))
        except OSError:
            secret = {}
        handle = volume["spec"]["csi"]["volumeHandle"]
        self.call("Controller", "DeleteVolume", volume_id=handle, secrets=secret)
        self.api(f"/api/v1/persistentvolumes/{volume['metadata']['name']}", "DELETE")

    def secret(self, name="", namespace=""):
        data = self.api(f"/api/v1/namespaces/{namespace}/secrets/{name}")["data"] if name else {}
        return {key: b64decode(value).decode() for key, value in data.items()}


def reference(item, kind):
    wanted = {k: v for k, v in item["metadata"].items() if k in ("name", "namespace", "uid")}
    return wanted | {"apiVersion": "v1", "kind": kind}


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    parser = argparse.ArgumentParser()
    parser.add_argument("--csi-address", required=True)
    parser.add_argument("--http-endpoint", required=True)
    parser.add_argument("--extra-create-metadata", action="store_true")
    flags, _ = parser.parse_known_args()
    server = "https://{KUBERNETES_SERVICE_HOST}:{KUBERNETES_SERVICE_PORT}".format(**os.environ)
    provisioner = Provisioner(flags.csi_address, server, flags.extra_create_metadata)
    health = HTTPServer(("", int(flags.http_endpoint.lstrip(":"))), Health)
    threading.Thread(target=health.serve_forever, daemon=True).start()
    while True:
        provisioner.step()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
