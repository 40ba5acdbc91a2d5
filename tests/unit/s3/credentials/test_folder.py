"""A daemon's credential files through rotation, departing pods and a change of agent."""

import os

import pytest

from agent.s3.credentials import CredentialFolder, Identities
from agent.s3.model import IdentityUnavailable, Policy
from agent.s3.volume import parse_volume
from tests.support.volumes import KEYS, TOKENS, pod_context, request, tokens


def credentials(asked, environ=None):
    authentication = parse_volume(asked, Policy()).authentication
    return Identities(environ or {}, lambda *_: None, lambda: None).renew(asked, authentication)


def pod(label, year, account="app"):
    secrets = {TOKENS: tokens(label, f"{year}-01-01T00:00:00Z")}
    return credentials(request(attributes=pod_context(account), secrets=secrets))


def secret(access_key):
    return credentials(request(secrets=KEYS | {"access_key": access_key}))


@pytest.fixture
def reopen(tmp_path):
    """Each call is the folder as a new agent finds it."""
    return lambda: CredentialFolder(tmp_path, os.getgid())


def shown(folder, name="sts-token"):
    return (folder.visible / name).read_text().split()[-1]


def test_the_daemon_can_read_only_the_visible_files(reopen, tmp_path):
    reopen().put("../../target", secret("first"))
    modes = {str(p.relative_to(tmp_path)): p.stat().st_mode & 0o777 for p in tmp_path.rglob("*")}
    assert modes == {
        "state.json": 0o600,
        "visible": 0o750,
        "visible/config": 0o640,
        "visible/credentials": 0o640,
    }


def test_a_republish_with_nothing_new_writes_nothing(reopen, monkeypatch):
    reopen().put("a", pod("a", 2030))
    monkeypatch.setattr(os, "replace", lambda *_: pytest.fail("a file was written"))
    reopen().put("a", pod("a", 2030))


def test_the_longest_lived_token_is_shown_and_a_remaining_pods_takes_over(reopen):
    folder = reopen()
    folder.put("a", pod("a", 2030))
    folder.put("b", pod("b", 2032))
    folder.put("a", pod("a2", 2031))
    assert shown(folder) == "sts-b"
    reopen().drop("b")
    assert (shown(folder), shown(folder, "pod-identity-token")) == ("sts-a2", "eks-a2")


def test_a_bundle_that_many_pods_bring_is_stored_once(reopen, tmp_path):
    bundle = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n" * 4000
    folder = reopen()
    for target in range(20):
        folder.put(str(target), credentials(request(secrets=KEYS | {"ca.crt": bundle})))
    assert (folder.visible / "ca.crt").read_text() == bundle
    assert (tmp_path / "state.json").stat().st_size < 2 * len(bundle)


def test_another_identity_never_overwrites_a_daemons(reopen):
    reopen().put("a", pod("a", 2030))
    for other in (pod("b", 2040, account="other"), secret("x"), credentials(request())):
        with pytest.raises(IdentityUnavailable, match="restart the pod"):
            reopen().put("a", other)
    assert shown(reopen()) == "sts-a"


def test_rotated_keys_take_over_once_every_pod_has_brought_them(reopen):
    folder = reopen()
    folder.put("a", secret("old"))
    folder.put("b", secret("old"))
    folder.put("a", secret("new"))
    assert shown(folder, "credentials") == "old"
    reopen().put("b", secret("new"))
    assert shown(folder, "credentials") == "new"
    assert reopen().redact("old, new") == "[redacted], [redacted]"


def test_a_pod_with_the_old_keys_cannot_join_a_daemon_that_has_the_new(reopen):
    folder = reopen()
    folder.put("a", secret("old"))
    folder.put("a", secret("new"))
    with pytest.raises(IdentityUnavailable, match="Secret has changed"):
        folder.put("b", secret("old"))
    folder.put("a", secret("old"))
    folder.put("b", secret("old"))
    assert shown(folder, "credentials") == "old"


def test_the_drivers_token_is_refreshed_and_kept_when_unreadable(reopen, tmp_path_factory):
    token = tmp_path_factory.mktemp("driver") / "token"
    environ = {"AWS_ROLE_ARN": "arn:x", "AWS_WEB_IDENTITY_TOKEN_FILE": str(token)}
    identities = Identities(environ, lambda *_: None, lambda: None)
    token.write_text("first")
    reopen().put("a", credentials(request(), environ))
    reopen().put("b", credentials(request(), environ))
    token.write_text("second")
    reopen().refresh_driver(identities)
    reopen().drop("a")
    token.unlink()
    reopen().refresh_driver(identities)
    assert shown(reopen()) == "second"
    assert reopen().redact("second") == "[redacted]"


@pytest.mark.parametrize("by", ["refresh", "republish"])
def test_what_the_driver_no_longer_has_leaves_the_folder(reopen, by):
    keys = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "driver-key"}
    irsa = {"AWS_ROLE_ARN": "arn:x", "AWS_WEB_IDENTITY_TOKEN_FILE": __file__}
    ca = {"ca.crt": "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n"}
    asked = request(attributes={"authenticationSource": "driver"}, secrets=ca)

    def files_with(environ):
        folder = reopen()
        if by == "refresh":
            folder.refresh_driver(Identities(environ, lambda *_: None, lambda: None))
        else:
            folder.put("a", credentials(asked, environ))
        return {file.name: file.read_text() for file in folder.visible.iterdir()}

    reopen().put("a", credentials(asked, keys | irsa))
    first = files_with(keys | irsa)
    assert set(first) == {"credentials", "config", "sts-token", "ca.crt"}
    left = files_with(irsa)
    assert set(left) == {"config", "sts-token", "ca.crt"}
    # With no keys at all, a daemon of the first release would go on to the node's role.
    assert "aws_secret_access_key = withdrawn" in left["config"]
    assert set(files_with({})) == {"config", "ca.crt"}
    assert files_with(keys | irsa) == first


def test_a_daemon_and_its_replacement_with_another_role_each_keep_their_profile(reopen):
    asked, files = request(), {}
    for role in ("arn:old", "arn:new"):
        environ = {"AWS_ROLE_ARN": role, "AWS_WEB_IDENTITY_TOKEN_FILE": __file__}
        identities = Identities(environ, lambda *_: None, lambda: None)
        identity = identities.resolve(asked, parse_volume(asked, Policy()))
        reopen().put("a", identity)
        reopen().refresh_driver(identities)
        files[role] = reopen().visible / os.path.basename(identity.environment["AWS_CONFIG_FILE"])
    assert all(f"role_arn = {role}\n" in file.read_text() for role, file in files.items())


def test_the_drivers_keys_never_reach_another_identitys_folder(reopen):
    reopen().put("a", secret("tenant"))
    environ = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "driver"}
    reopen().refresh_driver(Identities(environ, lambda *_: None, lambda: None))
    assert shown(reopen(), "credentials") == "tenant"


@pytest.mark.parametrize("damage", ["", "{", "[]", '{"owner": "x", "offers": {"a": {}}}'])
def test_a_damaged_record_keeps_the_files_and_is_rebuilt(reopen, tmp_path, damage):
    reopen().put("a", pod("a", 2030))
    (tmp_path / "state.json").write_text(damage)
    assert shown(reopen()) == "sts-a"
    reopen().put("a", pod("a2", 2031))
    assert shown(reopen()) == "sts-a2"
