"""Mountpoint for Amazon S3, on a FUSE descriptor that the agent has already mounted."""

import re
from collections.abc import Mapping
from dataclasses import replace

from agent import __version__
from agent.base.units import MIB, format_bytes
from agent.s3.backends.base import MOUNT_POINT, Backend, as_flags, cache_mib
from agent.s3.capacity.buffers import LEAST_TARGET, BudgetState, size_buffers
from agent.s3.credentials.providers import for_mount_s3
from agent.s3.credentials.region import metadata_is_off
from agent.s3.model import CA_BUNDLE, CACHE_DIR, Command, Reporting, Resources, VolumeError
from agent.s3.stored import Buffers
from agent.s3.volume import Volume, values
from agent.s3.volume.types import TARGET_SHARE, Option

_LEAST_TARGET_MIB = LEAST_TARGET // MIB
_WINDOW = "UNSTABLE_MOUNTPOINT_MAX_PREFETCH_WINDOW_SIZE"
_THROUGHPUT = "maximum-throughput-gbps"
_LEAST_DETECTED_GBPS = 3  # The option replaces the figure for the instance type, and is no ceiling.
_COMMERCIAL_REGION = re.compile(r"(?!cn-)[a-z]{2}-[a-z]+-[0-9]+")
_FIRST_WITH_OTLP = (1, 21)
_ROUTINE = re.compile(r"^(?:\S+ +)?(?:TRACE|DEBUG|INFO|WARN|ERROR) |.* is mounted at /dev/fd/")


class Mountpoint(Backend):
    program = "mount-s3"
    source_name = "mountpoint-s3"  # The AWS driver knows its mounts by this.
    help_arguments = ("--help",)

    def command(
        self,
        volume: Volume,
        *,
        identity_environment: Mapping[str, str],
        memory_limit: int,
        help_text: str,
    ) -> Command:
        if "[" in volume.value("endpoint-url"):
            raise VolumeError(
                "mount option endpoint-url: mount-s3 takes no IPv6 address; use a name"
            )
        identity_options, identity_variables = for_mount_s3(identity_environment)
        if _region_is_only_for_sts(volume, identity_variables):
            del identity_variables["AWS_REGION"]
        options: list[Option] = [("foreground", None), *identity_options]
        options += [o for o in volume.options if o[0] not in ("max-cache-size", "memory-target")]
        cache = cache_mib(volume)
        if volume.resources.cache:
            options += [("cache", CACHE_DIR), ("max-cache-size", str(cache))]
        free_mib = memory_limit // MIB - (cache if volume.resources.cache == "memory" else 0)
        if target := _memory_target(volume, free_mib, help_text):
            options.append(("memory-target", str(target)))
        options.append(("user-agent-prefix", f"csi-node-agent/{__version__}"))
        return Command(
            arguments=(*as_flags(options), "--", volume.bucket, MOUNT_POINT),
            environment={
                "AWS_CA_BUNDLE": CA_BUNDLE,
                **dict(volume.environment),
                **identity_variables,
            },
        )

    def buffers(
        self, asked: Volume, given: Resources, budget_state: BudgetState, help_text: str
    ) -> Buffers:
        """The sizes for a new daemon.

        With no help text, as in `check`, it assumes the image's release.
        """
        strict = not help_text or "--memory-target" in help_text
        return size_buffers(asked, given, budget_state, strict=strict)

    def sized(self, command: Command, buffers: Buffers) -> Command:
        """The command with these sizes.

        A release with no --memory-target goes by the limit that the launcher shows it.
        """
        end = command.arguments.index("--")
        flags = command.arguments[:end]
        given = dict(flag[2:].partition("=")[::2] for flag in flags)
        sizes = {"memory-target": buffers.target // MIB} if buffers.strict else {}
        if given.keys() & {"part-size", "read-part-size"}:
            sizes |= {"read-part-size": buffers.read_part, "write-part-size": buffers.write_part}
        if buffers.gbps:
            unslowed = int(given.get(_THROUGHPUT, _LEAST_DETECTED_GBPS))
            sizes[_THROUGHPUT] = min(buffers.gbps, unslowed)
        stale = tuple(f"--{name}=" for name in ("part-size", *sizes))
        kept = (flag for flag in flags if not flag.startswith(stale))
        options = [(name, str(size)) for name, size in sizes.items()]
        environment = {k: v for k, v in command.environment.items() if k != _WINDOW}
        if buffers.window:
            environment[_WINDOW] = str(buffers.window)
        arguments = (*kept, *as_flags(options), *command.arguments[end:])
        return replace(command, arguments=arguments, environment=environment)

    def reporting(self, command: Command, version: str, to: Reporting) -> Command:
        """The command with its metrics sent to the agent.

        The secret is a header from the environment: the URL shows in `ps` and in the log.
        """
        has_its_own = any(flag.startswith("--otlp-endpoint=") for flag in command.arguments)
        if has_its_own or tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_WITH_OTLP:
            return command
        options = [("otlp-endpoint", to.endpoint), ("otlp-export-interval", str(to.interval))]
        return replace(
            command,
            arguments=(*as_flags(options), *command.arguments),
            environment={**command.environment, "OTEL_EXPORTER_OTLP_HEADERS": to.header},
        )

    def _reason(self, lines: list[str]) -> str:
        """The error that mount-s3 exited with.

        A usage error is one line. Any other is `Error:` and then a numbered chain of causes. Its
        log is never the reason: a line there may be hours old, and it exits without one.
        """
        for start in reversed(range(len(lines))):
            if lines[start].startswith("error: "):
                return lines[start].removeprefix("error: ")
            if " panicked at " in lines[start]:  # Rust gives the place, and then the message.
                return " ".join(lines[start : start + 2])
            if lines[start].startswith("Error: "):
                causes = [c for c in lines[start:] if c != "Caused by:" and not _ROUTINE.match(c)]
                return ": ".join(_without_label(line) for line in causes)
        return "" if any(map(_ROUTINE.match, lines)) else lines[-1]


def _region_is_only_for_sts(volume: Volume, variables: Mapping[str, str]) -> bool:
    """Whether mount-s3 should find the bucket's region itself, which AWS_REGION would forbid.

    STS then goes by AWS_DEFAULT_REGION. The search starts in the node's region, or else in
    us-east-1, from where no other partition can be reached.
    """
    store = volume.value("endpoint-url")
    return bool(
        _COMMERCIAL_REGION.fullmatch(volume.sts_region)
        and variables.get("AWS_REGION") == variables.get("AWS_DEFAULT_REGION") == volume.sts_region
        and not metadata_is_off(variables)
        and (not store or values.is_aws(store))
    )


def _without_label(line: str) -> str:
    label, _, rest = line.partition(": ")
    return rest if label == "Error" or label.isdecimal() else line


def _memory_target(volume: Volume, free_mib: int, help_text: str) -> int | None:
    supported = "--memory-target" in help_text
    if asked := int(volume.value("memory-target") or 0):
        if help_text and not supported:
            raise VolumeError("mount option memory-target needs mount-s3 1.24 or later; remove it")
        if asked > free_mib:
            raise VolumeError(
                f"mount option memory-target ({asked} MiB) is more than the daemon may use "
                f"({format_bytes(free_mib * MIB)}); lower it, or raise the attribute "
                "mountpointContainerResourcesLimitsMemory or the agent's --mount-budget"
            )
        return asked
    if supported and free_mib >= _LEAST_TARGET_MIB:
        return max(_LEAST_TARGET_MIB, int(free_mib * TARGET_SHARE))
    return None
