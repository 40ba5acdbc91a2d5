"""A mount that cannot work names the endpoint or the bucket, and one that can is not refused.

Every server here is the test's own, on the sandbox's loopback, where its resolver points too.
"""

import base64
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import boto3
import pytest

from agent.s3.startup import StartWatch, store_of
from agent.s3.startup.inquiry import Inquiry, StoreState
from agent.s3.startup.watch import StartTimes
from hack.lab import front
from hack.lab.bare_node import BACKEND, refusal, until, with_keys
from hack.lab.minio import Keys, Minio

NAMED = "store.invalid"
LOGIN = b"Basic " + base64.b64encode(b"me:proxy-password")
QUICK = StartTimes(head_start=0.02, give_up=0.1, overdue=0.3, pause=0.02)


@pytest.fixture(scope="module")
def secure(minio, tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("tls"), port=9443, tls_names=(NAMED,)) as server:
        yield server


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def store(tmp_path, minio):
    """The store of a daemon with these flags and variables, and by default the keys of `minio`."""

    def make(endpoint, *flags, bucket="bucket", trusts=None, keys=minio.keys, **variables):
        (tmp_path / "ca-certificates.crt").write_bytes(trusts.read_bytes() if trusts else b"")
        lines = f"aws_access_key_id = {keys.key_id}\naws_secret_access_key = {keys.access_key}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{lines}")
        argv = ["mount-s3", f"--endpoint-url={endpoint}", *flags, "--", bucket, "/dev/fd/3"]
        environment = {"AWS_PROFILE": "default", **variables}
        return store_of(argv, environment, credentials=tmp_path, etc=tmp_path)

    return make


def ask(store):
    return Inquiry(store, for_bucket=True).ask()


def test_each_fault_of_an_endpoint_has_its_own_words(store, minio, secure, servers):
    closed = servers(front.closed_port())
    hangs_up = servers(front.front(minio.port, lambda *_: None))
    guarded = servers(front.proxy(secure.port, [], needs=LOGIN))
    trusts = {"trusts": secure.ca_file}
    for endpoint, settings, words in [
        (f"http://127.0.0.1:{closed}", {}, f"connection refused (127.0.0.1, port {closed})"),
        (f"http://{NAMED}", {}, f"bucket.{NAMED} does not resolve"),
        (f"http://{NAMED}", {}, "unless the volume has force-path-style"),
        (f"http://127.0.0.1:{hangs_up}", {}, "gives no HTTP answer"),
        (f"https://127.0.0.1:{minio.port}", trusts, "does not speak TLS"),
        (f"http://127.0.0.1:{secure.port}", {}, "speaks TLS; write https://"),
        (secure.endpoint, {}, "put its authority under ca.crt"),
        (f"https://127.0.0.2:{secure.port}", trusts, "use a name that it lists"),
        (secure.endpoint, {"HTTPS_PROXY": f"me:wrong@127.0.0.1:{closed}"}, "through proxy 127."),
        (secure.endpoint, {"HTTPS_PROXY": f"http://me:wrong@127.0.0.1:{guarded}"}, "HTTP 407"),
        (secure.endpoint, {"HTTPS_PROXY": "http://127.0.0.1"}, "needs a port"),
    ]:
        outcome = ask(store(endpoint, **settings))
        assert outcome.verdict is StoreState.UNREACHABLE, outcome
        assert outcome.words.startswith(f"endpoint {endpoint} ")
        assert (words in outcome.words, "wrong" in outcome.words) == (True, False), outcome


def test_only_the_stores_own_word_makes_a_bucket_missing(store, minio, secure, servers):
    bucket, prefix = minio.bucket(), "--prefix=é a+b/"
    assert ask(store(minio.endpoint, prefix, bucket=bucket)).verdict is StoreState.ANSWERS
    assert ask(store(minio.endpoint, prefix, bucket="absent")).verdict is StoreState.NO_BUCKET
    wrong = Keys(minio.keys.key_id, "wrong")
    assert ask(store(minio.endpoint, bucket="absent", keys=wrong)).verdict is StoreState.ANSWERS

    asked = []
    proxy = f"http://me:proxy-password@127.0.0.1:{servers(front.proxy(secure.port, asked, LOGIN))}"
    settings = {"trusts": secure.ca_file, "keys": secure.keys, "HTTPS_PROXY": proxy}
    outcome = ask(store(f"https://{NAMED}", "--force-path-style", **settings))
    assert (outcome.verdict, asked) == (StoreState.NO_BUCKET, [f"{NAMED}:443"])


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 503 Slow Down\r\n\r\n"], ids=["silent", "busy"])
def test_a_store_that_failed_and_is_now_only_slow_is_reported_and_waited_for(
    store, minio, servers, answer
):
    tries, told, aborted = [], [], threading.Event()

    def fail_once(client, _):
        tries.append(client)
        if len(tries) > 2:  # The second asks whether the port speaks TLS.
            client.sendall(answer) if answer else client.recv(1)

    slow = store(f"http://127.0.0.1:{servers(front.front(minio.port, fail_once))}")
    hooks = {"abort": aborted.set, "on_slow": told.append}
    with StartWatch(slow, 1.5, check_bucket=False, pace=QUICK, **hooks) as watch:
        assert aborted.wait(60)
        assert (watch.timed_out, watch.ended_by, len(told)) == (True, "", 1)
        assert watch.about_the_store().endswith("HTTP 503" if answer else "does not answer")
    until(lambda: "inquiry" not in {t.name for t in threading.enumerate()}, "its thread to end")


def test_a_silent_resolver_is_reported_and_waited_for(store, monkeypatch):
    told, aborted, over = [], threading.Event(), threading.Event()
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: over.wait() and [])
    hooks = {"abort": aborted.set, "on_slow": told.append}
    with StartWatch(store(f"http://{NAMED}"), 1, check_bucket=True, pace=QUICK, **hooks) as watch:
        assert aborted.wait(60)
    over.set()
    assert (watch.timed_out, watch.ended_by) == (True, "")
    assert [words.endswith(f"DNS is silent about bucket.{NAMED}") for words in told] == [True]


def test_one_address_that_works_is_enough(store, minio, monkeypatch):
    resolve = socket.getaddrinfo

    def two_addresses(host, *rest, **options):
        hosts = ("127.0.0.2", "127.0.0.1") if host == NAMED.encode() else (host,)
        return [found for each in hosts for found in resolve(each, *rest, **options)]

    monkeypatch.setattr("socket.getaddrinfo", two_addresses)
    with front.front(minio.port) as port:  # It listens on the second alone.
        outcome = ask(store(f"http://{NAMED}:{port}", "--force-path-style"))
    assert outcome.verdict is StoreState.NO_BUCKET


def test_a_failed_publish_names_the_endpoint_and_the_cause_and_a_slow_store_mounts(
    node, minio, secure, servers
):
    node.start()
    bucket = minio.bucket()
    faults = {  # The agent's words, and rclone's.
        f"http://127.0.0.1:{servers(front.closed_port())}": ("connection refused",) * 2,
        f"http://127.0.0.1:{servers(front.dropping_port())}": ("dropping", "timeout"),
        f"http://{NAMED}": ("does not resolve", "lookup"),
        f"https://127.0.0.1:{minio.port}": ("does not speak TLS", "HTTP response to HTTPS"),
        secure.endpoint: ("certificate that is not trusted", "unknown authority"),
    }
    # It answers nothing until every dead endpoint has been given up.
    answers = threading.Event()
    port = servers(front.front(minio.port, lambda _, first: answers.wait() and first))
    slow = node.pod(bucket, f"endpoint-url=http://127.0.0.1:{port}", volume="slow").seed()
    with ThreadPoolExecutor(10) as threads:
        mounting = threads.submit(slow.publish)
        pods = [
            node.pod(bucket, f"endpoint-url={url}", volume=f"v{n}") for n, url in enumerate(faults)
        ]
        try:
            refusals = list(threads.map(lambda pod: refusal(pod.publish), pods))
            if BACKEND == "mountpoint":
                until(lambda: re.search(f"slow to start.*{port}.*not answer", node.logs()))
        finally:
            answers.set()
        assert mounting.result().reads_seed()
    for (endpoint, words), (code, message) in zip(faults.items(), refusals, strict=True):
        assert code == "FAILED_PRECONDITION"
        assert endpoint in message
        assert words[BACKEND == "rclone"] in message
        assert ("INFO" in message, "--mount-timeout" in message) == (False, False), message
    slow.unpublish()
    assert node.leftovers() == []


def test_rights_to_one_prefix_mount_and_a_missing_bucket_stops_only_a_first_start(node, minio):
    node.start()
    bucket, keys = minio.bucket(), minio.user("one-prefix", "none")
    listing = {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}"}
    listing["Condition"] = {"StringLike": {"s3:prefix": ["team/*"]}}
    objects = {"Action": "s3:*", "Resource": f"arn:aws:s3:::{bucket}/team/*"}
    statements = [{"Effect": "Allow", **part} for part in (listing, objects)]
    policy = node.folder / "policy.json"
    policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": statements}))
    minio.mc("admin", "policy", "create", "lab", keys.key_id, str(policy))
    minio.put(bucket, "team/a", "hello")
    pod = with_keys(node.pod(bucket, "prefix=team/"), keys).publish()
    assert (pod.target / "a").read_text() == "hello"

    minio.mc("rb", "--force", f"lab/{bucket}")
    code, message = refusal(with_keys(node.pod(bucket, "prefix=team/", volume="new"), keys).publish)
    assert (code, f"bucket {bucket}" in message, "does not exist" in message) == (
        "FAILED_PRECONDITION",
        True,
        True,
    )
    pod.kill_daemon()
    minio.put(minio.bucket(bucket), "team/b", "again")
    assert (pod.target / "b").read_text() == "again"


def test_the_agents_environment_gives_a_volume_its_endpoint_and_proxy(node, secure, servers):
    asked = []
    proxy = f"me:proxy-password@127.0.0.1:{servers(front.proxy(secure.port, asked, LOGIN))}"
    variables = {"AWS_ENDPOINT_URL": f"https://{NAMED}", "HTTPS_PROXY": proxy}
    node.start(f"--s3-ca-bundle={secure.ca_file}", env=variables | {"NO_PROXY": "127.0.0.1"})
    secure.put(secure.bucket("proxied"), "a", "hello")
    pod, missing = (with_keys(node.pod(b, volume=b), secure.keys) for b in ("proxied", "absent"))
    for each in (pod, missing):
        each.request.volume_capability.mount.mount_flags.remove(
            f"endpoint-url={node.minio.endpoint}"
        )
    assert (pod.publish().target / "a").read_text() == "hello"
    message = refusal(missing.publish)[1]
    assert "does not exist" in message
    assert set(asked) == {f"{NAMED}:443"}
    assert "proxy-password" not in message + node.logs() + str(node.status())


def test_a_missing_bucket_is_found_for_an_identity_that_the_agent_cannot_sign_as(
    node, minio, servers
):
    bucket = minio.bucket()
    keys = minio.user("with-a-session", bucket, "absent")
    sts = boto3.client(
        "sts",
        region_name="us-east-1",
        endpoint_url=minio.endpoint,
        aws_access_key_id=keys.key_id,
        aws_secret_access_key=keys.access_key,
    )
    role = {"RoleArn": "arn:minio:iam:::role/any", "RoleSessionName": "test"}
    session = sts.assume_role(**role)["Credentials"]
    session |= {"Token": session["SessionToken"], "Expiration": f"{session['Expiration']:%FT%TZ}"}
    body = json.dumps(session).encode()
    answer = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
    port = servers(
        front.front(minio.port, lambda client, _: client.sendall(answer % (len(body), body)))
    )
    (node.folder / "token").write_text("token")
    node.start(
        env={
            "AWS_ACCESS_KEY_ID": "",
            "AWS_SECRET_ACCESS_KEY": "",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{port}/",
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(node.folder / "token"),
        }
    )
    assert node.pod(bucket).seed().publish().reads_seed()
    assert "bucket does not exist" in refusal(node.pod("absent", volume="absent").publish)[1]
