"""The steps of a store's trial, in a plain folder."""

import os
from pathlib import Path

from agent.helpers.trial import try_actions


def test_a_trial_removes_its_own_files_and_abandoned_ones_but_not_another_nodes(tmp_path):
    for name in ("abandoned", "in-use"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "abandoned", (0, 0))
    assert try_actions(tmp_path, ["rename", "append"]) == {"rename": "", "append": ""}
    assert os.listdir(tmp_path) == ["in-use"]


def test_a_rename_that_leaves_an_empty_file_fails_the_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", lambda _, new: new.touch())
    failures = try_actions(tmp_path, ["rename", "append"])
    assert ("destroys" in failures["rename"], failures["append"]) == (True, "")
    assert os.listdir(tmp_path) == []
