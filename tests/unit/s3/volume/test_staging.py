"""Which volumes may stage their writes, as `check` and a mount both decide it."""

import pytest

from agent.base.units import GIB, MIB
from agent.s3.backends import BACKENDS, STAGED
from agent.s3.model import AccessMode, Policy, VolumeError, VolumeRequest
from agent.s3.volume import parse_volume

WRITABLE = ("allow-delete", "allow-overwrite")
INLINE = "csi-" + "0" * 64


def staging_of(options=WRITABLE, handle="pv", policy=None, **attributes):
    context = {"bucketName": "bucket", "writeMode": "staged"} | attributes
    mode = AccessMode.MULTI_NODE_MULTI_WRITER
    request = VolumeRequest(handle, "data", context, {}, options, mode, False, "")
    volume = parse_volume(request, policy or Policy(inline_volumes=True))
    command = BACKENDS[STAGED].command(
        volume, identity_environment={}, memory_limit=0, help_text=""
    )
    return command.staging


def allowing(size):
    return {"handle": INLINE, "policy": Policy(inline_volumes=True, inline_staging_bytes=size)}


@pytest.mark.parametrize(
    ("asked", "size"),
    [
        pytest.param({}, 10 * GIB, id="default"),
        pytest.param({"stagingSize": "5Mi"}, 5 * MIB, id="its-own"),
        pytest.param(allowing(GIB), GIB, id="inline-gets-what-is-allowed"),
        pytest.param(
            {"policy": Policy(default_options=(("max-threads", "8"), ("cache", "/cache")))},
            10 * GIB,
            id="defaults-that-tune-mount-s3-are-left-out",
        ),
    ],
)
def test_its_size(asked, size):
    assert staging_of(**asked).size == size


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"writeMode": "behind"}, "attribute writeMode"),
        ({"writeMode": "direct", "stagingSize": "1Gi"}, "stagingSize needs writeMode: staged"),
        ({"stagingSize": "10"}, "stagingSize: '10' is less than 1Mi"),
        ({"options": ("max-threads=8",)}, "mount option max-threads; .* writeMode: direct"),
        ({"options": ("region=us-iso-east-1",)}, "needs the mount option endpoint-url"),
        ({"bucketName": "arn:aws:s3::111122223333:accesspoint/a.mrap"}, "one region's"),
        ({"cache": "emptyDir"}, "cache is part of its stagingSize"),
        ({"handle": INLINE}, "--s3-inline-staging-size"),
        (allowing(GIB) | {"stagingSize": "2Gi"}, "more than the 1Gi"),
    ],
)
def test_what_is_refused_is_named(asked, words):
    with pytest.raises(VolumeError, match=words):
        staging_of(**asked)
