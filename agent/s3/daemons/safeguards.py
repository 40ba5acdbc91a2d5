"""Keeps a mount-s3 daemon from sending its store a rename or an append that would destroy data.

It goes by the recipe alone, so it also holds for a daemon that an earlier release started.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.s3.daemons.copies import RENAME_GUARD, Copy, guard_works
from agent.s3.model import UNSTORED_DIR, Policy
from agent.s3.stored import Recipe
from agent.s3.volume.stores import APPEND, RENAME, is_trusted_to

_PRELOAD = "LD_PRELOAD"
_APPENDS = "--incremental-upload"
_ENDPOINT = "--endpoint-url="


def safeguarded(recipe: Recipe, policy: Policy, copy: Copy) -> Recipe:
    """The recipe as `copy` should run it: with the rename guard, and with no appends, if due."""
    if recipe.backend != copy.backend:
        return recipe
    environment = {name: value for name, value in recipe.environment.items() if name != _PRELOAD}
    if copy.has_guard and _must_not(RENAME, recipe, policy):
        environment[_PRELOAD] = RENAME_GUARD
    argv = recipe.argv
    if _must_not(APPEND, recipe, policy):
        argv = [argument for argument in argv if argument != _APPENDS]
    return replace(recipe, argv=argv, environment=environment)


def can_witness(recipe: Recipe, copy_folder: Path) -> bool:
    """Whether the guard in that copy can note which pods' files the bucket lacks."""
    has_a_place = (copy_folder / f"root{UNSTORED_DIR}").is_dir()
    return not recipe.read_only and has_a_place and guard_works(copy_folder)


def witnessing(environment: dict[str, str]) -> dict[str, str]:
    """The environment with the guard loaded, even where renames are safe."""
    if _PRELOAD in environment:
        return environment
    return environment | {_PRELOAD: RENAME_GUARD, "GUARD_ALLOWS_RENAMES": "1"}


def dangers(recipe: Recipe, policy: Policy, copy_folder: Path) -> Iterator[str]:
    """How a program could destroy data through this daemon, in words for its pods."""
    cure = "Restart the pod, or ask the operator to run `csi-node-agent replace --outdated`"
    is_guarded = _PRELOAD in recipe.environment and guard_works(copy_folder)
    if _must_not(RENAME, recipe, policy) and not is_guarded:
        yield (
            "renaming a file can report success and leave an empty one, as its daemon has no "
            f"working rename guard. {cure}. If this warning stays, the agent was built without "
            "a C compiler, or its self-test of the guard has failed"
        )
    if _must_not(APPEND, recipe, policy) and _APPENDS in recipe.argv:
        yield (
            "with incremental-upload, its store may keep only the last piece of a file. Remove "
            f"that mount option, or declare storeSupports: append if that is true. {cure}"
        )


def _must_not(action: str, recipe: Recipe, policy: Policy) -> bool:
    """rclone sends neither request: it renames by a copy, and does not append."""
    if recipe.backend != "mountpoint" or recipe.read_only:
        return False
    named = (flag.removeprefix(_ENDPOINT) for flag in recipe.argv if flag.startswith(_ENDPOINT))
    return not is_trusted_to(action, next(named, ""), recipe.store_supports, policy)
