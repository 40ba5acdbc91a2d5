"""Runs measurements on a node with no Kubernetes, in a sandbox, and brings their rows out."""

import json
import os
import pkgutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from hack.benchmark.rows import Row
from hack.lab import tools
from hack.lab.bare_node import BareNode
from hack.lab.machine import Machine
from hack.lab.minio import Minio


def on_a_bare_node(*measurements: Callable[..., Iterator[Row]], **more: object) -> Iterator[Row]:
    """Run each measurement on a node of its own, whose agent it starts. It also gets `more`."""
    tools.require("rclone", "minio", "mc")
    for function in measurements:
        with Machine.start() as machine:
            name = f"{function.__module__}:{function.__name__}"
            result = machine.folder / "rows.json"
            # No pipe: the agent would hold it open until the sandbox ends.
            process = machine.spawn(sys.executable, "-m", __name__, name, result, json.dumps(more))
            if process.wait(1800):
                raise RuntimeError(f"{name} failed:\n{process.output()}")
            rows = json.loads(result.read_text())
        yield from (Row(**row) for row in rows)


if __name__ == "__main__":
    folder = Path(tempfile.mkdtemp(dir="/var/lib"))  # The sandbox takes it along.
    node = BareNode(folder, Minio(folder / "minio", env={"MINIO_PROMETHEUS_AUTH_TYPE": "public"}))
    os.sync()
    measured = pkgutil.resolve_name(sys.argv[1])(node, **json.loads(sys.argv[3]))
    Path(sys.argv[2]).write_text(json.dumps([asdict(row) for row in measured]))
