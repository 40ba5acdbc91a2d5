"""Why the scheduler will not put a pod on this node."""

from collections import Counter
from collections.abc import Iterator

from agent.diagnosis.inventory.slots import (
    Slots,
    limit_setting,
    slot_of,
    slots_needed,
    too_many_volumes,
)
from agent.kube.client import Json
from agent.kube.scheduling import selects, untolerated
from agent.kube.volumes import PersistentVolume


def driver_behind(taint_key: str) -> str | None:
    """The driver whose own startup taint this is, if it is one. Cilium's looks alike."""
    driver, _, name = taint_key.partition("/")
    return driver if name == "agent-not-ready" and "csi" in driver else None


def way_past(key: str) -> str:
    if driver := driver_behind(key):
        return (
            f"The taint stays until driver {driver} is ready. If that lasts, check the driver's "
            "pod on the node, and list the driver in gate.drivers so that the agent removes it."
        )
    return f"If it should run here regardless, add the toleration {{key: {key}, operator: Exists}}."


def obstacles(
    spec: Json,
    volumes: tuple[PersistentVolume, ...],
    node: Json,
    slots: Slots,
    own_driver: str | None,
) -> Iterator[str]:
    """The reasons, as far as the node can tell, why the pod does not fit on it.

    CPU, memory and the rest are left to the scheduler's own message.
    """
    for gate in spec.get("schedulingGates") or ():
        yield f"It has scheduling gate {gate['name']}, so the scheduler has not tried it."
    if not selects(spec, node):
        yield "Its nodeSelector or node affinity does not match this node."
    for taint in untolerated(spec, node):
        key = taint["key"]
        yield f"It does not tolerate taint {key}:{taint['effect']}. {way_past(key)}"
    if not slots.pods.fits(1):
        yield (
            f"The node has no free pod slot: {slots.pods.used} of {slots.pods.limit} are taken. "
            "Move a pod away, raise kubelet's maxPods, or give this pod a higher priority."
        )
    needed = {slot for volume in volumes if (slot := slot_of(volume))}
    in_all = slots_needed(volumes)
    for driver, count in sorted(Counter(slot.driver for slot in needed - slots.taken).items()):
        usage, setting = slots.volumes.get(driver), limit_setting(driver, own_driver)
        if usage is None or usage.fits(count):
            continue
        advice = f"Move a pod with such a volume away, or raise {setting}."
        podless = usage.used - sum(slot.driver == driver for slot in slots.taken)
        if podless and usage.fits(count - podless):
            advice = f"Attachments that no pod needs keep {podless}, until they are detached."
        if in_all[driver] > (usage.limit or 0):
            advice = (
                f"It can never fit here: {too_many_volumes(in_all[driver], driver, own_driver)}"
            )
        yield (
            f"It needs {count} more of driver {driver}'s volume slots, and {usage.used} of "
            f"{usage.limit} are taken. {advice}"
        )
    for volume in volumes:
        if not volume.settled and not volume.provisioner:
            yield f"Its claim {volume.claim} does not exist, or has no PV and no StorageClass."
