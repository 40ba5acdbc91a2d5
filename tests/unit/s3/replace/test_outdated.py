"""Which daemons are outdated, and which of them are replaced unasked."""

import dataclasses
import os
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from agent import __version__
from agent.s3.credentials import CredentialFolder, Credentials
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.etc import read_trust
from agent.s3.model import Policy
from agent.s3.replace.outdated import (
    Assessor,
    Cause,
    by_files,
    by_release,
    is_replaced_unasked,
    old_keys,
)
from agent.s3.stored import Target, Trust
from tests.support.fake_daemons import RECORD, new_daemon, start


@pytest.mark.parametrize(
    ("cause", "policy", "read_only", "refused", "unasked"),
    [
        (Cause.RELEASE, "read-only", True, False, True),
        (Cause.RELEASE, "read-only", False, True, False),
        (Cause.RELEASE, "all", False, False, True),
        (Cause.RELEASE, "never", True, False, False),
        (Cause.KEYS, "read-only", False, False, False),
        (Cause.KEYS, "never", False, True, True),
        (Cause.TRUST, "never", False, False, True),
    ],
)
def test_what_is_replaced_unasked(cause, policy, read_only, refused, unasked):
    assert (
        is_replaced_unasked(
            cause, policy, read_only=read_only, refused=refused, keeps_folders=False
        )
        is unasked
    )


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        pytest.param(Trust("keys", "", ""), None, id="unchanged"),
        pytest.param(Trust("other", "", ""), Cause.KEYS, id="rotated"),
        pytest.param(Trust("", "", ""), Cause.TRUST, id="keys-gave-way-to-a-role"),
        pytest.param(Trust("keys", "", "", has_token=True), None, id="keys-outrank-a-new-role"),
        pytest.param(Trust("other", "", "ca"), Cause.TRUST, id="a-ca-outranks-keys"),
    ],
)
def test_changed_files(now, cause):
    outdated = by_files(Trust("keys", "", ""), now)
    assert (outdated and outdated.cause) is cause


def test_keys_that_change_again_are_a_new_reason():
    then = Trust("revoked", "", "")
    assert by_files(then, Trust("mistyped", "", "")) != by_files(then, Trust("good", "", ""))


def test_another_backend_build_or_release_is_outdated():
    recipe, current = RECORD.recipe, replace(RECORD, release=__version__)
    copy = Copy(recipe.backend, recipe.copy, "", recipe.version, "")
    assert by_release(current, copy) is None
    assert "release 0.1.0" in by_release(RECORD, copy).words
    assert "release 0.2.0 of" in by_release(replace(RECORD, release="0.2.0+adopted"), copy).words
    assert (
        "the agent has 9.9" in by_release(current, dataclasses.replace(copy, version="9.9")).words
    )
    assert "another build" in by_release(current, dataclasses.replace(copy, digest="other")).words


@pytest.mark.parametrize(
    ("release", "version", "environment", "words"),
    [
        pytest.param("0.2.0", "1.24.0", {}, "cut a listing short", id="an-old-mount-s3"),
        pytest.param("", "1.25.0", {"AWS_ROLE_ARN": "r"}, "the node's role", id="a-role-of-0.1.0"),
        pytest.param("0.2.0", "1.25.0", {"AWS_ROLE_ARN": "r"}, "", id="merely-old"),
    ],
)
def test_a_daemon_that_can_give_wrong_results_is_replaced_whatever_the_policy(
    tmp_path, release, version, environment, words
):
    daemon, _ = rotating(tmp_path)
    recipe = replace(RECORD.recipe, version=version, environment=environment)
    daemon.save(recipe=recipe, release=release)
    copy = Copy("mountpoint", "digest", "", "1.25.0", "")
    planner, trust = SimpleNamespace(policy=Policy()), daemon.record.trust
    outdated = Assessor(planner, lambda: copy, lambda _: trust, set).assess(daemon)
    assert words in outdated.words
    assert is_replaced_unasked(
        outdated.cause, "never", read_only=False, refused=False, keeps_folders=False
    ) == bool(words)


def keys(text):
    return Credentials("secret", {"credentials": text}, (text,), 0)


def rotating(tmp_path, profile="default", leaving=()):
    """A mount-s3 with the pods `a` and `b` and the keys "old", and what assesses it."""
    daemon = new_daemon(tmp_path / "daemon")
    del daemon.offer
    daemon.credentials = CredentialFolder(tmp_path / "credentials", os.getgid())
    start(daemon)
    for pod in "ab":
        with daemon.attach(pod, Target(pod, None, False), keys("old")):
            pass

    def trust(_):
        return read_trust(daemon.credentials.visible, None)

    recipe = replace(RECORD.recipe, backend="mountpoint", environment={"AWS_PROFILE": profile})
    daemon.save(trust=trust(daemon), recipe=recipe, release=__version__)
    return daemon, Assessor(None, lambda: None, trust, lambda: leaving)


@pytest.mark.parametrize(("leaving", "shown"), [("", "old"), ("b", "new")])
def test_new_keys_wait_for_every_pod_but_a_terminating_one(tmp_path, leaving, shown):
    daemon, assessor = rotating(tmp_path, leaving=set(leaving))
    assert old_keys(daemon) == ""
    daemon.offer("a", keys("new"))
    assert bool(assessor.assess(daemon)) == bool(leaving)
    assert (daemon.credentials.visible / "credentials").read_text() == shown
    assert ("within 16 min" if leaving else "have yet to bring") in old_keys(daemon)


@pytest.mark.parametrize(
    ("profile", "minutes", "words"),
    [
        ("default", 14, "it takes the new keys within 2 min"),
        ("default", 16, ""),
        ("volume", 600, "it has the old keys until it is replaced"),
    ],
)
def test_mount_s3_takes_new_keys_by_itself_unless_it_assumes_a_role(
    tmp_path, profile, minutes, words
):
    daemon, assessor = rotating(tmp_path, profile)
    for pod in "ab":
        daemon.offer(pod, keys("new"))
    os.utime(daemon.credentials.visible / "credentials", (time.time() - 60 * minutes,) * 2)
    assert (old_keys(daemon), bool(assessor.assess(daemon))) == (words, bool(words))


def test_keys_that_arrive_during_an_assessment_are_no_new_identity(tmp_path, monkeypatch):
    daemon, _ = rotating(tmp_path)
    volume = SimpleNamespace(key=daemon.record.key.partition(":")[0])
    monkeypatch.setattr("agent.s3.replace.outdated.parse_volume", lambda *_: volume)
    plan = SimpleNamespace(key=f"{volume.key}:new", identity=keys("new"))
    planner = SimpleNamespace(policy=None, plan=lambda _: plan)

    def trust_and_then_a_publish(_):
        trust = read_trust(daemon.credentials.visible, None)
        for pod in "ab":
            daemon.offer(pod, keys("new"))
            daemon.remember(pod, SimpleNamespace(secrets="new"))
        return trust

    assessor = Assessor(planner, lambda: None, trust_and_then_a_publish, set)
    assert assessor.assess(daemon) is None
    assert assessor.assess(daemon).cause is Cause.KEYS


def test_new_keys_replace_a_writer_unasked_only_if_its_empty_folders_stay():
    for keeps in (True, False):
        facts = {"read_only": False, "refused": False, "keeps_folders": keeps}
        assert is_replaced_unasked(Cause.KEYS, "read-only", **facts) is keeps
        assert not is_replaced_unasked(Cause.RELEASE, "read-only", **facts)
