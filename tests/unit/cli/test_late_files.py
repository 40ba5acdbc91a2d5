"""Which claims `status` names for a node with late files."""

from unittest.mock import Mock

from agent.cli.remote.attention import Row
from agent.cli.remote.late_files import with_late_files


def test_a_claim_that_is_only_being_written_is_not_named_beside_late_ones():
    rows = [Row("a", "UploadsPending", "", ["(inline)", "busy", "late"])]
    leases = [
        Mock(node="a", node_uid="uid", since="", claim=Mock(volume=volume))
        for volume in ("late", "later")
    ]
    [row] = with_late_files(rows, leases, {"a": "uid"})
    assert row.volumes == ["(inline)", "late", "later"]
