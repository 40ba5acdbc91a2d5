"""Reads Kubernetes objects from YAML or JSON, as people keep them."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import yaml
from yaml.composer import Composer

from agent.s3.volume import values

Json = Mapping[str, Any]

_PITFALLS = (
    (r"\{\{", "render templates first"),
    (r"(?m)^```", "remove the Markdown fence"),
    (r"(?m)^ *\t", "indent with spaces, not tabs"),
    ("\u00a0", "replace the no-break spaces that came with the text"),
)


class ManifestError(Exception):
    """The input is not Kubernetes objects. The message quotes none of it: it may hold Secrets."""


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


def _decoded(data: bytes) -> str:
    """The file's text, whatever its Unicode encoding.

    PowerShell's `>` writes UTF-16, and Notepad starts UTF-8 with a byte order mark.
    """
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
        advice = next((f"; {cure}" for sign, cure in _PITFALLS if re.search(sign, text)), "")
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
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise ManifestError(f"an object has the key {values.shown(key)} with two values")
    return mapping


class _Loader(Composer, yaml.CSafeLoader):
    """Refuses a key with two values: of two files joined without `---`, the first would be lost.

    libyaml parses, for speed. Python puts the nodes together, since deep nesting would crash C.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            is_plain = isinstance(key, yaml.ScalarNode) and key.value != "<<"
            if is_plain and not _same(seen.setdefault(key.value, value), value):
                raise ManifestError(
                    f"line {key.start_mark.line + 1} repeats the key {values.shown(key.value)} "
                    "with another value; remove one, or put --- between objects"
                )
        return node


def _same(one: yaml.Node, other: yaml.Node) -> bool:
    """Whether two nodes have the same canonical text.

    That ignores quoting, and expands no alias.
    """
    return one is other or len({yaml.serialize(n, canonical=True) for n in (one, other)}) == 1


# Kubernetes reads an unquoted date, and a bare `=`, as text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _objects(document: Any, where: str) -> Iterator[Json]:
    """The objects in one document.

    The API server's own lists, such as PersistentVolumeList, leave out their items' kind.
    """
    kind = scalar(dig(document).get("kind"))
    if isinstance(document, list):
        items, item_kind = document, ""
    elif kind.endswith("List") and isinstance(document.get("items") or [], list):
        items, item_kind = document.get("items") or [], kind.removesuffix("List")
    else:
        items, item_kind = [document], ""
    for item in items:
        kind = scalar(dig(item).get("kind")) or item_kind
        if not kind or not isinstance(item, dict):
            raise ManifestError(f"{where} is not a Kubernetes object: it has no kind")
        if kind.endswith("List") and "items" in item:
            raise ManifestError(f"{where} is not a flat list of objects")
        yield {**item, "kind": kind}


def as_meant(name: str) -> str:
    """A kind or a driver, without the slips of typing that would have its volume passed over."""
    return unicodedata.normalize("NFKC", name).lower().strip(" .,")


def dig(value: Any, *path: str) -> Json:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def scalar(value: Any) -> str:
    return str(value) if isinstance(value, str | int) else ""
