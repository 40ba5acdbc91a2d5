"""How `status` shows a volume's I/O."""

from agent.cli.status import as_tables


def test_throughput_errors_and_failures_are_shown():
    io = {"readBytesPerSecond": 5 << 20, "writtenBytesPerSecond": 0, "requests": 90, "errors": 7}
    daemon = dict.fromkeys(("bucket", "state", "detail", "pid", "version", "restarts"), "")
    daemon |= {"memoryBytes": 1, "memoryLimitBytes": 2, "targets": []}
    busy = daemon | {"volume": "data", "io": io, "failing": "PutObject gets HTTP 403"}
    s3 = {"backend": "mountpoint", "version": "", "problem": None, "maxDaemons": 8}
    s3 |= {"budgetBytes": 9, "daemons": [busy, daemon | {"volume": "silent", "io": None}]}
    shown = as_tables({"node": "n", "version": "1", "checks": {}, "findings": [], "s3": s3})
    rows = shown.partition("ERRORS\n")[2].partition("\n\n")[0]
    assert rows.split() == ["data", "5Mi", "0", "90", "7"]
    assert "data: PutObject gets HTTP 403" in shown
