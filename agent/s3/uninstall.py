"""Removes all that the driver put on a node. The caller holds the node's lock."""

from contextlib import suppress
from pathlib import Path

from agent.base.sockets import is_listening
from agent.kube.cluster import Cluster
from agent.kube.leases import Leases, Purpose
from agent.linux import mounts
from agent.linux.cgroups import Cgroups
from agent.linux.files import remove_tree
from agent.linux.mountinfo import read_mountinfo
from agent.s3.daemons.collector import ids_on_node
from agent.s3.daemons.removal import destroy, end_unfinished_starts
from agent.s3.daemons.users import sources_under, users_of
from agent.s3.layout import Layout
from agent.s3.staged.autoscalers import annotate
from agent.s3.staged.folder import folders_in
from agent.s3.stored import Unreadable, read_record


class InUse(Exception):
    pass


def check_unused(kubelet_dir: Path, driver_name: str) -> None:
    layout = Layout(kubelet_dir, driver_name)
    table = read_mountinfo()
    users = users_of(sources_under(str(layout.root), table), table)
    uids = {mount.path.rpartition("/pods/")[2].partition("/")[0] for mount in users}
    if uids:
        names = _pod_names(layout)
        pods = ", ".join(sorted(names.get(uid, f"pod with UID {uid}") for uid in uids))
        raise InUse(f"S3 volumes are still mounted by {pods}. Delete those pods first.")
    if pending := [
        str(folder.work) for folder in folders_in(layout.staged) if not folder.is_empty()
    ]:
        raise InUse(
            f"staged files are not in their bucket yet, under {', '.join(pending)}. Run the agent "
            "until they are, or give them up with `csi-node-agent discard`."
        )


def remove_everything(kubelet_dir: Path, driver_name: str, cache_dir: Path | None = None) -> None:
    check_unused(kubelet_dir, driver_name)
    layout, cgroups = Layout(kubelet_dir, driver_name, cache_dir), Cgroups(None)
    if is_listening(layout.socket):
        raise InUse(f"a live plugin still serves {layout.socket}. Stop it first.")
    for daemon_id in ids_on_node(layout, cgroups):
        end_unfinished_starts(layout.daemon(daemon_id), cgroups)
        destroy(layout.daemon(daemon_id), cgroups)
    cgroups.remove(layout.helper_cgroup)
    cgroups.remove(layout.holder_cgroup)
    for source in sources_under(str(layout.root), read_mountinfo()):
        mounts.detach(source.path)
    for folder in (*layout.cache_roots, layout.root, layout.receipts):
        remove_tree(folder)
    for staged in folders_in(layout.staged):
        staged.remove_if_empty()
    with suppress(OSError):  # Another driver may have a folder beside ours.
        layout.staged.rmdir()
        layout.staged.parent.rmdir()


def withdraw_from_cluster(cluster: Cluster) -> None:
    """Remove this node's Leases and annotations, once it has no staged files. Raises ApiError."""
    if not (node := cluster.read_node()):
        return
    annotate(cluster, node, protect=False)
    leases = Leases(cluster.api)
    for lease in [each for purpose in Purpose for each in leases.all(purpose, cluster.node_name)]:
        if lease.node_uid == node["metadata"]["uid"]:  # An earlier Node's may tell of a loss.
            leases.delete(lease)


def _pod_names(layout: Layout) -> dict[str, str]:
    names: dict[str, str] = {}
    for file in layout.daemons.glob("*/record.json"):
        try:
            targets = read_record(file).targets.values()
        except (FileNotFoundError, Unreadable):  # Its pods are then named by their UIDs.
            continue
        names |= {target.pod_uid: str(target.pod) for target in targets if target.pod}
    return names
