"""How the budget is dealt out to daemons, and taken back from them."""

import json
import random

import pytest
from click.testing import CliRunner

from agent.base.units import GIB, MIB
from agent.cli import check
from agent.s3.backends import BACKENDS
from agent.s3.capacity.budget import cuts, fit, plan_budget
from agent.s3.capacity.buffers import LEAST_TARGET, BudgetState, size_buffers, tightened
from agent.s3.capacity.pressure import (
    MemoryUse,
    at_budget_kill,
    budget_users,
    fair_share,
    giving_way,
)
from tests.support.volumes import command, volume

LIMIT = "mountpointContainerResourcesLimitsMemory"
REQUEST = "mountpointContainerResourcesRequestsMemory"
WINDOW = "UNSTABLE_MOUNTPOINT_MAX_PREFETCH_WINDOW_SIZE"
MEMORY_CACHE = {"cache": "emptyDir", "cacheEmptyDirMedium": "Memory"}


def size(asked, crowd, strict=True):
    """The buffers, and the warnings that go with them."""
    ceiling = plan_budget(0, crowd.budget, None, None).default_limit
    given = fit(asked, default_memory=ceiling, budget=crowd.budget, disk_room=0).resources
    buffers = size_buffers(asked, given, crowd, strict=strict)
    return buffers, cuts(asked, given.memory_limit, given.cache_bytes, buffers)


def fill(budget, count):
    dealt = []
    for _ in range(count):
        dealt.append(
            size(volume(), BudgetState(budget, sum(b.share for b in dealt), len(dealt)))[0]
        )
    return dealt


@pytest.mark.parametrize(
    ("node", "volumes", "target", "window", "writers"),
    [
        (4, 16, 512, 8 * MIB, 47),
        (8, 16, 512, None, 47),
        (16, 16, 1024, None, 111),
        (64, 64, 4096, None, 447),
        (256, 256, 16384, None, 1791),
    ],
)
def test_a_lone_volumes_target_grows_with_the_node(node, volumes, target, window, writers):
    budget = plan_budget(node * GIB, None, None, None)
    buffers, warnings = size(volume(), BudgetState(budget.memory))
    assert (buffers.target, buffers.window, buffers.writers) == (target * MIB, window, writers)
    assert (budget.max_volumes, warnings) == (volumes, [])


@pytest.mark.parametrize("budget", [1, 2, 4, 16, 64])
def test_daemons_that_read_ahead_freely_fit_in_the_budget_together(budget):
    dealt = fill(budget * GIB, 4 * budget)
    assert sum(b.target for b in dealt if not b.window) <= budget * GIB
    assert [b.target for b in dealt] == sorted((b.target for b in dealt), reverse=True)
    assert (dealt[-1].target, dealt[-1].window) == (LEAST_TARGET, 8 * MIB)


@pytest.mark.parametrize(
    ("options", "attributes", "promised", "target"),
    [
        pytest.param([], {LIMIT: "4Gi"}, 0, 3686, id="own-limit"),
        pytest.param([], {LIMIT: "4Gi"}, 6, 1536, id="own-limit-on-a-crowded-node"),
        pytest.param([], {REQUEST: "4Gi"}, 8, 3686, id="a-request-is-met"),
        pytest.param(["memory-target 3000"], {}, 8, 3000, id="own-target"),
        pytest.param(["write-part-size 268435456"], {}, 0, 4690, id="large-parts"),
        pytest.param(
            [], MEMORY_CACHE | {LIMIT: "2Gi", "cacheEmptyDirSizeLimit": "1Gi"}, 0, 921,
            id="a-cache-in-memory-counts-once",
        ),
    ],
)  # fmt: skip
def test_what_a_volume_asks_for_sets_its_target(options, attributes, promised, target):
    asked = volume(*options, attributes=attributes)
    assert size(asked, BudgetState(8 * GIB, promised * GIB, 1))[0].target == target * MIB


@pytest.mark.parametrize(
    ("options", "attributes", "strict", "words"),
    [
        (["write-part-size 268435456"], {}, True, "5 files can be open for writing, and opening"),
        (["write-part-size 268435456"], {}, False, "2 files can be open for writing, and more"),
        (["write-part-size 268435456", "ro"], {}, True, None),
        (["read-part-size 67108864"], {}, True, None),
        (["read-part-size 67108864"], {}, False, "reads in parts of 24Mi, not 64Mi"),
        (["read-part-size 5368709120"], {}, True, "reads in parts of 384Mi, not 5Gi"),
        ([], {LIMIT: "32Mi"}, True, "32Mi of memory for itself, but mount-s3 assumes 512Mi"),
        ([], {LIMIT: "512Mi"}, True, None),
        ([], MEMORY_CACHE | {LIMIT: "512Mi"}, False, "256Mi of memory for itself"),
    ],
)
def test_a_volume_is_told_what_does_not_fit(options, attributes, strict, words):
    warnings = size(volume(*options, attributes=attributes), BudgetState(2 * GIB), strict)[1]
    assert [words in warning for warning in warnings] == ([True] if words else [])


@pytest.mark.parametrize("strict", [True, False])
def test_sizes_replace_those_in_the_command(strict):
    asked = volume("part-size 67108864", "maximum-throughput-gbps 25")
    backend, buffers = BACKENDS["mountpoint"], size(asked, BudgetState(8 * GIB), strict)[0]
    first = backend.sized(command(asked), buffers)
    assert WINDOW not in first.environment
    assert "--maximum-throughput-gbps=25" in first.arguments

    second = backend.sized(first, tightened(buffers, 256 * MIB))
    sizes = [a for a in second.arguments if any(w in a for w in ("part-size", "target", "gbps"))]
    read_part = (48 if strict else 8) * MIB
    assert sorted(sizes) == [
        "--maximum-throughput-gbps=3",
        *["--memory-target=512"] * strict,
        f"--read-part-size={read_part}",
        "--write-part-size=67108864",
    ]
    assert second.environment[WINDOW] == str(read_part)
    assert second.arguments[-3:] == first.arguments[-3:]


def test_tightening_never_grows_a_daemon_or_takes_its_last_writer():
    dice = random.Random(1)
    changed = 0
    for _ in range(500):
        asked = volume(f"write-part-size {dice.choice([8, 64, 512]) * MIB}")
        crowd = BudgetState(
            dice.randint(1, 32) * GIB, dice.randint(0, 8) * GIB, dice.randint(0, 40)
        )
        before = size(asked, crowd, strict=dice.random() < 0.5)[0]
        after = tightened(before, dice.randint(0, 4096) * MIB)
        assert LEAST_TARGET <= after.target <= before.target
        assert (after.window or 2 * GIB) <= (before.window or 2 * GIB)
        assert after.writers or not before.writers
        changed += after != before
    assert changed > 50


def test_a_volumes_own_target_is_never_tightened():
    buffers = size(volume("memory-target 2048"), BudgetState(8 * GIB))[0]
    assert tightened(buffers, 0) == buffers


def uses(**sizes):
    """Names that start with w are writing, and those with r have requested 500."""
    return [
        MemoryUse(name, name, used, request=500 * (name[0] == "r"), writing=name[0] == "w")
        for name, used in sizes.items()
    ]


@pytest.mark.parametrize(
    ("sizes", "order"),
    [
        pytest.param({"a": 300, "b": 400}, [], id="room-for-all"),
        pytest.param({"a": 100, "b": 400, "c": 450}, ["c", "b"], id="greediest-first"),
        pytest.param({"a": 100, "b": 400, "w": 450}, ["b", "w"], id="a-writer-last"),
        pytest.param({"a": 100, "b": 100, "w": 750}, ["w"], id="none-for-a-neighbours-appetite"),
        pytest.param({"b": 450, "r": 490}, ["b"], id="a-request-is-kept"),
    ],
)
def test_who_gives_way(sizes, order):
    assert [use.unit for use in giving_way(uses(**sizes), 1000)] == order


def test_idle_daemons_leave_their_share_to_busy_ones():
    assert fair_share(uses(a=10, b=10, c=500, d=450), 1000) == 365


@pytest.mark.parametrize(
    ("limit", "seen", "want"),
    [
        pytest.param(300, uses(a=500), {}, id="its-own-limit"),
        pytest.param(900, uses(a=600), {"a": 600, "k": 400}, id="the-budget"),
        pytest.param(500, uses(a=10) + uses(a=600), {"a": 600, "k": 400}, id="two-were-killed"),
    ],
)
def test_a_kill_is_put_down_to_the_limit_that_came_first(limit, seen, want):
    assert {u.unit: u.used for u in at_budget_kill(MemoryUse("k", "k", limit), seen, 1000)} == want


def test_a_replacement_keeps_the_share_of_the_process_before_it():
    assert (
        size(volume(), BudgetState(16 * GIB, 12 * GIB, 7, inherited=4 * GIB))[0].target == 4 * GIB
    )


def test_the_largest_users_of_the_budget_are_named():
    many = [MemoryUse(str(n), f"v{n % 7}", n * MIB) for n in range(8)]
    assert budget_users(many, GIB) == (
        "the node's --mount-budget of 1Gi, used by volumes v0 (7Mi), v6 (6Mi), v5 (5Mi), "
        "v4 (4Mi), v3 (3Mi) and 2 more"
    )


def test_check_says_how_many_files_fit():
    csi = {"driver": "s3.csi.aws.com", "volumeHandle": "h"}
    csi["volumeAttributes"] = {"bucketName": "bucket", LIMIT: "2Gi"}
    spec = {"accessModes": ["ReadWriteMany"], "mountOptions": ["write-part-size 268435456"]}
    pv = {"kind": "PersistentVolume", "metadata": {"name": "one"}, "spec": spec | {"csi": csi}}
    result = CliRunner().invoke(check.command, ["-"], input=json.dumps(pv))
    assert "6 files can be open for writing" in result.output


def test_a_slowed_daemon_on_a_large_node_aims_no_higher_than_the_slowest_instance():
    asked = volume()
    buffers = size(asked, BudgetState(64 * GIB, promised=64 * GIB, daemons=13))[0]
    sized = BACKENDS["mountpoint"].sized(command(asked), buffers)
    assert "--maximum-throughput-gbps=3" in sized.arguments
