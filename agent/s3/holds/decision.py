"""Whether a pod whose containers have ended may end, given what became of its `direct` files."""

from dataclasses import dataclass

from agent.kube.client import Json
from agent.s3.recovery.unstored import Outcome

# A Job's controller must see the pod as deleted before it sees it succeed, or it counts a success.
_AFTER_DELETION = 5.0
_PATIENCE = 90.0


@dataclass(frozen=True)
class Ending:
    """What is known of a pod whose sandbox kubelet has asked to stop."""

    outcome: Outcome
    seconds: float
    """Since kubelet asked."""
    deleted_seconds: float | None
    """Since the pod was first seen to be deleted. None if it is not."""
    may_succeed: bool
    is_alone: bool
    """No other pod has its daemon."""


def may_end(ending: Ending) -> bool:
    deleted = ending.deleted_seconds
    if ending.outcome is Outcome.LOST:
        return not ending.may_succeed or (deleted is not None and deleted > _AFTER_DELETION)
    if ending.outcome is Outcome.BUSY and not ending.is_alone:
        return ending.seconds > _PATIENCE  # Other pods can keep a daemon busy for ever.
    return ending.outcome is Outcome.STORED or (deleted is not None and deleted > _PATIENCE)


def may_succeed(pod: Json) -> bool:
    """Whether anything could take the pod's end for a job well done."""
    policy = pod["spec"].get("restartPolicy")
    # With OnFailure, a failure in the status may be an earlier run's, as the status comes late.
    return policy != "Always" and not (policy == "Never" and pod["status"].get("hasFailed"))
