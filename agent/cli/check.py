"""`csi-node-agent check`: what the agent would do with each volume, with no cluster."""

import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import click

from agent.base.units import MIB, format_bytes
from agent.cli.manifests.documents import ManifestError, as_meant, read_objects
from agent.cli.manifests.volumes import (
    FoundClaim,
    FoundClass,
    FoundSecret,
    FoundVolume,
    Item,
    found_in,
)
from agent.cli.options import with_settings
from agent.s3.backends import BACKENDS, STAGED
from agent.s3.capacity.budget import LEAST_DEFAULT_LIMIT, cuts, fit
from agent.s3.capacity.buffers import BudgetState
from agent.s3.credentials.lookups import STAGE_SECRET_ONLY, depends_on_reference
from agent.s3.credentials.redaction import redact
from agent.s3.model import AWS_DRIVER, VolumeError
from agent.s3.volume import Authentication, Volume, parse_volume, values
from agent.s3.volume.stores import check_appends
from agent.settings.s3 import VolumeSettings

_LARGEST_FILE = 64 * MIB
_ANY = sys.maxsize
_IDENTITIES = {
    Authentication.DRIVER: "the driver's identity",
    Authentication.POD: "the pod's identity",
    Authentication.SECRET: "the keys in its Secret",
    Authentication.ANONYMOUS: "no identity",
}


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--fs-group",
    type=click.IntRange(0, values.LARGEST_ID),
    metavar="GID",
    help="Show the command for a pod with this fsGroup.",
)
@click.option("--strict", is_flag=True, help="Exit 1 on a warning too.")
@with_settings(volumes=VolumeSettings)
def command(
    files: tuple[str, ...], fs_group: int | None, volumes: VolumeSettings, strict: bool
) -> None:
    """Print the command that each S3 volume would run, or what is wrong with it.

    FILE is YAML or JSON with PVs, StorageClasses, claims, pods or workloads, or - for standard
    input. The exit status is 1 if a volume would be refused, and 2 if a file cannot be read.
    """
    _ = volumes.policy  # A bad default is refused even if there is no volume.
    read: list[Item] = []
    unreadable = 0
    for file in dict.fromkeys(files):
        try:
            read += _found(file)
        except ManifestError as error:
            unreadable += 1
            _say(f"csi-node-agent: {'standard input' if file == '-' else file}: {error}", err=True)

    claims = [item for item in read if isinstance(item, FoundClaim)]
    found: list[FoundVolume | FoundClass] = [item for item in read if isinstance(item, FoundVolume)]
    for item in read:
        if isinstance(item, FoundClass):
            found += item.with_claims(claims)

    drivers = {as_meant(name): name for name in (volumes.driver_name, AWS_DRIVER)}
    ours = [volume for volume in found if as_meant(volume.driver) in drivers]
    group = "" if fs_group is None else str(fs_group)
    handles: dict[tuple[str, str], str] = {}
    secrets = {(s.namespace, s.name): s.settings for s in read if isinstance(s, FoundSecret)}
    verdicts = Counter(_report(volume, volumes, group, handles, secrets) for volume in ours)
    refused, warned = verdicts["refused"], verdicts["warned"]

    if ours:
        _say(f"{len(ours)} checked, {refused} refused" + (f", {warned} warned" if warned else ""))
    elif not unreadable:
        _say(f"no volume or class names the driver {' or '.join(drivers.values())}")
    if volumes.driver_name != AWS_DRIVER and any(volume.driver == AWS_DRIVER for volume in ours):
        _say(f"to serve volumes of {AWS_DRIVER}, the agent needs --s3-driver-name {AWS_DRIVER}")
    others = (volume.driver for volume in found if as_meant(volume.driver) not in drivers)
    for driver, count in Counter(others).items():
        _say(f"skipped {count} of driver {values.shown(driver)}")
    sys.exit(2 if unreadable else 1 if refused or (strict and warned) else 0)


def _found(file: str) -> list[Item]:
    with suppress(MemoryError):  # Refused below, once what was read so far has been freed.
        return [found for item in read_objects(_read(file)) for found in found_in(item)]
    raise ManifestError("it does not fit in this process's memory; split it, or raise the limit")


def _read(file: str) -> bytes:
    try:
        with click.open_file(file, "rb") as stream:
            data: bytes = stream.read(_LARGEST_FILE + 1)
    except IsADirectoryError:
        raise ManifestError("it is a folder; name the files in it") from None
    except OSError as error:
        raise ManifestError(error.strerror) from None
    if len(data) > _LARGEST_FILE:
        raise ManifestError(f"it is larger than the limit of {format_bytes(_LARGEST_FILE)}")
    return data


def _report(
    found: FoundVolume | FoundClass,
    settings: VolumeSettings,
    fs_group: str,
    handles: dict[tuple[str, str], str],
    secrets: Mapping[tuple[str, str], Mapping[str, str]],
) -> Literal["ok", "warned", "refused"]:
    """Print one volume's verdict. `handles` collects the first PV to use each handle."""
    try:
        if found.driver not in (settings.driver_name, AWS_DRIVER):
            meant = AWS_DRIVER if as_meant(found.driver) == AWS_DRIVER else settings.driver_name
            raise VolumeError(f"no driver is called {values.shown(found.driver)}; write {meant}")
        request = found.request(fs_group)
        # A Secret with no namespace goes wherever it is applied.
        of_secret = secrets.get(found.secret) or secrets.get(("", found.secret[1]), {})
        request = replace(request, secrets={**request.secrets, **of_secret})
        first = handles.setdefault((found.driver, request.volume_id), found.label)
        asked = parse_volume(request, settings.policy)
        if asked.refusal:
            raise VolumeError(asked.refusal)
        if found.has_stage_secret and depends_on_reference(request, asked):
            raise VolumeError(STAGE_SECRET_ONLY)
        check_appends(asked, settings.policy)
        backend = BACKENDS[STAGED if asked.staging_bytes else settings.backend]
        # The node's size is not known here.
        ceiling = settings.memory_limit or LEAST_DEFAULT_LIMIT
        volume = fit(asked, default_memory=ceiling, budget=_ANY, disk_room=_ANY)
        memory_limit = volume.memory_limit(ceiling)
        run = backend.command(
            volume, identity_environment={}, memory_limit=memory_limit, help_text=""
        )
    except VolumeError as error:
        _say(f"{found.label}: REFUSED", f"  {error}", "")
        return "refused"

    buffers = backend.buffers(asked, volume.resources, BudgetState(_ANY), help_text="")
    warnings = [*volume.warnings, *cuts(asked, memory_limit, volume.resources.cache_bytes, buffers)]
    summary = _summary(volume, memory_limit)
    if isinstance(found, FoundClass):
        parsed = found.parsed()
        summary += f", data {'deleted with' if parsed.deletes else 'kept after'} the claim"
    if first != found.label:
        warnings.append(
            f"{first} has the same volumeHandle, and a pod that uses both never starts; give "
            "each PV a handle of its own"
        )
    origins = {"the defaults": volume.from_defaults, "its Secret": volume.from_secret}
    variables = [f"{name}={shlex.quote(redact(value))}" for name, value in volume.environment]
    _say(
        f"{found.label}: ok ({summary})",
        "  " + " ".join([*variables, shlex.join([backend.program, *run.arguments])]),
        *(f"  from {origin}: {', '.join(names)}" for origin, names in origins.items() if names),
        *(f"  warning: {warning}" for warning in warnings),
        "",
    )
    return "warned" if warnings else "ok"


def _summary(volume: Volume, memory_limit: int) -> str:
    resources = volume.resources
    parts = [
        "read-only" if volume.read_only else "writable",
        _IDENTITIES[volume.authentication],
        f"{format_bytes(memory_limit)} of memory",
    ]
    if resources.cpu_limit_millis:
        parts.append(f"{resources.cpu_limit_millis}m of CPU")
    if resources.cache_bytes:
        parts.append(f"{format_bytes(resources.cache_bytes)} of {resources.cache} cache")
    if volume.staging_bytes:
        parts.append(f"writes staged in {format_bytes(volume.staging_bytes)} of disk")
    return ", ".join(parts)


def _say(*lines: str, err: bool = False) -> None:
    """Print lines with control characters escaped, since the names in them come from files."""
    for line in lines:
        click.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)
