"""Which daemons get a slot, and how much disk their caches get."""

import random
import shutil
from types import SimpleNamespace

import pytest

from agent.base.units import GIB, MIB
from agent.s3.capacity.budget import NO_LIMIT, plan_budget
from agent.s3.capacity.disk import room_for_cache
from agent.s3.capacity.slots import SlotUser, refusal


def budget(max_volumes=None, max_daemons=None):
    return plan_budget(4 * GIB, GIB, max_volumes, max_daemons)


def users(handle, count, namespace="greedy"):
    return [SlotUser(f"{namespace}/{handle}/{n}", handle, namespace) for n in range(count)]


def volumes(count):
    return [SlotUser(f"pv{n}", f"pv{n}") for n in range(count)]


def admit(wanted, limits):
    present = []
    for user in wanted:
        if not refusal(user, present, limits):
            present.append(user)
    return present


@pytest.mark.parametrize(
    ("new", "present", "limits", "words"),
    [
        (SlotUser("k", "b"), users("a", 8), budget(), None),
        (SlotUser("k", "b"), users("a", 8), budget(max_daemons=8), "runs 8 S3 daemons"),
        (SlotUser("k", "a", "greedy"), users("a", 4), budget(), "the rest are for others"),
        (SlotUser("k", None, "other"), users("a", 4), budget(), None),
        (SlotUser("k", None, "other"), users("a", 5), budget(), "inline, so it needs a spare"),
        (SlotUser("k", "a"), users("a", 1), budget(4, 4), "another fsGroup"),
        (SlotUser("k", "a"), users("a", 1), budget(4, 2), None),
        (SlotUser("k", "b"), volumes(4), budget(), None),
        (SlotUser("k", "b"), volumes(8), budget(), "runs 8 S3 daemons and is allowed 8"),
        (SlotUser("pv0", "pv0"), volumes(8), budget(), None),
        (SlotUser("pv0", "pv0"), volumes(8) * 2, budget(), "runs 8 S3 daemons"),
        (SlotUser("k", "b"), volumes(30), budget(NO_LIMIT), None),
        (SlotUser("k", None), volumes(30), budget(NO_LIMIT), None),
        (SlotUser("k", None), users(None, 4), budget(NO_LIMIT), "4 of the node's 4 are in use"),
        (SlotUser("k", "b"), volumes(30), budget(NO_LIMIT, 30), "is allowed 30"),
    ],
)
def test_who_is_refused(new, present, limits, words):
    reason = refusal(new, present, limits)
    assert words in reason if words else reason is None


@pytest.mark.parametrize("max_daemons", [None, 4, 6, 20])
def test_every_placed_volume_gets_a_daemon_whatever_came_before(max_daemons):
    dice, limits = random.Random(1), budget(4, max_daemons)
    for _ in range(100):
        wanted = [s for h in ("a", "b", "c", "d", None) for s in users(h, dice.randint(1, 9), h)]
        dice.shuffle(wanted)
        present = admit(wanted, limits)
        assert {user.handle for user in present} >= {"a", "b", "c", "d"}
        assert len(present) <= limits.max_daemons


def test_no_limit_is_advertised_as_zero():
    assert (budget(NO_LIMIT).max_volumes, budget(NO_LIMIT).max_daemons) == (0, 8)


@pytest.mark.parametrize(
    ("promised", "filled", "room"), [(0, 0, 85), (60, 0, 25), (60, 3, 25), (90, 3, 0)]
)
def test_a_cache_counts_the_same_whether_or_not_it_has_filled(
    tmp_path, monkeypatch, promised, filled, room
):
    other = tmp_path / "other"
    (other / "blocks").mkdir(parents=True)
    (other / "blocks/1").write_bytes(random.randbytes(filled * MIB))
    (other / "link").symlink_to("/usr")
    usage = SimpleNamespace(total=100 * MIB, free=(100 - filled) * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    others = {other: promised * MIB, type(other)("/proc/on-another-disk"): GIB}
    assert room_for_cache(GIB, tmp_path, tmp_path, others) == room * MIB
