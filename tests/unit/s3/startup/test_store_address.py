"""Where a daemon's requests go. Nothing here makes one."""

from pathlib import Path

import pytest

from agent.s3.startup import store_of
from agent.s3.volume.proxies import proxy_for
from tests.support.volumes import command, volume

STORE = "endpoint-url https://store.test:9000"


def store(*options, bucket="bucket", environment=None):
    run = command(volume(*options, attributes={"bucketName": bucket}), environment=environment)
    folders = {"credentials": Path("/keys"), "etc": Path("/etc")}
    return store_of(["mount-s3", *run.arguments], run.environment, **folders)


@pytest.mark.parametrize(
    ("options", "bucket", "want"),
    [
        ([STORE], "abc", "https://abc.store.test:9000/"),
        ([STORE, "force-path-style"], "abc", "https://store.test:9000/abc/"),
        ([STORE + "/s3/"], "a.b.c", "https://store.test:9000/s3/a.b.c/"),
        (["endpoint-url http://store.test"], "a.b.c", "http://a.b.c.store.test/"),
        (["endpoint-url http://store.test"], "a..b", "http://store.test/a..b/"),
        (["endpoint-url http://store.test"], "10.0.0.1", "http://store.test/10.0.0.1/"),
        (["endpoint-url http://127.0.0.1"], "abc", "http://127.0.0.1/abc/"),
        (["region eu-west-1"], "abc", "https://abc.s3.eu-west-1.amazonaws.com/"),
        (["region cn-north-1"], "a.b", "https://s3.cn-north-1.amazonaws.com.cn/a.b/"),
        (
            ["region us-west-2,dual-stack"],
            "abc",
            "https://abc.s3.dualstack.us-west-2.amazonaws.com/",
        ),
        (
            ["region us-west-2,transfer-acceleration"],
            "abc",
            "https://abc.s3-accelerate.amazonaws.com/",
        ),
        pytest.param([], "abc", None, id="the-daemon-finds-the-region"),
        pytest.param(["region us-iso-east-1"], "abc", None, id="closed-partition"),
        pytest.param(["region us-west-2"], "a--usw2-az1--x-s3", None, id="directory-bucket"),
        pytest.param(["region us-west-2"], "arn:aws:s3:us-west-2:1:accesspoint/a", None, id="arn"),
    ],
)
def test_the_buckets_address(options, bucket, want):
    found = store(*options, bucket=bucket)
    assert (found and found.url.geturl()) == want


def test_the_agent_trusts_and_signs_as_the_daemon_does_and_never_with_the_keys_behind_a_role():
    own = store(
        STORE, environment={"AWS_PROFILE": "default", "AWS_CA_BUNDLE": "/credentials/ca.crt"}
    )
    assert (own.trust, own.keys) == (Path("/keys/ca.crt"), Path("/keys/credentials"))
    role = store(STORE, environment={"AWS_PROFILE": "volume"})
    assert (role.trust, role.keys) == (Path("/etc/ca-certificates.crt"), None)


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_proxied"),
    [
        ("https://a.store.test", "", True),
        ("http://a.store.test", "", False),
        ("https://a.store.test", "*", False),
        ("https://a.store.test", "other, .Store.test", False),
        ("https://store.test:9000", "store.test", False),
        ("https://mystore.test", "store.test,,.", True),
        ("https://a.store.test", "*.store.test", True),
        ("https://10.1.2.3", "store.test,10.0.0.0/8", False),
        ("https://10.1.2.3", "10.0.0.0/16,2.3,0.0.0.0/0", True),
        ("https://[fd00::1]", "fd00::/8", False),
    ],
)
def test_which_requests_take_the_proxy(url, no_proxy, is_proxied):
    assert bool(proxy_for(url, {"HTTPS_PROXY": "proxy:3128", "NO_PROXY": no_proxy})) == is_proxied
