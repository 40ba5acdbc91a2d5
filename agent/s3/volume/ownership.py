"""Who owns the files and who may enter, from the options and the pod's fsGroup."""

from collections.abc import Sequence

from agent.s3.model import DAEMON_UID, VolumeError
from agent.s3.volume import values
from agent.s3.volume.types import Option

_NAMES = ("uid", "gid", "dir-mode", "file-mode", "allow-other", "allow-root")


def with_ownership(options: Sequence[Option], fs_group: str) -> list[Option]:
    """The options with the files' group and who may enter filled in.

    The gid is always named: each daemon runs in a group of its own, which no pod should see.
    """
    chosen = {name: value for name, value in options if name in _NAMES}
    if fs_group:
        _add_group(chosen, fs_group)
    chosen.setdefault("gid", str(DAEMON_UID))
    if "allow-other" in chosen:
        chosen.pop("allow-root", None)  # mount-s3 takes only one, and "other" includes root.
    else:
        chosen["allow-root"] = None
    return [option for option in options if option[0] not in _NAMES] + list(chosen.items())


def _add_group(chosen: dict[str, str | None], fs_group: str) -> None:
    try:
        group = values.integer(0, values.LARGEST_ID)(fs_group)
    except ValueError as error:
        raise VolumeError(f"fsGroup: {error}") from None
    chosen["allow-other"] = None
    chosen.setdefault("dir-mode", "770")
    chosen.setdefault("file-mode", "660")
    if group != "0":
        chosen.setdefault("gid", group)
    elif "gid" not in chosen:
        # mount-s3 refuses gid 0, so others get the group's rights. Only pods with fsGroup 0
        # reach this mount, and all of their processes are in that group.
        for name in ("dir-mode", "file-mode"):
            mode = int(str(chosen[name]), 8)
            chosen[name] = f"{mode | mode >> 3 & 0o7:03o}"
