"""Keeps a mount-s3 daemon from sending its store a rename or an append that would destroy data.

It goes by the recipe alone, so it also holds for a daemon that an earlier release started.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from agent.s3.daemons.copies import RENAME_GUARD, Copy, guard_works
from agent.s3.model import UNSTORED_DIR, Policy, VolumeError
from agent.s3.startup.trial import TRIAL_FOLDER
from agent.s3.stored import Recipe
from agent.s3.volume.stores import APPEND, RENAME, is_amazon_s3, is_trusted_to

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
    return _may_send(recipe) and has_a_place and guard_works(copy_folder)


def witnessing(environment: dict[str, str], source: str) -> dict[str, str]:
    """The environment of the process that serves `source`, with the guard loaded in any case."""
    only_watches = {} if _PRELOAD in environment else {"GUARD_ALLOWS_RENAMES": "1"}
    return environment | only_watches | {_PRELOAD: RENAME_GUARD, "GUARD_SOURCE": Path(source).name}


def untried(recipe: Recipe) -> list[str]:
    """The actions that the daemon would ask of a store which has not been tried with them."""
    if not _may_send(recipe) or is_amazon_s3(_endpoint(recipe)):
        return []
    asked = {RENAME: _PRELOAD not in recipe.environment, APPEND: _APPENDS in recipe.argv}
    return [action for action in asked if asked[action] and action not in recipe.store_trials]


def after_trial(recipe: Recipe, failures: dict[str, str], copy_folder: Path) -> Recipe:
    """The recipe with a trial's results, and without the actions that failed.

    Raises VolumeError if renames must be refused and cannot be.
    """
    argv, environment = recipe.argv, recipe.environment
    if why := failures.get(RENAME):
        if not guard_works(copy_folder):
            raise VolumeError(
                f"the agent has no working rename guard, and needs one: in a trial of rename, {why}"
            )
        environment = environment | {_PRELOAD: RENAME_GUARD}
    if failures.get(APPEND):
        argv = [argument for argument in argv if argument != _APPENDS]
    trials = recipe.store_trials | failures
    return replace(recipe, argv=argv, environment=environment, store_trials=trials)


def failed_trials(recipe: Recipe) -> Iterator[str]:
    """What the volume does not get in spite of a declaration, in words for its pods."""
    for action, why in recipe.store_trials.items():
        if why:
            yield (
                f"{action} is refused although storeSupports declares it: in a trial in the "
                f"volume's folder {TRIAL_FOLDER}, {why}. Remove the declaration, or mend the cause "
                "and run `csi-node-agent replace VOLUME`"
            )


def dangers(recipe: Recipe, policy: Policy, copy_folder: Path) -> Iterator[str]:
    """How a program could destroy data through this daemon, in words for its pods.

    No new daemon starts with one of these, and a running one is replaced as soon as it can be.
    """
    if lacks_guard(recipe, policy, copy_folder):
        yield "a rename can leave an empty file, as its daemon has no working rename guard"
    if declared := [a for a in untried(recipe) if not _must_not(a, recipe, policy)]:
        yield f"its store is declared to {' and to '.join(declared)}, but was never tried"
    if _must_not(APPEND, recipe, policy) and _APPENDS in recipe.argv:
        yield "with incremental-upload, its store may keep only the last piece of a file"


def lacks_guard(recipe: Recipe, policy: Policy, copy_folder: Path) -> bool:
    is_guarded = _PRELOAD in recipe.environment and guard_works(copy_folder)
    return _must_not(RENAME, recipe, policy) and not is_guarded


def _must_not(action: str, recipe: Recipe, policy: Policy) -> bool:
    is_declared = is_trusted_to(action, _endpoint(recipe), recipe.store_supports, policy)
    return _may_send(recipe) and (not is_declared or bool(recipe.store_trials.get(action)))


def _may_send(recipe: Recipe) -> bool:
    """rclone sends neither request: it renames by a copy, and does not append."""
    return recipe.backend == "mountpoint" and not recipe.read_only


def _endpoint(recipe: Recipe) -> str:
    named = (flag.removeprefix(_ENDPOINT) for flag in recipe.argv if flag.startswith(_ENDPOINT))
    return next(named, "")
