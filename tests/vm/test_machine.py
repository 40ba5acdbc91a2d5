"""The other tests here prove little unless the machine is what it claims to be."""

import socket
from pathlib import Path

import psutil


def test_systemd_is_the_first_process():
    assert Path("/proc/1/comm").read_text() == "systemd\n"


def test_cgroups_are_v2_with_a_memory_controller():
    assert "memory" in Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()


def test_there_is_swap():
    assert psutil.swap_memory().total > 0


def test_there_is_no_network():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
