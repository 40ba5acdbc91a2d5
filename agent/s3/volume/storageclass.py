"""A StorageClass's parameters, and the folder of a bucket that they give to each claim."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agent.s3.model import AccessMode, VolumeError, VolumeRequest
from agent.s3.volume import values
from agent.s3.volume.attributes import KNOWN, PROXY_PREFIX, proper_name
from agent.s3.volume.parse import KUBELET_PREFIX
from agent.s3.volume.strays import option_for

NAMESPACE = "${pvc.metadata.namespace}"
CLAIM = "${pvc.metadata.name}"
VOLUME = "${pv.metadata.name}"
DEFAULT_PATTERN = f"{NAMESPACE}/{VOLUME}/"
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")
"""Every Kubernetes name, and nothing that is a path of its own: no slash, `.` or `..`."""
PREFIX_OPTION = re.compile(r"(?:^|,)\s*-*prefix\b\s*=?", re.IGNORECASE)
"""The option `prefix` in an entry of mountOptions. Its value is the rest of the entry."""

_VARIABLES = (NAMESPACE, CLAIM, VOLUME)
_VARIABLE = re.compile(r"\$\{[^${}]*\}")
_RUN_TOGETHER = re.compile(r"\}[a-z0-9.-]*\$\{")
_OWN = {
    "bucket": "bucketName",
    "bucketname": "bucketName",
    "prefixpattern": "prefixPattern",
    "ondelete": "onDelete",
}
_FOLDER_WORDS = ("prefix", "subdir", "subpath", "path", "basepath", "pathpattern", "directory")
_MOST_PARAMETERS = 64
_LONGEST_PREFIX = 768  # A key has 1024 bytes, and files need some of them.


@dataclass(frozen=True)
class Claim:
    """The names that a pattern can use. The defaults stand for any claim, as in `check`."""

    namespace: str = "NAMESPACE"
    name: str = "CLAIM"
    volume: str = "PV"


@dataclass(frozen=True)
class StorageClass:
    bucket: str
    pattern: str
    """Ends in a slash, and spells its variables one way."""
    deletes: bool
    attributes: Mapping[str, str]
    """For the PV, by their proper names. `parse_volume` checks their values."""

    def shares(self, claim: Claim, other: Claim) -> bool:
        """Whether the pattern gives both claims one folder on purpose.

        Two namespaces that each have a claim called `data` do not mean to share it.
        """
        by_chance = CLAIM in self.pattern and claim.namespace != other.namespace
        return not by_chance and self.prefix(claim) == self.prefix(other)

    def prefix(self, claim: Claim) -> str:
        """The claim's folder. Raises VolumeError if a name that it needs is missing or unfit."""
        names = {NAMESPACE: claim.namespace, CLAIM: claim.name, VOLUME: claim.volume}

        def name_for(match: re.Match[str]) -> str:
            name = names[match[0]]
            if not name:
                raise VolumeError(
                    f"parameter prefixPattern needs {match[0]}, which the request does not have; "
                    "run csi-provisioner with --extra-create-metadata"
                )
            if not NAME.fullmatch(name):
                raise VolumeError(
                    f"parameter prefixPattern: {values.shown(name)} cannot stand for {match[0]}; "
                    "a name is at most 253 letters, digits, '.', '_' or '-'"
                )
            return name

        prefix = _VARIABLE.sub(name_for, self.pattern)
        if len(prefix.encode()) > _LONGEST_PREFIX:
            raise VolumeError(
                f"parameter prefixPattern gives a folder of more than {_LONGEST_PREFIX} bytes"
            )
        return prefix

    def request(
        self,
        claim: Claim,
        mount_flags: Sequence[str],
        secrets: Mapping[str, str],
        fs_group: str = "",
    ) -> VolumeRequest:
        """What kubelet will send for the claim's PV. Its context is the PV's attributes."""
        if any(PREFIX_OPTION.search(entry) for entry in mount_flags):
            raise VolumeError(
                "mount option prefix would give every claim the same folder; put the folder at "
                "the start of the parameter prefixPattern"
            )
        return VolumeRequest(
            volume_id=claim.volume,
            name=claim.volume,
            context={**self.attributes, "bucketName": f"s3://{self.bucket}/{self.prefix(claim)}"},
            secrets=secrets,
            mount_flags=tuple(mount_flags),
            access_mode=AccessMode.MULTI_NODE_MULTI_WRITER,
            read_only=False,
            fs_group=fs_group,
        )


def parse_class(parameters: Mapping[str, str]) -> StorageClass:
    """Check a class's parameters. Raises VolumeError that names the one at fault.

    An unknown parameter is refused, unlike a PV's unknown attribute: a misspelt pattern would
    put every claim's data in the wrong place. Those that csi-provisioner reads are passed over.
    """
    given = _by_proper_name(parameters)
    bucket, folder = _bucket(given.pop("bucketName", ""))
    pattern = folder + _pattern(given.pop("prefixPattern", DEFAULT_PATTERN))
    on_delete = _checked(
        "onDelete", given.pop("onDelete", "retain"), values.one_of("retain", "delete")
    )
    if on_delete == "delete" and VOLUME not in pattern:
        raise VolumeError(
            f"parameter onDelete: delete needs {VOLUME} in prefixPattern; without it another "
            "claim can have the same folder, and would lose its data"
        )
    return StorageClass(bucket, pattern, on_delete == "delete", given)


def _by_proper_name(parameters: Mapping[str, str]) -> dict[str, str]:
    if len(parameters) > _MOST_PARAMETERS:
        raise VolumeError(f"parameters is too long: the limit is {_MOST_PARAMETERS}")
    given: dict[str, str] = {}
    for typed, value in sorted(parameters.items()):
        folded, value = re.sub(r"[\s_-]", "", typed.lower()), value.strip()
        if typed.startswith(KUBELET_PREFIX) or folded == "fstype":
            continue
        name = _OWN.get(folded) or proper_name(typed)
        if name is None or name == "mountOptions":
            raise VolumeError(f"parameter {values.shown(typed)} is not known; {_advice(folded)}")
        is_set = value or name == f"{PROXY_PREFIX}HTTPS_PROXY"  # Empty, it declines the default.
        if is_set and given.setdefault(name, value) != value:
            raise VolumeError(f"parameter {name} is given in two spellings; keep one")
    return given


def _advice(folded: str) -> str:
    meant = "prefixPattern" if folded in _FOLDER_WORDS else ""
    if not meant and (option := option_for(folded)) not in ("", "prefix"):
        return f"put {option} in mountOptions, beside parameters"
    meant = meant or values.likely(folded, [*_OWN.values(), *KNOWN])
    if meant and meant != "mountOptions":
        return f"did you mean {meant}?"
    return (
        "a class takes bucketName, prefixPattern, onDelete and volume attributes, and its mount "
        "options go in mountOptions, beside parameters"
    )


def _checked(name: str, value: str, check: values.Check) -> str:
    try:
        return check(value)
    except ValueError as error:
        raise VolumeError(f"parameter {name}: {error}") from None


def _bucket(typed: str) -> tuple[str, str]:
    """The bucket's name, and the folder after it in an address such as s3://bucket/teams/."""
    if not typed:
        raise VolumeError("parameter bucketName is missing; name a bucket that exists")
    if typed.startswith("arn:"):
        raise VolumeError("parameter bucketName: give a name or an access point's alias, no ARN")
    if "$" in typed:
        raise VolumeError("parameter bucketName takes no variables; put them in prefixPattern")
    name, _, folder = re.sub(r"(?i)^s3://", "", typed).partition("/")
    bucket = _checked("bucketName", name, values.bucket)
    return bucket, _checked("bucketName", folder, folder_path) if folder else ""


def _pattern(typed: str) -> str:
    def proper(match: re.Match[str]) -> str:
        # Also as csi-provisioner and other drivers write them: ${pvc.name} and ${.PVC.name}.
        short = match[0][2:-1].strip().lstrip(".").lower().replace(".metadata.", ".")
        variable = f"${{{short.replace('.', '.metadata.')}}}"
        return variable if variable in _VARIABLES else match[0]

    pattern = _VARIABLE.sub(proper, _checked("prefixPattern", typed, folder_path))
    rest = _VARIABLE.sub(lambda match: "" if match[0] in _VARIABLES else match[0], pattern)
    if stray := re.search(r"[${}][^/]*", rest):
        raise VolumeError(
            f"parameter prefixPattern: {values.shown(stray[0])} is not one of "
            f"{', '.join(_VARIABLES)}"
        )
    if VOLUME not in pattern and _RUN_TOGETHER.search(pattern):
        raise VolumeError(
            "parameter prefixPattern: put '/' or '_' between the variables, or claim b-c in "
            "namespace a gets the folder of claim c in namespace a-b"
        )
    return pattern


def folder_path(text: str) -> str:
    """The path with a slash at its end. Raises ValueError unless it is below the bucket's root."""
    if len(values.text(text).encode()) > _LONGEST_PREFIX:
        raise ValueError(f"it is longer than {_LONGEST_PREFIX} bytes")
    names = text.removesuffix("/").split("/")
    if "\\" in text or any(name.strip() in ("", ".", "..") for name in names):
        raise ValueError(
            f"{values.shown(text)} must be folder names with one '/' between them: none at the "
            "start, and no '.', '..' or backslash"
        )
    return "/".join(names) + "/"
