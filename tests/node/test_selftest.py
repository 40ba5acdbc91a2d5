"""A node that denies one privileged step has that step named. The kernel does the denying."""

import sys

import pytest

from agent.linux import syscalls as linux
from hack.lab.bare_node import MEMORY, PROGRAM, until


def denying(call, how="EPERM"):
    return [sys.executable, "-m", "tests.support.seccomp", call, how]


def problem(node):
    return node.status()["s3"]["problem"]


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        pytest.param(denying("mount"), "at mounting: [Errno 1] mount:", id="mount"),
        pytest.param(
            denying("move_mount", "KILL"), "at mounting: it was ended by SIGSYS", id="kill"
        ),
        pytest.param(denying("pivot_root"), "at running the copied backend", id="private-root"),
    ],
)
def test_a_denied_call_makes_the_driver_not_ready(node, wrapper, words):
    node.start(wrapper=wrapper, ready=False)
    assert words in problem(node)
    assert (node.http("/readyz")[0], node.http("/healthz")[0]) == (503, 200)
    assert not node.leftovers()


def test_cgroups_that_cannot_be_made_are_named_and_it_recovers_unaided(node):
    def remount(flags):
        linux.mount(None, str(MEMORY.path), None, linux.MS_REMOUNT | linux.MS_BIND | flags)

    remount(linux.MS_RDONLY)
    try:
        node.start(ready=False)
        assert "at making or joining a cgroup: [Errno 30]" in problem(node)
    finally:
        remount(0)
    until(lambda: problem(node) is None)


def test_a_copy_that_may_not_run_is_named_while_live_daemons_are_still_adopted(node):
    node.start()
    pod = node.pod().seed().publish()
    pid = pod.daemon["pid"]
    (program,) = node.layout.backends.glob(f"*/root/**/{PROGRAM}")
    program.chmod(0o444)
    node.restart(ready=False)
    assert "at running the copied backend: the launcher failed: [Errno 13]" in problem(node)
    assert (pod.daemon["pid"], pod.reads_seed()) == (pid, True)


def test_a_node_that_denies_only_the_heal_still_mounts_and_says_so(node):
    node.start(wrapper=denying("chroot"))
    (finding,) = node.findings("HealingDenied")
    assert "entering a mount namespace" in finding["evidence"]
    assert node.pod().seed().publish().reads_seed()


def test_a_node_that_denies_copying_a_descriptor_says_that_crash_protection_is_off(node):
    node.start(wrapper=denying("pidfd_getfd"))
    (finding,) = node.findings("CrashProtectionOff")
    assert "pidfd_getfd" in finding["evidence"]
    assert not node.leftovers()
    node.restart()
    assert not node.findings("CrashProtectionOff")
