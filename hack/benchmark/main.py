"""The benchmark's command line."""

import argparse
import json
import os
import platform
import sys

from hack.benchmark import calls, fleet, gate, node
from hack.benchmark.rows import table

PARTS = {"gate": gate.measure, "calls": calls.measure, "node": node.measure, "fleet": fleet.measure}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hack/bench",
        description="Measures the agent beside baselines from the same run. Needs root, an "
        "otherwise idle machine with 12 GiB of memory, and about 25 minutes for all parts.",
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--agents", type=int, default=100, help="the fleet's size (default: 100)")
    parser.add_argument(
        "--idle", type=float, default=120, help="seconds to watch an idle agent (default: 120)"
    )
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    rows = []
    for part in options.parts or PARTS:
        for row in PARTS[part](options):
            print(f"measured: {row.name}", file=sys.stderr)
            rows.append(row.summary())
    machine = f"{os.cpu_count()} cores, Linux {platform.release()}, Python {sys.version.split()[0]}"
    print(json.dumps({"machine": machine, "rows": rows}, indent=2) if options.json else table(rows))
    return 0
