"""A node with no kubelet: the real agent, real daemons, and tests that make kubelet's calls."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import nullcontext, suppress
from pathlib import Path

import agent.csi  # noqa: F401  Sets up gRPC's environment, so it comes first.

# isort: split
import grpc

from agent.base.sockets import short_address
from agent.csi.gen import csi_pb2 as pb
from agent.csi.gen import csi_pb2_grpc as rpc
from agent.linux import mounts
from agent.linux import syscalls as linux
from agent.linux.cgroups import TOP, Cgroups, find_hierarchies
from agent.linux.files import names_in
from agent.linux.mountinfo import is_within, read_mountinfo
from agent.report.control import ControlError, ask
from agent.s3.backends import BACKENDS
from agent.s3.layout import Layout
from agent.s3.staged.folder import folders_in
from agent.s3.uninstall import remove_everything
from hack.lab.bare_container import Container, Sandbox
from hack.lab.images import default_backend
from hack.lab.scrape import fetch, sample_values
from hack.lab.waiting import SLOWDOWN, wait_until
from hack.paths import REPO

DRIVER = "s3.csi-node-agent"
PORT = 9807
BACKEND = default_backend()
PROGRAM = BACKENDS[BACKEND].program
# Nothing listens there. The driver has to work while the API server is down.
KUBECONFIG = {
    "current-context": "none",
    "clusters": [{"name": "none", "cluster": {"server": "http://127.0.0.1:1"}}],
    "users": [{"name": "none", "user": {"token": "none"}}],
    "contexts": [{"name": "none", "context": {"cluster": "none", "user": "none"}}],
}
HIERARCHIES = find_hierarchies(read_mountinfo(), root="")
MEMORY = next(h for h in HIERARCHIES if "memory" in h.controllers)


def until(check, what="", **options):
    return wait_until(check, what, **{"timeout": 60, "interval": 0.02, "ignore": OSError} | options)


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def publish_request(target, volume, bucket, endpoint, *options):
    flags = ["region=us-east-1", "force-path-style", "allow-delete", "allow-overwrite", *options]
    if not any(option.startswith("endpoint-url") for option in options):
        flags.append(f"endpoint-url={endpoint}")
    return pb.NodePublishVolumeRequest(
        volume_id=f"handle-{volume}",
        target_path=str(target),
        volume_capability={"mount": {"mount_flags": flags}, "access_mode": {"mode": 5}},
        volume_context={"bucketName": bucket},
    )


def unpublish_request(published):
    return pb.NodeUnpublishVolumeRequest(
        volume_id=published.volume_id, target_path=published.target_path
    )


def _with_identity_named(request):
    """There is no PV from which the agent could learn that the volume names no Secret."""
    named, context = pb.NodePublishVolumeRequest(), request.volume_context
    named.CopyFrom(request)
    is_inline = context.get("csi.storage.k8s.io/ephemeral") == "true"
    if not request.secrets and "authenticationSource" not in context:
        named.volume_context["authenticationSource"] = "pod" if is_inline else "driver"
    return named


def call_driver(socket, method, request):
    """On a new connection, as kubelet does."""
    if method == "NodePublishVolume":
        request = _with_identity_named(request)
    options = [("grpc.use_local_subchannel_pool", 1)]
    with (
        short_address(socket) if socket.parent.exists() else nullcontext("/absent") as address,
        grpc.insecure_channel(f"unix:{address}", options) as channel,
    ):
        stub = (rpc.NodeStub if method.startswith("Node") else rpc.IdentityStub)(channel)
        return getattr(stub, method)(request, timeout=120 * SLOWDOWN)


class Pod:
    """One pod with one volume. Only with a `sandbox` can it be held; a staged one has one."""

    def __init__(
        self, node, bucket, *options, volume="data", read_only=False, sandbox=None, **attributes
    ):
        self.node, self.bucket, self.uid = node, bucket, str(uuid.uuid4())
        self.name = f"pod-{self.uid[:8]}"
        self.folder = node.kubelet / "pods" / self.uid
        self.target = self.folder / "volumes/kubernetes.io~csi" / volume / "mount"
        self.target.parent.mkdir(parents=True)
        self.cgroup = MEMORY.path / f"pod{self.uid}"
        self.containers, self.subpaths = [], []
        self.request = publish_request(self.target, volume, bucket, node.minio.endpoint, *options)
        self.request.readonly = read_only
        self.request.volume_context.update(attributes)
        self.request.volume_context["csi.storage.k8s.io/pod.name"] = self.name
        self.request.volume_context["csi.storage.k8s.io/pod.namespace"] = "default"
        is_staged = attributes.get("writeMode") == "staged" and not read_only
        self.sandbox = Sandbox(self) if (is_staged if sandbox is None else sandbox) else None
        node.pods.append(self)

    def seed(self):
        """Put an object in the bucket, for `reads_seed`. Call it before `publish`."""
        self.node.minio.put(self.bucket, "seed", self.bucket)
        return self

    def reads_seed(self, folder=None):
        """Whether `folder`, or else the target, serves the bucket. A bare folder lists too."""
        return ((folder or self.target) / "seed").read_text() == self.bucket

    def publish(self):
        self.node.call("NodePublishVolume", self.request)
        if self.sandbox and not self.sandbox.has_stopped():
            until(lambda: self.hold not in (None, "none"), "the pod to be held")
        return self

    @property
    def hold(self):
        """The state of its hold, or None."""
        holds = self.node.status()["s3"].get("holds")
        if holds is None:
            return "unknown to this release"
        return next((h["state"] for h in holds if h["pod"] == f"default/{self.name}"), None)

    def run(self, script, **options):
        """Start a shell in the pod, in its volume."""
        self.cgroup.joinpath("main").mkdir(parents=True, exist_ok=True)
        enter = f"echo 0 >{self.cgroup}/main/cgroup.procs && cd {self.target} || exit 1\n"
        return subprocess.Popen(["sh", "-c", enter + script], **options)

    def unpublish(self):
        """As kubelet does it: containers, then subPath binds, then the call."""
        self.stop_containers()
        if self.sandbox:
            self.sandbox.stop()
        self.remove_subpaths()
        self.unpublish_target()

    def unpublish_target(self):
        self.node.call("NodeUnpublishVolume", unpublish_request(self.request))

    def condition(self):
        request = pb.NodeGetVolumeStatsRequest(
            volume_id=self.request.volume_id, volume_path=str(self.target)
        )
        return self.node.call("NodeGetVolumeStats", request).volume_condition

    def subpath(self, name, container="app"):
        volume = self.target.parent.name
        bind = self.folder / "volume-subpaths" / volume / container / str(len(self.subpaths))
        bind.parent.mkdir(parents=True, exist_ok=True)
        bind.mkdir() if (self.target / name).is_dir() else bind.touch()
        linux.mount(str(self.target / name), str(bind), None, linux.MS_BIND)
        self.subpaths.append(bind)
        return str(bind)

    def container(self, *specs, **options):
        specs = [{"source": str(self.target), "path": "/data"} | spec for spec in specs or [{}]]
        self.containers.append(Container(self, specs, **options))
        return self.containers[-1]

    def stop_containers(self):
        while self.containers:
            self.containers.pop().stop()

    def remove_cgroups(self):
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)
        return True

    def remove_subpaths(self):
        while self.subpaths:
            mounts.detach(str(self.subpaths.pop()))

    @property
    def daemon(self):
        def serves(daemon):
            return any(target["pod"] == f"default/{self.name}" for target in daemon["targets"])

        return next(filter(serves, self.node.daemons()))

    def kill_daemon(self, number=signal.SIGKILL):
        """Returns once a new daemon runs and the first pass of the heal is over."""
        before = self.daemon
        os.kill(before["pid"], number)
        until(
            lambda: self.daemon["restarts"] > before["restarts"],
            "the daemon to be healed",
        )


class BareNode:
    def __init__(self, folder, minio):
        self.folder, self.minio = folder, minio
        self.kubelet = folder / "kubelet"
        self.control = folder / "control.sock"
        self.log = folder / "agent.log"
        self.pods = []
        self.process = None
        self.flags, self.env = (), {}
        (folder / "kubeconfig").write_text(json.dumps(KUBECONFIG))
        # By this name the agent knows the sandbox's PID namespace for a node's.
        (folder / "kubelet-name").unlink(missing_ok=True)
        (folder / "kubelet-name").symlink_to(shutil.which("sh"))
        self._named = subprocess.Popen([folder / "kubelet-name", "-c", "kill -STOP $$"])

    @property
    def layout(self):
        return Layout(self.kubelet, DRIVER)

    def command(self, *flags):
        program = "hack.lab.faulty_agent" if any("FAULT" in n for n in self.env) else "agent"
        return [
            *(sys.executable, "-m", program, "run", "--node-name=node1"),
            f"--s3-backend={BACKEND}",
            f"--kubeconfig={self.folder / 'kubeconfig'}",
            f"--kubelet-dir={self.kubelet}",
            f"--control-socket={self.control}",
            f"--listen=127.0.0.1:{PORT}",
            f"--mount-timeout={60 * SLOWDOWN:g}s",
            "--mount-max-backoff=10ms",
            *flags,
        ]

    def environment(self):
        keys = self.minio.keys
        credentials = {"AWS_ACCESS_KEY_ID": keys.key_id, "AWS_SECRET_ACCESS_KEY": keys.access_key}
        patience = {"CSI_NODE_AGENT_MOUNT_HOLD": f"{60 * SLOWDOWN:g}s"}  # For a busy machine.
        return {**os.environ, **credentials, **patience, **self.env}

    def start(self, *flags, env=None, ready=True, wrapper=()):
        """Flags and environment stay as they were unless new ones are given."""
        self.flags, self.env = flags or self.flags, self.env if env is None else env
        for name in ("plugins", "plugins_registry", "pods"):
            (self.kubelet / name).mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            command = [*wrapper, *self.command(*self.flags)]
            self.process = subprocess.Popen(command, env=self.environment(), stderr=log, cwd=REPO)

        def is_up():
            assert self.process.poll() is None, self.logs()
            problem = self.status().get("s3", {"problem": "starting"})["problem"]
            return problem is None if ready else problem != "starting"

        until(is_up, "the S3 driver", ignore=ControlError)
        return self

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(60 * SLOWDOWN)

    def restart(self, *flags, **options):
        self.stop()
        return self.start(*flags, **options)

    def call(self, method, request):
        return call_driver(self.layout.socket, method, request)

    def pod(self, bucket=None, *options, **keywords):
        return Pod(self, bucket or self.minio.bucket(), *options, **keywords)

    def status(self):
        return ask(self.control, "status")

    def daemons(self):
        return self.status()["s3"]["daemons"]

    def findings(self, reason):
        return [finding for finding in self.status()["findings"] if finding["reason"] == reason]

    def http(self, path):
        return fetch(f"http://127.0.0.1:{PORT}{path}", timeout=60)

    def metric(self, name, **labels):
        return sum(sample_values(self.http("/metrics")[1], f"csi_node_agent_{name}", labels))

    def logs(self):
        return self.log.read_text(errors="replace")

    def mounts(self):
        real = os.path.realpath(self.kubelet)
        return [m for m in read_mountinfo() if is_within(m.path, real) and m.path != real]

    def leftovers(self):
        """All that must be gone once no pod is published."""
        layout = self.layout
        return [
            *(mount.path for mount in self.mounts()),
            *names_in(layout.daemons),
            *names_in(layout.caches),
            *names_in(layout.staged),
            *(f"{TOP}/{name}" for name in Cgroups(None).names()),
        ]

    def wait_for_leftovers(self, *expected):
        """What a killed agent left is removed just after the next one is ready."""
        with suppress(TimeoutError):
            until(lambda: self.leftovers() == list(expected))
        assert self.leftovers() == list(expected)

    def close(self):
        self._named.kill()
        self._named.wait()
        if self.process:
            self.stop()
        Cgroups(None).remove(self.layout.holder_cgroup)
        for pod in self.pods:
            pod.stop_containers()
            if pod.sandbox:
                pod.sandbox.stop()
                until(pod.sandbox.has_stopped, "a sandbox to stop")
            until(pod.remove_cgroups, "the programs that were killed in a pod to end")
        for mount in reversed(self.mounts()):
            if "/pods/" in mount.path:
                mounts.detach(mount.path)
        for folder in folders_in(self.layout.staged):
            folder.discard()
        remove_everything(self.kubelet, DRIVER)
        mounts.detach(str(self.kubelet))


def with_keys(pod, keys, **more):
    """As from the volume's own Secret."""
    pod.request.secrets.update(key_id=keys.key_id, access_key=keys.access_key, **more)
    return pod


def refusal(call):
    """The code's name and the message of a call that must fail."""
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


def other_build(node, name):
    """The environment of an agent whose image has another build of the backend."""
    folder = node.folder / name
    folder.mkdir()
    with open(shutil.copy(shutil.which(PROGRAM), folder), "ab") as program:
        program.write(name.encode())
    return {"PATH": f"{folder}:{os.environ['PATH']}"}
