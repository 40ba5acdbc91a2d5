"""Which stores are trusted to rename and to append."""

import pytest

from agent.s3.model import Policy, VolumeError
from agent.s3.volume.stores import check_appends, is_trusted_to
from agent.s3.volume.values import is_aws
from tests.support.volumes import INLINE, volume

STORE, OTHER = "https://store.test", "https://other.test"
RENAMES = Policy(store_supports=frozenset({"rename"}))
DEFAULT_RENAMES = Policy(
    default_options=(("endpoint-url", STORE),), store_supports=frozenset({"rename"})
)


@pytest.mark.parametrize(
    "host",
    [
        "s3.amazonaws.com",
        "S3.eu-west-1.amazonaws.com:443",
        "s3.eu-west-1.amazonaws.com.",
        "s3-us-west-2.amazonaws.com",
        "s3-fips.dualstack.us-gov-west-1.amazonaws.com",
        "s3-accelerate.dualstack.amazonaws.com",
        "s3.cn-north-1.amazonaws.com.cn",
        "s3express-use1-az4.us-east-1.amazonaws.com",
        "bucket.vpce-1a2b-5e6f.s3.us-east-1.vpce.amazonaws.com",
    ],
)
def test_amazon_s3_is_known_by_its_names(host):
    assert is_aws(f"https://{host}")


@pytest.mark.parametrize(
    "host",
    [
        "minio-1234.us-east-1.elb.amazonaws.com",
        "s3-1234.us-east-1.elb.amazonaws.com",
        "s3-1a2b.elb.us-east-1.amazonaws.com",
        "s3-1a2b.elb.cn-north-1.amazonaws.com.cn",
        "ec2-203-0-113-1.compute-1.amazonaws.com",
        "ec2-203-0-113-1.eu-west-1.compute.amazonaws.com",
        "a1b2.execute-api.us-east-1.amazonaws.com",
        "vpce-1a2b.vpce-svc-3c4d.us-east-1.vpce.amazonaws.com",
        "s3.amazonaws.com.store.test",
        "store.test/s3.amazonaws.com",
    ],
)
def test_a_customers_server_is_not_amazon_s3(host):
    assert not is_aws(f"https://{host}")


@pytest.mark.parametrize(
    ("endpoint", "declared", "policy", "want"),
    [
        pytest.param("", "", Policy(), True, id="aws"),
        pytest.param(STORE, "", Policy(), False, id="another-store"),
        pytest.param(STORE, "rename", Policy(), True, id="declared"),
        pytest.param(STORE, "append", RENAMES, False, id="the-volume-comes-first"),
        pytest.param(STORE, "none", RENAMES, False, id="declined"),
        pytest.param(STORE, "", RENAMES, True, id="by-the-cluster"),
        pytest.param(f"{STORE}:443/", "", DEFAULT_RENAMES, True, id="the-default-store"),
        pytest.param(OTHER, "", DEFAULT_RENAMES, False, id="not-the-default-store"),
    ],
)
def test_who_is_trusted_to_rename(endpoint, declared, policy, want):
    assert is_trusted_to("rename", endpoint, declared, policy) is want


@pytest.mark.parametrize("typed", ["renames", "none,rename", ",", "true"])
def test_a_bad_declaration_is_refused(typed):
    with pytest.raises(VolumeError, match=r"attribute storeSupports: .*rename, append"):
        volume(attributes={"storeSupports": typed})


def test_an_inline_volume_may_declare_too():
    attributes = INLINE | {"store-supports": "Rename, append"}
    parsed = volume(attributes=attributes, policy=Policy(inline_volumes=True))
    assert parsed.store_supports == "append,rename"


def test_the_clusters_declaration_changes_no_key():
    option = f"endpoint-url={STORE}"
    assert volume(option, policy=RENAMES).key == volume(option).key


def test_appending_is_refused_only_where_it_could_destroy_data():
    options = ("incremental-upload", f"endpoint-url={STORE}")
    check_appends(volume(options[0]), Policy())
    check_appends(volume(*options, read_only=True), Policy())
    check_appends(volume(*options, attributes={"storeSupports": "append"}), Policy())
    check_appends(volume(*options), Policy(store_supports=frozenset({"append"})))
    with pytest.raises(VolumeError, match="storeSupports: append"):
        check_appends(volume(*options), RENAMES)
