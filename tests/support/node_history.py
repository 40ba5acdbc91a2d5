"""What the scheduler could have seen of the lab's node, with no moment missed."""

import json
import threading
from contextlib import contextmanager

from hack.lab.gated_node import taint


def limit(lab, driver):
    return lab.csi_drivers().get(driver, {}).get("allocatable", {}).get("count")


@contextmanager
def history(lab):
    """Every write to the Node and its CSINode meanwhile, in the order that etcd took them."""
    seen, readers = [], []
    for path in ("/api/v1/nodes", "/apis/storage.k8s.io/v1/csinodes"):
        now = lab.api.request("GET", path).json()["metadata"]["resourceVersion"]
        readers.append((path, now))
    yield seen

    def replay(path, version):
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 1}
        lines = lab.api.request("GET", path, params=query).text.splitlines()
        seen.extend(json.loads(line)["object"] for line in lines)

    threads = [threading.Thread(target=replay, args=reader) for reader in readers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seen.sort(key=lambda item: int(item["metadata"]["resourceVersion"]))


def story(writes, driver):
    """The changes that matter to the scheduler: "taint", "lift", "gap" or a new count."""
    told, tainted = [], False
    for item in writes:
        if item["kind"] == "CSINode":
            entries = {entry["name"]: entry for entry in item["spec"]["drivers"] or ()}
            told.append(entries[driver]["allocatable"]["count"] if driver in entries else "gap")
        elif tainted != any(taint().items() <= t.items() for t in item["spec"].get("taints", [])):
            tainted = not tainted
            told.append("taint" if tainted else "lift")
    return told
