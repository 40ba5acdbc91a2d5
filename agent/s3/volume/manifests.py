"""Finds CSI volumes in manifests, and says what kubelet would send for each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from agent.s3.model import AccessMode, VolumeError, VolumeRequest
from agent.s3.volume import values
from agent.s3.volume.attributes import proper_name
from agent.s3.volume.documents import Json, dig, scalar
from agent.s3.volume.parse import CA_KEY, KUBELET_PREFIX

_ACCESS_MODES = {
    "ReadWriteOnce": AccessMode.SINGLE_NODE_WRITER,
    "ReadWriteOncePod": AccessMode.SINGLE_NODE_WRITER,
    "ReadOnlyMany": AccessMode.MULTI_NODE_READER_ONLY,
    "ReadWriteMany": AccessMode.MULTI_NODE_MULTI_WRITER,
}
_POD_SPECS = (
    ("spec",),
    ("template", "spec"),
    ("spec", "template", "spec"),
    ("spec", "jobTemplate", "spec", "template", "spec"),
)
_INLINE_FIELDS = ("driver", "fsType", "readOnly", "volumeAttributes", "nodePublishSecretRef")
_PV_FIELDS = (
    *_INLINE_FIELDS,
    "volumeHandle",
    *(f"{call}SecretRef" for call in ("controllerPublish", "controllerExpand")),
    *(f"{call}SecretRef" for call in ("nodeStage", "nodeExpand")),
)


@dataclass(frozen=True)
class Found:
    """A volume of any CSI driver. `spec` is the PV's, or for an inline volume the pod's."""

    label: str
    name: str
    inline: bool
    csi: Json
    spec: Json

    @property
    def driver(self) -> str:
        return scalar(self.csi.get("driver"))

    def request(self, fs_group: str) -> VolumeRequest:
        """Raises VolumeError for what the API server or kubelet would not accept."""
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
            mount_flags=() if self.inline else self._mount_options(),
            access_mode=AccessMode.SINGLE_NODE_WRITER if self.inline else self._access_mode(),
            read_only=bool(_typed(self.csi, "readOnly", bool)),
            fs_group=fs_group,
        )

    def _handle(self) -> str:
        if self.spec.get("volumeMode") == "Block":
            raise VolumeError("a bucket cannot be a block device; remove volumeMode: Block")
        if not (handle := _text(self.csi.get("volumeHandle"), "volumeHandle")):
            raise VolumeError("volumeHandle is missing; give each PV a text of its own")
        return handle

    def _mount_options(self) -> tuple[str, ...]:
        for field in map(str, self.spec):
            if field != "mountOptions" and values.likely(field, ["mountOptions"], cutoff=0.8):
                raise VolumeError(f"spec has {values.shown(field)}; did you mean mountOptions?")
        entries = _typed(self.spec, "mountOptions", list) or []
        return tuple(_text(entry, f"mountOptions[{i}]") for i, entry in enumerate(entries))

    def _access_mode(self) -> AccessMode:
        """kubelet sends only the first."""
        modes = [scalar(mode) for mode in _typed(self.spec, "accessModes", list) or []]
        if not modes or not set(modes) <= set(_ACCESS_MODES):
            raise VolumeError(f"accessModes must list some of {', '.join(_ACCESS_MODES)}")
        return _ACCESS_MODES[modes[0]]

    def _secret(self, context: Mapping[str, str]) -> dict[str, str]:
        """The Secret cannot be read offline, so it is taken to hold what the volume needs."""
        if not (reference := _typed(self.csi, "nodePublishSecretRef", dict)):
            return {}
        for field in ("name",) if self.inline else ("name", "namespace"):
            if not reference.get(field):
                raise VolumeError(f"nodePublishSecretRef needs a {field}")
        for name, value in context.items():
            is_source = proper_name(name) == "authenticationSource"
            if is_source and value.strip().lower() in ("pod", "driver"):
                return {CA_KEY: ""}
        return {"key_id": "", "access_key": ""}


def volumes_in(manifest: Json) -> Iterator[Found]:
    kind, metadata = manifest["kind"], dig(manifest, "metadata")
    name = scalar(metadata.get("name") or metadata.get("generateName")) or "(no name)"
    if kind == "PersistentVolume":
        if csi := dig(manifest, "spec", "csi"):
            yield Found(f"{kind} {name}", name, False, csi, manifest["spec"])
        return
    if namespace := scalar(metadata.get("namespace")):
        name = f"{namespace}/{name}"
    for path in _POD_SPECS:
        spec = dig(manifest, *path)
        volumes = spec.get("volumes")
        for volume in volumes if isinstance(volumes, list) else ():
            if csi := dig(volume, "csi"):
                volume_name = scalar(volume.get("name"))
                yield Found(f"{kind} {name}, volume {volume_name}", volume_name, True, csi, spec)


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
