"""The archive for a bug report.

It reads no Secret, ConfigMap, PV or workload, and drops the fields in which people type secrets.
"""

import io
import json
import tarfile
import time
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from agent import __version__
from agent.cli.remote.overview import EVENTS, overview
from agent.cli.remote.reader import Reader, name_of, pod_path, port_of
from agent.kube.client import Json, segment
from agent.s3.credentials.redaction import HIDDEN, redact

_MOST_NODES = 20
_LOG_LINES = 5000
_DROPPED = ("annotations", "managedFields")  # kubectl keeps a whole manifest in an annotation.
_STORAGE = "/apis/storage.k8s.io/v1"


def write_bundle(reader: Reader, file: BinaryIO, nodes: Sequence[str]) -> Json:
    """Write the archive and return its summary. Raises ApiError if it sees no Nodes."""
    status = overview(reader)
    troubled = dict.fromkeys(row["node"] for row in status["attention"])
    chosen = list(dict.fromkeys(nodes)) or list(troubled)[:_MOST_NODES]
    with tarfile.open(fileobj=file, mode="w:gz") as archive:

        def add(name: str, content: object) -> None:
            text = _clean(content)
            data = (text if isinstance(text, str) else json.dumps(text, indent=2)).encode()
            entry = tarfile.TarInfo(f"csi-node-agent/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))

        add("status.json", status)
        for name, content in _contents(reader, chosen):
            add(name, content)
        summary = {"version": __version__, "nodes": chosen, "couldNotCheck": reader.gaps}
        add("bundle.json", summary)
    return summary


def _contents(reader: Reader, nodes: list[str]) -> Iterator[tuple[str, object]]:
    for name, items in {
        "daemonsets": reader.ours("daemonsets"),
        "deployments": reader.ours("deployments", "controller"),
        "csidrivers": reader.items(f"{_STORAGE}/csidrivers"),
        "events": reader.items("/api/v1/events", fieldSelector=EVENTS),
    }.items():
        with reader.trying(name):
            yield f"{name}.json", list(items)
    with reader.trying("the controller"):
        for pod in reader.ours("pods", "controller"):
            yield from _of_pod(reader, "controller", pod)
    for node in nodes:
        folder = f"nodes/{segment(node)}"
        for kind, group in (("node", "/api/v1"), ("csinode", _STORAGE)):
            with reader.trying(f"{kind} {node}"):
                yield f"{folder}/{kind}.json", reader.api.get(f"{group}/{kind}s/{segment(node)}")
        with reader.trying(f"the agent of {node}"):
            for pod in reader.ours("pods", fieldSelector=f"spec.nodeName={node}"):
                yield from _of_pod(reader, folder, pod)


def _of_pod(reader: Reader, folder: str, pod: Json) -> Iterator[tuple[str, object]]:
    name = name_of(pod["metadata"])
    yield f"{folder}/{name}/pod.json", pod
    for container in pod["status"].get("containerStatuses") or ():
        for previous in (False, True) if container["restartCount"] else (False,):
            file = f"{name}/{container['name']}{'.previous' * previous}.log"
            query = {"container": container["name"], "previous": previous, "tailLines": _LOG_LINES}
            with reader.trying(file):
                yield f"{folder}/{file}", reader.api.text(f"{pod_path(name)}/log", **query)
    if port := port_of(pod):
        with reader.trying(f"{name}/metrics.txt"):
            yield f"{folder}/{name}/metrics.txt", reader.metrics(name, port)


def _clean(value: Any, key: str = "") -> Any:
    """A copy with no variable's value, no argument that may hold a password, and no known key."""
    if isinstance(value, dict):
        if key in ("env", "httpHeaders") and "value" in value:
            value = value | {"value": HIDDEN}
        return {k: _clean(each, k) for k, each in value.items() if k not in _DROPPED}
    if isinstance(value, list):
        return [_clean(each, key) for each in value]
    if key in ("args", "command") and "@" in value:
        flag, equals, _ = value.partition("=")
        return f"{flag}={HIDDEN}" if equals and flag.startswith("--") else HIDDEN
    return redact(value) if isinstance(value, str) else value
