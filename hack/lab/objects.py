"""Builders for the Kubernetes objects that the tests and the demo apply."""

from collections.abc import Iterable, Mapping
from typing import Any

from hack.lab import images
from hack.lab.api import Object
from hack.lab.minio import REGION, Keys

S3_DRIVER = "s3.csi-node-agent"


def resource(kind: str, name: str, namespace: str = "", api: str = "v1", **body: Any) -> Object:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}


def pod(
    name: str,
    script: str = "",
    *,
    claims: Mapping[str, str] | None = None,
    namespace: str = "default",
    container: Object | None = None,
    **spec: Any,
) -> Object:
    """A busybox pod that runs a shell script, or sleeps. `claims` maps mount paths to PVCs.

    `container` and `spec` replace fields of the one container (`main`) and of the pod's spec.
    """
    claims = claims or {}
    main = {
        "name": "main",
        "image": str(images.busybox()),
        "imagePullPolicy": "Never",
        "volumeMounts": [{"name": claim, "mountPath": path} for path, claim in claims.items()],
        **({"command": ["sh", "-c", script]} if script else {}),
        **(container or {}),
    }
    defaults = {
        "containers": [main],
        "volumes": [
            {"name": claim, "persistentVolumeClaim": {"claimName": claim}}
            for claim in dict.fromkeys(claims.values())
        ],
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
    }
    return resource("Pod", name, namespace, spec=defaults | spec)


def daemonset(name: str, pod_spec: Object, namespace: str = "kube-system") -> Object:
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod_spec}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return resource("DaemonSet", name, namespace, "apps/v1", spec=spec)


def volume(
    name: str,
    driver: str,
    *,
    attributes: Mapping[str, str] | None = None,
    options: Iterable[str] = (),
    access: str = "ReadWriteMany",
    namespace: str = "default",
    **csi: Any,
) -> list[Object]:
    """A CSI PersistentVolume and its claim, both called `name`. `csi` adds to `spec.csi`."""
    size = {"storage": "1Gi"}
    both = {"accessModes": [access], "storageClassName": ""}
    source = {"driver": driver, "volumeHandle": name, "volumeAttributes": dict(attributes or {})}
    offer = both | {"capacity": size, "mountOptions": list(options), "csi": source | csi}
    claim = both | {"resources": {"requests": size}, "volumeName": name}
    return [
        resource("PersistentVolume", name, spec=offer),
        resource("PersistentVolumeClaim", name, namespace, spec=claim),
    ]


def s3_volume(
    name: str,
    bucket: str,
    endpoint: str,
    *,
    writable: bool = True,
    options: Iterable[str] = (),
    attributes: Mapping[str, str] | None = None,
    driver: str = S3_DRIVER,
    **rest: Any,
) -> list[Object]:
    """`volume`, with the mount options that MinIO needs."""
    needed = [f"endpoint-url {endpoint}", "force-path-style", f"region {REGION}"]
    needed += ["allow-delete", "allow-overwrite"] if writable else []
    return volume(
        name,
        driver,
        attributes={"bucketName": bucket, **(attributes or {})},
        options=[*needed, *options],
        **{"access": "ReadWriteMany" if writable else "ReadOnlyMany", **rest},
    )


def csi_driver(name: str, **spec: Any) -> Object:
    """The CSIDriver of a driver that needs no attacher, unless `spec` says that it does."""
    spec = {"attachRequired": False} | spec
    return resource("CSIDriver", name, api="storage.k8s.io/v1", spec=spec)


def keys_secret(name: str, keys: Keys, namespace: str = "default") -> Object:
    data = {"key_id": keys.key_id, "access_key": keys.access_key}
    return resource("Secret", name, namespace, stringData=data)
