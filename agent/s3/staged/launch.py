"""What the daemon of a staged volume is started with."""

import shutil

from msgspec.structs import replace

from agent import __version__
from agent.helpers.jobs import Confinement, StagedJob
from agent.s3.capacity.budget import disk_kept_free
from agent.s3.credentials.providers import STS_ENDPOINT
from agent.s3.model import CA_BUNDLE, CACHE_DIR, FUSE_FD
from agent.s3.staged.folder import StagingFolder, as_terms
from agent.s3.stored import Recipe

_FROM_RCLONE = {
    "--s3-region": "--region",
    "--s3-endpoint": "--endpoint-url",
    "--s3-storage-class": "--storage-class",
    "--s3-requester-pays": "--requester-pays",
}


def staged_job(
    recipe: Recipe,
    folder: StagingFolder,
    confinement: Confinement,
    fuse: int,
    node_name: str,
    *,
    awaits_relay: bool,
    is_first: bool,
) -> StagedJob:
    """Only a first start checks the store. A later one has files to keep and callers who wait."""
    assert recipe.staging
    *flags, _, bucket = recipe.argv[1:]
    return StagedJob(
        confinement=confinement,
        environment=recipe.environment,
        descriptors={FUSE_FD: fuse},
        bucket=bucket,
        options=dict(flag[2:].partition("=")[::2] for flag in flags),
        checks_store=is_first,
        awaits_relay=awaits_relay,
        folder=CACHE_DIR,
        node_name=node_name,
        keep_free=disk_kept_free(shutil.disk_usage(folder.work).total),
        memory=recipe.limits.memory,
        terms=folder.terms() or [as_terms(recipe.staging, "")],
    )


def upgraded(recipe: Recipe) -> Recipe:
    """A stored recipe as it runs today. Those of record format 2 have rclone's command."""
    staging = recipe.staging
    if not staging or not staging.rclone_remote:
        return recipe
    bucket, _, prefix = staging.rclone_remote.removeprefix(":s3:").partition("/")
    given = (flag.partition("=") for flag in recipe.argv[1:])
    flags = [
        _FROM_RCLONE[name] + sign + value for name, sign, value in given if name in _FROM_RCLONE
    ]
    flags += [f"--prefix={prefix}"] if prefix else []
    flags += ["--force-path-style"] if "--s3-provider=Other" in recipe.argv else []
    flags += [] if "--s3-env-auth" in recipe.argv else ["--no-sign-request"]
    environment = dict(recipe.environment)
    environment["AWS_CA_BUNDLE"] = environment.pop("SSL_CERT_FILE", CA_BUNDLE)
    if sts := environment.get(STS_ENDPOINT):
        environment[STS_ENDPOINT] = sts.removeprefix("https://").rstrip("/").removesuffix(":443")
    return replace(
        recipe,
        version=__version__,
        argv=["stagedfs", *flags, "--", bucket],
        environment=environment,
        staging=replace(staging, rclone_remote="", read_only=recipe.read_only),
    )
