"""What a volume asks for, cut to what the node has."""

import pytest
from msgspec.structs import replace

from agent.base.units import GIB, MIB
from agent.s3.capacity.budget import cuts, disk_cache_room, fit
from agent.s3.daemons.copies import Copy
from agent.s3.daemons.planning import Plan, Planner
from agent.s3.model import Policy, Resources
from tests.support.fake_daemons import RECORD, new_daemon, start
from tests.support.volumes import volume

MEMORY = "mountpointContainerResourcesLimitsMemory"
IN_MEMORY = {"cache": "emptyDir", "cacheEmptyDirMedium": "Memory"}
ON_DISK = {"cache": "emptyDir"}


@pytest.mark.parametrize(
    ("attributes", "memory", "cache", "warnings"),
    [
        ({}, GIB, None, []),
        ({MEMORY: "512Mi"}, 512 * MIB, None, []),
        ({MEMORY: "8Gi"}, GIB, None, ["1Gi of memory, not 8Gi"]),
        (IN_MEMORY | {"cacheEmptyDirSizeLimit": "256Mi"}, GIB, 256 * MIB, []),
        (IN_MEMORY | {"cacheEmptyDirSizeLimit": "900Mi"}, GIB, 512 * MIB, ["512Mi, not 900Mi"]),
        (ON_DISK | {"cacheEmptyDirSizeLimit": "10Gi"}, GIB, 10 * GIB, []),
        (ON_DISK | {"cacheEmptyDirSizeLimit": "4Ti"}, GIB, 10 * GIB, ["10Gi, not 4Ti"]),
    ],
)
def test_a_cut_is_made_and_told(attributes, memory, cache, warnings):
    asked = volume(attributes=attributes)
    given = fit(asked, default_memory=2 * GIB, budget=GIB, disk_room=10 * GIB).resources
    assert (given.memory_limit, given.cache_bytes) == (memory, cache)
    told = cuts(asked, memory, cache)
    assert all(words in text for words, text in zip(warnings, told, strict=True))


def test_a_memory_cache_is_cut_to_the_volumes_own_limit_with_one_warning():
    asked = volume(attributes=IN_MEMORY | {"cacheEmptyDirSizeLimit": "4Gi", MEMORY: "3Gi"})
    given = fit(asked, default_memory=2 * GIB, budget=8 * GIB, disk_room=0).resources
    assert given == Resources(memory_limit=3 * GIB, cache="memory", cache_bytes=2 * GIB)
    assert [*asked.warnings, *cuts(asked, 3 * GIB, 2 * GIB)] == [
        f"its cache has 2Gi, not 4Gi, as no more memory can be spared; raise {MEMORY}"
    ]


@pytest.mark.parametrize(("free", "room"), [(100, 85), (20, 5), (16, 1), (0, 0)])
def test_a_disk_cache_stays_clear_of_kubelets_eviction(free, room):
    assert disk_cache_room(total=100 * GIB, free=free * GIB) == room * GIB


def test_daemons_that_linger_count_so_that_the_budget_is_never_promised_twice(tmp_path):
    daemons, budget = [], 16 * GIB
    planner = Planner(
        Policy(), None, budget // 3, budget, tmp_path, None, None, lambda: daemons, tmp_path
    )
    copy = Copy("mountpoint", "digest", "mount-s3", "1.24.0", "--memory-target")
    for job in range(10):  # Each has ended before the next, and left its daemon with no target.
        plan = planner.fitted(Plan(None, volume(), None), copy)
        daemons.append(daemon := new_daemon(tmp_path / str(job)))
        start(daemon)
        daemon.set_recipe(replace(RECORD.recipe, buffers=plan.buffers, cache=""))
    assert sum(daemon.record.recipe.buffers.share for daemon in daemons) <= budget
