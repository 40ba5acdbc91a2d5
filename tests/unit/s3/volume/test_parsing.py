"""What a PV's attributes and mount options mean, and what is refused."""

import pytest

from agent.base.units import GIB, MIB
from agent.s3.model import AccessMode, Policy, Resources, VolumeError
from tests.support.volumes import INLINE, KEYS, TOKENS, command, tokens, volume

LIMITS, REQUESTS = "mountpointContainerResourcesLimits", "mountpointContainerResourcesRequests"
MEMORY_CACHE = {
    "cache": "emptyDir",
    "cacheEmptyDirMedium": "Memory",
    "cacheEmptyDirSizeLimit": "8Gi",
}
INLINE_ON = Policy(frozenset({"bind"}), True, frozenset({"https://s3.example.com"}))


def given(parsed):
    """The options besides those that every volume gets."""
    return {
        n: v for n, v in parsed.options if (n, v) not in (("allow-root", None), ("gid", "1000"))
    }


@pytest.mark.parametrize(
    ("entries", "want"),
    [
        (["prefix a=b/"], {"prefix": "a=b/"}),
        (["prefix=a b/"], {"prefix": "a b/"}),
        (["prefix=a,allow-delete,b/"], {"prefix": "a,allow-delete,b/"}),
        (["region=x,prefix=données/"], {"region": "x", "prefix": "données/"}),
        (["--region=x"], {"region": "x"}),
        ([" region  x "], {"region": "x"}),
        (["region = x"], {"region": "x"}),
        (["-region\tx"], {"region": "x"}),
        (["uid=1000,gid=2000"], {"uid": "1000", "gid": "2000"}),
        (["allow_other, Allow-Delete,"], {"allow-other": None, "allow-delete": None}),
        (["region x", "--region=x"], {"region": "x"}),
        (["allow-delete=true", "allow-overwrite=False"], {"allow-delete": None}),
        (["file-mode=0640", "dir-mode 0o750"], {"file-mode": "640", "dir-mode": "750"}),
        (["part-size 8Mi", "metadata-ttl 5m"], {"part-size": "8388608", "metadata-ttl": "300"}),
        (["part-size 5Mi", "aws-max-attempts 64"], {"part-size": "5242880"}),
        (["write-part-size 5Gi"], {"write-part-size": "5368709120"}),
        (["cache-xz s3://a--x-s3"], {"cache-xz": "a--x-s3"}),
        (["cache-xz s3://a--x-s3/"], {"cache-xz": "a--x-s3"}),
        (["sse aes256", "-d"], {"sse": "AES256", "debug": None}),
        (["", "-f", "--foreground", "help", "-v", "rw,noatime", "user-agent-prefix a b"], {}),
        (["user-agent-prefix=x,prefix=a/"], {"prefix": "a/"}),
    ],
)
def test_options_mean_what_was_meant(entries, want):
    assert given(volume(*entries)) == want


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["alow-delete"], "did you mean allow-delete"),
        (["endpoint=http://x"], "did you mean endpoint-url"),
        (["zzz"], "--s3-allow-option"),
        (["-dl/x"], "long names"),
        (["=x"], "long names"),
        (["-o allow_other"], "without -o"),
        (["ca-bundle /etc/x"], "ca.crt"),
        (["profile admin"], "nodePublishSecretRef"),
        (["otlp-endpoint http://x"], "--s3-allow-option otlp-endpoint"),
        (["region a", "region b"], "region is given twice, as 'a' and 'b'"),
        (["region"], "region needs a value"),
        (["region example.com/"], "is not a region"),
        (["--uid 1 --gid 2"], "an entry of its own"),
        (["allow-delete allow-other"], "an entry of its own"),
        (["prefix a"], "write 'a/'"),
        (['prefix="a/"'], "leave out the quotes"),
        (["prefix=a/,region=x"], "rest of its line"),
        (["prefix a\nb/"], "control character"),
        ([f"prefix {'é' * 512}/"], "1024 bytes"),
        (["uid 0"], "does not take 0"),
        (["dir-mode 2770"], "up to 777"),
        (["part-size 8Mi", "read-part-size 8Mi"], "conflict"),
        (["part-size 5242879"], "not from 5Mi to 5Gi; a bare number counts bytes"),
        (["read-part-size 8"], "not from 5Mi to 5Gi"),
        (["write-part-size 5368709121"], "not from 5Mi to 5Gi"),
        (["part-size 385Mi", "memory-target 512"], "more than the 384Mi that memory-target"),
        (["aws-max-attempts 65"], "from 1 to 64"),
        (["metadata-ttl 3153600001"], "write indefinite"),
        (["endpoint-url http://host:65536"], "from 1 to 65535"),
        (["endpoint-url http://host", "dual-stack"], "conflict"),
        (["cache-xz s3://a--x-s3/cache/"], "name the bucket alone"),
        (["sse aws:kms", "sse-kms-key-id arn:aws:kms:x:1:alias/key"], "an alias does not work"),
        (["sse-kms-key-id arn:aws:kms:x:1:key/a"], "needs sse"),
        (["sse AES256", "sse-kms-key-id arn:aws:kms:x:1:key/a"], "needs sse=aws:kms"),
        (["max-cache-size 10"], "needs the attribute cache"),
        (["debug"] * 101, "limit is 100 entries"),
    ],
)
def test_a_bad_option_is_named_with_its_fix(entries, message):
    with pytest.raises(VolumeError, match=message):
        volume(*entries)


@pytest.mark.parametrize("entry", ["endpoint-url https://me:hunter2@host", "secret-key=hunter2"])
def test_a_password_typed_as_an_option_is_not_repeated(entry):
    with pytest.raises(VolumeError) as refusal:
        volume(entry)
    assert "hunter2" not in str(refusal.value)


def test_the_operator_can_allow_more_options_but_no_host_paths():
    policy = Policy(frozenset({"bind", "new-flag", "new-value", "profile", "log-directory"}))
    entries = ["bind eth0", "bind eth1", "new-flag", "new-value a b", "log-directory /etc"]
    parsed = volume(*entries, policy=policy)
    assert [o for o in parsed.options if o[0] not in ("allow-root", "gid")] == [
        ("bind", "eth0"),
        ("bind", "eth1"),
        ("new-flag", None),
        ("new-value", "a b"),
    ]
    with pytest.raises(VolumeError, match="names a file on the node"):
        volume("profile x", policy=policy)


@pytest.mark.parametrize("mode", AccessMode)
def test_every_access_mode_is_served(mode):
    assert volume(access_mode=mode).read_only == mode.name.endswith("READER_ONLY")


def test_read_only_is_a_property_and_never_an_option():
    for parsed in (volume("ro"), volume("--read-only"), volume(read_only=True)):
        assert parsed.read_only
        assert given(parsed) == {}


@pytest.mark.parametrize(
    ("fs_group", "entries", "want"),
    [
        ("", [], "allow-root gid=1000"),
        ("", ["allow-other", "allow-root"], "allow-other gid=1000"),
        ("2000", [], "allow-other dir-mode=770 file-mode=660 gid=2000"),
        ("2000", ["allow-root"], "allow-other dir-mode=770 file-mode=660 gid=2000"),
        ("2000", ["gid=7", "file-mode=640"], "allow-other dir-mode=770 file-mode=640 gid=7"),
        ("0", [], "allow-other dir-mode=777 file-mode=666 gid=1000"),
        ("0", ["file-mode=640"], "allow-other dir-mode=777 file-mode=644 gid=1000"),
    ],
)
def test_ownership(fs_group, entries, want):
    options = volume(*entries, fs_group=fs_group).options
    assert " ".join(name + (f"={value}" if value else "") for name, value in options) == want


@pytest.mark.parametrize(
    ("attributes", "entries", "want", "warning"),
    [
        ({}, [], Resources(), ""),
        (
            {LIMITS + "Memory": "1Gi", REQUESTS + "Memory": "128M", LIMITS + "Cpu": "1.5"},
            [],
            Resources(memory_limit=GIB, memory_request=128_000_000, cpu_limit_millis=1500),
            "",
        ),
        (
            {REQUESTS + "Cpu": "250m", LIMITS + "Cpu": "0"},
            [],
            Resources(cpu_request_millis=250),
            "",
        ),
        (
            {"cache": "emptyDir", "cacheEmptyDirSizeLimit": "1Gi", "cacheEmptyDirMedium": "Memory"},
            [],
            Resources(cache="memory", cache_bytes=GIB),
            "",
        ),
        ({}, ["cache /etc"], Resources(cache="disk", cache_bytes=2 * GIB), "capped at 2Gi"),
        ({}, ["cache /a", "max-cache-size 95"], Resources(cache="disk", cache_bytes=100 * MIB), ""),
        (
            {"cache": "ephemeral", "cacheEphemeralStorageResourceRequest": "5Gi"},
            [],
            Resources(cache="disk", cache_bytes=5 * GIB),
            "node's disk instead",
        ),
        (
            {"cache": "enabled", "cacheEmptyDirSizeLimit": "1Gi"},
            [],
            Resources(cache="disk", cache_bytes=GIB),
            "",
        ),
        ({"cache": "disabled"}, [], Resources(), ""),
        ({"cache": "disabled"}, ["max-cache-size 9"], Resources(), "ignored with cache: disabled"),
        ({"cacheEmptyDirSizeLimit": "1Gi"}, [], Resources(), "ignored without cache: emptyDir"),
        ({"mountpointPodServiceAccountName": "x"}, [], Resources(), "not a pod"),
        ({"stsRegoin": "x"}, [], Resources(), "did you mean stsRegion"),
        ({"mountOptions": "debug"}, [], Resources(), "use spec.mountOptions"),
        ({"region": "x"}, [], Resources(), "put region in mountOptions"),
        ({}, ["prefix=a,b/"], Resources(), ""),
        ({}, ["auto-unmount"], Resources(), "auto-unmount is ignored"),
        ({"storage.kubernetes.io/csiProvisionerIdentity": "x"}, [], Resources(), ""),
    ],
)
def test_resources_and_warnings(attributes, entries, want, warning):
    parsed = volume(*entries, attributes=attributes)
    assert parsed.resources == want
    assert [warning in text for text in parsed.warnings] == ([True] if warning else [])


def test_an_ephemeral_cache_keeps_to_its_request_whatever_max_cache_size_says():
    attributes = {"cache": "ephemeral", "cacheEphemeralStorageResourceRequest": "1Gi"}
    parsed = volume("max-cache-size 2048", attributes=attributes)
    assert "--max-cache-size=972" in command(parsed).arguments
    assert "the cache keeps to the attribute" in parsed.warnings[-1]


def test_a_cache_size_that_was_meant_in_bytes_is_pointed_out():
    (warning,) = volume("cache /a", f"max-cache-size {10 * GIB}").warnings
    assert warning.endswith("asks for 10240Ti; if bytes were meant, write 10Gi")


def test_no_harm_is_claimed_where_the_volume_has_the_setting_some_other_way():
    attributes = {"bucketName": "s3://bucket/a/", "directory": "a", "readOnly": "true"}
    warnings = volume(attributes=attributes, read_only=True).warnings
    assert [text.endswith("already; remove it") for text in warnings] == [True, True]


@pytest.mark.parametrize(
    ("attributes", "entries", "message"),
    [
        ({"bucketName": " "}, [], "bucketName is missing"),
        ({"bucketName": "a/b"}, [], "is not a bucket's name"),
        ({"bucketName": "bucket/data"}, [], "write 's3://bucket/data/'"),
        ({"authSource": "pod"}, [], "did you mean authenticationSource"),
        ({"authenticationSource": "secret"}, [], "names no Secret, or an empty one"),
        ({"bucketName": "s3://bucket/a/"}, ["prefix b/"], "both in bucketName"),
        ({"bucketname": "other"}, [], "two spellings"),
        ({"authenticationSource": "node"}, [], "not one of driver, pod, secret"),
        ({"authenticatonSource": "pod"}, [], "did you mean authenticationSource"),
        ({"stsRegion": "example.com/"}, [], "is not a region"),
        ({"mountpointEnv.LD_PRELOAD": "x"}, [], "only HTTPS_PROXY and NO_PROXY"),
        ({"cache": "hostPath"}, [], "not one of emptyDir, ephemeral"),
        ({"cache": "emptyDir"}, ["cache /x"], "both a mount option and an attribute"),
        (
            {"cache": "emptyDir", "cacheEmptyDirSizeLimit": "9Mi"},
            ["max-cache-size 10"],
            "more than",
        ),
        ({LIMITS + "Memory": "512m"}, [], "write Mi"),
        ({LIMITS + "Memory": "512"}, [], "less than 32Mi"),
        ({LIMITS + "Cpu": "1", REQUESTS + "Cpu": "2"}, [], "RequestsCpu is more than"),
        ({f"a{n}": "" for n in range(65)}, [], "limit is 64 attributes"),
    ],
)
def test_a_bad_attribute_is_named_with_its_fix(attributes, entries, message):
    with pytest.raises(VolumeError, match=message):
        volume(*entries, attributes=attributes)


@pytest.mark.parametrize(
    ("attributes", "entries", "want"),
    [
        ({}, [], 2 * GIB),
        ({REQUESTS + "Memory": "1Gi"}, [], 2 * GIB),
        ({REQUESTS + "Memory": "4Gi"}, [], 4 * GIB),
        ({}, ["memory-target 9Gi"], 10 * GIB),
        (MEMORY_CACHE, [], 10 * GIB),
        (MEMORY_CACHE | {LIMITS + "Memory": "1Gi"}, [], GIB),
    ],
)
def test_the_default_memory_limit_grows_to_fit_what_is_asked(attributes, entries, want):
    assert volume(*entries, attributes=attributes).memory_limit(2 * GIB) == want


def test_a_bucket_may_be_an_address_or_an_arn():
    parsed = volume(context={"bucket_name": "s3://bucket/a b/"})
    assert (parsed.bucket, parsed.value("prefix")) == ("bucket", "a b/")
    arn = "arn:aws:s3:us-east-1:111122223333:accesspoint/reports"
    assert volume(attributes={"bucketName": arn}).bucket == arn


def test_the_key_is_the_same_in_every_release():
    assert (
        volume("region x", "allow-delete", fs_group="7").key
        == "57ff6e537ec11aa120f73e4c94902485f505bc55639e458d1b66d133c07a7354"
    )


def test_the_key_ignores_spelling_pods_and_tokens():
    pod = {"csi.storage.k8s.io/pod.name": "a", TOKENS: tokens("a")}
    other = volume("--allow-delete", "region=x", attributes=pod, secrets={TOKENS: tokens("b")})
    assert other.key == volume("region x", "allow-delete").key


def test_whatever_changes_the_mount_changes_the_key():
    different = [
        volume(),
        volume("allow-delete"),
        volume(name="other"),
        volume(volume_id="other"),
        volume(read_only=True),
        volume(fs_group="1"),
        volume(fs_group="2"),
        volume(secrets=KEYS),
        volume(attributes={"bucketName": "other"}),
        volume(attributes={"authenticationSource": "pod"}),
        volume(attributes={LIMITS + "Cpu": "1"}),
    ]
    assert len({parsed.key for parsed in different}) == len(different)


@pytest.mark.parametrize(
    ("attributes", "secrets", "want"),
    [
        ({}, {}, "driver"),
        ({}, {TOKENS: "{}"}, "driver"),
        ({}, KEYS, "secret"),
        ({}, {"misspelt": "x"}, "secret"),
        ({}, {"ca.crt": "x"}, "secret"),
        ({"authenticationSource": "secret"}, KEYS, "secret"),
        ({"authenticationSource": "driver"}, {"ca.crt": "x"}, "driver"),
        ({"AuthenticationSource": "Pod"}, {}, "pod"),
        (INLINE, {}, "pod"),
        (INLINE, KEYS, "secret"),
        (INLINE | {"mountOptions": "no-sign-request"}, {}, "anonymous"),
    ],
)
def test_whose_identity(attributes, secrets, want):
    assert volume(attributes=attributes, secrets=secrets, policy=INLINE_ON).authentication == want


@pytest.mark.parametrize("source", ["driver", "pod"])
def test_two_identities_are_refused(source):
    with pytest.raises(VolumeError, match="remove one of the two"):
        volume(attributes={"authenticationSource": source}, secrets=KEYS)


def test_inline_volumes_are_off_by_default():
    with pytest.raises(VolumeError, match="--s3-inline-volumes"):
        volume(attributes=INLINE)


def test_an_inline_volume_cannot_pose_as_a_pv():
    forged = {"csi.storage.k8s.io/ephemeral": "false", "authenticationSource": "driver"}
    with pytest.raises(VolumeError, match="never get the driver's identity"):
        volume(attributes=forged, volume_id="csi-" + "a" * 64, policy=INLINE_ON)


@pytest.mark.parametrize(
    "attributes",
    [
        {"mountOptions": "endpoint-url http://s3.example.com"},
        {"mountOptions": "endpoint-url https://s3.example.com.example.org"},
        {"mountOptions": "endpoint-url https://s3.example.com:8443"},
        {"mountOptions": "endpoint-url https://s3.example.com/other"},
        {"mountOptions": "bind eth0"},
        {"mountOptions": "cache /x"},
        {"mountpointEnv.HTTPS_PROXY": "http://proxy.example.com"},
        {LIMITS + "Memory": "1Ti"},
        {"cache": "emptyDir"},
    ],
)
def test_what_an_inline_volume_may_not_ask_for(attributes):
    with pytest.raises(VolumeError, match="use a PV"):
        volume(attributes=INLINE | attributes, policy=INLINE_ON)


def test_an_inline_volume_takes_options_by_line_or_comma():
    options = "endpoint-url HTTPS://S3.example.com:443/\r\nprefix a/\n\nro,region=x\n"
    parsed = volume(attributes=INLINE | {"mountOptions": options}, policy=INLINE_ON)
    assert parsed.read_only
    assert set(given(parsed)) == {"endpoint-url", "prefix", "region"}
