"""Nothing that a user writes can add a flag, leave its folder or crash the parser.

The commands are read back by the mount-s3 stand-in, which shares no code with the agent.
"""

import posixpath
import re

from hypothesis import example, given, settings
from hypothesis import strategies as st

from agent.s3.model import CACHE_DIR, Policy, VolumeError
from agent.s3.volume import attributes, catalog
from hack.lab import mount_s3_standin as mount_s3
from tests.support.volumes import INLINE, command, volume

ALWAYS = {"foreground", "gid", "allow-root", "user-agent-prefix"}
PIECES = [*"-=,/ \n\0'\"$;:%é1a", "--", "..", "../", "/etc", "allow-delete", "-o", "s3://", "arn:"]
awkward = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=12)
NUMBERS = ["0", "1", "640", "600", "1Gi", "1e99"]
WORDS = ["", "a/", "http://h", "aws:kms", "AES256", "arn:a", "off", "directory", "minimal"]
CHOICES = ["pod", "driver", "emptyDir", "ephemeral", "Memory", "bucket"]
plausible = st.sampled_from(NUMBERS + WORDS + CHOICES)
names = st.sampled_from(
    sorted({*catalog.RULES, *catalog.ALIASES, *catalog.IGNORED, *catalog.REFUSED, *catalog.DROPPED})
)
entries = st.builds(
    lambda *parts: "".join(parts), names, st.sampled_from("= "), plausible | awkward
)
attribute_sets = st.dictionaries(st.sampled_from(attributes.KNOWN), plausible | awkward, max_size=2)


def attempt(*options, backend="mountpoint", **fields):
    try:
        return command(volume(*options, **fields), backend)
    except VolumeError as refusal:
        message = str(refusal)
    assert message.isprintable()
    assert len(message) < 400
    return None


@settings(max_examples=400)
@given(st.lists(entries | names, max_size=3), st.sampled_from(["", "0", "2000"]))
@example(["cache /etc", "log-directory /etc"], "")
def test_whatever_is_accepted_mount_s3_accepts_and_names_no_host_path(options, fs_group):
    if run := attempt(*options, fs_group=fs_group):
        flags, positional = mount_s3.parse(run.arguments, "1.24.0")
        assert positional == ["bucket", "/dev/fd/3"]
        assert flags.get("cache", CACHE_DIR) == CACHE_DIR
        assert not {"log-directory", "ca-bundle", "profile", "bind", "otlp-endpoint"} & set(flags)


@settings(max_examples=200)
@given(awkward)
@example("a/,allow-delete,cache=b")
@example(" --allow-delete ")
def test_a_prefix_stays_one_value(text):
    if run := attempt(f"prefix=x{text}/"):
        flags, _ = mount_s3.parse(run.arguments)
        assert set(flags) == ALWAYS | {"prefix"}
        assert flags["prefix"] == f"x{text}/"


@settings(max_examples=300)
@given(attribute_sets, awkward, awkward)
def test_attributes_handles_and_names_add_no_flag_or_variable(chosen, handle, name):
    if run := attempt(attributes=chosen, volume_id=handle, name=name):
        flags, _ = mount_s3.parse(run.arguments)
        assert set(flags) - {"cache", "max-cache-size", "prefix"} == ALWAYS
        assert set(run.environment) <= {"AWS_CA_BUNDLE", "HTTPS_PROXY", "NO_PROXY"}
        assert "\0" not in "".join([*run.arguments, *run.environment.values()])


@given(awkward | st.from_regex(r"[-._a]{3,8}", fullmatch=True))
@example("--allow-delete")
def test_a_bucket_is_never_a_flag(bucket):
    if run := attempt(attributes={"bucketName": bucket}):
        flags, positional = mount_s3.parse(run.arguments)
        assert set(flags) - {"prefix"} == ALWAYS
        assert positional[0] in bucket


@given(awkward, awkward)
@example("s3://b/x", "../x")
@example("h" * 200, "h" * 201)
def test_a_handle_reaches_only_the_key(one, other):
    first, second = volume(volume_id=one), volume(volume_id=other)
    assert re.fullmatch("[0-9a-f]{64}", first.key)
    assert (first.key == second.key) == (one == other)
    assert command(first) == command(second)


@settings(max_examples=200)
@given(awkward)
@example("../other")
def test_rclone_stays_inside_the_bucket_and_the_prefix(text):
    if run := attempt("ro", f"prefix={text}/", backend="rclone"):
        *_, dashes, remote, _ = run.arguments
        assert dashes == "--"
        assert remote.startswith(":s3:bucket/")
        assert posixpath.normpath(remote) + "/" == remote


@settings(max_examples=300)
@given(st.lists(entries, max_size=2), attribute_sets)
@example(["endpoint-url=http://h"], {})
@example([], {"authenticationSource": "driver"})
def test_an_inline_volume_gets_no_driver_identity_and_no_other_endpoint(options, chosen):
    context = {"mountOptions": "\n".join(options)} | chosen | INLINE
    try:
        parsed = volume(attributes=context, policy=Policy(inline_volumes=True))
    except VolumeError:
        return
    assert parsed.authentication != "driver"
    assert not parsed.has("endpoint-url")
    assert "HTTPS_PROXY" not in dict(parsed.environment)
