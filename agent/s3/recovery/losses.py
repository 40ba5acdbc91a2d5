"""Tells pods what the end of a process has cost them."""

from collections.abc import Collection

from agent.host.openfiles import Search
from agent.report.events import Events
from agent.s3.daemons.daemon import Daemon
from agent.s3.daemons.run import Role, Run


class Losses:
    def __init__(self, events: Events) -> None:
        self._events = events

    def after_heal(self, daemon: Daemon, unhealed: Collection[str], dead: list[int]) -> None:
        """Post the result of a heal on each pod.

        A pod hears that its volume works again only if all that it had open does. `unhealed` are
        the targets that keep an old mount, and `dead` the devices that have just died.
        """
        volume, lost = daemon.record.volume, dict[str, str]()
        relayed = {run.device for run in daemon.earlier if run.role is Role.RELAY}
        for device in dead:
            search = Search(device, daemon.pod_uids(), node=False)
            if device not in relayed:
                what = "Its open files and working directories fail until they are opened again."
                lost |= {held.pod_uid: what for held in search.look()}
            elif not daemon.record.recipe.read_only:
                what = "The files that it was writing are lost, and writing to them fails."
                lost |= dict.fromkeys(search.writers(), what)
        for path, target in daemon.record.targets.items():
            if target.pod_uid in lost:
                message = f"Volume {volume} has a new daemon, which this pod noticed."
                self._events.warning(
                    "OpenFilesLost", f"{message} {lost[target.pod_uid]}", target.pod
                )
            elif path not in unhealed:
                self._events.normal("MountHealed", f"Volume {volume} works again.", target.pod)

    def after_earlier_ended(self, daemon: Daemon, run: Run, role: Role) -> None:
        """Tell the pods that lost something when a replaced daemon or a relay ended."""
        volume, how = daemon.record.volume, run.process.describe_exit()
        if run.role is Role.WAITING:  # A relay is coming, so only writers notice.
            told = Search(run.device, daemon.pod_uids(), node=False).writers()
            lost = "The files being written to it are lost"
        else:
            told = daemon.pod_uids() if run.process.exit_code else set()
            lost = "Files that were open on it must be opened again"
        name = "relay" if role is Role.RELAY else "replaced daemon"
        for target in daemon.record.targets.values():
            if target.pod_uid in told:
                message = f"Volume {volume}: its {name} {how}. {lost}."
                self._events.warning("OpenFilesLost", message, target.pod)
