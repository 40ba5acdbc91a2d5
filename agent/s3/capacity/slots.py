"""Decides whether the node starts one more daemon.

The scheduler counts a PV once, however many daemons its pods need, and never counts an inline
volume. So each volume that it may place has a slot kept for it, and all other daemons share the
spare slots.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from agent.s3.capacity.budget import Budget
from agent.s3.stored import Record
from agent.s3.volume.parse import is_inline_handle

_REMEDY = "Raise --max-daemons or --mount-budget, or move the pod to another node."


@dataclass(frozen=True)
class SlotUser:
    """A daemon that takes a slot: its sharing key, its volume and its pods' namespace."""

    key: str
    handle: str | None
    """None for an inline volume, and for a daemon whose record cannot be read."""
    namespace: str = ""


def refusal(new: SlotUser, present: Iterable[SlotUser], budget: Budget) -> str | None:
    """Why `new` gets no daemon, or None if it does. `present` is in order of age."""
    users, with_key = [], Counter[str]()
    for user in present:
        with_key[user.key] += 1
        if with_key[user.key] != 2:  # An outdated daemon shares its slot with the one after it.
            users.append(user)
    if with_key[new.key] == 1:
        return None
    placed: set[str] = set()
    spares = []
    for user in users:
        if user.handle and _has_kept_slot(user, placed, budget):
            placed.add(user.handle)
        else:
            spares.append(user)
    full = f"this node runs {len(users)} S3 daemons and is allowed {budget.max_daemons}"
    is_full = len(users) >= budget.max_daemons
    if _has_kept_slot(new, placed, budget):
        return f"{full}. {_REMEDY}" if is_full and budget.capped else None
    if is_full and budget.max_volumes:
        return f"{full}. {_REMEDY}"

    slots = budget.spare_daemons
    own = sum(user.namespace == new.namespace for user in spares)
    if len(spares) >= slots or (is_full and budget.capped):
        state = f"{len(spares)} of the node's {slots} are in use, and no more can be"
    elif own and len(spares) >= slots - slots // 4:
        state = f"its namespace has {own} of the node's {slots}, and the rest are for others"
    else:
        return None
    return (
        f"{_why_spare(new, placed)}, so it needs a spare daemon slot; {state}. The other slots "
        f"are kept for volumes that the scheduler places. {_REMEDY}"
    )


def _has_kept_slot(user: SlotUser, placed: set[str], budget: Budget) -> bool:
    within_limit = not budget.max_volumes or len(placed) < budget.max_volumes
    return user.handle is not None and user.handle not in placed and within_limit


def _why_spare(user: SlotUser, placed: set[str]) -> str:
    if user.handle is None:
        return "the volume is inline"
    if user.handle in placed:
        return "the volume's daemon has another fsGroup, identity or read-only flag than this pod"
    return "the volume is past the node's volume limit"


def is_inline_record(record: Record) -> bool:
    return record.inline or is_inline_handle(record.volume_id)


def slot_user_of(record: Record) -> SlotUser:
    inline = is_inline_record(record)
    pods = (target.pod.namespace for target in record.targets.values() if target.pod)
    return SlotUser(
        record.key, None if inline else record.volume_id, record.namespace or next(pods, "")
    )
