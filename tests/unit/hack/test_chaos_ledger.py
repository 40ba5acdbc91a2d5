"""A chaos run is worth only as much as its check, so each kind of damage must fail it."""

from datetime import UTC, datetime

import pytest

from hack.faults.ledger import TOLD_WITHIN, audit, how_reported
from hack.lab.writers import BEGUN, SAVED, UNCHECKED, Write, content

OLD, NEW = content("old", 10), content("new", 20)
SAVED_OLD = Write("old", 10, SAVED, ["old"], 1000.5, 1002.5)
RENAMING = [SAVED_OLD._replace(successor="new"), Write("new", 20, SAVED, ["new", "old"], 0)]
RENAMED = [RENAMING[0], RENAMING[1]._replace(places=["old"])]
UNFINISHED, REDIRECTED = ([SAVED_OLD._replace(state=state)] for state in (BEGUN, UNCHECKED))


@pytest.mark.parametrize(
    ("writes", "bucket", "want"),
    [
        pytest.param([SAVED_OLD], {"old": OLD}, [], id="saved"),
        pytest.param([SAVED_OLD], {}, [("old", "is lost", False)], id="missing"),
        pytest.param([SAVED_OLD], {"old": OLD[:5]}, [("old", "is lost", False)], id="cut-short"),
        pytest.param(UNFINISHED, {"old": OLD[:5]}, [], id="a-failed-write-may-leave-a-part"),
        pytest.param(UNFINISHED, {"old": OLD[5:]}, [("old", "wrong", False)], id="but-no-other"),
        pytest.param(REDIRECTED, {}, [("old", "is lost", True)], id="an-event-may-excuse-a-shell"),
        pytest.param(REDIRECTED, {"old": NEW}, [("old", "wrong", False)], id="but-no-wrong-byte"),
        pytest.param(RENAMING, {"old": OLD, "new": NEW}, [], id="a-refused-rename"),
        pytest.param(RENAMING, {"old": NEW}, [], id="a-rename-whose-answer-was-lost"),
        pytest.param(RENAMING, {"new": NEW}, [("old", "destroyed", False)], id="old-destroyed"),
        pytest.param(RENAMING, {"old": OLD}, [("new", "is lost", False)], id="new-destroyed"),
        pytest.param(RENAMED, {"old": NEW}, [], id="a-right-rename"),
        pytest.param(RENAMED, {"old": OLD}, [("new", "is lost", False)], id="a-rename-not-made"),
        pytest.param(
            RENAMED,
            {"old": b"", "new": NEW},
            [("old", "destroyed", False), ("new", "is lost", False)],
            id="a-rename-that-empties",
        ),
    ],
)
def test_the_audit(writes, bucket, want):
    faults = list(audit({write.name: write for write in writes}, bucket.get))
    for fault, (name, words, excusable) in zip(faults, want, strict=True):
        assert (fault.write.name, words in fault.what, fault.excusable) == (name, True, excusable)


@pytest.mark.parametrize(
    ("changes", "want"),
    [
        pytest.param({"at": 1000}, "by name", id="in-its-first-second"),
        pytest.param({"at": 1002 + TOLD_WITHIN}, "by name", id="after-a-heal"),
        pytest.param({"message": "Files may be lost."}, "without its name", id="not-known"),
        pytest.param({"message": 'Lost: "new".'}, None, id="of-another-file"),
        pytest.param({"at": 999}, None, id="before-it-began"),
        pytest.param({"at": 1004 + TOLD_WITHIN}, None, id="long-after"),
        pytest.param({"involvedObject": {"name": "other"}}, None, id="on-another-pod"),
        pytest.param({"reason": "MountDaemonDied"}, None, id="of-no-loss"),
    ],
)
def test_which_event_excuses_a_loss(changes, want):
    stamp = datetime.fromtimestamp(changes.get("at", 1001), UTC).isoformat()
    event = {"reason": "OpenFilesLost", "involvedObject": {"name": "mine"}, "firstTimestamp": stamp}
    event |= {"message": 'Lost: "old".'} | changes
    assert how_reported(SAVED_OLD, "mine", [event]) == want
    assert how_reported(SAVED_OLD._replace(name="folder/old"), "mine", [event]) == want
