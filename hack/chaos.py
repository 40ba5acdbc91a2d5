"""The command line of `hack/chaos`."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from hack.faults.bare import BareChaos
from hack.faults.cluster import ClusterChaos
from hack.faults.staged import StagedChaos
from hack.lab import images
from hack.lab.bare_node import BareNode
from hack.lab.cluster import start_lab
from hack.lab.diagnostics import diagnostics
from hack.lab.minio import Minio
from hack.lab.options import QUICK_RESTARTS, Options
from hack.lab.sandbox import run_in_sandbox
from hack.lab.savers import SAVERS, SAVERS_ELSEWHERE
from hack.lab.writers import WRITERS
from hack.paths import CACHE, say

_MOST_SHOWN = 100


def _in_a_cluster(options: argparse.Namespace) -> list[str]:
    with start_lab(Options(**QUICK_RESTARTS)) as lab:
        problems = ClusterChaos(lab, options.seed).run(options.faults, options.only)
        for title, text in diagnostics(lab) if problems else ():
            print(f"--- {title}\n{text}")
    return problems


def _on_a_bare_node(options: argparse.Namespace) -> list[str]:
    """The sandbox ends with this process, and takes the node with it, in whatever state."""
    folder = Path(tempfile.mkdtemp(dir="/var/lib"))
    node, log = BareNode(folder, Minio(folder / "minio")), CACHE / f"chaos-{options.seed}.log"
    if options.staged:
        chaos = StagedChaos(node, options.seed, options.without)
    else:
        chaos = BareChaos(node, options.seed, options.without, options.volume)
    try:
        return chaos.run(options.faults, options.only)
    finally:
        log.with_suffix(".events").write_text("".join(map(_line, chaos.events())))
        say(f"The agent's log is in {shutil.copy(node.log, log)}, and its Events are beside it.")


def _line(event: dict) -> str:
    pod = event["involvedObject"]["name"]
    return f"{event['firstTimestamp']} {pod} {event['reason']} {event['message']}\n"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hack/chaos",
        description="Kills, freezes and replaces daemons, kills relays and the agent, rotates "
        "keys, slows the store, fills the memory budget and replaces pods, under pods that read "
        "and write. Passes if no byte is wrong, every loss was reported to its writer or in an "
        "Event, every pod works again with no restart, every process can be killed and nothing "
        "leaked. Needs root.",
    )
    parser.add_argument("--faults", type=int, default=200, help="how many (default: 200)")
    parser.add_argument("--seed", type=int, default=1, help="picks their order (default: 1)")
    parser.add_argument(
        "--no-kubernetes", action="store_true", help="make kubelet's calls directly; much quicker"
    )
    parser.add_argument(
        "--staged",
        action="store_true",
        help="judge a staged volume's bucket whenever the node is lost; implies --no-kubernetes",
    )
    parser.add_argument(
        "--only", action="append", default=[], metavar="FAULT", help="inject only this; repeatable"
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=sorted({*WRITERS, *SAVERS, *SAVERS_ELSEWHERE}),
        help="leave this writer out",
    )
    parser.add_argument(
        "--volume",
        action="append",
        default=[],
        choices=BareChaos.VOLUMES,
        help="use only this; repeatable",
    )
    options = parser.parse_args(arguments)
    options.no_kubernetes |= options.staged
    if options.staged and options.volume:
        parser.error("--staged has volumes of its own, so it takes no --volume")
    if (options.without or options.volume) and not options.no_kubernetes:
        parser.error("--without and --volume need --no-kubernetes")
    bare = StagedChaos if options.staged else BareChaos
    known = (bare if options.no_kubernetes else ClusterChaos).ROUND
    if unknown := set(options.only) - known.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}. There are: {', '.join(known)}")
    if options.no_kubernetes and not os.environ.get("CSI_LAB_SANDBOX"):
        return run_in_sandbox([sys.executable, "-m", "hack.chaos", *arguments])
    say(f"Volumes are served by {images.describe(images.default_backend())}.")
    problems = (_on_a_bare_node if options.no_kubernetes else _in_a_cluster)(options)
    for problem in problems[:_MOST_SHOWN]:
        say(f"FAILED: {problem}")
    if len(problems) > _MOST_SHOWN:
        say(f"And {len(problems) - _MOST_SHOWN} more.")
    if not problems:
        say("No byte was wrong, no loss was silent, no pod was restarted and nothing leaked.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
