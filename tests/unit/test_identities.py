"""Which identity a publish gets, and what the daemon is told about it."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent.kube.client import ApiError
from agent.s3.credentials import Identities, ServiceAccountRoles
from agent.s3.credentials.redaction import redact
from agent.s3.model import IdentityUnavailable, Policy, VolumeError
from agent.s3.volume import Authentication, parse_volume
from tests.support.volumes import KEYS, TOKENS, pod_context, request, tokens

ROLE = "arn:aws:iam::111122223333:role/app"
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
POD_IDENTITY = {"EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI": "http://agent.test/v1"}
PEM = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"


def resolve(asked, environ=NO_METADATA, role=ROLE):
    return Identities(environ, lambda *_: role).resolve(asked, parse_volume(asked, Policy()))


def pod_request(*options, label="one", attributes=None, **who):
    context = pod_context(**who) | (attributes or {})
    return request(*options, attributes=context, secrets={TOKENS: tokens(label)})


@pytest.fixture
def driver(tmp_path):
    """The environment of an agent that has every kind of identity."""
    (tmp_path / "irsa").write_text("driver-irsa\n")
    (tmp_path / "eks").write_text("driver-eks")
    return POD_IDENTITY | {
        "AWS_ACCESS_KEY_ID": "driver-id",
        "AWS_SECRET_ACCESS_KEY": "driver-key",
        "AWS_ROLE_ARN": "arn:aws:iam::111122223333:role/driver",
        "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "irsa"),
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://driver.test/v1",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(tmp_path / "eks"),
        "AWS_REGION": "eu-west-1",
        "UNRELATED": "driver-other",
    }


def test_the_driver_passes_all_of_its_sources_as_files(driver):
    identity = resolve(request(), driver)
    assert identity.environment == {
        "AWS_PROFILE": "default",
        "AWS_CONFIG_FILE": "/credentials/config",
        "AWS_SHARED_CREDENTIALS_FILE": "/credentials/credentials",
        "AWS_ROLE_ARN": driver["AWS_ROLE_ARN"],
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/credentials/sts-token",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://driver.test/v1",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "/credentials/pod-identity-token",
        "AWS_REGION": "eu-west-1",
    }
    assert identity.files["sts-token"] == "driver-irsa"
    assert identity.files["pod-identity-token"] == "driver-eks"
    assert "aws_secret_access_key = driver-key\n" in identity.files["credentials"]
    assert "driver-key" not in repr(identity)


def test_a_driver_without_sources_leaves_the_instance_profile_to_the_daemon():
    assert resolve(request(), {"AWS_ACCESS_KEY_ID": ""}).environment == {}
    assert resolve(request(), NO_METADATA).environment == NO_METADATA


def test_the_drivers_key_follows_its_role_and_its_keys_but_not_its_tokens(driver, tmp_path):
    """A daemon may never read its keys again, so new pods must not join one with old keys."""
    key = resolve(request(), driver).key
    (tmp_path / "irsa").write_text("rotated")
    assert resolve(request(), driver).key == key
    assert resolve(request(), driver | {"AWS_SECRET_ACCESS_KEY": "new"}).key != key
    assert resolve(request(), driver | {"AWS_ROLE_ARN": ROLE}).key != key


def test_a_missing_driver_token_is_not_replaced_by_the_instance_profile(driver, tmp_path):
    (tmp_path / "irsa").unlink()
    with pytest.raises(IdentityUnavailable, match="AWS_WEB_IDENTITY_TOKEN_FILE"):
        resolve(request(), driver)


@pytest.mark.parametrize("role", [ROLE, None])
@pytest.mark.parametrize(
    "asked", [pod_request(), request(secrets=KEYS), request("no-sign-request")]
)
def test_no_other_identity_holds_anything_of_the_drivers(driver, asked, role):
    identity = resolve(asked, driver, role)
    assert "driver" not in str([identity.environment, identity.files])
    assert identity.environment["AWS_EC2_METADATA_DISABLED"] == "true"


def test_a_pod_uses_irsa_when_annotated_and_otherwise_pod_identity():
    irsa = resolve(pod_request("region x"), NO_METADATA | POD_IDENTITY)
    assert irsa.environment == NO_METADATA | {
        "AWS_ROLE_ARN": ROLE,
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/credentials/sts-token",
        "AWS_REGION": "x",
        "AWS_DEFAULT_REGION": "x",
    }
    assert irsa.files == {"sts-token": "sts-one", "pod-identity-token": "eks-one"}
    assert resolve(pod_request(), NO_METADATA | POD_IDENTITY, None).environment == NO_METADATA | {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://agent.test/v1",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "/credentials/pod-identity-token",
    }


def test_pods_share_only_within_a_service_account_and_role():
    key = resolve(pod_request("region x")).key
    assert resolve(pod_request("region x", label="rotated")).key == key
    assert resolve(pod_request("region x", account="other")).key != key
    assert resolve(pod_request("region x", namespace="other")).key != key
    assert resolve(pod_request("region x"), role=ROLE + "2").key != key


def test_tokens_in_secrets_win_over_those_in_the_context():
    context = pod_context() | {TOKENS: tokens("context")}
    assert resolve(request("region x", attributes=context)).files["sts-token"] == "sts-context"
    both = request("region x", attributes=context, secrets={TOKENS: tokens("secret")})
    assert resolve(both).files["sts-token"] == "sts-secret"


def test_a_republish_asks_nobody_for_the_role():
    asked = pod_request()
    identities = Identities(NO_METADATA, lambda *_: pytest.fail("the role was looked up"))
    assert identities.renew(asked, Authentication.POD).files["sts-token"] == "sts-one"


@pytest.mark.parametrize(
    ("asked", "role", "message"),
    [
        (request(attributes={"authenticationSource": "pod"}), ROLE, "podInfoOnMount"),
        (request(attributes=pod_context()), ROLE, "tokenRequests"),
        (request(attributes=pod_context() | {TOKENS: '["hunter2"]'}), ROLE, "not in the form"),
        (request(attributes=pod_context() | {TOKENS: "hunter2"}), ROLE, "not in the form"),
        (pod_request(), ROLE, "stsRegion"),
        (pod_request(), None, "s3.podIdentityEndpoint"),
        (request(secrets={"password": "hunter2"}), None, "it has only 'password'"),
        (request(secrets={"access_key": "hunter2"}), None, "has no key_id"),
        (request(attributes={"authenticationSource": "secret"}), None, "an empty one"),
        (request(secrets=KEYS | {"access_key": "hunter2\nregion = x"}), None, "one word"),
        (request(secrets=KEYS | {"ca.crt": "hunter2"}), None, "PEM"),
    ],
)
def test_an_unusable_identity_is_explained_without_its_secret(asked, role, message):
    with pytest.raises(VolumeError, match=message) as refusal:
        resolve(asked, role=role)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "names",
    [
        ("key_id", "access_key"),
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("accessKeyID", "secretAccessKey"),
        ("accesskey", "secretkey"),
    ],
)
def test_a_secrets_usual_spellings_work(names):
    identity = resolve(request(secrets=dict(zip(names, ("id\n", " key"), strict=True))))
    assert identity.files["credentials"] == (
        "[default]\naws_access_key_id = id\naws_secret_access_key = key\n"
    )


def test_different_secrets_never_share():
    secrets = [KEYS, KEYS | {"access_key": "x"}, KEYS | {"session_token": "x"}]
    assert len({resolve(request(secrets=s)).key for s in [*secrets, KEYS | {"ca.crt": PEM}]}) == 4


def test_only_certificates_are_taken_from_a_ca_file():
    identity = resolve(request(secrets=KEYS | {"ca.crt": f"a private key\n{PEM}"}))
    assert identity.files["ca.crt"] == PEM
    assert identity.environment["AWS_CA_BUNDLE"] == "/credentials/ca.crt"


@pytest.fixture
def metadata():
    """A local model of instance metadata, which answers only with its session token."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.answer(200, b"session")

        def do_GET(self):
            known = self.headers["X-aws-ec2-metadata-token"] == "session"
            self.answer(200 if known else 401, b"from-metadata")

        def answer(self, status, body):
            seen.append(self.path)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, seen
        server.shutdown()


def test_where_the_sts_region_comes_from(metadata):
    environ, seen = metadata

    def region(asked, **more):
        return resolve(asked, environ | more).environment["AWS_REGION"]

    assert region(pod_request("region b", attributes={"stsRegion": "a"}), AWS_REGION="c") == "a"
    assert region(pod_request("region b"), AWS_REGION="c") == "b"
    assert region(pod_request(), AWS_REGION="c", AWS_DEFAULT_REGION="d") == "c"
    assert region(pod_request(), AWS_DEFAULT_REGION="d") == "d"
    with pytest.raises(VolumeError, match="none is known"):
        region(pod_request(), **NO_METADATA)
    assert seen == []
    assert region(pod_request()) == "from-metadata"
    assert seen == ["/latest/api/token", "/latest/meta-data/placement/region"]


class Accounts:
    """An API server with one answer, and a clock."""

    def __init__(self):
        self.role, self.failure, self.requests, self.now = ROLE, None, 0, 0

    def get(self, path):
        self.requests += 1
        if self.failure is not None:
            raise ApiError(self.failure, "refused")
        return {"metadata": {"annotations": {"eks.amazonaws.com/role-arn": self.role}}}


def test_roles_are_shared_briefly_and_outlast_an_outage():
    api = Accounts()
    role_of = ServiceAccountRoles(api, lambda: api.now)
    assert [role_of("a", "b"), role_of("a", "b"), api.requests] == [ROLE, ROLE, 1]
    api.role, api.now = ROLE + "2", 10
    assert role_of("a", "b") == ROLE + "2"
    api.failure, api.now = 0, 20
    assert role_of("a", "b") == ROLE + "2"
    with pytest.raises(IdentityUnavailable, match="a/unseen"):
        role_of("a", "unseen")
    api.failure, api.now = 404, 30
    with pytest.raises(IdentityUnavailable, match="404"):
        role_of("a", "b")
    api.failure, api.role = None, "my-role"
    with pytest.raises(VolumeError, match="not an ARN"):
        role_of("a", "b")


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("key a/long+secret/value=.", "key [redacted]."),
        ("?k=a%2Flong%2Bsecret%2Fvalue%3D&x", "?k=[redacted]&x"),
        ("user data cannot list data-set", "user [redacted] cannot list data-set"),
        ("token eyJhbGciOiJSUzI1.eyJzdWIi.c2ln expired", "token [redacted] expired"),
        ("<Id>ASIAAAAAAAAAAAAAAAAA</Id>", "<Id>[redacted]</Id>"),
        ("X-Amz-Security-Token: abc", "X-Amz-Security-Token: [redacted]"),
        ("http://me:pw@proxy:3128", "http://[redacted]@proxy:3128"),
        ("via me:pw@proxy:3128", "via [redacted]@proxy:3128"),
        ("SignatureDoesNotMatch: check it", "SignatureDoesNotMatch: check it"),
    ],
)
def test_redaction(text, want):
    assert redact(text, ["a/long+secret/value=", "data", ""]) == want
