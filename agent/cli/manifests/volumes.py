"""Finds CSI volumes in manifests, and says what kubelet would send for each."""

import base64
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from agent.cli.manifests.documents import Json, ManifestError, as_meant, dig, scalar
from agent.s3.model import ACCESS_MODES, AccessMode, VolumeError, VolumeRequest
from agent.s3.volume import values
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.parse import CA_KEY, KUBELET_PREFIX
from agent.s3.volume.secret_settings import is_setting
from agent.s3.volume.storageclass import Claim, StorageClass, parse_class

_KINDS = {
    as_meant(kind): kind
    for kind in ("PersistentVolume", "PersistentVolumeClaim", "StorageClass", "Secret")
}
_POD_SPECS = (
    ("spec",),
    ("template", "spec"),
    ("spec", "template", "spec"),
    ("spec", "jobTemplate", "spec", "template", "spec"),
)
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_INLINE_FIELDS = ("driver", "fsType", "readOnly", "volumeAttributes", "nodePublishSecretRef")
_PV_FIELDS = (
    *_INLINE_FIELDS,
    "volumeHandle",
    *(f"{call}SecretRef" for call in ("controllerPublish", "controllerExpand")),
    *(f"{call}SecretRef" for call in ("nodeStage", "nodeExpand")),
)


@dataclass(frozen=True)
class FoundVolume:
    """A volume of any CSI driver. `spec` is the PV's, or for an inline volume the pod's."""

    label: str
    name: str
    inline: bool
    csi: Json
    spec: Json
    namespace: str = ""

    @property
    def driver(self) -> str:
        return scalar(self.csi.get("driver"))

    @property
    def secret(self) -> tuple[str, str]:
        """The namespace and the name of its Secret."""
        reference = dig(self.csi, "nodePublishSecretRef")
        return self.namespace or scalar(reference.get("namespace")), scalar(reference.get("name"))

    @property
    def has_stage_secret(self) -> bool:
        return bool(self.csi.get("nodeStageSecretRef"))

    def request(self, fs_group: str) -> VolumeRequest:
        """What kubelet would send for the volume.

        Raises VolumeError for what the API server or kubelet would not accept.
        """
        _known_fields(self.csi, _INLINE_FIELDS if self.inline else _PV_FIELDS)
        attributes = _typed(self.csi, "volumeAttributes", dict) or {}
        context = {str(k): _text(v, f"attribute {k}") for k, v in attributes.items()}
        context[f"{KUBELET_PREFIX}ephemeral"] = "true" if self.inline else "false"
        if self.inline:
            fs_group = scalar(dig(self.spec, "securityContext").get("fsGroup")) or fs_group
        return VolumeRequest(
            volume_id=self.label if self.inline else self._handle(),
            name=self.name,
            context=context,
            secrets=self._secret(context),
            mount_flags=() if self.inline else _mount_options(self.spec, "spec"),
            access_mode=AccessMode.SINGLE_NODE_WRITER if self.inline else _access_mode(self.spec),
            read_only=bool(_typed(self.csi, "readOnly", bool)),
            fs_group=fs_group,
        )

    def _handle(self) -> str:
        if not (handle := _text(self.csi.get("volumeHandle"), "volumeHandle")):
            raise VolumeError("volumeHandle is missing; give each PV a text of its own")
        return handle

    def _secret(self, context: Mapping[str, str]) -> dict[str, str]:
        if not (reference := _typed(self.csi, "nodePublishSecretRef", dict)):
            return {}
        for field in ("name",) if self.inline else ("name", "namespace"):
            if not reference.get(field):
                raise VolumeError(f"nodePublishSecretRef needs a {field}")
        return _assumed_secret(context)


@dataclass(frozen=True)
class FoundClaim:
    """A PersistentVolumeClaim, or a template for one."""

    label: str
    names: Claim
    spec: Json


@dataclass(frozen=True)
class FoundClass:
    """A StorageClass of any provisioner. It stands for the PV of `claim`, or of any claim."""

    label: str
    manifest: Json
    claim: FoundClaim | None = None

    @property
    def driver(self) -> str:
        return scalar(self.manifest.get("provisioner"))

    @property
    def secret(self) -> tuple[str, str]:
        """The namespace and the name of its PVs' Secret."""
        parameters, key = dig(self.manifest, "parameters"), f"{KUBELET_PREFIX}node-publish-secret"
        namespace = scalar(parameters.get(f"{key}-namespace"))
        if self.claim and namespace == "${pvc.namespace}":
            namespace = self.claim.names.namespace
        return namespace, scalar(parameters.get(f"{key}-name"))

    @property
    def has_stage_secret(self) -> bool:
        return f"{KUBELET_PREFIX}node-stage-secret-name" in dig(self.manifest, "parameters")

    def parsed(self) -> StorageClass:
        parameters = _typed(self.manifest, "parameters", dict) or {}
        return parse_class({str(k): _text(v, f"parameter {k}") for k, v in parameters.items()})

    def request(self, fs_group: str) -> VolumeRequest:
        """What kubelet would send for the claim's PV.

        Raises VolumeError for what the API server or the controller would not accept.
        """
        parsed, (namespace, name) = self.parsed(), self.secret
        if bool(name) != bool(namespace):
            raise VolumeError(
                f"parameters {KUBELET_PREFIX}node-publish-secret-name and -namespace go together"
            )
        request = parsed.request(
            self.claim.names if self.claim else Claim(),
            _mount_options(self.manifest, "the class"),
            _assumed_secret(parsed.attributes) if name else {},
            fs_group,
        )
        mode = _access_mode(self.claim.spec) if self.claim else request.access_mode
        return replace(request, volume_id=self.label, access_mode=mode)

    def with_claims(self, claims: Iterable[FoundClaim]) -> Iterator["FoundClass"]:
        """Itself, and then each claim that it would make a PV for."""
        yield self
        metadata = dig(self.manifest, "metadata")
        is_default = dig(metadata, "annotations").get(_DEFAULT_CLASS) == "true"
        for claim in claims:
            asked = claim.spec.get("storageClassName")
            is_mine = is_default if asked is None else asked == metadata.get("name")
            if is_mine and not claim.spec.get("volumeName"):
                yield replace(self, label=claim.label, claim=claim)


@dataclass(frozen=True)
class FoundSecret:
    """Only the entries of a Secret that say where its store is."""

    namespace: str
    name: str
    settings: Mapping[str, str]


Item = FoundVolume | FoundClass | FoundClaim | FoundSecret


def found_in(manifest: Json) -> Iterator[Item]:
    """The volumes, classes, claims and Secrets in one object."""
    kind, label = manifest["kind"], _label(manifest)
    if (meant := _KINDS.get(as_meant(kind), kind)) != kind:
        raise ManifestError(f"Kubernetes has no kind {values.shown(kind)}; write {meant}")
    yield from volumes_in(manifest)
    namespace = _namespace(manifest) or Claim.namespace
    if kind == "Secret":
        yield FoundSecret(_namespace(manifest), _name(manifest), _secret_settings(manifest))
    elif kind == "StorageClass":
        yield FoundClass(label, manifest)
    elif kind == "PersistentVolumeClaim":
        name = scalar(dig(manifest, "metadata").get("name")) or Claim.name
        yield FoundClaim(label, Claim(namespace, name), dig(manifest, "spec"))
    templates = [
        (dig(template, "metadata").get("name"), template)
        for template in _items(dig(manifest, "spec"), "volumeClaimTemplates")
    ] + [
        (dig(volume).get("name"), dig(volume, "ephemeral", "volumeClaimTemplate"))
        for path in _POD_SPECS
        for volume in _items(dig(manifest, *path), "volumes")
    ]
    for volume, template in templates:
        if spec := dig(template, "spec"):
            yield FoundClaim(f"{label}, volume {scalar(volume)}", Claim(namespace), spec)


def volumes_in(manifest: Json) -> Iterator[FoundVolume]:
    if manifest["kind"] == "PersistentVolume":
        if csi := dig(manifest, "spec", "csi"):
            yield FoundVolume(_label(manifest), _name(manifest), False, csi, manifest["spec"])
        return
    for path in _POD_SPECS:
        spec = dig(manifest, *path)
        for volume in _items(spec, "volumes"):
            if csi := dig(volume, "csi"):
                name = scalar(volume.get("name"))
                label = f"{_label(manifest)}, volume {name}"
                yield FoundVolume(label, name, True, csi, spec, _namespace(manifest))


def _name(manifest: Json) -> str:
    metadata = dig(manifest, "metadata")
    return scalar(metadata.get("name") or metadata.get("generateName")) or "(no name)"


def _namespace(manifest: Json) -> str:
    return scalar(dig(manifest, "metadata").get("namespace"))


def _label(manifest: Json) -> str:
    kind, namespace = manifest["kind"], _namespace(manifest)
    has_namespace = namespace and kind not in ("PersistentVolume", "StorageClass")
    return f"{kind} {namespace}/{_name(manifest)}" if has_namespace else f"{kind} {_name(manifest)}"


def _items(holder: Json, field: str) -> list[Any]:
    items = holder.get(field)
    return items if isinstance(items, list) else []


def _mount_options(holder: Json, where: str) -> tuple[str, ...]:
    for field in map(str, holder):
        if _is_misspelt_mount_options(field):
            raise VolumeError(f"{where} has {values.shown(field)}; did you mean mountOptions?")
    entries = _typed(holder, "mountOptions", list) or []
    return tuple(_text(entry, f"mountOptions[{i}]") for i, entry in enumerate(entries))


@functools.lru_cache(maxsize=256)  # Every PV has the same few fields.
def _is_misspelt_mount_options(field: str) -> bool:
    return field != "mountOptions" and bool(values.likely(field, ["mountOptions"], cutoff=0.8))


def _access_mode(spec: Json) -> AccessMode:
    """The access mode of a PV or a claim. kubelet sends only the first."""
    if spec.get("volumeMode") == "Block":
        raise VolumeError("a bucket cannot be a block device; remove volumeMode: Block")
    modes = [scalar(mode) for mode in _typed(spec, "accessModes", list) or []]
    if not modes or not set(modes) <= set(ACCESS_MODES):
        raise VolumeError(f"accessModes must list some of {', '.join(ACCESS_MODES)}")
    return ACCESS_MODES[modes[0]]


def _secret_settings(secret: Json) -> dict[str, str]:
    entries = {}
    for key, encoded in dig(secret, "data").items():
        with suppress(ValueError):
            entries[str(key)] = base64.b64decode(scalar(encoded)).decode()
    entries |= {str(key): scalar(text) for key, text in dig(secret, "stringData").items()}
    return {key: text for key, text in entries.items() if is_setting(key)}


def _assumed_secret(attributes: Mapping[str, str]) -> dict[str, str]:
    """A stand-in for the volume's Secret.

    A Secret may not be among the files, so it is taken to hold what the volume needs.
    """
    for name, value in attributes.items():
        is_source = proper_name(name) == "authenticationSource"
        if is_source and value.strip().lower() in ("pod", "driver"):
            return {CA_KEY: ""}
    return {"key_id": "", "access_key": ""}


def _text(value: Any, what: str) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    advice = "write it like name=value" if isinstance(value, dict) else "put it in quotes"
    raise VolumeError(f"{what} must be text, or the API server refuses it; {advice}")


def _typed(holder: Json, field: str, kind: type) -> Any:
    value = holder.get(field)
    if value is not None and not isinstance(value, kind):
        wanted = {dict: "a mapping", list: "a list", bool: "true or false, without quotes"}[kind]
        raise VolumeError(f"{field} must be {wanted}")
    return value


def _known_fields(csi: Json, known: tuple[str, ...]) -> None:
    for field in map(str, csi):
        if field == "mountOptions":
            place = "spec" if "volumeHandle" in known else "volumeAttributes, as one text"
            raise VolumeError(f"mountOptions belongs under {place}, not under csi")
        if field not in known:
            meant = values.likely(field, known)
            advice = f"; did you mean {meant}?" if meant else ""
            raise VolumeError(f"csi has no field {values.shown(field)}{advice}")
