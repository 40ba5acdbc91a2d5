"""What to look at when something in the lab fails. Logs come from disk, so they need no API."""

from collections.abc import Iterator
from pathlib import Path

from hack.lab.cluster import Lab

_QUIET = ("etcd", "coredns", "containerd", "kube-")


def diagnostics(lab: Lab) -> Iterator[tuple[str, str]]:
    """Titled sections of text."""
    for title, command in {
        "objects": ["get", "nodes,csinodes,pods,pv,volumeattachments", "-A"],
        "taints": ["get", "nodes", "-o=custom-columns=NAME:.metadata.name,TAINTS:.spec.taints"],
        "events": ["get", "events", "-A", "--sort-by=.metadata.resourceVersion"],
    }.items():
        result = lab.run("kubectl", "--request-timeout=10s", *command, check=False)
        yield title, _tail(result.stdout + result.stderr, 40)
    yield "FUSE mounts", "\n".join(line for line in lab.mounts() if " - fuse" in line)
    yield from _logs(lab.machine.logs, "")
    for name, worker in lab.workers.items():
        yield from _logs(worker.machine.logs, f"{name}: ")


def _logs(logs: Path, prefix: str) -> Iterator[tuple[str, str]]:
    for log in [*sorted(logs.glob("*.log")), *sorted(logs.glob("pods/*/*/*.log"))]:
        if not log.name.startswith(_QUIET) and (text := _read(log)):
            yield f"{prefix}{log.relative_to(logs)}", text


def _read(log: Path) -> str:
    try:
        text = log.read_text(errors="replace")
    except FileNotFoundError:  # kubelet removes a deleted pod's logs.
        return ""
    if log.name == "kubelet.log":
        return _tail("\n".join(line for line in text.splitlines() if line.startswith("E")), 12)
    return _tail(text, 50)


def _tail(text: str, count: int) -> str:
    return "\n".join(line[:500] for line in text.splitlines()[-count:])
