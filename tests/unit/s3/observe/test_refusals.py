"""Refused calls in lines that mount-s3 1.24 and rclone 1.73 wrote, and who hears of them."""

import json
import logging
import os
import random
import subprocess
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent.report.events import PodRef
from agent.report.findings import Finding, Findings
from agent.s3.daemons.output import Output
from agent.s3.observe.traffic import notices
from agent.s3.observe.traffic.refusals import refusal_in


def mountpoint(call, error, name="a"):
    fields = f"req=10 ino=3 pid=77 name={json.dumps(name)}"
    error = error.replace("INODE", f"inode error: inode 3 (partial key {json.dumps(f'd/{name}')})")
    return (
        f"2026-01-02T03:04:05.6Z  WARN ThreadId(12) {call}{{{fields}}}: mountpoint_s3_fs::fuse: "
        f"{call} failed with errno 1: {error.replace('KEY', f'{name} (bucket: b)')}"
    )


def rclone(error, name="d/a"):
    return f"2026/01/02 03:04:05 ERROR : {name}: {error}"


MOUNTPOINT = [
    ("open", "INODE is not writable", "overwrite"),
    ("write", "file handle is not open for writes", "overwrite"),
    ("write", "upload error: out-of-order write is NOT supported by Mountpoint, abort", "seek"),
    ("read", "file handle is not open for reads", "seek"),
    ("setattr", "INODE is a remote inode and its attributes cannot be modified", "attributes"),
    ("unlink", "Deletes are disabled. Use '--allow-delete' mount option to enable it.", "delete"),
    ("write", "upload already completed for key KEY", "sync"),
    ("open", "O_SYNC and O_DSYNC are not supported", "sync"),
    ("open", "inode error: cannot open file for writing: exceeded max allowed", "writers"),
    ("open", "INODE is already being written", "busy"),
    ("open", "INODE is not writable while being read", "busy"),
    ("unlink", "INODE cannot be unlinked while being written", "busy"),
    ("rename", "INODE is a directory and cannot be renamed", "rename"),
    ("symlink", "operation not supported by Mountpoint", "special"),
    ("mknod", "invalid mknod type 4096; only regular files are supported", "special"),
    ("write", "upload already aborted for key KEY", None),
    ("getxattr", "operation not supported by Mountpoint", None),
]
MODE = "without --vfs-cache-mode >= writes"
RCLONE = [
    (
        "open",
        f"WriteFileHandle: Can't open for write without O_TRUNC {MODE}",
        "overwrite",
    ),
    ("truncate", f"WriteFileHandle: Truncate: Can't change size {MODE}", "overwrite"),
    ("write", f"WriteFileHandle.Write: can't seek in file {MODE}", "seek"),
    ("read", f"WriteFileHandle: ReadAt: Can't read and write to file {MODE}", "seek"),
    ("symlink", "symlinks not supported without the --links flag", "special"),
    ("", "Dir.Remove not empty", None),
]


def read(line):
    found = refusal_in(line)
    return found and (found.call, found.cause.name)


def test_no_name_changes_the_call_or_the_cause_or_outgrows_its_bound():
    pieces = [error for _, error, _ in MOUNTPOINT + RCLONE] + ['"', "\\", "}: ", " pid=1", "\x1b"]
    pieces = [piece for piece in pieces if "INODE" not in piece and "KEY" not in piece]
    dice = random.Random(1)
    for name in ["a", *("".join(dice.choices(pieces, k=dice.randint(1, 9))) for _ in range(200))]:
        lines = [(mountpoint(c, error, name), c, want) for c, error, want in MOUNTPOINT]
        lines += [(rclone(error, name), c, want) for c, error, want in RCLONE]
        for line, call, want in lines:
            assert read(line) == (want and (call, want)), line
            if found := refusal_in(line):
                assert found.pid in ("77", "")
                assert (found.path.isprintable(), len(found.path) < 210) == (True, True)


def test_the_path_is_as_much_as_the_line_has():
    lines = [mountpoint(*MOUNTPOINT[0][:2]), mountpoint(*MOUNTPOINT[1][:2]), rclone(RCLONE[0][1])]
    assert [refusal_in(line).path for line in lines] == ['"d/a"', '"a"', '"d/a"']


ONE, OTHER = PodRef("one", "p", "uid-1"), PodRef("other", "p", "uid-2")


@pytest.mark.parametrize(
    ("caller", "one_namespace", "want"),
    [
        pytest.param({"uid-1"}, False, {ONE: True}, id="the-caller-alone"),
        pytest.param({"uid-3"}, True, {}, id="a-stranger-with-a-host-path"),
        pytest.param(set(), True, {ONE: True, OTHER: True}, id="unknown-among-friends"),
        pytest.param(set(), False, {ONE: False, OTHER: False}, id="unknown-among-strangers"),
    ],
)
def test_who_sees_the_path(monkeypatch, caller, one_namespace, want):
    monkeypatch.setattr(notices, "pods_of", {"77": caller, "1": set()}.get)
    refusal = refusal_in(mountpoint(*MOUNTPOINT[0][:2]))
    found = notices.refusal_findings(refusal, "data", [ONE, OTHER], one_namespace=one_namespace)
    assert {finding.pod: "d/a" in finding.message for finding in found} == want


def test_a_refused_program_that_has_ended_is_an_unknown_caller():
    ended = subprocess.Popen(["true"])
    ended.wait()
    refusal = replace(refusal_in(mountpoint(*MOUNTPOINT[0][:2])), pid=str(ended.pid))
    found = notices.refusal_findings(refusal, "data", [ONE, OTHER], one_namespace=False)
    assert [(each.pod, "d/a" in each.message) for each in found] == [(ONE, False), (OTHER, False)]


def test_notices_are_posted_once_are_bounded_and_end(monkeypatch):
    events = []
    findings = Findings(SimpleNamespace(warning=lambda *event: events.append(event)))
    kept = notices.RecentFindings(findings)
    for n in range(100):
        kept.add(Finding("WriteRefused", "data/attributes", f"file {n}", "", ONE))
        kept.post()
    assert (len(events), [f.evidence for f in findings.all()]) == (1, ["file 99"])
    for n in range(3000):
        kept.add(Finding("WriteRefused", f"v{n}", "", "", ONE, event=False))
    kept.post()
    assert len(findings.all()) == 2000
    monkeypatch.setattr("time.monotonic", lambda: float("inf"))
    kept.post()
    assert findings.all() == []


def test_a_daemons_lines_keep_their_level_and_a_flood_is_heard_but_not_logged(tmp_path, caplog):
    output, heard = Output(tmp_path, str), []
    output.listeners.append(heard.append)
    lines = [mountpoint(*MOUNTPOINT[4][:2])] * 100 + [rclone("it broke"), "a name with WARN in it"]
    (tmp_path / "output").write_text("\n".join([*lines, ""]))
    with caplog.at_level(logging.INFO):
        output.forward()
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 51 + ["ERROR", "INFO"]
    assert (caplog.records[50].message, heard) == ("daemon output muted", lines)


def test_no_line_is_lost_while_a_floods_room_is_freed(tmp_path):
    output, heard = Output(tmp_path, str), []
    output.listeners.append(heard.append)
    with open(output.open_for_daemon(), "wb", buffering=0) as daemon:
        daemon.write(b"flood\n" * 100_000 + b"release fai")
        output.forward()
        assert os.fstat(daemon.fileno()).st_blocks * 512 < 100_000
        daemon.write(b"led for one\n")
        output.forward()
        assert heard[-1] == "release failed for one"

        (tmp_path / "forwarded").write_text("")  # As when the folder was full.
        daemon.write(b"release failed for two\n")
        (next_agent := Output(tmp_path, str)).listeners.append(heard.append)
        next_agent.forward()
    assert heard[-1] == "release failed for two"
    assert not any("\0" in line for line in heard)


def test_no_line_is_lost_when_the_room_cannot_be_freed(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.s3.daemons.output.punch_hole", Mock(side_effect=PermissionError))
    (tmp_path / "output").write_text("flood\n" * 100_000 + "release failed\n")
    output, heard = Output(tmp_path, str), []
    output.listeners.append(heard.append)
    output.forward()
    assert heard[-1] == "release failed"


@pytest.mark.parametrize("error", [FileNotFoundError, ValueError])
def test_a_line_that_a_listener_fails_on_costs_no_other_line(tmp_path, caplog, error):
    (tmp_path / "output").write_text("setattr failed\nflush failed\n")
    output, listener = Output(tmp_path, str), Mock(side_effect=[error, None])
    output.listeners.append(listener)
    output.forward()
    listener.assert_called_with("flush failed")
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [error]
