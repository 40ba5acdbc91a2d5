"""What `explain` is asked about, as kubectl's users write it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import click

from agent.cli.terminal import printable

KINDS = {
    **dict.fromkeys(("pod", "pods", "po"), "pod"),
    **dict.fromkeys(("pvc", "persistentvolumeclaim", "persistentvolumeclaims"), "claim"),
    **dict.fromkeys(("node", "nodes", "no"), "node"),
}
FORMS = "write pod/NAME, pvc/NAME or node/NAME"

_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")


@dataclass(frozen=True)
class ObjectName:
    kind: str
    """`pod`, `claim` or `node`."""
    name: str
    namespace: str | None

    @classmethod
    def parse(cls, words: Sequence[str], namespace: str | None) -> Self:
        """Reads POD, NAMESPACE/POD, TYPE/NAME or TYPE NAME. `namespace` is the flag's."""
        text = "/".join(word.strip() for word in words)
        first, slash, name = text.rpartition("/")
        kind = KINDS.get(first.lower())
        if slash and not kind and len(words) == 1 and _NAME.fullmatch(first):
            if namespace not in (None, first):
                raise click.UsageError(printable(f"{text} with -n names two namespaces; {FORMS}"))
            namespace = first
        elif slash and not kind:
            name = ""
        if not _NAME.fullmatch(name):
            raise click.ClickException(f"{text[:80]!r} is not a pod, a claim or a node; {FORMS}")
        return cls(kind or "pod", name, namespace)

    def label(self, default_namespace: str) -> str:
        """NAMESPACE/NAME, or a node's name."""
        scope = "" if self.kind == "node" else f"{self.namespace or default_namespace}/"
        return scope + self.name

    def arguments(self, default_namespace: str) -> list[str]:
        """The arguments that name it to a command that has no kubeconfig."""
        kind = next(word for word, kind in KINDS.items() if kind == self.kind)
        return [f"--namespace={self.namespace or default_namespace}", "--", f"{kind}/{self.name}"]
