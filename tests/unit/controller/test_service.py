"""The rules of CSI, and deletion under faults that a real store cannot be made to show."""

import itertools
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.controller.folder import ClaimStoreError, Folder
from agent.controller.provisioning import Provisioner
from agent.controller.service import ControllerService
from agent.controller.store import role_source
from agent.csi.gen import csi_pb2 as pb
from agent.csi.plugin import Code, CsiError
from agent.kube.client import ApiError
from agent.s3.model import Policy
from agent.s3.volume import parse_volume
from agent.s3.volume.storageclass import Claim, parse_class
from tests.support.controller import capability, create_request
from tests.support.volumes import volume as volume_of

KEEPING = {"bucketName": "bucket"}
DELETING = KEEPING | {"onDelete": "delete"}


class World:
    """One bucket in memory, the cluster's PVs, and a controller. `fault` runs in each request.

    A volume that is made gets a released PV.
    """

    def __init__(self):
        self.objects, self.volumes, self.locked = {}, [], set()
        self.numbers = itertools.count()
        self.fault = lambda: None
        self.restart()

    def restart(self, policy=None):
        @contextmanager
        def open_folder(volume, _secret):
            self.opened = volume
            yield Folder(self, volume.value("prefix"))

        provisioner = Provisioner(policy or Policy(), open_folder, lambda: self.volumes)
        self.methods = ControllerService("driver", provisioner, None).methods()

    def create(self, parameters=DELETING, name="pv", **fields):
        made = self.methods["CreateVolume"](create_request(parameters, name=name, **fields)).volume
        self.volumes.append(pv(name, made.volume_id, **made.volume_context))
        return made

    def remove(self, handle):
        self.methods["DeleteVolume"](pb.DeleteVolumeRequest(volume_id=handle))

    def validate(self, handle, *capabilities):
        return self.methods["ValidateVolumeCapabilities"](
            pb.ValidateVolumeCapabilitiesRequest(volume_id=handle, volume_capabilities=capabilities)
        )

    def fill(self, count):
        self.objects |= {f"team/pv/{number:05}": {} for number in range(count)}

    def pages(self, prefix, size):
        after = ""
        while page := sorted(k for k in self.objects if k.startswith(prefix) and k > after)[:size]:
            self.fault()
            after = page[-1]
            yield page

    def metadata(self, key, *, if_allowed=False):
        return self.objects.get(key, {})

    def put_empty(self, key, metadata):
        self.objects[key] = metadata

    def delete(self, keys):
        assert len(keys) <= 1000
        self.fault()
        for key in set(keys) - self.locked:
            del self.objects[key]
        return dict.fromkeys(sorted(self.locked.intersection(keys)), "AccessDenied")


@pytest.fixture
def world():
    return World()


@contextmanager
def refused(code, words):
    with pytest.raises(CsiError, match=words) as caught:
        yield
    assert caught.value.code is code


def pv(name, handle="static", phase="Released", policy="Delete", options=(), **attributes):
    csi = {"volumeHandle": handle, "volumeAttributes": attributes}
    spec = {"csi": csi, "persistentVolumeReclaimPolicy": policy, "mountOptions": list(options)}
    return {"metadata": {"name": name}, "spec": spec, "status": {"phase": phase}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "../up"}, "name must be"),
        ({"volume_capabilities": []}, "volume_capabilities is missing"),
        ({"volume_capabilities": [{"block": {}, "access_mode": {"mode": 1}}]}, "block device"),
        ({"volume_capabilities": [capability(mode=0)]}, "access mode"),
        ({"capacity_range": {"required_bytes": 2, "limit_bytes": 1}}, "capacity_range"),
        ({"volume_content_source": {}}, "dataSource"),
        ({"mutable_parameters": {"a": "b"}}, "mutable"),
        ({"namespace": ""}, "--extra-create-metadata"),
        ({"options": ["alow-delete"]}, "mount option 'alow-delete'"),
        ({"parameters": KEEPING | {"cache": "disk"}}, "cache: 'disk'"),
        ({"parameters": DELETING | {"authenticationSource": "secret"}}, "provisioner-secret-name"),
        ({"parameters": DELETING | {"mountpointEnv.HTTPS_PROXY": "http://a:b@c"}}, "password"),
    ],
)
def test_a_request_that_cannot_work_is_invalid_and_makes_nothing(world, fields, words):
    with refused(Code.INVALID_ARGUMENT, words):
        world.create(**fields)
    assert not world.objects


def test_missing_fields_are_invalid(world):
    for method in ("CreateVolume", "DeleteVolume", "ValidateVolumeCapabilities"):
        with refused(Code.INVALID_ARGUMENT, "name must|volume_id is missing"):
            world.methods[method](getattr(pb, f"{method}Request")())
    with refused(Code.INVALID_ARGUMENT, "volume_capabilities"):
        world.validate(world.create().volume_id)


@pytest.mark.parametrize("parameters", [KEEPING, DELETING])
def test_a_repeat_gets_the_same_volume_and_another_class_does_not(world, parameters):
    first = world.create(parameters)
    world.fill(2)
    world.restart()
    assert world.create(parameters) == first
    with refused(Code.ALREADY_EXISTS, "other parameters"):
        world.create(parameters | {"bucketName": "other"})


@pytest.mark.parametrize(
    ("options", "parameters", "proxied"),
    [
        ([], {}, True),
        (
            ["endpoint-url=https://own.example.com", "force-path-style=false"],
            {},
            True,
        ),
        (["region eu-west-1", "requester-pays"], {"mountpointEnv.HTTPS_PROXY": ""}, False),
        (
            [],
            {"mountpointEnv.NO_PROXY": "a.example.com", "roleArn": "arn:a", "externalId": "id"},
            True,
        ),
    ],
)
def test_a_deletion_goes_where_the_nodes_go_when_the_defaults_have_changed(
    world, options, parameters, proxied
):
    handle = world.create(DELETING | parameters, options=options).volume_id
    policy = Policy(
        default_options=(("endpoint-url", "https://s3.example.com"), ("force-path-style", None)),
        default_proxy=(("HTTPS_PROXY", "http://proxy.example.com:3128"),),
    )
    world.restart(policy)
    world.remove(handle)
    request = parse_class(DELETING | parameters).request(Claim("team", "data", "pv"), options, {})
    on_node = parse_volume(request, policy)
    for field in ("bucket", "options", "environment", "role_arn", "external_id"):
        assert getattr(world.opened, field) == getattr(on_node, field)
    assert ("HTTPS_PROXY" in dict(on_node.environment)) == proxied


def test_a_marked_folder_is_given_to_no_other_volume(world):
    world.create()
    world.volumes = []
    world.restart()
    with refused(Code.ALREADY_EXISTS, "belongs to a volume"):
        world.create(KEEPING | {"prefixPattern": "team/${pvc.name}"}, name="other", claim="pv")
    with refused(Code.INVALID_ARGUMENT, "prefixPattern puts .* inside team/pv/"):
        world.create(DELETING | {"prefixPattern": "team/${pvc.name}/${pv.name}"}, "b", claim="pv")


def test_a_folder_with_objects_is_not_taken_for_deletion(world):
    world.fill(1)
    with refused(Code.ALREADY_EXISTS, "holds objects already"):
        world.create()
    assert list(world.objects) == ["team/pv/00000"]


def test_validation_knows_which_volumes_exist_and_what_they_can_do(world):
    handle = world.create().volume_id
    assert list(world.validate(handle, capability()).confirmed.volume_capabilities) == [
        capability()
    ]
    answer = world.validate(handle, pb.VolumeCapability(block={}))
    assert (answer.HasField("confirmed"), "block" in answer.message) == (False, True)
    world.remove(handle)
    for unknown in (handle, "static"):
        with refused(Code.NOT_FOUND, "volume"):
            world.validate(unknown, capability())


def test_a_second_call_for_a_busy_volume_is_aborted(world):
    handle, codes = world.create().volume_id, set()

    def call_again():
        with pytest.raises(CsiError) as caught:
            world.remove(handle)
        codes.add(caught.value.code)

    world.fault = call_again
    world.remove(handle)
    assert (codes, world.objects) == ({Code.ABORTED}, {})


@pytest.mark.parametrize("requests", range(9))
def test_a_deletion_that_is_cut_short_at_any_request_is_finished_by_the_next(world, requests):
    handle = world.create().volume_id
    world.fill(2500)
    left = iter(range(requests))

    def fail_in_the_end():
        if next(left, None) is None:
            raise ClaimStoreError("connection lost")

    world.fault = fail_in_the_end
    with refused(Code.UNAVAILABLE, "connection lost"):
        world.remove(handle)
    world.fault = lambda: None
    world.restart()
    world.remove(handle)
    assert not world.objects


def test_a_store_that_refuses_everything_is_reported_early(world):
    handle = world.create().volume_id
    world.fill(5000)
    world.locked = set(world.objects)
    with refused(Code.UNAVAILABLE, r"delete 1999 or more of its objects: 'team/pv/00000' \(Access"):
        world.remove(handle)


def test_a_writer_that_does_not_stop_keeps_the_mark_and_the_volume(world):
    handle = world.create().volume_id
    world.fault = lambda: world.objects.update({f"team/pv/{len(written)}": written.append(1)})
    written = [1] * 100
    with refused(Code.UNAVAILABLE, "keep appearing"):
        world.remove(handle)
    assert "team/pv/" in world.objects


def test_a_store_that_ignores_the_prefix_loses_nothing(world):
    handle = world.create().volume_id
    world.objects["other"] = {}
    world.pages = lambda prefix, size: iter([sorted(world.objects)])
    with refused(Code.UNAVAILABLE, "outside the folder"):
        world.remove(handle)
    assert len(world.objects) == 2


@pytest.mark.parametrize(
    ("volume", "words"),
    [
        (lambda handle: pv("pv", handle, phase="Bound"), "has not been released"),
        (lambda handle: pv("pv", handle, policy="Retain"), "policy Retain"),
        (lambda handle: pv("copy", handle, phase="Bound"), "PV copy uses it too"),
        (lambda _: pv("same", bucketName="s3://bucket/team/pv/"), "PV same"),
        (lambda _: pv("inner", bucketName="bucket", options=["--prefix team/pv/a/"]), "PV inner"),
        (lambda _: pv("bare", bucketName="s3://bucket/team/pv"), "PV bare"),
        (lambda _: pv("bare", bucketName="bucket", options=["prefix team/pv"]), "PV bare"),
        (lambda _: pv("list", bucketName="bucket", options=["ro,prefix=team/pv,uid=1"]), "PV list"),
        (lambda _: pv("quoted", bucketName="bucket", options=["prefix '/team/pv/'"]), "PV quoted"),
        (lambda _: pv("short", bucket="bucket", options=["prefix team/pv/"]), "PV short"),
        (lambda _: pv("foreign", bucket="bucket", prefix="team/pv"), "PV foreign"),
        (lambda _: pv("foreign", "bucket/team/pv"), "PV foreign"),
    ],
)
def test_a_folder_that_a_pv_still_needs_is_kept(world, volume, words):
    handle = world.create().volume_id
    world.fill(1)
    world.volumes = [volume(handle)]
    with refused(Code.FAILED_PRECONDITION, words):
        world.remove(handle)
    assert len(world.objects) == 2


def test_pvs_of_a_parent_a_sibling_or_another_bucket_do_not_hold_a_folder(world):
    handle = world.create().volume_id
    addresses = ["bucket", "s3://bucket/team/", "s3://bucket/team/pv2", "s3://bucket2/team/pv/"]
    world.volumes = [pv("pv", handle), *(pv("other", bucketName=name) for name in addresses)]
    world.volumes.append({"metadata": {"name": "nfs"}, "spec": {"nfs": {}}})
    world.remove(handle)
    assert not world.objects


def test_nothing_is_deleted_while_the_pvs_cannot_be_listed(world):
    def outage():
        raise ApiError(0, "cannot reach the API server")
        yield

    handle = world.create().volume_id
    world.volumes = outage()
    with refused(Code.UNAVAILABLE, "until the PVs can be listed"):
        world.remove(handle)
    world.volumes = outage()
    with refused(Code.UNAVAILABLE, "until the PVs can be listed"):
        world.create(name="other")
    assert list(world.objects) == ["team/pv/"]


@pytest.mark.parametrize("change", ["Retain", "no PV", "a new PV"])
def test_a_running_deletion_stops_when_the_pvs_no_longer_allow_it(world, monkeypatch, change):
    handle, clock = world.create().volume_id, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    world.fill(5000)
    after = {
        "Retain": [pv("pv", handle, policy="Retain")],
        "no PV": [],
        "a new PV": [*world.volumes, pv("rescue", bucketName="s3://bucket/team/pv/")],
    }

    def change_after_a_page():
        clock[0] += 5
        if len(world.objects) < 5000:
            world.volumes = after[change]

    world.fault = change_after_a_page
    with refused(Code.FAILED_PRECONDITION, "is not deleted") if after[change] else nullcontext():
        world.remove(handle)
    assert (len(world.objects), "team/pv/" in world.objects) == (4002, True)


@pytest.mark.parametrize(("files", "left"), [(0, 0), (1, 2)])
def test_without_its_pv_only_a_folder_that_was_never_used_goes(world, files, left):
    handle = world.create().volume_id
    world.fill(files)
    world.volumes = []
    world.remove(handle)
    assert len(world.objects) == left


@pytest.mark.parametrize("pattern", ["team/${pvc.name}", "team/${pvc.name}/inner"])
@pytest.mark.parametrize("source", ["pod", "driver"])
def test_a_kept_folder_is_not_put_in_a_deleting_one_when_no_mark_can_be_read(
    world, pattern, source
):
    def fail():
        raise ClaimStoreError("AccessDenied", denied=True)

    world.create()
    world.fault = fail
    parameters = KEEPING | {"prefixPattern": pattern, "authenticationSource": source}
    with refused(Code.INVALID_ARGUMENT, "prefixPattern puts .* deleted with PV pv;"):
        world.create(parameters, "kept", claim="pv")
    assert world.create(parameters, "sibling", claim="pv2").volume_id == "v1#sibling"


def test_a_deleting_folder_is_not_put_around_a_kept_one_that_is_still_empty(world):
    world.create(KEEPING | {"prefixPattern": "team/${pvc.name}/inner"}, "kept", claim="pv")
    with refused(Code.INVALID_ARGUMENT, "around the folder of PV kept"):
        world.create()
    assert not world.objects


def test_only_so_many_folders_are_deleted_at_once(world):
    handles = [world.create(name=f"pv{number}").volume_id for number in range(9)]
    kept, waiting = world.create(KEEPING, "kept").volume_id, list(handles)

    def start_the_next():
        if len(waiting) > 1:
            world.remove(waiting.pop(0))
        elif waiting:
            with refused(Code.ABORTED, "8 other folders"):
                world.remove(waiting.pop())
            world.remove(kept)

    world.fault = start_the_next
    start_the_next()
    assert list(world.objects) == ["team/pv8/"]
    world.remove(handles[-1])
    assert not world.objects


@pytest.mark.parametrize(
    ("environ", "source"),
    [
        ({"AWS_ROLE_ARN": "arn:a"}, "assume-role-with-web-identity"),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "set", "AWS_ROLE_ARN": " "}, "container-role"),
        ({}, "iam-role"),
        ({"AWS_EC2_METADATA_DISABLED": "1"}, ""),
    ],
)
def test_the_nodes_role_is_used_only_when_nothing_else_is_set_up(environ, source):
    assert role_source(environ) == source


def test_the_owner_of_a_folder_that_lost_its_mark_is_told(world):
    handle = world.create().volume_id
    world.objects, world.volumes = {"team/pv/file": {}}, [pv("pv", handle)]
    with refused(Code.FAILED_PRECONDITION, "does not have this volume's mark"):
        world.remove(handle)
    assert world.objects


names = st.sampled_from(["a", "aa", "a-a", "b"])
classes = st.sampled_from(
    ["${pv.name}", "a/${pv.name}", "${pvc.name}/${pv.name}", "${pvc.name}${pv.name}", "${pvc.name}"]
)


@given(st.lists(st.tuples(classes, names, names, st.booleans()), max_size=6))
def test_deleting_one_volume_never_costs_another_a_file_whatever_the_classes_and_names(claims):
    world, made = World(), {}
    for pattern, name, claim, deletes in claims:
        parameters = (DELETING if deletes else KEEPING) | {"prefixPattern": pattern}
        try:
            volume = world.create(parameters, name, claim=claim)
        except CsiError:
            continue
        file = f"{volume.volume_context['bucketName'].removeprefix('s3://bucket/')}of {name}"
        world.objects[file] = {}
        made[volume.volume_id] = file, deletes
    for handle, (file, deletes) in made.items():
        before = {key for key in world.objects if "of " in key}
        world.remove(handle)
        assert before - set(world.objects) == ({file} if deletes else set())


def test_only_the_controller_loads_the_s3_library():
    script = (
        "import sys, agent.app.main, agent.cli.check, agent.cli.controller\n"
        "print('botocore' in sys.modules)\n"
        "import agent.app.controller\n"
        "print('botocore' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]


spaces = st.sampled_from(["", " ", "\t", "\u00a0", "\u2003"])
spellings = st.sampled_from(["prefix", "-prefix", "--Prefix", "__prefix", "_-PREFIX"])


@given(st.sampled_from(["", "ro,"]), spellings, st.sampled_from("= \u00a0"), spaces, spaces)
def test_a_pv_holds_the_folder_that_a_node_would_mount_for_it(before, name, equals, one, other):
    world, bucket = World(), f"{one}bucket{other}"
    entry = f"{before}{one}{name}{equals}{other}team/pv/{one}"
    assert volume_of(entry, attributes={"bucketName": bucket}).value("prefix") == "team/pv/"
    handle = world.create().volume_id
    world.volumes.append(pv("static", phase="Bound", options=[entry], bucketName=bucket))
    with refused(Code.FAILED_PRECONDITION, "PV static uses it too"):
        world.remove(handle)


@pytest.mark.parametrize("order", [1, -1])
def test_two_claims_get_no_shared_folder_while_neither_has_its_pv(world, order):
    kept = KEEPING | {"prefixPattern": "team/${pvc.name}", "authenticationSource": "pod"}
    first, second = [(DELETING, "pv"), (kept, "kept")][::order]
    handle = world.create(*first, claim="pv").volume_id
    (late,), world.volumes = world.volumes, []
    with refused(Code.INVALID_ARGUMENT, f"prefixPattern puts .* PV {first[1]}"):
        world.create(*second, claim="pv")
    world.volumes = [late]
    world.remove(handle)
    world.volumes = []
    assert world.create(*second, claim="pv").volume_id


def test_a_pv_that_was_restored_under_another_name_is_told_how_to_go(world):
    handle = world.create().volume_id
    world.fill(1)
    world.volumes = [pv("restored", handle)]
    with refused(Code.FAILED_PRECONDITION, "PV restored has the handle of PV pv.* to Retain"):
        world.remove(handle)
    assert len(world.objects) == 2


NS, NAME, PV = "${pvc.metadata.namespace}", "${pvc.metadata.name}", "${pv.metadata.name}"


def claim(world, pattern, who, *, listed=True, options=()):
    """Make a volume for the claim NAMESPACE/NAME, with its data kept."""
    namespace, name = who.split("/")
    volume = f"pvc-{next(world.numbers)}"
    request = create_request(KEEPING | {"prefixPattern": pattern}, name=volume)
    request.parameters["csi.storage.k8s.io/pvc/namespace"] = namespace
    request.parameters["csi.storage.k8s.io/pvc/name"] = name
    request.volume_capabilities[0].mount.mount_flags.extend(options)
    made = world.methods["CreateVolume"](request).volume
    if listed:
        world.volumes.append(pv(volume, made.volume_id, options=options, **made.volume_context))
        world.volumes[-1]["spec"]["claimRef"] = {"namespace": namespace, "name": name}
    return made.volume_context["bucketName"]


@pytest.mark.parametrize("listed", [True, False], ids=["with-its-pv", "before-its-pv"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "claims",
    [
        pytest.param([(NS, "teams/x"), (f"teams/{NS}/{PV}", "b/x")], id="a-namespace-as-a-folder"),
        pytest.param([("all", "a/x"), (f"all/{NS}", "b/x")], id="a-fixed-folder-around-a-team"),
        pytest.param([(f"{NS}/{NAME}", "a/logs"), (f"{NS}/logs/{PV}", "a/x")], id="a-claims-own"),
        pytest.param([(NAME, "a/data"), (NAME, "b/data")], id="one-name-in-two-namespaces"),
        pytest.param([(f"{NS}/{NAME}", "a/b"), (f"{NAME}/{NS}", "b/a")], id="equal-by-chance"),
    ],
)
def test_the_second_of_two_claims_that_would_see_each_others_files_is_refused(
    world, claims, order, listed
):
    first, second = claims[::order]
    claim(world, *first, listed=listed)
    with refused(Code.INVALID_ARGUMENT, "PV pvc-0, and one claim would see the other's files"):
        claim(world, *second)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "claims",
    [
        pytest.param([(NS, "a/x"), (NS, "a/y")], id="a-namespaces-folder"),
        pytest.param([("all", "a/x"), ("all", "b/y")], id="everybodys-folder"),
        pytest.param([(f"{NS}/{NAME}", "a/x")] * 2, id="a-claim-that-is-made-again"),
        pytest.param([(NS, "a/a"), (f"{NS}/{PV}", "a/y")], id="inside-the-own-namespaces"),
    ],
)
def test_claims_meet_where_a_pattern_shares_on_purpose(world, claims, order):
    outer, inner = sorted(claim(world, *each) for each in claims[::order])
    assert inner.startswith(outer)


def test_a_bucket_of_the_same_name_in_another_store_is_not_in_the_way(world):
    one = claim(world, NAME, "a/data", options=["endpoint-url https://one.test"])
    assert claim(world, NAME, "b/data", options=["endpoint-url https://two.test"]) == one


def test_a_bucket_that_the_default_store_lacks_is_not_reported_as_deleted(world):
    by_default = world.create().volume_id
    named = world.create(
        name="named", volume_capabilities=[capability("endpoint-url https://one.test")]
    ).volume_id

    def no_bucket():
        raise ClaimStoreError("no such bucket", no_bucket=True)

    world.fault = no_bucket
    with refused(Code.FAILED_PRECONDITION, "may be in an earlier default store"):
        world.remove(by_default)
    world.remove(named)
