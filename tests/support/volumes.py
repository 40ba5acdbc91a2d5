"""Publish requests, as kubelet would send them."""

import json

from agent.s3.backends import BACKENDS
from agent.s3.capacity.budget import fit
from agent.s3.model import AccessMode, Policy, VolumeRequest
from agent.s3.volume import parse_volume

TOKENS = "csi.storage.k8s.io/serviceAccount.tokens"
INLINE = {"csi.storage.k8s.io/ephemeral": "true"}
KEYS = {"key_id": "tenant-key-id", "access_key": "tenant-access-key-0123456789"}


def request(*options, attributes=None, **fields):
    usual = {
        "volume_id": "handle",
        "name": "pv",
        "context": {"bucketName": "bucket", **(attributes or {})},
        "secrets": {},
        "mount_flags": options,
        "access_mode": AccessMode.MULTI_NODE_MULTI_WRITER,
        "read_only": False,
        "fs_group": "",
    }
    return VolumeRequest(**usual | fields)


def volume(*options, policy=None, **fields):
    return parse_volume(request(*options, **fields), policy or Policy())


def command(parsed, backend="mountpoint", *, memory_limit=2 << 30, help_text="", environment=None):
    return BACKENDS[backend].command(
        fit(parsed, default_memory=memory_limit, budget=memory_limit, disk_room=1 << 62),
        identity_environment=environment or {},
        memory_limit=memory_limit,
        help_text=help_text,
    )


def tokens(label, expires="2030-01-01T00:00:00Z"):
    """kubelet's JSON, with the tokens sts-LABEL and eks-LABEL."""
    audiences = {"sts.amazonaws.com": "sts", "pods.eks.amazonaws.com": "eks"}
    return json.dumps(
        {
            audience: {"token": f"{short}-{label}", "expirationTimestamp": expires}
            for audience, short in audiences.items()
        }
    )


def pod_context(account="app", namespace="team"):
    return {
        "authenticationSource": "pod",
        "csi.storage.k8s.io/pod.namespace": namespace,
        "csi.storage.k8s.io/serviceAccount.name": account,
    }
