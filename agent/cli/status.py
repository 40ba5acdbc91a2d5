"""`csi-node-agent status`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from agent.base.units import format_bytes, format_duration
from agent.cli.options import with_settings
from agent.cli.output import ATTENTION, UNSURE, OutputFlags, with_output
from agent.cli.remote import text
from agent.cli.remote.flags import Remote, node_option, with_remote
from agent.cli.terminal import a_few, paragraph, printable, sections, table
from agent.report.control import ask
from agent.settings.core import ControlSettings

Json = dict[str, Any]


@click.command()
@click.option(
    "-A", "--all-nodes", is_flag=True, help="With a kubeconfig, list what needs attention anywhere."
)
@click.option(
    "--slots",
    is_flag=True,
    help="With a kubeconfig, list each node's pod and volume slots, fullest first.",
)
@node_option
@with_output("table", "line")
@with_remote
@with_settings(control=ControlSettings)
def command(
    all_nodes: bool,
    slots: bool,
    node: str | None,
    output: OutputFlags,
    remote: Remote,
    control: ControlSettings,
) -> None:
    """Show this node's gate, drivers, slots, mounts and open findings.

    Where no agent runs, it uses a kubeconfig and shows what needs attention in the cluster.
    `-o line` is one line, for comparing nodes.
    """
    if node and (all_nodes or slots):
        raise click.UsageError("--node goes with neither --all-nodes nor --slots")
    as_text = as_line if output.form == "line" else as_tables
    if node and output.watch:
        output.show(lambda: remote.ask_on(node, ["--"]), as_text, _exit_code)
    elif node:
        remote.run_on(node, ["--"])
    elif all_nodes or slots or remote.is_meant(control):
        _of_cluster(slots, output, remote)
    else:
        output.show(lambda: ask(control.socket, "status", timeout=30), as_text, _exit_code)


def _of_cluster(slots: bool, output: OutputFlags, remote: Remote) -> None:
    from agent.cli.remote.overview import overview
    from agent.cli.remote.slots import fleet_slots

    if output.form == "line":
        raise click.UsageError("-o line is for one node; give --node, or use --slots")

    def exit_code(answer: Json) -> int:
        return ATTENTION if answer.get("attention") else UNSURE * bool(answer["couldNotCheck"])

    read, as_text = (fleet_slots, text.slots) if slots else (overview, text.overview)
    output.show(lambda: remote.read(read), as_text, exit_code)


def _exit_code(status: Json) -> int:
    warnings = any(finding["warning"] for finding in status["findings"])
    return ATTENTION * (warnings or any(status["checks"].values()))


def as_line(status: Json) -> str:
    """The status on one line.

    Every node has the same fields, none with a space, so `column -t` and `grep` work.
    """
    gate, inventory = status.get("gate"), status.get("inventory")
    drivers = inventory["drivers"] if inventory else ()
    warnings = sorted({f["reason"] for f in status["findings"] if f["warning"]})
    fields = {
        "agent": "not-ready" if any(status["checks"].values()) else "ready",
        "taint": gate and ("on" if gate["tainted"] else "off"),
        "drain": (status.get("drain") or {}).get("by"),
        "pods": inventory and text.usage(inventory["pods"]),
        "volumes": ",".join(f"{driver['name']}:{text.usage(driver)}" for driver in drivers),
        "warnings": ",".join(warnings),
    }
    words = (status["node"], *(f"{key}={value or '-'}" for key, value in fields.items()))
    return " ".join(printable(word).replace(" ", "_") for word in words)


def as_tables(status: Json) -> str:
    summary = "\n".join(paragraph(said, f"{label:<8}") for label, said in _summary(status))
    return sections(
        (
            summary,
            _drivers(status),
            _volumes(status.get("inventory")),
            _daemons(status.get("s3")),
            _traffic(status.get("s3")),
            _staged(status.get("s3")),
            _previous(status.get("previousDriver")),
            drain_table(status.get("drain")),
            _findings(status["findings"]),
        )
    )


def _size(size: int | None) -> str:
    return "-" if size is None else format_bytes(int(size))


def _summary(status: Json) -> Iterator[tuple[str, str]]:
    yield "Node", status["node"]
    failed = [f"{name}: {problem}" for name, problem in status["checks"].items() if problem]
    yield (
        "Agent",
        f"{status['version']}, " + (f"not ready ({'; '.join(failed)})" if failed else "ready"),
    )
    if gate := status.get("gate"):
        taint = f"taint {gate['taintKey']} is {'on' if gate['tainted'] else 'off'} the node"
        theirs = "".join(f"; {key} is on" for key in gate["driverTaints"])
        yield "Gate", f"{gate['mode']}; {taint}{theirs}. {gate['message'] or ''}"
    if inventory := status.get("inventory"):
        waiting = inventory["podsNotLookedUp"]
        note = f"; the volumes of {waiting} are not counted yet" if waiting else ""
        yield "Pods", text.usage(inventory["pods"]) + note
        for problem in inventory["unreadable"][:3]:
            yield "Disk", f"could not read {problem}"
    if s3 := status.get("s3"):
        processes = (each for d in s3["daemons"] for each in (d, *d.get("earlier", ())))
        used = sum(process["memoryBytes"] or 0 for process in processes)
        state = s3["problem"] or (
            f"{len(s3['daemons'])}/{s3['maxDaemons']} daemons, "
            f"{_size(used)} of {_size(s3['budgetBytes'])} memory"
        )
        yield "S3", f"{s3['backend']} {s3['version'] or ''}".strip() + f"; {state}"
    if drain := status.get("drain"):
        yield "Drain", drain_summary(drain)
        access = drain["hostAccessProblem"]
        yield (
            "Repair",
            f"{drain['repair']}; "
            + (f"no host access: {access}" if access else "host access works"),
        )


def drain_summary(drain: Json) -> str:
    if not drain["by"]:
        return "none"
    blocking = sum(volume["blocking"] for volume in drain["volumes"])
    age = format_duration(drain["seconds"])
    return f"{drain['by']}, seen for {age}; volumes still to leave: {blocking}"


def drain_table(drain: Json | None) -> str:
    rows = ((v["volume"], v["driver"], v["heldBy"]) for v in (drain or {}).get("volumes", ()))
    return table(("VOLUME", "DRIVER", "HELD BY"), rows)


def _drivers(status: Json) -> str:
    checked = {d["name"]: d for d in (status.get("gate") or {}).get("drivers", ())}
    counted = {d["name"]: d for d in (status.get("inventory") or {}).get("drivers", ())}
    rows = []
    for name in sorted({*checked, *counted}):
        check, count = checked.get(name), counted.get(name)
        if check:
            state = "ready" if check["ready"] else f"not ready ({check['step']})"
        else:
            state = "registered" if counted[name]["registered"] else "not registered"
        required = "yes" if check else "no"
        rows.append((name, required, count and text.usage(count), count and count["mounts"], state))
    return table(("DRIVER", "REQUIRED", "VOLUMES", "MOUNTS", "STATE"), rows)


def _volumes(inventory: Json | None) -> str:
    by_volume: dict[tuple[str, str], list[Json]] = {}
    for mount in inventory["mounts"] if inventory else ():
        by_volume.setdefault((mount["driver"], mount["handle"]), []).append(mount)
    rows = []
    for (driver, handle), mounts in sorted(by_volume.items()):
        name = next((mount["volume"] for mount in mounts if mount["volume"]), handle)
        pods = sorted({m["pod"] or "(deleted pod)" for m in mounts if m["podUid"]})
        rows.append((name, driver, a_few(pods) or "(staged only)"))
    return table(("VOLUME", "DRIVER", "MOUNTED FOR"), rows)


def _daemons(s3: Json | None) -> str:
    daemons = s3["daemons"] if s3 else ()
    rows = [
        (
            daemon["volume"],
            daemon["bucket"],
            daemon["state"],
            daemon["pid"],
            daemon["version"],
            daemon["restarts"],
            f"{_size(daemon['memoryBytes'])}/{_size(daemon['memoryLimitBytes'])}",
        )
        for daemon in daemons
    ]
    headers = ("DAEMON", "BUCKET", "STATE", "PID", "VERSION", "RESTARTS", "MEMORY")
    details = [paragraph(f"{d['volume']}: {note}", "  ") for d in daemons for note in _notes(d)]
    return "\n".join((table(headers, rows), *details))


def _traffic(s3: Json | None) -> str:
    rows = (
        (
            daemon["volume"],
            _size(io["readBytesPerSecond"]),
            _size(io["writtenBytesPerSecond"]),
            io["requests"],
            io["errors"],
        )
        for daemon in (s3["daemons"] if s3 else ())
        if (io := daemon.get("io"))
    )
    return table(("I/O OF", "READ/S", "WRITTEN/S", "REQUESTS", "ERRORS"), rows)


def _staged(s3: Json | None) -> str:
    folders = [each for each in (s3 or {}).get("staged", ()) if each["files"]]
    rows = (
        (
            f["volume"],
            f["files"],
            f["openFiles"],
            _size(f["bytes"]),
            format_duration(f["waitSeconds"]),
        )
        for f in folders
    )
    notes = [paragraph(f"{f['volume']}: {f['problem']}", "  ") for f in folders if f["problem"]]
    return "\n".join((table(("NOT UPLOADED", "FILES", "OPEN", "SIZE", "WAITING"), rows), *notes))


def _notes(daemon: Json) -> Iterator[str]:
    if daemon["detail"]:
        yield daemon["detail"]
    if daemon.get("failing"):
        yield daemon["failing"]
    if daemon.get("outdated"):
        yield f"outdated, as {daemon['outdated']}"
    if daemon.get("oldKeys"):
        yield f"do not revoke its old keys yet: {daemon['oldKeys']}"
    if daemon.get("targets") == [] and daemon["state"] == "running":
        yield "no pod uses it now"
    for run in daemon.get("earlier", ()):
        what = "a relay" if run["role"] == "relay" else f"a replaced daemon ({run['version']})"
        yield f"{what} serves open files: PID {run['pid']}, {_size(run['memoryBytes'])}"


def _previous(left: Json | None) -> str:
    if not left:
        return ""
    rows = [("mount", each["volume"], each["pod"] or "(deleted pod)") for each in left["mounts"]]
    rows += [("pod", name, None) for name in left["mountpointPods"]]
    return table(("LEFT BY THE PREVIOUS DRIVER", "NAME", "MOUNTED FOR"), rows)


def _findings(findings: list[Json]) -> str:
    if not findings:
        return "No findings."
    counts = Counter(
        ("Warning" if f["warning"] else "Note", f["reason"], f["subject"]) for f in findings
    )
    rows = (
        (reason, level, subject + (f" ({count} pods)" if count > 1 else ""))
        for (level, reason, subject), count in sorted(counts.items(), reverse=True)
    )
    hint = "Run `csi-node-agent explain` for the evidence and the next steps."
    return f"{table(('FINDING', 'TYPE', 'ABOUT'), rows)}\n{hint}"
