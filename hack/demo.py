"""What `hack/demo` shows. Each line is printed only after it was seen on the cluster."""

import hashlib
import secrets
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import click

from hack.lab import images, mountpoint, objects
from hack.lab.agent import AgentRelease
from hack.lab.archives import archives
from hack.lab.cluster import Lab, start_lab
from hack.lab.diagnostics import diagnostics
from hack.lab.leftovers import leftovers
from hack.lab.network import NODE_NAME
from hack.lab.options import STARTUP_TAINT, Options
from hack.lab.plugin_pods import plugin_command, plugin_daemonset
from hack.lab.waiting import wait_until

_WAITING = ("web-1", "web-2")
_READER = """
until [ -e /tmp/go ]; do sleep 0.1; done
until [ -e /tmp/stop ]; do
  cat /data/hello.txt >/dev/null && echo ok
  sleep 0.2
done
exec sleep 2147483647
"""
# Each transfer stops half way, with its file open, until the file /tmp/NAME-resume appears.
_PAUSE = "touch /tmp/{0}-paused; until [ -e /tmp/{0}-resume ]; do sleep 0.1; done"
_TRANSFERS = {
    "read": "{{ dd bs=1M count=8 iflag=fullblock; {pause}; cat; }} </data/model.bin | md5sum",
    "upload": "{{ head -c 9m; {pause}; head -c 9m; }} </dev/urandom | tee /tmp/sent | "
    "dd of=/data/upload.bin bs=64k && md5sum </tmp/sent",
}
_NEW_NODE = "node2"
_DISKS = "disk.example.com"
_WRITER = "trap 'echo goodbye >/data/last.txt; exit' TERM; echo started; sleep 1d & wait"

_DATABASE = """python3 -c '
import sqlite3
with sqlite3.connect("/data/shop.db") as db:
    db.execute("create table orders(n)")
    db.executemany("insert into orders values(?)", [(n,) for n in range(1000)])
'"""


class Demo:
    def __init__(self, lab: Lab, backend: str) -> None:
        self.lab, self.backend, self.agent = lab, backend, AgentRelease(lab)
        self.text = f"hello {secrets.token_hex(4)}"

    def node_joins(self) -> None:
        heading("A new node joins")
        node = self.lab.get("Node", NODE_NAME)["status"]
        version, slots = node["nodeInfo"]["kubeletVersion"], node["allocatable"]["pods"]
        self.slots = int(slots)
        seen(f"{NODE_NAME} is Ready, with kubelet {version} and room for {slots} pods")
        seen(f"it has the taint {STARTUP_TAINT}", STARTUP_TAINT in self.lab.taints())
        self.lab.apply(*map(objects.pod, _WAITING))
        for pod in _WAITING:
            event = wait_until(lambda pod=pod: self.lab.events(pod, reason="FailedScheduling"))[0]
            reason = event["message"].partition(". ")[0]
            seen(f"pod {pod} waits: {reason}", "taint" in reason)

    def gate_opens(self) -> None:
        heading("The chart rolls out")
        seen("CSINode lists no driver yet", not self.lab.csi_drivers())
        self.agent.install(backend=self.backend, wait=False)
        seen(f"pod {self.agent.pod()['metadata']['name']} is created")
        self._watch_gate(NODE_NAME, objects.S3_DRIVER)
        self.lab.wait_running(*_WAITING)
        seen(f"{' and '.join(_WAITING)} are running")
        self.agent.wait_ready()

    def last_slot(self) -> None:
        heading("A pod on the last free slot mounts a bucket")
        lab, before = self.lab, self._pods()
        seen(f"{len(before)} of {self.slots} pod slots are taken", len(before) == self.slots - 1)
        bucket = self.bucket = lab.minio.bucket("demo")
        lab.apply(*objects.s3_volume("data", bucket, lab.minio.endpoint))
        lab.apply(objects.pod("app", _READER, claims={"/data": "data"}))
        lab.wait_running("app")
        seen("pod app is running, and no other pod was created", self._pods() == before | {"app"})
        (daemon,) = self.agent.daemons()
        seen(f"the volume is served by PID {daemon['pid']} on the node ({daemon['backend']})")
        lab.exec("app", f"echo {self.text} >/data/hello.txt")
        seen(f"app wrote '{self.text}' to /data/hello.txt and read it back", self._reads())
        stored = lab.minio.get(bucket, "hello.txt")
        seen(f"MinIO has it as s3://{bucket}/hello.txt", stored == f"{self.text}\n".encode())

    def rollout(self) -> None:
        heading("The DaemonSet is restarted under it")
        lab, (before,), drivers = self.lab, self.agent.daemons(), self.lab.get("CSINode", NODE_NAME)
        old = self.agent.pod()["metadata"]["name"]
        lab.exec("app", "touch /tmp/go")
        wait_until(lambda: lab.logs("app"), "app to start reading")
        self.agent.restart()
        lab.exec("app", "touch /tmp/stop")
        new = self.agent.pod()["metadata"]["name"]
        seen(f"pod {new} has replaced {old}", new != old)
        (after,) = wait_until(self.agent.daemons, "the daemon to be adopted")
        seen(f"it adopted the daemon, still PID {before['pid']}", after["pid"] == before["pid"])
        reads = lab.logs("app").splitlines()
        seen(f"app read {len(reads)} times meanwhile, with no error", set(reads) == {"ok"})
        seen("CSINode did not change", lab.get("CSINode", NODE_NAME) == drivers)

    def heal(self) -> None:
        heading("The daemon is killed under an open file")
        lab, (before,), model = self.lab, self.agent.daemons(), secrets.token_bytes(16 << 20)
        lab.minio.put(self.bucket, "model.bin", model)
        wait_until(lambda: "model.bin" in lab.exec("app", "ls /data").stdout, "the new object")
        self._begin("read")
        seen("app has read half of /data/model.bin, and keeps it open")
        lab.run("kill", "-KILL", str(before["pid"]))
        killed = time.monotonic()
        seen(f"sent SIGKILL to PID {before['pid']}")
        wait_until(self._reads, "app to read again", interval=0.05)
        seen(f"app reads '{self.text}' again, within {time.monotonic() - killed:.1f} s")
        (after,) = wait_until(lambda: [d for d in self.agent.daemons() if d["restarts"]], "a heal")
        seen(f"the volume is now served by PID {after['pid']}", after["pid"] != before["pid"])
        whole = self._finish("read") == hashlib.md5(model).hexdigest()
        seen("app read the other half from the same open file, and every byte is right", whole)

    def replace(self) -> None:
        heading("The daemon is replaced under an upload")
        lab, (before,) = self.lab, self.agent.daemons()
        self._begin("upload")
        seen("app has written half of /data/upload.bin, and keeps it open")
        self.agent.cli("replace", "data")
        (after,) = self.agent.daemons()
        moved = after["pid"] != before["pid"] and self._reads()
        seen(f"after `csi-node-agent replace data`, app reads through PID {after['pid']}", moved)
        draining = [run["pid"] for run in after["earlier"] if run["role"] == "draining"]
        seen(f"PID {before['pid']} stays for the upload", draining == [before["pid"]])
        digest, stored = self._finish("upload"), lab.minio.get(self.bucket, "upload.bin") or b""
        seen("the upload ends, and MinIO has every byte", digest == hashlib.md5(stored).hexdigest())
        wait_until(lambda: not self.agent.daemons()[0]["earlier"], "the old daemon to exit")
        seen(f"PID {before['pid']} has exited")
        (container,) = lab.get("Pod", "app")["status"]["containerStatuses"]
        seen("app was never restarted", container["restartCount"] == 0)

    def staged(self) -> None:
        heading("SQLite runs on a staged volume")
        lab, bucket = self.lab, self.lab.minio.bucket("shop")
        lab.delete("Pod", _WAITING[-1])
        mode = {"writeMode": "staged"}
        lab.apply(*objects.s3_volume("shop", bucket, lab.minio.endpoint, attributes=mode))
        python = {"image": str(images.agent(self.backend))}
        user = {"runAsUser": 4321, "fsGroup": 2000}
        claims = {"/data": "shop"}
        pod = objects.pod("db", "sleep 1d", claims=claims, container=python, securityContext=user)
        lab.apply(pod)
        lab.wait_running("db")
        lab.exec("db", _DATABASE)
        seen("pod db, which is not root, wrote 1000 rows to /data/shop.db")
        lab.delete("Pod", "db")
        with closing(sqlite3.connect(":memory:")) as copy:
            copy.deserialize(lab.minio.get(bucket, "shop.db") or b"")
            (rows,) = copy.execute("select count(*) from orders").fetchone()
        seen(f"db is deleted, and s3://{bucket}/shop.db has {rows} rows", rows == 1000)

    def rollover(self) -> None:
        heading("A writer moves from a drained node to a new one")
        lab, labels = self.lab, {"app": "writer"}
        claims = {"/data": "data"}
        pod = objects.pod("writer", _WRITER, claims=claims, terminationGracePeriodSeconds=60)
        template = {"metadata": {"labels": labels}, "spec": pod["spec"]}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        lab.apply(objects.resource("StatefulSet", "writer", "default", "apps/v1", spec=spec))
        lab.wait_running("writer-0")
        wait_until(lambda: lab.logs("writer-0"), "the writer to start")
        seen(f"pod writer-0 runs on {NODE_NAME}, and writes /data/last.txt when it is told to end")
        lab.kubectl("drain", NODE_NAME, "--pod-selector=app=writer")
        lab.wait_event("writer-0", "FailedScheduling")
        seen(f"`kubectl drain {NODE_NAME}` has evicted it, and its successor waits for a node")
        may_start = self._install_disk_driver()
        lab.add_node(_NEW_NODE, max_pods=self.slots + 1)
        seen(f"{_NEW_NODE} has joined")
        self._wait_for_disk_driver(may_start)
        seen(f"its agent says: {lab.wait_event(_NEW_NODE, 'TaintRemoved')}")
        lab.wait_running("writer-0")
        moved = lab.get("Pod", "writer-0")["spec"]["nodeName"] == _NEW_NODE
        last = lab.exec("writer-0", "cat /data/last.txt").stdout.strip()
        seen(f"writer-0 runs on {_NEW_NODE}, and reads '{last}'", moved and last == "goodbye")
        lab.kubectl("uncordon", NODE_NAME)

    def nothing_left(self) -> None:
        heading("Pod app is deleted")
        self.lab.delete("Pod", "app")
        wait_until(lambda: not leftovers(self.lab), "the node to be clean")
        seen(f"no mount, daemon, cgroup or credential file is left on {NODE_NAME}")

    def _install_disk_driver(self) -> Path:
        """A driver for the new node. It starts only once the file that is returned exists."""
        folder = self.lab.machine.folder / _DISKS
        plugin = [*plugin_command(_DISKS, folder, limit=25), "--registrar"]
        slow = ["sh", "-c", 'until [ -e "$0" ]; do sleep 0.1; done; exec "$@"', folder / "start"]
        there = {"kubernetes.io/hostname": _NEW_NODE}
        daemonset = plugin_daemonset(_DISKS, [[*slow, *plugin]], nodeSelector=there)
        self.lab.apply(objects.csi_driver(_DISKS), daemonset)
        seen(f"a slow disk driver, {_DISKS}, is installed, and the agent is not told of it")
        return folder / "start"

    def _wait_for_disk_driver(self, may_start: Path) -> None:
        def only_the_disks_are_awaited() -> str | None:
            conditions = self.lab.get("Node", _NEW_NODE)["status"]["conditions"]
            return next((c["message"] for c in conditions if c["reason"] == "DriverStarting"), None)

        said = wait_until(only_the_disks_are_awaited, "the driver to be found", timeout=180)
        seen(f"its agent has found that driver: {said}", _DISKS in said)
        seen("the taint stays meanwhile", STARTUP_TAINT in self.lab.taints(_NEW_NODE))
        may_start.touch()
        self._watch_gate(_NEW_NODE, _DISKS)

    def _watch_gate(self, node: str, driver: str) -> None:
        def limit() -> int | None:
            tainted = STARTUP_TAINT in self.lab.taints(node)  # First, so that the order is certain.
            entry = self.lab.csi_drivers(node).get(driver, {})
            count = entry.get("allocatable", {}).get("count")
            if not tainted and not count:
                raise Failed("the taint went before the volume limit was known")
            return count

        count = wait_until(limit, "the volume limit in CSINode", interval=0.05, timeout=180)
        seen(f"CSINode has {driver}, with a limit of {count} volumes")
        wait_until(lambda: STARTUP_TAINT not in self.lab.taints(node), "the taint to go")
        seen("the taint is gone")

    def _begin(self, transfer: str) -> None:
        script = _TRANSFERS[transfer].format(pause=_PAUSE.format(transfer))
        job = f"set -o pipefail; sum=$({script}) || sum=; echo $sum >/tmp/sum"
        self.lab.exec("app", f"({job}; mv /tmp/sum /tmp/{transfer}-result) >/dev/null 2>&1 &")
        self._wait_for_file(f"/tmp/{transfer}-paused")

    def _finish(self, transfer: str) -> str:
        """The MD5 of what was transferred, or "" if a call failed."""
        self.lab.exec("app", f"touch /tmp/{transfer}-resume")
        return self._wait_for_file(f"/tmp/{transfer}-result")[:32].strip()

    def _wait_for_file(self, path: str) -> str:
        return self.lab.exec("app", f"until [ -e {path} ]; do sleep 0.1; done; cat {path}").stdout

    def _pods(self) -> set[str]:
        return {pod["metadata"]["name"] for pod in self.lab.items("Pod", None)}

    def _reads(self) -> bool:
        return self.lab.exec("app", "cat /data/hello.txt", check=False).stdout.strip() == self.text


class Failed(Exception):
    pass


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def seen(claim: str, holds: bool = True) -> None:
    if not holds:
        raise Failed(f"not true: {claim}")
    click.echo(f"  {click.style('ok', fg='green')}  {claim}")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--keep", is_flag=True, help="Leave the cluster running, and say how to use it.")
@click.option("--mountpoint", "download", is_flag=True, help=mountpoint.HELP)
def command(keep: bool, download: bool) -> None:
    """Gate new nodes and serve an S3 volume, on a real two-node cluster with no route out.

    Needs root. The first run installs its tools and builds the image, and says what goes where.
    """
    if download:
        mountpoint.use_release()
    backend = images.default_backend()
    click.echo(f"Volumes are served by {images.describe(backend)}; MinIO is the store.")
    archives(images.agent(backend))
    with start_lab(Options(max_pods=len(_WAITING) + 2, taints=(STARTUP_TAINT,))) as lab:
        demo = Demo(lab, backend)
        steps = [demo.node_joins, demo.gate_opens, demo.last_slot, demo.rollout]
        steps += [demo.heal, demo.replace, demo.staged, demo.rollover]
        try:
            for step in steps if keep else [*steps, demo.nothing_left]:
                step()
        except Exception as error:
            for title, text in diagnostics(lab):
                click.echo(f"\n--- {title}\n{text}", err=True)
            click.echo(f"\nFAILED: {type(error).__name__}: {error}", err=True)
            if keep:
                click.echo(f"\n{lab.keep()}")
            sys.exit(1)
        if keep:
            click.echo(f"\n{lab.keep()}")
    if not keep:
        click.echo("\nThe cluster is removed. Use --keep to look around in it.")


def main(arguments: list[str]) -> int:
    return command(arguments, prog_name="hack/demo")
