"""Finds CSI volumes in manifests, and says what kubelet would send for each."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from agent.s3.model import AccessMode, VolumeError, VolumeRequest
from agent.s3.volume import values
from agent.s3.volume.parse import CA_KEY, KUBELET_PREFIX

Json = Mapping[str, Any]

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


class ManifestError(Exception):
    """The input is not Kubernetes objects. The message quotes none of it: it may hold Secrets."""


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
        return _scalar(self.csi.get("driver"))

    def request(self, fs_group: str) -> VolumeRequest:
        """Raises VolumeError for what the API server or kubelet would not accept."""
        _known_fields(self.csi, _INLINE_FIELDS if self.inline else _PV_FIELDS)
        attributes = _typed(self.csi, "volumeAttributes", dict) or {}
        context = {str(k): _text(v, f"attribute {k}") for k, v in attributes.items()}
        context[f"{KUBELET_PREFIX}ephemeral"] = "true" if self.inline else "false"
        if self.inline:
            fs_group = _scalar(_dig(self.spec, "securityContext").get("fsGroup")) or fs_group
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
        modes = [_scalar(mode) for mode in _typed(self.spec, "accessModes", list) or []]
        if not modes or not set(modes) <= set(_ACCESS_MODES):
            raise VolumeError(f"accessModes must list some of {', '.join(_ACCESS_MODES)}")
        return _ACCESS_MODES[modes[0]]

    def _secret(self, context: Mapping[str, str]) -> dict[str, str]:
        """The Secret cannot be read offline, so it is taken to hold what the volume needs."""
        if not _typed(self.csi, "nodePublishSecretRef", dict):
            return {}
        if context.get("authenticationSource", "").strip().lower() in ("pod", "driver"):
            return {CA_KEY: ""}
        return {"key_id": "", "access_key": ""}


def read_objects(data: bytes) -> list[Json]:
    """The objects in YAML documents or JSON values, with lists opened."""
    try:
        documents = [document for document in _documents(_decoded(data)) if document is not None]
        objects = [
            item
            for number, document in enumerate(documents, start=1)
            for item in _objects(document, f"document {number}")
        ]
    except RecursionError:
        raise ManifestError("it is nested too deeply") from None
    if not documents:
        raise ManifestError("it is empty")
    return objects


def volumes_in(manifest: Json) -> Iterator[Found]:
    kind, metadata = manifest["kind"], _dig(manifest, "metadata")
    name = _scalar(metadata.get("name") or metadata.get("generateName")) or "(no name)"
    if kind == "PersistentVolume":
        if csi := _dig(manifest, "spec", "csi"):
            yield Found(f"{kind} {name}", name, False, csi, manifest["spec"])
        return
    if namespace := _scalar(metadata.get("namespace")):
        name = f"{namespace}/{name}"
    for path in _POD_SPECS:
        spec = _dig(manifest, *path)
        volumes = spec.get("volumes")
        for volume in volumes if isinstance(volumes, list) else ():
            if csi := _dig(volume, "csi"):
                volume_name = _scalar(volume.get("name"))
                yield Found(f"{kind} {name}, volume {volume_name}", volume_name, True, csi, spec)


def _decoded(data: bytes) -> str:
    """PowerShell's `>` writes UTF-16, and Notepad starts UTF-8 with a byte order mark."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\n\ufeff", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ManifestError(f"line {line} is not UTF-8; save the file as UTF-8") from None


def _documents(text: str) -> list[Any]:
    try:
        return list(_json_values(text))  # Much faster, and JSON may be indented with tabs.
    except ValueError:
        pass
    try:
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        advice = "; render templates first" if "{{" in text else ""
        raise ManifestError(f"line {line} is not YAML or JSON: {error.problem}{advice}") from None
    except (yaml.YAMLError, ValueError):
        raise ManifestError("it holds a character or a value that YAML does not allow") from None


def _json_values(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    while True:
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        value, position = decoder.raw_decode(text, position)
        yield value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ManifestError(f"an object has the key {values.shown(key)} twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key: two files joined without `---` would silently lose the first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise ManifestError(
                        f"line {key.start_mark.line + 1} repeats the key "
                        f"{values.shown(key.value)}; remove one, or put --- between objects"
                    )
                seen.add(key.value)
        return node


# Kubernetes reads an unquoted date, and a bare `=`, as text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _objects(document: Any, where: str) -> Iterator[Json]:
    """The API server's own lists, such as PersistentVolumeList, leave out their items' kind."""
    kind = _scalar(_dig(document).get("kind"))
    if isinstance(document, list):
        items, item_kind = document, ""
    elif kind.endswith("List") and isinstance(document.get("items") or [], list):
        items, item_kind = document.get("items") or [], kind.removesuffix("List")
    else:
        items, item_kind = [document], ""
    for item in items:
        kind = _scalar(_dig(item).get("kind")) or item_kind
        if not kind or not isinstance(item, dict):
            raise ManifestError(f"{where} is not a Kubernetes object: it has no kind")
        if kind.endswith("List") and "items" in item:
            raise ManifestError(f"{where} is not a flat list of objects")
        yield {**item, "kind": kind}


def _dig(value: Any, *path: str) -> Json:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def _scalar(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else ""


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
