"""PVs store handles, so the pinned ones here must be read the same way by every later release."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.controller.handle import VolumeHandle, parse_handle
from agent.s3.model import VolumeError

NAME = "pvc-0b1e6f0e-7c1d-4f6b-9a53-2d8c5e7a4b19"
ON_PREMISES = (
    ("endpoint-url", "https://s3.example.com"),
    ("region", "us-east-1"),
    ("force-path-style", None),
    ("authenticationSource", "secret"),
)
THE_REST = (
    ("dual-stack", None),
    ("requester-pays", None),
    ("expected-bucket-owner", "111122223333"),
    ("no-sign-request", None),
    ("roleArn", "arn:aws:iam::111122223333:role/a"),
    ("externalId", "a=b"),
    ("stsRegion", "eu-west-1"),
    ("mountpointEnv.HTTPS_PROXY", "http://proxy:3128"),
    ("mountpointEnv.NO_PROXY", "a,b"),
)
PINNED = {
    f"v1#{NAME}": VolumeHandle(NAME),
    f"v1#{NAME}#example-bucket#team/*/": VolumeHandle(NAME, "example-bucket", f"team/{NAME}/"),
    f"v1#{NAME}#example-bucket#analytics/*/#e=https://s3.example.com#r=us-east-1#p#A=secret": (
        VolumeHandle(NAME, "example-bucket", f"analytics/{NAME}/", ON_PREMISES)
    ),
    "v1#pv#abc#%23%2A%25%20%C3%A9/*-*/#d#q#o=111122223333#n#R=arn:aws:iam::111122223333:role/a"
    "#X=a%3Db#T=eu-west-1#P=http://proxy:3128#N=a,b": VolumeHandle(
        "pv", "abc", "#*% é/pv-pv/", THE_REST
    ),
}


@pytest.mark.parametrize(("text", "handle"), PINNED.items())
def test_the_stored_format(text, handle):
    assert (str(handle), parse_handle(text)) == (text, handle)


def test_the_stored_mark():
    mark = VolumeHandle("pv", "abc", "pv/").mark
    assert mark == "ccee55d505a77d10f249b716fa014b8042d730b8c6671c331f0011ab39cdc1df"


def test_ordinary_handles_are_within_the_limit_of_csi():
    assert all(len(str(handle)) <= 128 for handle in PINNED.values() if handle.name == NAME)


@pytest.mark.parametrize(
    "text",
    [
        "s3-basic",
        "bucket/folder",
        "v1",
        "v1#",
        "v1#pv#bucket",
        "v1#pv#bucket#",
        "v1#pv#bucket#/",
        "v1#pv#bucket#team/",
        "v1#pv#bucket#team/*",
        "v1#pv#bucket#*/../",
        "v1#pv#bucket#*/%2E%2E/",
        "v1#..#bucket#team/*/",
        "v1#pv#a/b#*/",
        "v1#pv#bucket#*/#z",
        "x1#pv#bucket#*/",
    ],
)
def test_other_text_is_no_handle(text):
    assert parse_handle(text) is None


def test_a_later_releases_handle_is_not_taken_for_a_stranger():
    with pytest.raises(VolumeError, match="upgrade the controller"):
        parse_handle("v2#pv#bucket#*/")


folders = st.text("apv#*%^ é2-", min_size=1, max_size=6).filter(str.strip)


@given(st.sampled_from(["pv", "p", "2", "pvp"]), folders, folders, st.text(max_size=5))
def test_a_handle_reads_back_whatever_its_text(name, before, after, value):
    handle = VolumeHandle(name, "bucket", f"{before}/{name}{after}/", (("externalId", value),))
    assert parse_handle(str(handle)) == handle
    assert "^" not in str(handle)  # kubelet puts one between the driver and the handle.


@given(st.sampled_from(list(PINNED)[1:]), st.data())
def test_an_edited_handle_has_another_mark_and_names_only_a_folder_with_its_name(text, data):
    start = data.draw(st.integers(2, len(text)))
    end = data.draw(st.integers(start, min(start + 12, len(text))))
    edited = text[:start] + data.draw(st.text("#*/.a%", max_size=3)) + text[end:]
    handle = parse_handle(edited)
    if handle and handle.prefix and edited != text:
        assert handle.mark != PINNED[text].mark
        assert handle.name in handle.prefix
        assert handle.prefix.endswith("/")
        assert not {"", ".", ".."} & set(handle.prefix[:-1].split("/"))
