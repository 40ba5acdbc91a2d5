"""The cluster's defaults, and the endpoint and region in a volume's Secret."""

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.options import with_settings
from agent.s3.model import VolumeError
from agent.settings.option import SettingError
from agent.settings.s3 import VolumeSettings
from tests.support.volumes import INLINE, KEYS, command, volume

STORE, OTHER, PROXY = "https://store.test", "https://other.test:9000", "http://proxy.test:3128"
KEY = "sse-kms-key-id=arn:aws:kms:x:1:key/a"
MIB_8, MIB_16 = 8 << 20, 16 << 20

pytestmark = pytest.mark.usefixtures("no_defaults_from_this_machine")


def policy(*arguments):
    """What the command line makes of these flags, or default mount options."""
    found = []
    parse = with_settings(volumes=VolumeSettings)(lambda volumes: found.append(volumes.policy))
    flags = [a if a.startswith("--") else f"--default-mount-option={a}" for a in arguments]
    click.command("test")(parse).main(["--s3-inline-volumes", *flags], standalone_mode=False)
    return found[0]


def flags(parsed):
    usual = ("--foreground", "--allow-root", "--gid=1000", "--user-agent")
    return " ".join(a[2:] for a in command(parsed).arguments[:-3] if not a.startswith(usual))


@pytest.mark.parametrize(
    ("defaults", "own", "want"),
    [
        (["region a", "force-path-style"], [], "force-path-style region=a"),
        (["region a"], ["region b"], "region=b"),
        (["force-path-style,allow-delete"], ["force-path-style=false"], "allow-delete"),
        (["debug"], ["no-log"], "no-log"),
        (["read-part-size 16Mi"], ["part-size 8Mi"], f"part-size={MIB_8}"),
        (
            ["part-size 16Mi"],
            ["read-part-size 8Mi"],
            f"read-part-size={MIB_8} write-part-size={MIB_16}",
        ),
        (["allow-other"], ["allow-root"], ""),
        (["sse aws:kms", KEY], ["sse AES256"], "sse=AES256"),
        (["sse aws:kms"], [KEY], f"sse=aws:kms {KEY}"),
        (["dual-stack"], [f"endpoint-url {STORE}"], f"endpoint-url={STORE}"),
        (
            [f"endpoint-url {STORE}", "force-path-style"],
            ["transfer-acceleration"],
            "transfer-acceleration",
        ),
        (["max-cache-size 95"], [], ""),
        (["max-cache-size 95"], ["cache /a"], "cache=/cache max-cache-size=95"),
    ],
)
def test_a_volumes_own_options_win(defaults, own, want):
    assert flags(volume(*own, policy=policy(*defaults))) == want


@pytest.mark.parametrize(
    ("default", "fields"),
    [
        ("gid=7,file-mode=600", {"fs_group": "2000"}),
        ("cache=/a,max-cache-size=9", {"attributes": {"cache": "disabled"}}),
        ("cache=/a", {"attributes": INLINE}),
        (
            "max-cache-size=9000",
            {"attributes": {"cache": "emptyDir", "cacheEmptyDirSizeLimit": "1Gi"}},
        ),
        ("memory-target=4Gi", {"attributes": {"mountpointContainerResourcesLimitsMemory": "1Gi"}}),
        ("force-path-style", {"attributes": {"bucketName": "arn:aws:s3:x:1:accesspoint/a"}}),
    ],
)
def test_so_do_its_attributes_and_the_pods_fs_group(default, fields):
    assert volume(policy=policy(default), **fields) == volume(policy=policy(), **fields)


def test_a_default_read_only_is_switched_off_by_the_pv_but_never_against_kubelet():
    read_only = policy("ro")
    assert [volume(e, policy=read_only).read_only for e in ("", "rw", "ro=false")] == [1, 0, 0]
    assert volume("rw", policy=read_only, read_only=True).read_only


def test_a_default_that_cannot_be_joined_with_a_volumes_option_is_refused():
    with pytest.raises(VolumeError, match="needs sse=aws:kms"):
        volume(KEY, policy=policy("sse AES256"))


def test_an_inline_volume_gets_the_default_endpoint_and_may_name_no_other():
    cluster = policy(f"endpoint-url={STORE}", "max-threads=4")
    for options in ("", f"endpoint-url {STORE}"):
        parsed = volume(attributes=INLINE | {"mountOptions": options}, policy=cluster)
        assert flags(parsed) == f"endpoint-url={STORE} max-threads=4"
    with pytest.raises(VolumeError, match="--s3-inline-endpoint"):
        volume(attributes=INLINE | {"mountOptions": f"endpoint-url {OTHER}"}, policy=cluster)


def test_the_agents_environment_gives_defaults_and_flags_win(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", STORE)
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test")
    monkeypatch.setenv("no_proxy", ".svc, 10.0.0.0/8")
    monkeypatch.setenv("CSI_NODE_AGENT_DEFAULT_MOUNT_OPTION", "region a,force-path-style uid=7")
    parsed = volume(policy=policy())
    assert flags(parsed) == f"endpoint-url={STORE} force-path-style region=a uid=7"
    want = {"HTTPS_PROXY": "http://proxy.test:80", "NO_PROXY": ".svc,10.0.0.0/8"}
    assert dict(parsed.environment) == want
    parsed = volume(policy=policy(f"endpoint-url={OTHER}", "--default-no-proxy=*"))
    assert (flags(parsed), parsed.environment) == (f"endpoint-url={OTHER}", ())


@pytest.mark.parametrize(
    ("own", "want"),
    [
        ({"HTTPS_PROXY": "http://own.test:1"}, {"HTTPS_PROXY": "http://own.test:1"}),
        ({"NO_PROXY": "own.test"}, {"HTTPS_PROXY": PROXY, "NO_PROXY": "own.test"}),
        ({"NO_PROXY": "*"}, {"NO_PROXY": "*"}),
        ({"HTTPS_PROXY": ""}, {}),
    ],
)
def test_a_volumes_own_proxy_settings_win(own, want):
    cluster = policy(f"--default-https-proxy={PROXY}", "--default-no-proxy=.test")
    attributes = {f"mountpointEnv.{name}": value for name, value in own.items()}
    assert dict(volume(attributes=attributes, policy=cluster).environment) == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["regoin=x"], "--default-mount-option: .* did you mean region"),
        (["region", "force-path-style"], "region needs a value"),
        (["prefix=a/"], "cannot be a default"),
        (["no-sign-request"], "cannot be a default"),
        (["auto-unmount"], "is ignored"),
        (["profile=a"], "is refused"),
        (["--default-endpoint=https://me:hunter2@a.test"], "AWS_ENDPOINT_URL.*no user name"),
        ([f"--default-endpoint={STORE}", "dual-stack"], "AWS_ENDPOINT_URL.*conflict"),
        (["--default-https-proxy=socks5://me:hunter2@a.test"], "HTTPS_PROXY.*write an HTTP proxy"),
        (["--default-https-proxy=me:hunter2"], "write an HTTP proxy"),
    ],
)
def test_a_bad_default_is_a_bad_setting(arguments, message):
    with pytest.raises(SettingError, match=message) as refusal:
        policy(*arguments)
    assert "hunter2" not in str(refusal.value)


def test_the_key_stays_while_no_default_moves_the_volume_or_changes_its_rights():
    own = (f"endpoint-url {STORE}", "region a", "force-path-style=false")
    proxy = f"--default-https-proxy={PROXY}"
    for arguments in [
        (f"endpoint-url={OTHER}", "region=b", "force-path-style"),
        ("max-threads=4", "part-size=16Mi", "metadata-ttl=5"),
        (proxy, "--default-no-proxy=store.test"),
    ]:
        assert volume(*own, policy=policy(*arguments)).key == volume(*own).key
    one, other = (policy(f"--default-https-proxy=http://me:{p}@proxy.test") for p in "ab")
    assert volume(policy=one).key == volume(policy=other).key


def test_the_key_changes_with_the_way_that_requests_take():
    allowed = policy(f"--s3-secret-endpoint={STORE}", f"--s3-secret-endpoint={OTHER}")
    proxy = f"--default-https-proxy={PROXY}"
    clusters = [(), ("region=a",), ("region=b",), ("force-path-style",), ("allow-delete",)]
    clusters += [(f"--default-endpoint={url}",) for url in (STORE, OTHER)]
    clusters += [(proxy,), (proxy + "0",), (proxy, "--default-no-proxy=amazonaws.com")]
    keys = [volume(policy=policy(*arguments)).key for arguments in clusters]
    secrets = [{}, {"endpoint": STORE}, {"endpoint": OTHER}, {"region": "a"}]
    keys += [volume(secrets=KEYS | secret, policy=allowed).key for secret in secrets]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("secret", "own", "want", "warning"),
    [
        ({"endpoint": OTHER + "/", "region": "b\n"}, [], f"endpoint-url={OTHER} region=b", ""),
        ({"AWS_ENDPOINT_URL": "OTHER.test:9000"}, [], f"endpoint-url={OTHER} region=a", ""),
        ({"endpoint": STORE, "region": ""}, [], f"endpoint-url={STORE} region=a", ""),
        ({"AWS_REGION": "c"}, ["region c"], f"endpoint-url={STORE} region=c", ""),
        ({"region": "b"}, ["region c"], f"endpoint-url={STORE} region=c", "mount option region"),
        (
            {"endpoint": "https://elsewhere.test"},
            [f"endpoint-url {OTHER}"],
            f"endpoint-url={OTHER} region=a",
            "'endpoint' in the volume's Secret is ignored",
        ),
    ],
)
def test_a_secret_comes_after_the_volume_and_before_the_defaults(secret, own, want, warning):
    cluster = policy(f"--default-endpoint={STORE}", "region=a", f"--s3-secret-endpoint={OTHER}")
    parsed = volume(*own, secrets=KEYS | secret, policy=cluster)
    assert flags(parsed) == want
    assert [warning in text for text in parsed.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("secret", "message"),
    [
        ({"endpoint": "https://hunter2.test"}, "--s3-secret-endpoint"),
        ({"endpoint": "http://other.test:9000"}, "--s3-secret-endpoint"),
        ({"s3_endpoint": f"{OTHER}/hunter2"}, "--s3-secret-endpoint"),
        ({"endpoint": f"{OTHER}@hunter2.test"}, "--s3-secret-endpoint"),
        ({"region": "hunter2.test/"}, "is not a region"),
    ],
)
def test_a_secret_cannot_choose_a_store_that_the_operator_has_not(secret, message):
    with pytest.raises(VolumeError, match=message) as refusal:
        volume(secrets=KEYS | secret, policy=policy(f"--s3-secret-endpoint={OTHER}"))
    assert "hunter2" not in str(refusal.value)


def test_a_secret_that_names_aws_still_mounts_unless_the_default_store_is_another():
    secrets = KEYS | {"endpoint": "https://s3.eu-west-1.amazonaws.com"}
    parsed = volume(secrets=secrets)
    assert (parsed.key, len(parsed.warnings)) == (volume(secrets=KEYS).key, 1)
    with pytest.raises(VolumeError, match="--s3-secret-endpoint"):
        volume(secrets=secrets, policy=policy(f"--default-endpoint={STORE}"))


def test_whatever_a_secret_says_the_endpoint_is_the_operators_own_text():
    cluster = policy(f"--s3-secret-endpoint={OTHER}")
    pieces = ["https://", "other.test", ":9000", "a.amazonaws.com", *"@/#?[]\\ \n.a"]

    @given(st.lists(st.sampled_from(pieces), max_size=6).map("".join))
    def check(endpoint):
        try:
            parsed = volume(secrets=KEYS | {"endpoint": endpoint}, policy=cluster)
        except VolumeError:
            return
        assert parsed.value("endpoint-url") in ("", OTHER)
        assert parsed.has("endpoint-url") or parsed.warnings or not endpoint.strip()

    check()
