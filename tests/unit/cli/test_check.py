"""`csi-node-agent check`, on manifests as people keep them."""

import base64
import copy
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from agent.cli.check import command
from agent.s3.volume import attributes, catalog
from hack.lab import mount_s3_standin as mount_s3

pytestmark = pytest.mark.usefixtures("no_defaults_from_this_machine")

REPO = Path(__file__).parents[3]
EXAMPLES = sorted((REPO / "daemonset/examples").glob("volume-*.yaml"))
PV = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "one"},
    "spec": {
        "accessModes": ["ReadWriteMany"],
        "mountOptions": ["prefix é b/"],
        "csi": {
            "driver": "s3.csi.aws.com",
            "volumeHandle": "h",
            "volumeAttributes": {"bucketName": "bucket"},
        },
    },
}
TEXT = yaml.safe_dump(PV, allow_unicode=True)


def check(data, *arguments):
    return CliRunner().invoke(command, ["-", *arguments], input=data, catch_exceptions=False)


def changed(name="one", csi=None, **spec):
    manifest = copy.deepcopy(PV)
    manifest["metadata"]["name"] = name
    manifest["spec"] |= spec
    manifest["spec"]["csi"] |= csi or {}
    return manifest


def test_it_prints_a_command_that_a_shell_and_mount_s3_accept():
    result = check(TEXT, "--fs-group=2000")
    verdict, line = result.stdout.splitlines()[:2]
    assert verdict == "PersistentVolume one: ok (writable, the driver's identity, 2Gi of memory)"
    flags, positional = mount_s3.parse(shlex.split(line)[1:])
    assert (flags["prefix"], flags["gid"], positional[0]) == ("é b/", "2000", "bucket")
    assert "needs --s3-driver-name s3.csi.aws.com" in result.stdout
    assert result.exit_code == 0


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(f"---\n# note\n---\n{TEXT}---\nkind: Secret\n---\n", id="documents"),
        pytest.param(yaml.safe_dump({"kind": "List", "items": [PV]}), id="kubectl-list"),
        pytest.param(json.dumps({"kind": "List", "items": [PV]}, indent="\t"), id="json-tabs"),
        pytest.param(
            f"{TEXT}---\nkind: Job\na: x\na: 'x'\nb: {{c: [1]}}\nb:\n  c:\n  - 1\n", id="same-twice"
        ),
        pytest.param('{"kind": "Job", "a": [1], "a": [1]}' + json.dumps(PV), id="json-same-twice"),
        pytest.param(json.dumps([PV]), id="json-array"),
        pytest.param('{"kind": "Secret"}\n' + json.dumps(PV), id="json-stream"),
        pytest.param(
            json.dumps({"kind": "PersistentVolumeList", "items": [PV | {"kind": None}]}), id="raw"
        ),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="notepad"),
        pytest.param(TEXT.encode("utf-16"), id="powershell"),
    ],
)
def test_every_usual_form_gives_the_same_answer(data):
    assert check(data).output == check(TEXT).output


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (changed(mountOptions=["alow-other"]), "did you mean allow-other"),
        (changed(mountOptions=[{"region": "x"}]), "write it like name=value"),
        (changed(mountOptions="region x"), "must be a list"),
        (changed(mountoptions=["ro"]), "did you mean mountOptions"),
        (changed(accessModes=["RWX"]), "accessModes must list"),
        (changed(volumeMode="Block"), "block device"),
        (changed(csi={"mountOptions": []}), "belongs under spec"),
        (changed(csi={"readonly": True}), "did you mean readOnly"),
        (changed(csi={"readOnly": "false"}), "without quotes"),
        (changed(csi={"volumeHandle": None}), "volumeHandle is missing"),
        (changed(csi={"volumeAttributes": {"bucketName": 123}}), "put it in quotes"),
        (changed(csi={"volumeAttributes": {"bucket": "abc"}}), "rename 'bucket'"),
        (changed(csi={"nodePublishSecretRef": {"name": "keys"}}), "needs a namespace"),
        (changed(csi={"nodePublishSecretRef": {"namespace": "team"}}), "needs a name"),
    ],
)
def test_a_refusal_is_explained_and_the_rest_is_still_checked(manifest, message):
    result = check(json.dumps([manifest, changed("two", {"volumeHandle": "2"})]))
    assert message in result.stdout
    assert "two: ok" in result.stdout
    assert "2 checked, 1 refused" in result.stdout
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "it is empty"),
        ("NAME CAPACITY\npv 1Gi\n", "not a Kubernetes object"),
        ("kind: Secret\nstringData: [hunter2\n", "line 3 is not YAML"),
        ("kind: X\nname: {{ .Values.x }}\n", "render templates first"),
        (TEXT + TEXT.replace("one", "two"), "put --- between objects"),
        ('{"kind": "A", "kind": "B"}', "'kind' with two values"),
        (TEXT.encode("latin-1"), "is not UTF-8"),
        ("[" * 5000, "nested too deeply"),
        ("kind: \0", "does not allow"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_unreadable_input_is_named_but_not_quoted(data, message):
    result = check(data)
    assert result.stderr.startswith("csi-node-agent: standard input: ")
    assert message in result.stderr
    assert "hunter2" not in result.output
    assert result.exit_code == 2


def test_a_secret_beside_the_pods_identity_is_taken_for_certificates_in_any_spelling():
    attributes = {"bucketName": "bucket", "authentication-source": "Pod"}
    secret = {"name": "ca", "namespace": "team"}
    manifest = changed(csi={"volumeAttributes": attributes, "nodePublishSecretRef": secret})
    assert "ok (writable, the pod's identity" in check(json.dumps(manifest)).stdout


def storage_class(mount_options=(), **parameters):
    return {
        "kind": "StorageClass",
        "metadata": {"name": "s3"},
        "provisioner": "s3.csi-node-agent",
        "parameters": {"bucket": "shared", **parameters},
        "mountOptions": list(mount_options),
    }


def claim(**spec):
    spec = {"storageClassName": "s3", "accessModes": ["ReadOnlyMany"], **spec}
    metadata = {"name": "data", "namespace": "team"}
    return {"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}


def test_a_class_is_checked_and_so_is_each_claim_that_it_would_serve():
    parameters = {
        "onDelete": "delete",
        "csi.storage.k8s.io/node-publish-secret-name": "keys",
        "csi.storage.k8s.io/node-publish-secret-namespace": "${pvc.namespace}",
    }
    templates = {"volumeClaimTemplates": [claim(volumeMode="Block")]}
    stateful = {"kind": "StatefulSet", "metadata": {"name": "db"}, "spec": templates}
    not_its = [claim(storageClassName="gp3"), claim(storageClassName=None), claim(volumeName="a")]
    objects = [claim(), *not_its, stateful, storage_class(["allow-delete"], **parameters)]
    of_class, of_claim, of_template, total = check(json.dumps(objects)).stdout.split("\n\n")
    assert of_class.startswith("StorageClass s3: ok (writable, the keys in its Secret")
    assert "data deleted with the claim" in of_class
    assert of_claim.startswith("PersistentVolumeClaim team/data: ok (read-only")
    assert {"--allow-delete", "--prefix=team/PV/", "shared"} <= set(of_claim.split())
    assert of_template.startswith("StatefulSet db, volume data: REFUSED\n  a bucket cannot be")
    assert total == "3 checked, 1 refused\n"


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (storage_class(prefixPatern="a/"), "did you mean prefixPattern"),
        (storage_class(onDelete=True), "parameter onDelete must be text"),
        (storage_class(["part-size 1"]), "from 5Mi to 5Gi"),
        (storage_class(["prefix a/"]), "every claim the same folder"),
        (storage_class(**{"csi.storage.k8s.io/node-publish-secret-name": "a"}), "go together"),
    ],
)
def test_a_bad_class_is_named_with_its_fix(manifest, message):
    result = check(json.dumps(manifest), "--strict")
    assert (message in result.stdout, result.exit_code) == (True, 1)


def test_it_shows_what_comes_from_the_defaults_and_from_a_secret_among_the_files():
    endpoint = base64.b64encode(b"https://b.test").decode()
    secret = {"kind": "Secret", "metadata": {"name": "keys"}, "data": {"endpoint": endpoint}}
    reference = {"nodePublishSecretRef": {"name": "keys", "namespace": "team"}}
    objects = json.dumps([secret, changed(csi=reference)])
    assert "--s3-secret-endpoint" in check(objects).stdout
    defaults = ["--default-mount-option=region x", "--default-https-proxy=me:hunter2@p.test:1"]
    lines = check(objects, *defaults, "--s3-secret-endpoint=https://b.test").stdout.splitlines()
    variable, *words = shlex.split(lines[1])
    assert variable == "HTTPS_PROXY=http://[redacted]@p.test:1"
    assert {"--endpoint-url=https://b.test", "--region=x"} <= set(words)
    assert lines[2:4] == [
        "  from the defaults: region, HTTPS_PROXY",
        "  from its Secret: endpoint-url",
    ]


def test_strict_fails_on_a_warning_and_only_then():
    warned = changed(csi={"volumeAttributes": {"bucketName": "abc", "team": "a"}})
    assert check(json.dumps(warned)).exit_code == check(TEXT, "--strict").exit_code == 0
    result = check(json.dumps(warned), "--strict")
    assert "is not known and is ignored" in result.stdout
    assert ("0 refused, 1 warned" in result.stdout, result.exit_code) == (True, 1)


def test_a_file_that_does_not_fit_in_memory_is_refused_and_the_next_is_checked(tmp_path):
    (tmp_path / "big.json").write_text("[" + "[]," * 4_000_000 + "[]]")
    limited = ["sh", "-c", 'ulimit -v 204800 && exec "$@"', "sh", sys.executable, "-m", "agent"]
    arguments = [*limited, "check", tmp_path / "big.json", "-"]
    result = subprocess.run(arguments, input=TEXT, capture_output=True, text=True, cwd=REPO)
    assert "big.json: it does not fit in this process's memory" in result.stderr
    assert ("one: ok" in result.stdout, result.returncode) == (True, 2)


def test_a_missing_file_does_not_hide_the_others(tmp_path):
    result = check(TEXT, str(tmp_path / "absent.yaml"))
    assert ("one: ok" in result.stdout, result.exit_code) == (True, 2)
    assert "absent.yaml: No such file" in result.stderr


def test_shared_handles_and_other_drivers_are_pointed_out():
    result = check(json.dumps([PV, changed("two"), changed("disk", {"driver": "ebs.csi.aws.com"})]))
    assert result.stdout.count("PersistentVolume one has the same volumeHandle") == 1
    assert "skipped 1 of driver 'ebs.csi.aws.com'" in result.stdout
    assert result.exit_code == 0


def test_inline_volumes_are_found_in_workloads():
    csi = {"driver": "s3.csi-node-agent", "volumeAttributes": {"bucketName": "bucket"}}
    pod = {"securityContext": {"fsGroup": 7}, "volumes": [{"name": "data", "csi": csi}]}
    spec = {"jobTemplate": {"spec": {"template": {"spec": pod}}}}
    job = json.dumps({"kind": "CronJob", "metadata": {"name": "a\x1b[2J"}, "spec": spec})
    assert "inline volumes are off" in check(job).stdout
    allowed = check(job, "--s3-inline-volumes").stdout
    assert r"CronJob a\x1b[2J, volume data: ok (writable, the pod's identity" in allowed
    assert "--gid=7" in allowed


@pytest.mark.parametrize("backend", ["mountpoint", "rclone"])
def test_the_examples_pass_without_a_warning(backend):
    flags = ["--s3-inline-volumes", "--s3-inline-endpoint=https://s3.example.com"]
    result = CliRunner().invoke(command, [*map(str, EXAMPLES), *flags, f"--s3-backend={backend}"])
    assert f"{len(EXAMPLES)} checked, 0 refused" in result.stdout
    assert "warning" not in result.stdout


def test_the_manual_shows_real_output_and_every_option_and_attribute():
    shown = (REPO / "docs/volumes.md").read_text()
    assert CliRunner().invoke(command, [str(EXAMPLES[0])]).stdout in shown
    page = (REPO / "docs/reference/options.md").read_text()
    names = {*catalog.RULES, *catalog.IGNORED, *catalog.REFUSED, *attributes.KNOWN}
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []


def class_with(**parameters):
    parameters["bucketName"] = "bucket"
    return {"kind": "StorageClass", "provisioner": "s3.csi-node-agent", "parameters": parameters}


@pytest.mark.parametrize(
    ("parameter", "option"),
    [("region", "region"), ("endpoint", "endpoint-url"), ("allowDelete", "allow-delete")],
)
def test_a_class_is_told_which_mount_option_its_parameter_is(parameter, option):
    refused = check(json.dumps(class_with(**{parameter: "a"})))
    assert f"put {option} in mountOptions" in refused.stdout
    assert refused.exit_code == 1


@pytest.mark.parametrize("also_published", [False, True])
def test_a_secret_for_staging_alone_is_refused(also_published):
    calls = ["Stage", "Publish"] if also_published else ["Stage"]
    volume = changed(csi={f"node{c}SecretRef": {"name": "a", "namespace": "b"} for c in calls})
    names = [f"node-{c.lower()}-secret-{part}" for c in calls for part in ("name", "namespace")]
    of_class = class_with(**{f"csi.storage.k8s.io/{name}": "a" for name in names})
    for manifest in (volume, of_class):
        result = check(json.dumps(manifest))
        assert ("never reaches the agent" in result.stdout) is not also_published
        assert result.exit_code == (not also_published)


def test_an_ipv6_address_is_refused_only_for_mount_s3():
    options = ["endpoint-url http://[::1]:9000", "read-only"]
    manifest = json.dumps(changed(mountOptions=options))
    assert "IPv6 address; use a name" in check(manifest).stdout
    assert check(manifest, "--s3-backend=rclone").exit_code == 0


@pytest.mark.parametrize("driver", ["S3.CSI.AWS.COM", "s3.csi.aws.com.", "\uff533.csi.aws.com"])
def test_a_slip_in_the_drivers_name_does_not_pass_as_another_drivers_volume(driver):
    result = check(json.dumps(changed(csi={"driver": driver})))
    assert ("write s3.csi.aws.com" in result.stdout, result.exit_code) == (True, 1)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        (f"```yaml\n{TEXT}```\n", "Markdown fence"),
        (TEXT.replace("\n  name", "\n\tname"), "not tabs"),
        (TEXT.replace("kind: ", "kind:\u00a0"), "no-break spaces"),
    ],
)
def test_text_that_was_pasted_is_told_what_came_with_it(text, cure):
    result = check(text)
    assert (cure in result.stderr, result.exit_code) == (True, 2)


@pytest.mark.parametrize("kind", ["persistentvolume", "PersistentVolume."])
def test_a_slip_in_the_kind_does_not_pass_as_a_file_without_volumes(kind):
    result = check(json.dumps(PV | {"kind": kind}))
    assert ("write PersistentVolume" in result.stderr, result.exit_code) == (True, 2)
