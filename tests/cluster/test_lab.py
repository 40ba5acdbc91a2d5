"""The lab keeps the promises that the other tests rest on."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from botocore.exceptions import ClientError

from hack.lab import dns, objects
from hack.lab.network import NODE_IP
from hack.lab.options import Options
from hack.lab.waiting import wait_until
from hack.paths import REPO

LAB = Options(audit=True)


def test_no_route_leads_out(lab):
    assert lab.run("ip", "route", "show", "default").stdout == ""
    assert {name for _, name in socket.if_nameindex()} == {"lo", "br0"}


@pytest.mark.parametrize("host_network", [True, False])
def test_pods_reach_minio_by_its_service_name(lab, host_network):
    name = f"client-{int(host_network)}"
    lab.apply(objects.pod(name, hostNetwork=host_network, dnsPolicy="ClusterFirstWithHostNet"))
    lab.wait_running(name)
    assert NODE_IP in lab.exec(name, f"nslookup {dns.service_name('minio')}").stdout
    assert lab.exec(name, "nslookup no.such.name", check=False).returncode
    health = lab.exec(name, f"wget -S -O- http://{NODE_IP}:9000/minio/health/live")
    assert "200 OK" in health.stderr


def test_a_user_reaches_only_its_own_bucket(lab):
    own, other = lab.minio.bucket(), lab.minio.bucket()
    client = lab.minio.client(lab.minio.user("tenant", own))
    client.put_object(Bucket=own, Key="a", Body=b"1")
    with pytest.raises(ClientError, match="AccessDenied"):
        client.put_object(Bucket=other, Key="a", Body=b"1")


def test_pods_start_after_kubelet_and_the_api_server_restart(lab):
    lab.stop_apiserver()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((NODE_IP, 443))
    lab.start_apiserver()
    lab.restart_kubelet()
    lab.apply(objects.pod("later"))
    lab.wait_running("later")
    assert any("/pods/later" in e["requestURI"] for e in lab.control_plane.audit_events())


def test_a_machine_goes_when_its_owner_is_killed():
    script = """
from hack.lab.machine import Machine
machine = Machine.start()
print(machine.folder, machine.spawn("sleep", "600").pid, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPO, **pipes) as owner:
        folder, pid = owner.stdout.readline().split()
        groups = Path(folder, "cgroups").read_text().split()
        owner.kill()
    left = [folder, f"/proc/{pid}", *groups]
    wait_until(lambda: not any(Path(path).exists() for path in left), f"{left} to go")
