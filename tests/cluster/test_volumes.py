"""Ownership, tenants, caches, limits, private endpoints and inline volumes, from inside pods."""

import os
import socket
import stat

import pytest
import yaml

from hack.lab import dns, images, objects
from hack.lab.agent import AgentRelease
from hack.lab.network import NODE_IP
from hack.lab.waiting import wait_until
from hack.paths import REPO
from tests.support.examples import example

pytestmark = pytest.mark.usefixtures("node_is_left_clean")

NON_ROOT = {"runAsUser": 1234, "runAsGroup": 1234}


@pytest.fixture(scope="module")
def private(lab):
    """Two stores behind Service names, each with an authority of its own."""
    stores = {}
    for name in ("operators", "tenants"):
        stores[name] = store = lab.start_minio(tls_names=(dns.service_name(name),))
        store.service_url = f"https://{dns.service_name(name)}:{store.port}"
    return stores


@pytest.fixture(scope="module")
def values(lab, private):
    inline = {"enabled": True, "endpoints": [lab.minio.endpoint]}
    return {"s3": {"inlineVolumes": inline, "caBundle": private["operators"].ca_file.read_text()}}


@pytest.fixture(scope="module")
def agent(lab, values):
    return AgentRelease(lab).install(values)


def daemon_of(agent, volume):
    [daemon] = [daemon for daemon in agent.daemons() if daemon["volume"] == volume]
    return daemon


def inside(lab, daemon, path):
    """A file in a daemon's private root."""
    return lab.path(f"/proc/{daemon['pid']}/root{path}")


def check_fs_groups(lab, agent, name):
    minio, bucket = lab.minio, lab.minio.bucket()
    groups = {f"{name}-2000": 2000, f"{name}-3000": 3000, f"{name}-0": 0}
    options = ["allow-root", "prefix=a b/"]
    lab.apply(
        *objects.s3_volume(name, bucket, minio.endpoint, options=options, access="ReadWriteOnce")
    )
    for pod, group in groups.items():
        context = NON_ROOT | {"fsGroup": group}
        lab.apply(objects.pod(pod, claims={"/data": name}, securityContext=context))
    lab.wait_running(*groups)
    for pod, group in groups.items():
        script = f"mkdir /data/{pod} && cd /data/{pod} && id -u > f && cat f && stat -c '%g %a' f"
        owner = f"{group} 660" if group else "1000 666"
        assert lab.exec(pod, script).stdout == f"1234\n{owner}\n"
        assert minio.get(bucket, f"a b/{pod}/f") == b"1234\n"
    assert len([daemon for daemon in agent.daemons() if daemon["volume"] == name]) == 3


def test_non_root_pods_write_with_any_fs_group_and_not_without_one(lab, agent):
    bucket = lab.minio.bucket()
    lab.apply(*example("basic", bucket, lab.minio.endpoint))
    lab.apply(objects.pod("no-group", claims={"/data": "s3-basic"}, securityContext=NON_ROOT))
    assert b"uid=1234" in wait_until(lambda: lab.minio.get(bucket, "reports/hello.txt"))
    lab.wait_running("no-group")
    assert "Permission denied" in lab.exec("no-group", "cat /data/hello.txt", check=False).stderr
    check_fs_groups(lab, agent, "groups")


def test_two_tenants_reach_neither_each_others_bucket_nor_keys(lab, agent):
    minio = lab.minio
    buckets = {name: minio.bucket() for name in ("red", "blue")}
    keys = {name: minio.user(f"{name}-user", bucket) for name, bucket in buckets.items()}
    for name in buckets:
        lab.apply(*example("secret", buckets[name], minio.endpoint, keys=keys[name], rename=name))
    for name, bucket in buckets.items():
        assert wait_until(lambda b=bucket: minio.get(b, "hello.txt")) == f"{name}\n".encode()

    # The driver's keys could read this bucket, and a daemon for it is already running.
    lab.apply(*example("secret", buckets["blue"], minio.endpoint, keys=keys["red"], rename="mixed"))
    lab.wait_event("mixed", "FailedMount", "Access Denied")

    daemons = {name: daemon_of(agent, name) for name in buckets}
    for name, other in (("red", "blue"), ("blue", "red")):
        own = inside(lab, daemons[name], "/credentials/credentials")
        assert keys[name].access_key in own.read_text()
        user = ["setpriv", "--reuid=1000", f"--regid={own.stat().st_gid}", "--clear-groups"]

        def can_read(path, user=user):
            return lab.run(*user, "cat", path, check=False).returncode == 0

        assert can_read(f"/proc/{daemons[name]['pid']}/root/credentials/credentials")
        assert not can_read(f"/proc/{daemons[other]['pid']}/root/credentials/credentials")
        folder = f"/var/lib/kubelet/plugins/{objects.S3_DRIVER}/daemons/{daemons[other]['id']}"
        assert lab.path(f"{folder}/credentials/visible/credentials").exists()
        assert not can_read(f"{folder}/credentials/visible/credentials")

    said = "".join(
        lab.path(f"/proc/{daemon['pid']}/{part}").read_text()
        for daemon in daemons.values()
        for part in ("cmdline", "environ")
    )
    rotated = minio.user("red-user-rotated", buckets["red"])
    lab.apply(objects.keys_secret("red", rotated))
    lab.patch("Pod", "red", {"metadata": {"annotations": {"sync": "now"}}})
    folder = f"/var/lib/kubelet/plugins/{objects.S3_DRIVER}/daemons/{daemons['red']['id']}"
    file = lab.path(f"{folder}/credentials/visible/credentials")
    wait_until(lambda: rotated.access_key in file.read_text(), "the rotated keys")
    assert daemon_of(agent, "red")["restarts"] == 0

    said += agent.logs() + str(lab.events()) + str(agent.status())
    assert not [k for k in (*keys.values(), rotated, minio.keys) if k.access_key in said]


def cached_bytes(lab, daemon):
    """Files come and go while the daemon evicts, so the caller ignores FileNotFoundError."""
    found = [path.stat() for path in inside(lab, daemon, "/cache").rglob("*")]
    return sum(file.st_blocks * 512 for file in found if stat.S_ISREG(file.st_mode))


def cgroup_value(lab, daemon, v1_file, v2_file):
    group = f"csi-node-agent/{daemon['id']}"
    v2 = lab.path(f"/sys/fs/cgroup/{group}/{v2_file}")
    v1 = f"/sys/fs/cgroup/{v1_file.partition('.')[0]}/{group}/{v1_file}"
    return int((v2.read_text() if v2.exists() else lab.run("cat", v1).stdout).split()[0])


def test_caches_are_separate_and_capped_and_attributes_become_limits(lab, agent):
    minio, bucket = lab.minio, lab.minio.bucket()
    for number in range(12):
        minio.put(bucket, f"part-{number}", os.urandom(1 << 20))
    same_path = ["cache /var/lib/named-cache", "max-cache-size 4"]
    in_memory = {"cacheEmptyDirMedium": "Memory", "cacheEmptyDirSizeLimit": "16Mi"}
    claimed = {"cacheEphemeralStorageResourceRequest": "1Gi", "cacheEphemeralStorageClassName": "x"}
    volumes = {
        "first": {"options": same_path},
        "second": {"options": same_path},
        "memory": {"attributes": {"cache": "emptyDir", **in_memory}},
        "claimed": {"attributes": {"cache": "ephemeral", **claimed}},
    }
    for name, settings in volumes.items():
        lab.apply(*objects.s3_volume(name, bucket, minio.endpoint, writable=False, **settings))
    lab.apply(objects.pod("reader", claims={f"/{name}": name for name in volumes}))
    lab.apply(*example("cache", bucket, minio.endpoint))
    lab.wait_running("reader", "s3-cache")
    daemons = {daemon["volume"]: daemon for daemon in agent.daemons()}

    read = lab.exec("reader", "cat /first/* /memory/part-0 | wc -c")
    assert int(read.stdout) == 13 << 20
    wait_until(
        lambda: 0 < cached_bytes(lab, daemons["first"]) < 5 << 20,
        "the cache to be within its cap",
        ignore=FileNotFoundError,
    )
    assert cached_bytes(lab, daemons["second"]) < 1 << 20
    assert cached_bytes(lab, daemons["memory"]) >= 1 << 20
    room = os.statvfs(inside(lab, daemons["memory"], "/cache"))
    assert room.f_blocks * room.f_frsize == 16 << 20
    assert not lab.path("/var/lib/named-cache").exists()
    lab.wait_event("reader", "VolumeAdjusted", "kept on the node's disk instead")

    limited = daemons["s3-cache"]
    assert cgroup_value(lab, limited, "memory.limit_in_bytes", "memory.max") == 768 << 20
    assert cgroup_value(lab, limited, "cpu.cfs_quota_us", "cpu.max") == 150_000
    assert "Read-only" in lab.exec("s3-cache", "touch /data/new", check=False).stderr

    caches = lab.path(f"/var/lib/kubelet/plugins/{objects.S3_DRIVER}/cache")
    assert len(list(caches.iterdir())) == 4
    lab.delete_pods()
    wait_until(lambda: not list(caches.iterdir()), "the caches to be removed")


def test_an_inline_volume_has_its_own_keys_and_only_allowed_endpoints(lab, agent):
    minio, bucket = lab.minio, lab.minio.bucket()
    keys = minio.user("inline-user", bucket)
    lab.apply(*example("inline", bucket, minio.endpoint, keys=keys))
    lab.apply(*example("inline", bucket, f"http://{NODE_IP}:9001", keys=keys, rename="elsewhere"))
    for name, attributes in (("keyless", {}), ("as-driver", {"authenticationSource": "driver"})):
        _, pod = example("inline", bucket, minio.endpoint, rename=name)
        source = pod["spec"]["volumes"][0]["csi"]
        del source["nodePublishSecretRef"]
        source["volumeAttributes"] |= attributes
        lab.apply(pod)

    assert wait_until(lambda: minio.get(bucket, "hello.txt")) == b"s3-inline\n"
    lab.wait_event("elsewhere", "FailedMount", "--s3-inline-endpoint")
    lab.wait_event("as-driver", "FailedMount", "never get the driver's identity")
    lab.wait_event("keyless", "FailedMount", "service account default/default has no")
    assert len(agent.daemons()) == 1


def test_private_endpoints_resolve_and_verify_also_after_a_change_of_backend(
    lab, agent, values, private
):
    buckets = {name: store.bucket() for name, store in private.items()}

    def apply(pod, name, *, with_ca):
        store = private[name]
        secret, *rest = example(
            "secret", buckets[name], store.service_url, keys=store.keys, rename=pod
        )
        secret["stringData"] |= {"ca.crt": store.ca_file.read_text()} if with_ca else {}
        lab.apply(secret, *rest)

    def check_writes(pod, name, text):
        lab.wait_running(pod)
        lab.exec(pod, f"echo {text} > /data/{pod}")
        assert private[name].get(buckets[name], pod) == f"{text}\n".encode()

    apply("operators", "operators", with_ca=False)
    apply("tenants", "tenants", with_ca=True)
    apply("unverified", "tenants", with_ca=False)
    for name in private:
        check_writes(name, name, "before")
    lab.wait_event("unverified", "FailedMount", "certificate")
    lab.delete("Pod", "unverified")

    old_pod = agent.pod()["metadata"]["uid"]
    other = "rclone" if images.default_backend() == "mountpoint" else "mountpoint"
    agent.install(values, backend=other)
    assert agent.pod()["metadata"]["uid"] != old_pod
    for name, store in private.items():
        store.process.kill()  # So that the daemon must look the name up and verify it again.
        store.process.start()
        store.wait_ready()
        check_writes(name, name, "after")
        apply(f"{name}-new", name, with_ca=name == "tenants")
    for name in private:
        check_writes(f"{name}-new", name, "new")
        assert daemon_of(agent, f"{name}-new")["backend"] == other


def test_the_mountpoint_backend_through_the_launcher(lab, agent, values):
    """With the strict stand-in, unless a real mount-s3 is on PATH."""
    if agent.backend != "mountpoint":
        agent.install(values, backend="mountpoint")
    minio, bucket = lab.minio, lab.minio.bucket()
    minio.put(bucket, "seed", "seeded")
    lab.apply(*example("cache", bucket, minio.endpoint, rename="cached"))
    lab.apply(*example("basic", "absent-bucket", minio.endpoint, rename="absent"))
    silent = socket.create_server((NODE_IP, 0))
    silent_url = f"http://{NODE_IP}:{silent.getsockname()[1]}"
    lab.apply(*example("basic", bucket, silent_url, rename="silent"))
    check_fs_groups(lab, agent, "mountpoint")

    lab.wait_running("cached")
    assert lab.exec("cached", "cat /data/seed").stdout == "seeded"
    assert "Read-only" in lab.exec("cached", "touch /data/new", check=False).stderr
    daemon = daemon_of(agent, "cached")
    assert daemon["backend"] == "mountpoint"
    assert inside(lab, daemon, "/cache/mountpoint-cache").is_dir()
    lab.wait_event("absent", "FailedMount", "absent-bucket: the bucket does not exist at http")
    with silent:
        lab.wait_event("silent", "MountStartSlow", f"{silent_url} takes the connection but")


def test_with_the_on_prem_values_a_volume_names_only_its_bucket(lab, agent, values, private):
    default, second = private["operators"], private["tenants"]
    text = (REPO / "daemonset/examples/values-on-prem.yaml").read_text()
    text = text.replace("https://s3.example.com", default.service_url)
    on_prem = yaml.safe_load(text.replace("https://archive.example.com", second.service_url))
    # The CSIDriver of the release before cannot lose its inline volumes.
    on_prem["s3"] |= {"caBundle": values["s3"]["caBundle"], "inlineVolumes": {"enabled": True}}
    agent.install(on_prem)

    chosen = {"endpoint": second.service_url, "ca.crt": second.ca_file.read_text()}
    volumes = {
        "on-prem": (default, {}),
        "archive": (second, chosen),
        "not-allowed": (lab.minio, {"endpoint": lab.minio.endpoint}),
    }
    for name, (store, more) in volumes.items():
        secret = objects.keys_secret(name, store.keys)
        secret["stringData"] |= more
        volume = objects.volume(
            name,
            objects.S3_DRIVER,
            attributes={"bucketName": store.bucket(name)},
            options=["allow-delete", "allow-overwrite"],
            nodePublishSecretRef={"name": name, "namespace": "default"},
        )
        lab.apply(secret, *volume, objects.pod(name, claims={"/data": name}))
    for name in ("on-prem", "archive"):
        lab.wait_running(name)
        lab.exec(name, "echo hello > /data/a")
        assert volumes[name][0].get(name, "a") == b"hello\n"
    lab.wait_event("not-allowed", "FailedMount", "--s3-secret-endpoint")
