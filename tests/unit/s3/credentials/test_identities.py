"""Which identity a publish gets, and what the daemon is told about it."""

import configparser
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agent.kube.client import ApiError
from agent.kube.trim import trim_node
from agent.s3.credentials import Identities, SecretReferences, ServiceAccountRoles
from agent.s3.credentials.redaction import redact
from agent.s3.model import IdentityUnavailable, Policy, VolumeError
from agent.s3.volume import Authentication, parse_volume
from agent.s3.volume.attributes import read_attributes
from tests.support.volumes import INLINE, KEYS, TOKENS, command, pod_context, request, tokens

ROLE = "arn:aws:iam::111122223333:role/app"
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}
POD_IDENTITY = {"EKS_POD_IDENTITY_AGENT_CONTAINER_CREDENTIALS_FULL_URI": "http://agent.test/v1"}
VOLUME_ROLE = {"roleArn": "arn:aws:iam::444455556666:role/path/bucket-owner"}
EC2 = {
    "metadata": {"labels": {"topology.kubernetes.io/region": "eu-north-1"}},
    "spec": {"providerID": "aws:///eu-north-1a/i-0"},
}
POLICY = Policy(inline_volumes=True)
PEM = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"


def resolve(asked, environ=NO_METADATA, role=ROLE, node=None):
    identities = Identities(environ, lambda *_: role, lambda: node and trim_node(node))
    return identities.resolve(asked, parse_volume(asked, POLICY))


def daemon(asked, *arguments, backend="mountpoint", **keywords):
    """The command that would be run, and its identity."""
    identity = resolve(asked, *arguments, **keywords)
    parsed = parse_volume(asked, POLICY)
    return command(parsed, backend, environment=identity.environment), identity


def providers(run, identity):
    """What mount-s3 would try with this command, by the order of its runtime's default chain."""
    environment = run.environment
    if "--no-sign-request" in run.arguments:
        return []
    if profile := next((a for a in run.arguments if a.startswith("--profile=")), None):
        return [profile_source(identity, profile.partition("=")[2])]
    tried = [name for name in ("AWS_PROFILE", "AWS_ROLE_ARN") if name in environment]
    if url := environment.get("AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        return [*tried, url]
    return tried if "AWS_EC2_METADATA_DISABLED" in environment else [*tried, "the node's role"]


def profiles(identity):
    parser = configparser.ConfigParser(interpolation=None)
    name = identity.environment["AWS_CONFIG_FILE"].removeprefix("/credentials/")
    parser.read_string({**identity.files, **identity.profiles}[name])
    return parser


def profile_source(identity, name):
    if name == "default":
        return identity.files["credentials"].split()[3]
    settings = profiles(identity)[f"profile {name}"]
    if token := settings.get("web_identity_token_file"):
        source = identity.files[token.removeprefix("/credentials/")]
    else:
        source = settings.get("credential_source") or profile_source(
            identity, settings["source_profile"]
        )
    return f"{source} > {settings['role_arn'].rpartition('/')[2]}"


def without(environ, *words):
    return {name: value for name, value in environ.items() if not any(w in name for w in words)}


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


@pytest.mark.parametrize(
    ("lacks", "alone", "with_role"),
    [
        pytest.param((), "driver-id", "driver-id", id="keys"),
        pytest.param(("KEY",), "driver-irsa > driver", "driver-irsa > driver", id="irsa"),
        pytest.param(("KEY", "ROLE"), "http://driver.test/v1", "EcsContainer", id="pod-identity"),
        pytest.param(("KEY", "ROLE", "URI"), "the node's role", "Ec2InstanceMetadata", id="none"),
    ],
)
def test_the_drivers_daemon_tries_only_the_first_source_that_is_set_up(
    driver, lacks, alone, with_role
):
    environ = without(driver, *lacks)
    assert providers(*daemon(request(), environ)) == [alone]
    run, identity = daemon(request(attributes=VOLUME_ROLE), environ)
    assert providers(run, identity) == [f"{with_role} > bucket-owner"]
    assert "AWS_ROLE_ARN" not in run.environment  # rclone would prefer it to the profile.


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"AWS_ROLE_ARN": ROLE}, "no AWS_WEB_IDENTITY_TOKEN_FILE"),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://a.test"}, "no AWS_CONTAINER_AUTH"),
        ({"AWS_ROLE_ARN": "arn:a\nb = c", "AWS_WEB_IDENTITY_TOKEN_FILE": __file__}, "not an ARN"),
        (
            {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://a.test:port/",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": __file__,
            },
            "FULL_URI must be a URL",
        ),
    ],
)
def test_a_driver_role_that_is_set_up_wrongly_is_not_passed_over(environ, message):
    with pytest.raises(VolumeError, match=message):
        resolve(request(), environ)


def test_the_drivers_sources_are_files(driver):
    identity = resolve(request(), driver)
    assert identity.environment == {
        "AWS_PROFILE": "default",
        "AWS_CONFIG_FILE": "/credentials/config",
        "AWS_SHARED_CREDENTIALS_FILE": "/credentials/credentials",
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
    irsa = without(driver, "KEY")
    changes = [{}, {"AWS_ROLE_ARN": ROLE}, {"AWS_ENDPOINT_URL_STS": "sts.test"}]
    assert len({key, *(resolve(request(), irsa | change).key for change in changes)}) == 4


def test_a_key_does_not_follow_what_is_known_of_the_node(driver):
    environ = without(driver, "KEY", "REGION")
    for asked in (request(), request(secrets=KEYS, attributes=VOLUME_ROLE)):
        assert resolve(asked, environ, node=EC2).key == resolve(asked, environ).key


def test_daemons_with_keys_keep_the_sharing_keys_of_the_first_release():
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}
    asked = (request(), request(secrets=KEYS), request("no-sign-request"))
    released = ["21e2bbde03df", "e8090efa3f0a", "f18c4e0ba9b5"]
    assert [resolve(one, keys, node=EC2).key[:12] for one in asked] == released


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
    assert "driver" not in str([identity.environment, identity.files, identity.profiles])
    assert identity.environment["AWS_EC2_METADATA_DISABLED"] == "true"


@pytest.mark.parametrize(
    ("asked", "role", "tried"),
    [
        pytest.param(request(secrets=KEYS), None, ["tenant-key-id"], id="secret"),
        pytest.param(pod_request(), ROLE, ["sts-one > app"], id="irsa"),
        pytest.param(pod_request(), None, ["http://agent.test/v1"], id="pod-identity"),
        pytest.param(request("no-sign-request"), None, [], id="anonymous"),
        pytest.param(
            request(secrets=KEYS, attributes=VOLUME_ROLE | INLINE),
            None,
            ["tenant-key-id > bucket-owner"],
            id="role-from-a-secret",
        ),
        pytest.param(
            pod_request(attributes=VOLUME_ROLE),
            ROLE,
            ["sts-one > app > bucket-owner"],
            id="role-from-irsa",
        ),
        pytest.param(
            pod_request(attributes=VOLUME_ROLE),
            None,
            ["EcsContainer > bucket-owner"],
            id="role-from-pod-identity",
        ),
    ],
)
def test_on_ec2_a_daemon_finds_the_region_and_bandwidth_but_never_the_nodes_role(
    metadata, asked, role, tried
):
    environ, seen = metadata
    run, identity = daemon(asked, environ | POD_IDENTITY, role, EC2)
    assert "AWS_EC2_METADATA_DISABLED" not in run.environment
    assert providers(run, identity) == tried
    assert seen == []


@pytest.mark.parametrize(
    ("options", "environ", "node", "off"),
    [
        pytest.param([], NO_METADATA, EC2, True, id="the-operator-turned-it-off"),
        pytest.param([], {}, None, True, id="node-not-seen-yet"),
        pytest.param([], {}, EC2 | {"spec": {"providerID": "gce://a"}}, True, id="another-cloud"),
        pytest.param(["endpoint-url https://s3.test"], {}, EC2, True, id="another-store"),
        pytest.param(
            ["endpoint-url https://bucket.vpce-1a.s3.eu-north-1.vpce.amazonaws.com"],
            {},
            EC2,
            False,
            id="vpc",
        ),
    ],
)
def test_where_metadata_stays_off(options, environ, node, off):
    environment = resolve(request(*options, secrets=KEYS), environ, node=node).environment
    assert ("AWS_EC2_METADATA_DISABLED" in environment) is off
    assert "AWS_REGION" not in environment  # It would be fatal for a bucket in another region.


@pytest.mark.parametrize(
    "typed", ["sts.test", "https://sts.test", "https://sts.test:443/", " sts.test:443\n"]
)
def test_each_backend_gets_the_sts_endpoint_in_its_own_form(typed):
    asked = pod_request("region x", "read-only")
    environ = NO_METADATA | {"AWS_ENDPOINT_URL_STS": typed}
    assert daemon(asked, environ)[0].environment["AWS_ENDPOINT_URL_STS"] == "sts.test"
    rclone, _ = daemon(asked, environ, backend="rclone")
    assert rclone.environment["AWS_ENDPOINT_URL_STS"].startswith("https://sts.test")


@pytest.mark.parametrize(
    "typed", ["http://sts.test:8700", "http://sts.test", "sts.test:9000", "https://sts.test/path"]
)
def test_an_sts_endpoint_that_mount_s3_cannot_use_is_refused_only_where_it_matters(typed):
    asked = pod_request("region x", "read-only")
    environ = NO_METADATA | {"AWS_ENDPOINT_URL_STS": typed}
    with pytest.raises(VolumeError, match=r"AWS_ENDPOINT_URL_STS is .*sts\.test.* port 443"):
        daemon(asked, environ)
    rclone, _ = daemon(asked, environ, backend="rclone")
    assert rclone.environment["AWS_ENDPOINT_URL_STS"].endswith(typed)
    assert providers(*daemon(request(secrets=KEYS), environ)) == ["tenant-key-id"]


def test_a_start_that_got_no_credentials_names_their_provider():
    identity = resolve(pod_request("region x", attributes=VOLUME_ROLE))
    message = identity.explain("sts-one: No signing credentials available")
    assert re.search("^.redacted.*/bucket-owner, assumed .*/app, .*account team/app", message)
    assert identity.explain("Access Denied") == "Access Denied"


def test_a_password_in_the_sts_endpoint_is_refused_and_not_shown():
    environ = NO_METADATA | {"AWS_ENDPOINT_URL_STS": "https://me:hunter2@sts.test"}
    with pytest.raises(VolumeError, match=r"^the agent's AWS_ENDPOINT_URL_STS must be [^@]*$"):
        resolve(pod_request("region x"), environ)


def test_a_volumes_role_has_its_external_id_its_region_and_a_daemon_of_its_own():
    def with_role(*options, node=None, **attributes):
        return resolve(request(*options, secrets=KEYS, attributes=attributes), node=node)

    def setting(identity, name):
        return profiles(identity)["profile volume"].get(name)

    plain, external = with_role(**VOLUME_ROLE), with_role(**VOLUME_ROLE, external_id="a=b:c/d")
    assert [setting(one, "external_id") for one in (plain, external)] == [None, "a=b:c/d"]
    assert len({one.key for one in (with_role(), plain, external, with_role(roleArn=ROLE))}) == 4
    assert setting(plain, "region") == "us-east-1"
    assert setting(with_role("region b", **VOLUME_ROLE), "region") == "b"
    assert setting(with_role("region b", **VOLUME_ROLE, node=EC2), "region") == "eu-north-1"
    assert with_role(**VOLUME_ROLE, stsRegion="a").environment["AWS_REGION"] == "a"


@pytest.mark.parametrize(
    ("options", "attributes", "message"),
    [
        ([], {"roleArn": "bucket-owner"}, "roleArn.*arn:aws:iam::"),
        ([], {"roleArn": f"{ROLE}\ncredential_process = x"}, "roleArn"),
        ([], VOLUME_ROLE | {"externalId": "a\ncredential_process = x"}, "externalId"),
        ([], {"externalId": "abc"}, "externalId needs roleArn"),
        ([], {"roleArm": ROLE}, "did you mean roleArn"),
        ([], {"assume-role": ROLE}, "did you mean roleArn"),
        ([], {"role": ROLE}, "did you mean roleArn"),
        (["no-sign-request"], VOLUME_ROLE, "no-sign-request"),
        ([], VOLUME_ROLE, "AWS_EC2_METADATA_DISABLED turns its instance profile off"),
        ([], VOLUME_ROLE | INLINE | {"authenticationSource": "driver"}, "never get the driver's"),
        ([], VOLUME_ROLE | INLINE, "the pod's identity needs"),
    ],
)
def test_a_role_that_cannot_be_assumed_is_refused(options, attributes, message):
    with pytest.raises(VolumeError, match=message):
        resolve(request(*options, attributes=attributes))


def test_a_pod_uses_irsa_when_annotated_and_otherwise_pod_identity():
    irsa = resolve(pod_request("region x"), NO_METADATA | POD_IDENTITY)
    assert profile_source(irsa, irsa.environment["AWS_PROFILE"]) == "sts-one > app"
    assert irsa.environment["AWS_REGION"] == irsa.environment["AWS_DEFAULT_REGION"] == "x"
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
    identities = Identities(NO_METADATA, lambda *_: pytest.fail("the role was looked up"), dict)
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
    assert resolve(pod_request(), environ, node=EC2).environment["AWS_REGION"] == "eu-north-1"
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


class Objects:
    """An API server with one PV and one pod, whose volumes may name a Secret, and a clock."""

    def __init__(self, reference):
        self.source = {"csi": {"nodePublishSecretRef": reference} if reference else {}}
        self.failure, self.requests, self.now = None, 0, 0
        self.references = SecretReferences(self, lambda: self.now)

    def find(self, path):
        self.requests += 1
        if self.failure is not None:
            raise ApiError(self.failure, "refused")
        volumes = [{"name": "other", "emptyDir": {}}, {"name": "pv", **self.source}]
        return {
            "/api/v1/persistentvolumes/pv": {"spec": self.source},
            "/api/v1/namespaces/team/pods/app": {"spec": {"volumes": volumes}},
        }.get(path)

    def check(self, *options, **fields):
        """The refusal, or None."""
        asked = request(*options, **fields)
        try:
            return self.references.check(asked, parse_volume(asked, POLICY))
        except VolumeError as error:
            return str(error)


def test_an_empty_secret_gives_neither_the_drivers_identity_nor_the_pods():
    api = Objects({"namespace": "team", "name": "keys"})
    assert "names Secret team/keys, which is empty" in api.check()
    pod = {"csi.storage.k8s.io/pod.namespace": "team", "csi.storage.k8s.io/pod.name": "app"}
    assert "names Secret keys, which" in Objects({"name": "keys"}).check(attributes=INLINE | pod)
    assert Objects(None).check(attributes=INLINE | pod) is None
    assert Objects(None).check() is None


def test_a_volume_that_leaves_no_doubt_about_its_identity_costs_no_request():
    api = Objects({"name": "keys"})
    assert api.check(attributes={"authentication-source": "driver"}) is None
    assert api.check(secrets=KEYS) is api.check("no-sign-request") is None
    assert api.requests == 0


@pytest.mark.parametrize("failure", [0, 403, 500])
def test_a_mount_waits_while_an_empty_secret_cannot_be_told_from_none(failure):
    api = Objects(None)
    assert api.check() is None
    api.failure, api.now = failure, 10
    pod = {"csi.storage.k8s.io/pod.namespace": "team", "csi.storage.k8s.io/pod.name": "app"}
    for fields in ({}, {"name": "never-seen"}, {"attributes": INLINE | pod}):
        with pytest.raises(IdentityUnavailable, match="the mount waits"):
            api.check(**fields)
    api.failure = None
    assert api.check() is None
    with pytest.raises(IdentityUnavailable, match="does not have it"):
        api.check(name="no-such-pv")


def test_a_secret_for_staging_alone_does_not_give_the_drivers_identity():
    api = Objects(None)
    api.source["csi"]["nodeStageSecretRef"] = {"namespace": "team", "name": "keys"}
    assert "name it in nodePublishSecretRef" in api.check()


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


def test_a_stray_attribute_that_only_sounds_like_a_role_is_a_warning():
    known, warnings = read_attributes([("team-role", "reader")], inline=False)
    assert (known, len(warnings)) == ({}, 1)


@pytest.mark.parametrize(
    ("options", "sts", "node", "fixed"),
    [
        pytest.param([], "us-west-2", EC2, False, id="found-from-the-nodes-region"),
        pytest.param([], "us-west-2", None, True, id="no-metadata-to-start-from"),
        pytest.param([], "us-gov-west-1", EC2, True, id="another-partition"),
        pytest.param(["endpoint-url https://s3.test"], "us-west-2", EC2, True, id="another-store"),
    ],
)
def test_the_region_of_sts_is_not_taken_for_the_buckets(options, sts, node, fixed):
    for asked in (
        pod_request(*options, attributes={"stsRegion": sts}),
        request(*options, secrets=KEYS, attributes=VOLUME_ROLE | {"stsRegion": sts}),
    ):
        environment = daemon(asked, {"AWS_REGION": "eu-north-1"}, node=node)[0].environment
        assert environment["AWS_DEFAULT_REGION"] == sts
        assert environment.get("AWS_REGION") == (sts if fixed else None)


@pytest.mark.parametrize("failure", ["No signing credentials", "not serving (--mount-timeout)"])
def test_only_a_role_behind_a_proxy_is_told_about_the_route_to_sts(failure):
    def is_told(attributes):
        identity = resolve(request(secrets=KEYS, attributes=attributes))
        return "STS needs a direct route" in identity.explain(failure)

    proxy = {"mountpointEnv.HTTPS_PROXY": "http://proxy.test:3128"}
    assert [is_told(a) for a in (VOLUME_ROLE | proxy, VOLUME_ROLE, proxy)] == [True, False, False]
