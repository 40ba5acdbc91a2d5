"""A staged volume works on the stores, addresses and identities that a direct one does."""

import base64
import json
import os
import random
import re

import boto3
import pytest

from agent.base.units import MIB
from agent.helpers.stagedfs import BARRIER
from hack.lab.bare_node import refusal, until, with_keys
from hack.lab.front import Front, front, proxy
from hack.lab.made_up_store import MadeUpStore
from hack.lab.minio import REGION, Minio
from hack.lab.other_stores import garage, seaweedfs
from tests.support.staged import objects_for, objects_in, staged, wait_for_uploads

LARGE = random.Random(0).randbytes(25 * MIB)


def without(pod, *options):
    flags = pod.request.volume_capability.mount.mount_flags
    kept = [flag for flag in flags if flag.partition("=")[0] not in options]
    del flags[:]
    flags.extend(kept)
    return pod


def do_each_kind_of_request(pod):
    (pod.target / "large").write_bytes(LARGE)
    script = f"""set -e; mkdir -p tmp/empty gone; echo 1 >'tmp/a b+é'; ln -s large link
        touch gone/1 gone/2; chmod 600 large; cat {BARRIER}
        echo end >>large; echo 2 >>'tmp/a b+é'; mv tmp done; rm -r gone; cat {BARRIER}"""
    assert pod.run(script).wait(120) == 0
    pod.kill_daemon()  # The next has nothing cached.
    wanted = {"large": LARGE + b"end\n", "link.rclonelink": b"large", "done/empty/": b""}
    wanted["done/a b+é"] = b"1\n2\n"
    assert objects_for(pod.target) == wanted
    assert (pod.target / "large").stat().st_mode == 0o100600
    return wanted


def test_at_amazons_addresses_with_kms_and_no_region(node, tmp_path):
    """A proxy leads the addresses to a MinIO here."""
    regions = [f"s3.{region}.amazonaws.com" for region in ("us-east-1", "eu-west-1")]
    env = {"MINIO_DOMAIN": ",".join(regions), "MINIO_SITE_REGION": "eu-west-1"}
    env["MINIO_KMS_SECRET_KEY"] = f"our-key:{base64.b64encode(os.urandom(32)).decode()}"
    names, asked = tuple(f"bucket.{region}" for region in regions), []
    with (
        Minio(tmp_path / "aws", port=9443, env=env, tls_names=names) as store,
        proxy(store.port, asked) as port,
    ):
        store.mc("mb", "lab/bucket")
        node.start(f"--s3-ca-bundle={store.ca_file}")
        options = "sse=aws:kms", "upload-checksums=crc32c"
        pod = staged(node, "bucket", *options, **{"mountpointEnv.HTTPS_PROXY": f"127.0.0.1:{port}"})
        without(with_keys(pod, store.keys), "region", "endpoint-url", "force-path-style").publish()
        do_each_kind_of_request(pod)
        assert json.loads(store.mc("stat", "--json", "lab/bucket/large"))["metadata"].items() >= {
            ("X-Amz-Server-Side-Encryption", "aws:kms")
        }
        assert list(dict.fromkeys(asked)) == [f"{name}:443" for name in names]
        pod.unpublish()


def test_with_a_role_that_is_assumed_at_sts(node, tmp_path):
    with Minio(tmp_path / "sts", port=443, tls_names=("localhost",)) as store:
        keys = store.user("source", bucket := store.bucket())
        env = {"AWS_ENDPOINT_URL_STS": "https://localhost"}
        node.start(f"--s3-ca-bundle={store.ca_file}", env=env)
        role = "arn:aws:iam::111122223333:role/writer"
        pod = staged(node, bucket, "endpoint-url=https://localhost", roleArn=role)
        (with_keys(pod, keys).publish().target / "file").write_text("1")
        pod.unpublish()
        assert store.get(bucket, "file") == b"1"

        node.restart(env={"AWS_ENDPOINT_URL_STS": "https://127.0.0.2"})  # Its name is not covered.
        other = staged(node, bucket, "endpoint-url=https://localhost", volume="b", roleArn=role)
        assert "No signing credentials" in refusal(with_keys(other, keys).publish)[1]


def test_with_keys_from_a_pod_identity_endpoint(node, minio, tmp_path):
    user, tokens = minio.user(bucket := minio.bucket(), bucket), []
    sts = boto3.Session(user.key_id, user.access_key, region_name=REGION).client(
        "sts", endpoint_url=minio.endpoint
    )
    role = "arn:aws:iam::111122223333:role/writer"
    session = sts.assume_role(RoleArn=role, RoleSessionName="lab")["Credentials"]

    def give_keys(client, request):
        tokens.extend(re.findall(rb"(?i)\nauthorization: (\S+)", request))
        more = {"Token": session["SessionToken"], "Expiration": "2100-01-01T00:00:00Z"}
        body = json.dumps(session | more)
        client.sendall(
            b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body.encode())
        )

    (tmp_path / "token").write_text("the-token")
    with front(minio.port, give_keys) as port:
        env = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        env["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"http://127.0.0.1:{port}/v1/credentials"
        env["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = str(tmp_path / "token")
        pod = staged(node.start(env=env), bucket).publish()
        (pod.target / "file").write_text("1")
        wait_for_uploads(pod.target)
    assert (minio.get(bucket, "file"), tokens) == (b"1", [b"the-token"])


def test_uploads_name_the_volumes_kms_key(node):
    key = "arn:aws:kms:us-east-1:111122223333:key/1234abcd-12ab-34cd-56ef-1234567890ab"
    with Front(node.minio) as store, store.refuse(method="PUT") as refused:
        pod = staged(node.start(), None, store.option, "sse=aws:kms", f"sse-kms-key-id={key}")
        (pod.publish().target / "file").write_text("1")
        assert f"-aws-kms-key-id: {key}\r\n" in until(lambda: refused.caught)[0].head.decode()


@pytest.mark.parametrize("start", [seaweedfs, garage])
def test_on_other_stores_two_writers_lose_nothing(node, tmp_path, start):
    with start(tmp_path / "store") as store:
        node.start()
        options = store.option, "metadata-ttl=600"
        one, two = (staged(node, store.name, *options, volume=name) for name in ("one", "two"))
        wanted = do_each_kind_of_request(with_keys(one, store.keys).publish())
        assert objects_for(with_keys(two, store.keys).publish().target) == wanted
        for pod in (one, two):
            script = f"set -C; echo {pod.name} >lock; echo {pod.name} >>'done/a b+é'; cat {BARRIER}"
            assert pod.run(script).wait(60) == 0
        found = objects_in(store, store.name)
        assert found["done/a b+é"].decode().split() == ["1", "2", one.name, two.name]
        locks = [data.decode().strip() for key, data in found.items() if key.startswith("lock")]
        assert locks == [one.name, two.name]
        for pod in (one, two):
            pod.unpublish()


def test_on_a_store_that_has_no_batch_deletes_part_copies_or_conditions(node, minio):
    def is_unknown(request):
        is_conditional = request.method != "GET" and b"\r\nif-" in request.head.lower()
        return is_conditional or request.kind in ("DELETE_MANY", "PART_COPY")

    def would_upset_google(request):
        return b"x-id=" in request.head or b"accept-encoding" in request.head.lower()

    with Front(minio) as store:
        store.refuse(501, "NotImplemented", when=is_unknown)
        store.refuse(403, "SignatureDoesNotMatch", when=would_upset_google)
        pod = staged(node.start(), None, store.option).publish()
        assert do_each_kind_of_request(pod) == objects_in(minio, pod.bucket)


def test_an_identity_that_may_not_read_stores_each_file_once(node, minio):
    with Front(minio) as store:
        for kind in ("GET", "HEAD"):
            store.refuse(kind=kind)
        pod = staged(node.start(), None, store.option).publish()
        (pod.target / "large").write_bytes(LARGE)
        (pod.target / "small").write_text("1")
        until(lambda: not node.status()["s3"]["staged"][0]["files"], timeout=30)
        assert objects_in(minio, pod.bucket) == {"large": LARGE, "small": b"1"}
        assert store.counts()["PART"] == 4


def test_the_bucket_goes_in_the_path_if_its_host_name_does_not_resolve(node):
    with MadeUpStore(["seed"]) as store:
        node.start()
        endpoint = f"endpoint-url=http://localhost:{store.server_port}"
        pod = without(staged(node, "no-such-host", endpoint), "force-path-style").publish()
        assert (pod.target / "seed").read_text() == "seed"


def test_a_missing_bucket_and_wrong_keys_are_refused_at_the_mount(node, minio):
    node.start()
    assert "the bucket does not exist" in refusal(staged(node, "absent").publish)[1]
    keys = minio.user(name := minio.bucket(), name)
    assert "AccessDenied" in refusal(with_keys(staged(node), keys).publish)[1]
    wait_for_uploads(with_keys(staged(node, name), keys).publish().target)
