"""The first line of `explain`: whether the storage is fine, or else the cause and the next step."""

from collections.abc import Iterable

from agent.kube.client import Json
from agent.report.findings import Finding

HOLDS = ("UploadsPending", "PodHeld")
"""The reasons for which the agent keeps a pod from ending."""

# These tell that something waits, and another finding may tell why. The vaguest is last.
_SYMPTOMS = (
    "VolumeAttachedElsewhere",
    "FailedAttachVolume",
    "FailedMapVolume",
    "FailedMount",
    "ClaimUnusable",
    "NodeStaysTainted",
    "PodStuckTerminating",
    "AttachStalled",
    "VolumeNotMounted",
    "PodUnschedulable",
)
_GUESSES = ("AttachStalled", "VolumeNotMounted", "PodUnschedulable")


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """The findings, each once, with causes before symptoms and without guesses at a known cause."""
    fullest: dict[object, Finding] = {}
    for finding in findings:  # Two parts of the agent may report one thing, and one knows why.
        key = finding.reason, finding.subject, finding.pod
        fullest[key] = max(fullest.get(key, finding), finding, key=lambda f: len(f.message))
    unique = fullest.values()
    known = {(f.subject, f.pod) for f in unique if f.warning and f.reason not in _GUESSES}
    kept = (f for f in unique if f.reason not in _GUESSES or (f.subject, f.pod) not in known)

    def rank(finding: Finding) -> tuple[bool, bool, int]:
        vagueness = _SYMPTOMS.index(finding.reason) if finding.reason in _SYMPTOMS else -1
        return finding.reason not in HOLDS, not finding.warning, vagueness

    return sorted(kept, key=rank)


def verdict(about: str, findings: list[Finding], *, doubt: str, remark: str) -> Json:
    """The verdict on `about`, such as "pod team/web", from its ranked findings.

    Without a warning, `doubt` says why that is no proof. Without either, `remark` is added.
    """
    first = findings[0] if findings else None
    if first and (first.warning or first.reason in HOLDS):
        whose = f" of pod {first.pod}" if first.pod and about != f"pod {first.pod}" else ""
        step = f" Next: {first.next_step}" if first.next_step else ""
        problem = f"has a problem ({first.reason}{whose}): {first.evidence}{step}"
        message = f"The storage of {about} {problem}"
        return {"state": "problem", "reason": first.reason, "message": message}
    if doubt:
        message = f"Could not tell whether the storage of {about} is fine. {doubt}"
        return {"state": "unknown", "reason": None, "message": message}
    message = f"The storage of {about} is fine. {remark}".rstrip()
    return {"state": "fine", "reason": None, "message": message}


def explain_command(what: str, namespace: str = "") -> str:
    """The command that explains `what`, such as pod/web, from a laptop."""
    return f"`kubectl csi-node-agent explain {what}{f' -n {namespace}' if namespace else ''}`"
