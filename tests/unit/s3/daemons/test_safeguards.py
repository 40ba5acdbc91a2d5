"""Which daemons get the rename guard, and whose pods are warned."""

from itertools import product

import pytest
from msgspec.structs import replace

from agent.linux.cgroups import Limits
from agent.s3.daemons.copies import RENAME_GUARD, Copy
from agent.s3.daemons.safeguards import after_trial, dangers, safeguarded, untried
from agent.s3.model import Policy
from agent.s3.stored import Recipe

STORE = "--endpoint-url=https://store.test"


def recipe(*flags, backend="mountpoint", read_only=False, declared=""):
    argv = ["mount-s3", "--incremental-upload", *flags, "--", "bucket", "/dev/fd/3"]
    return Recipe(backend, "1", "c", argv, {}, 1, read_only, Limits(1), "", None, None, declared)


DECLARED = recipe(STORE, declared="append,rename")


def copy(backend="mountpoint"):
    return Copy(backend, "c", "mount-s3", "1", "", has_guard=True)


@pytest.mark.parametrize(
    "harmless",
    [
        pytest.param(recipe(), id="aws"),
        pytest.param(recipe("--endpoint-url=https://s3.amazonaws.com"), id="aws-by-name"),
        pytest.param(recipe(STORE, read_only=True), id="read-only"),
        pytest.param(recipe(STORE, backend="rclone"), id="rclone"),
        pytest.param(replace(DECLARED, store_trials={"append": "", "rename": ""}), id="tried"),
    ],
)
def test_a_daemon_that_can_do_no_harm_is_left_as_it_is(harmless, tmp_path):
    assert safeguarded(harmless, Policy(), copy(harmless.backend)) == harmless
    assert not list(dangers(harmless, Policy(), tmp_path))


def test_a_daemon_is_warned_about_exactly_while_a_replacement_would_change_it(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / f"root{RENAME_GUARD}").touch()
    for declared, cluster in product(("", "none", "rename", "append"), ((), ("rename",))):
        before, policy = recipe(STORE, declared=declared), Policy(store_supports=frozenset(cluster))
        before = replace(before, store_trials={"append": "", "rename": ""})
        after = safeguarded(before, policy, copy())
        changes = (after.argv != before.argv) + (after.environment != before.environment)
        assert len(list(dangers(before, policy, tmp_path))) == changes > 0
        assert not list(dangers(after, policy, tmp_path))
        assert safeguarded(after, policy, copy()) == after


@pytest.mark.parametrize(("rename", "append"), list(product(("", "it fails"), repeat=2)))
def test_a_declaration_counts_only_as_far_as_its_trial_has_passed(tmp_path, rename, append):
    (tmp_path / "root").mkdir()
    (tmp_path / f"root{RENAME_GUARD}").touch()
    assert untried(DECLARED) == ["rename", "append"]
    assert "never tried" in next(dangers(DECLARED, Policy(), tmp_path))
    tried = after_trial(DECLARED, {"rename": rename, "append": append}, tmp_path)
    assert ("LD_PRELOAD" in tried.environment) == bool(rename)
    assert ("--incremental-upload" in tried.argv) == (not append)
    assert (untried(tried), list(dangers(tried, Policy(), tmp_path))) == ([], [])
    assert safeguarded(tried, Policy(), copy()) == tried
