"""Whatever reason a user meets, the troubleshooting page has it."""

import ast
import re

from hack.paths import REPO

PAGE = (REPO / "docs/reference/reasons.md").read_text()
REPORTERS = {"Finding", "finding", "warning", "normal"}
# These only look like reasons of ours.
KINDS = {"StorageClass", "VolumeAttachment", "VolumePermissionChangeInProgress"}


def reasons_in(source):
    """CamelCase text that is given to a reporter, or that starts with one of our subjects."""
    subjects = "Attach|Detach|Driver|Mount|Registra|Repair|Storage|Taint|Volume"
    tree = ast.parse(source)
    for node in ast.walk(tree):
        name = isinstance(node, ast.Call) and ast.unparse(node.func).rsplit(".", 1)[-1]
        if name in REPORTERS and node.args and isinstance(first := node.args[0], ast.Constant):
            yield from re.findall(r"\A[A-Z]\w+\Z", first.value)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(rf"\A(?:{subjects})[a-z]*[A-Z]\w+\Z", node.value)


def test_every_reason_in_the_code_is_explained():
    sources = (path for path in (REPO / "agent").rglob("*.py") if "gen" not in path.parts)
    reasons = {reason for path in sources for reason in reasons_in(path.read_text())}
    assert {"PodSlotsFull", "RepairRefused", "MountDown", "DriverUnhealthy"} <= reasons
    headings = re.findall(r"^### (\w+)$", PAGE, re.MULTILINE)
    harmless = re.findall(r"`(\w+)`", PAGE.partition("## Reasons that need no action")[2])
    assert reasons - {*headings, *harmless, *KINDS} == set()
