"""The controller as a process, against a real store."""

import json
from contextlib import contextmanager

import pytest

from agent.s3.credentials.sources import Keys
from agent.s3.credentials.types import KEYS_FILE
from hack.lab.front import front, proxy
from hack.lab.minio import Minio
from tests.support.controller import Controller

SECOND_STORE = "https://127.0.0.1:9443"


@pytest.fixture(scope="module")
def controller(minio, tmp_path_factory):
    env = {"AWS_ACCESS_KEY_ID": minio.keys.key_id, "AWS_SECRET_ACCESS_KEY": minio.keys.access_key}
    env["AWS_ENDPOINT_URL_STS"] = minio.endpoint
    env["AWS_ENDPOINT_URL"] = minio.endpoint
    flags = ("--default-mount-option=force-path-style", f"--s3-secret-endpoint={SECOND_STORE}")
    with Controller(tmp_path_factory.mktemp("controller"), *flags, env=env) as controller:
        yield controller
    assert minio.keys.access_key not in controller.process.output()


@pytest.fixture
def bucket(minio):
    return minio.bucket()


def create(controller, bucket, *, name="app", secrets=None, **parameters):
    parameters = {"bucketName": bucket, "onDelete": "delete"} | parameters
    return controller.create(parameters, name=name, secrets=secrets).volume_id


@contextmanager
def refused(code, words):
    with pytest.raises(Exception, match=f"(?s)StatusCode.{code}.*{words}"):
        yield


def test_deletion_takes_every_page_of_its_folder_and_nothing_else(controller, minio, bucket):
    handle = create(controller, bucket)
    sibling = create(controller, bucket, name="app2")
    others = ["root", "team/app-notes", "team/app2/", "team/app2/file", "team/parent"]
    odd = ["a b+c%20&<é>", "empty/", "line\nbreak", "bell\a"]
    for key in [*others[:2], *others[3:], *(f"team/app/{name}" for name in odd)]:
        minio.put(bucket, key, b"")
    for number in range(1001):
        minio.put(bucket, f"team/app/{number % 7}/{number}", b"")

    for _ in range(2):
        controller.delete(handle)
        assert sorted(minio.objects(bucket)) == others
    controller.delete(sibling)
    assert sorted(minio.objects(bucket)) == ["root", "team/app-notes", "team/parent"]


def test_no_handle_but_the_one_that_was_marked_deletes_anything(controller, minio, bucket):
    handle = create(controller, bucket, name="real")
    kept = create(controller, bucket, name="kept", onDelete="retain")
    for folder in ("real", "real/inner", "kept", "static"):
        minio.put(bucket, f"team/{folder}/file", b"data")
    copy = {"Bucket": bucket, "Key": "team/real/"}
    minio.put(bucket, "team/static/", b"")
    mark = minio.s3.head_object(**copy)["Metadata"]
    minio.s3.put_object(Bucket=bucket, Key="team/static/", Metadata=mark)
    before = minio.objects(bucket)

    forged = [handle.replace("#real#", f"#{name}#") for name in ("kept", "static", "rea")]
    forged += [handle.replace("team/*/", folder) for folder in ("", "/", "team/", "team/*/inner/")]
    forged += [handle.replace("#real#", "#team#").replace("team/*/", "*/"), f"{handle}#r=us-east-1"]
    for other in (kept, bucket, f"s3://{bucket}/team/", *forged):
        controller.delete(other)
    assert minio.objects(bucket) == before


@pytest.mark.parametrize("on_delete", ["retain", "delete"])
def test_a_bucket_that_does_not_exist_is_refused_and_not_made(controller, minio, on_delete):
    with refused("INVALID_ARGUMENT", "parameter bucketName: .*absent.* does not exist"):
        create(controller, "absent", name="nowhere", onDelete=on_delete)
    assert "absent" not in [bucket["Name"] for bucket in minio.s3.list_buckets()["Buckets"]]


def test_a_secret_is_used_alone_and_what_it_cannot_delete_is_named(controller, minio, bucket):
    keys = vars(minio.user("tenant", bucket))
    handle = create(controller, bucket, name="own", secrets=keys)
    for name in ("a", "held/b", "z"):
        minio.put(bucket, f"team/own/{name}", b"")
    with refused("FAILED_PRECONDITION", "provisioner-secret-name"):
        controller.delete(handle)
    with refused("PERMISSION_DENIED", "SignatureDoesNotMatch"):
        controller.delete(handle, keys | {"access_key": "a-wrong-access-key"})
    assert len(minio.objects(bucket)) == 4

    deny = {"Effect": "Deny", "Action": ["s3:DeleteObject"]}
    deny["Resource"] = [f"arn:aws:s3:::{bucket}/team/own/held/*"]
    policy = minio.folder / "hold.json"
    policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": [deny]}))
    minio.mc("admin", "policy", "create", "lab", "hold", str(policy))
    minio.mc("admin", "policy", "attach", "lab", "hold", "--user=tenant")
    with refused("UNAVAILABLE", r"could not delete 1 of its objects: .*held/b.* \(AccessDenied"):
        controller.delete(handle, keys)
    assert sorted(minio.objects(bucket)) == ["team/own/", "team/own/held/b"]

    minio.mc("admin", "policy", "detach", "lab", "hold", "--user=tenant")
    controller.delete(handle, keys)
    assert minio.objects(bucket) == []
    assert keys["access_key"] not in controller.process.output()


def test_only_a_class_that_deletes_needs_the_right_to_write(controller, minio, bucket):
    keys = vars(minio.user("stranger", minio.bucket()))
    assert create(controller, bucket, name="a", secrets=keys, onDelete="retain") == "v1#a"
    with refused("PERMISSION_DENIED", "cannot mark .* for onDelete: delete.*AccessDenied"):
        create(controller, bucket, name="b", secrets=keys)


def test_a_role_is_assumed_and_never_done_without(controller, minio, bucket):
    keys = vars(minio.user("caller", bucket))
    # A service account has its user's rights, but MinIO gives it no role.
    made = json.loads(minio.mc("admin", "user", "svcacct", "add", "lab", "caller", "--json"))
    roleless = {"key_id": made["accessKey"], "access_key": made["secretKey"]}
    role = {"roleArn": "arn:aws:iam::111122223333:role/claims", "externalId": "an-id"}
    handle = create(controller, bucket, name="role", secrets=keys, **role)
    with refused("PERMISSION_DENIED", "AssumeRole"):
        controller.delete(handle, roleless)
    assert minio.objects(bucket) == ["team/role/"]
    controller.delete(handle, keys)
    assert minio.objects(bucket) == []


def test_a_secret_can_name_an_allowed_store_and_its_authority(controller, tmp_path):
    with Minio(tmp_path, port=9443, tls_names=("localhost",)) as store:
        bucket, keys = store.bucket(), vars(store.keys) | {"endpoint": SECOND_STORE}
        with refused("INVALID_ARGUMENT", "--s3-secret-endpoint"):
            create(controller, bucket, secrets=keys | {"endpoint": "https://localhost:9443"})
        with refused("UNAVAILABLE", "CERTIFICATE_VERIFY_FAILED"):
            create(controller, bucket, name="tls", secrets=keys)
        trusting = keys | {"ca.crt": store.ca_file.read_text()}
        handle = create(controller, bucket, name="tls", secrets=trusting)
        assert store.objects(bucket) == ["team/tls/"]
        controller.delete(handle, trusting)
        assert store.objects(bucket) == []


def test_a_deletion_that_finds_no_bucket_names_the_endpoint(controller, minio, bucket):
    controller.delete(create(controller, bucket, name="moved").replace(bucket, "elsewhere"))
    [line] = [line for line in controller.process.output().splitlines() if "elsewhere" in line]
    assert ("no such bucket" in line, minio.endpoint in line) == (True, True)


def test_a_role_that_is_half_set_up_gives_way_to_no_other_identity(minio, bucket, tmp_path):
    (tmp_path / "keys").write_text(Keys(**vars(minio.keys), session_token="").files[KEYS_FILE])
    env = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_ROLE_ARN": "arn:aws:iam::1"}
    env |= {"AWS_ENDPOINT_URL": minio.endpoint, "AWS_ENDPOINT_URL_STS": minio.endpoint}
    with (
        Controller(tmp_path, "--default-mount-option=force-path-style", env=env) as controller,
        refused("PERMISSION_DENIED", "the controller has no identity"),
    ):
        create(controller, bucket)


def test_its_own_call_to_sts_takes_the_clusters_proxy_and_authority(tmp_path):
    (tmp_path / "token").write_text("token")
    env = {"AWS_ROLE_ARN": "arn:aws:iam::111122223333:role/a", "AWS_ENDPOINT_URL_STS": "sts.test"}
    env |= {"AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token")}
    asked = []
    with (
        Minio(tmp_path, port=9443, tls_names=("sts.test",)) as store,
        proxy(store.port, asked) as port,
        Controller(
            tmp_path,
            f"--default-endpoint={store.endpoint}",
            f"--default-https-proxy=127.0.0.1:{port}",
            f"--s3-ca-bundle={store.ca_file}",
            env=env,
        ) as controller,
        refused("", "when calling the AssumeRoleWithWebIdentity"),  # The store itself answers.
    ):
        create(controller, "bucket")
    assert set(asked) == {"sts.test:443"}


def test_the_mark_has_the_checksum_that_object_lock_demands(minio, tmp_path):
    minio.s3.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    lock = {"ObjectLockEnabled": "Enabled", "Rule": rule}
    minio.s3.put_object_lock_configuration(Bucket="locked", ObjectLockConfiguration=lock)
    sent = []

    def one_request_each(_, request):
        sent.append(request.lower())
        return request.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)

    with front(minio.port, one_request_each) as port:
        flags = f"--default-endpoint=http://127.0.0.1:{port}"
        with Controller(tmp_path, flags, env={}) as controller:
            create(controller, "locked", secrets=vars(minio.keys))
    assert [b"content-md5:" in request for request in sent if request.startswith(b"put")] == [True]
    assert minio.objects("locked") == ["team/app/"]
