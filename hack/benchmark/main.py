"""The benchmark's command line."""

import argparse
import json
import os
import platform
import sys

from hack.benchmark import (
    cache,
    calls,
    crashes,
    deaths,
    discovery,
    fleet,
    gate,
    holds,
    image,
    node,
    overview,
    pods,
    programs,
    staged,
)
from hack.benchmark.peers import PEERS
from hack.benchmark.rows import table
from hack.lab import images

_NODE = {"usual": node.usual, "reads": node.reads, "full": node.full, "upgrade": node.upgrade}
PARTS = {
    "gate": gate.measure,
    "discovery": discovery.measure,
    "calls": calls.measure,
    "pods": pods.measure,
    "secret": pods.with_a_secret,
    "join": pods.on_a_new_node,
    "holds": holds.measure,
    "crashes": crashes.measure,
    "deaths": deaths.measure,
    "cache": cache.measure,
    "staged": staged.measure,
    "programs": programs.measure,
    **_NODE,
    "fleet": fleet.measure,
    "overview": overview.measure,
    "image": image.measure,
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hack/bench",
        description="Measures the agent beside baselines from the same run. Needs root, an "
        "otherwise idle machine with 12 GiB of memory, and a few minutes for each part.",
    )
    choices = f"any of: {', '.join(PARTS)}; node stands for {', '.join(_NODE)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=choices)
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--agents", type=int, default=100, help="the fleet's size (default: 100)")
    parser.add_argument("--daemons", type=int, default=100, help="to kill at once (default: 100)")
    parser.add_argument(
        "--rounds", type=int, help="of starting pods (default: 12), or of staged (default: 3)"
    )
    parser.add_argument(
        "--row", action="append", default=[], choices=staged.ROWS, help="of staged; repeatable"
    )
    parser.add_argument(
        "--program",
        action="append",
        default=[],
        metavar="TEXT",
        help="time only the programs whose row has this text; repeatable",
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        choices=[*PEERS, "none"],
        help="compare staged volumes only with this; repeatable (default: all that are on PATH)",
    )
    parser.add_argument(
        "--idle", type=float, default=120, help="seconds to watch an idle agent (default: 120)"
    )
    options = parser.parse_args(arguments)
    parts = [part for name in options.parts for part in (_NODE if name == "node" else [name])]
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if options.daemons < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--daemons and --rounds must be at least 1")
    rows, backend = [], images.describe(images.default_backend())
    print(f"Volumes are served by {backend}.", file=sys.stderr)
    for part in parts or PARTS:
        for row in PARTS[part](options):
            rows.append(row.summary())
            print(f"measured: {table(rows[-1:]).splitlines()[-1]}", file=sys.stderr)
    machine = f"{os.cpu_count()} cores, Linux {platform.release()}, Python {sys.version.split()[0]}"
    result = {"machine": machine, "backend": backend, "rows": rows}
    print(json.dumps(result, indent=2) if options.json else table(rows))
    return 0
