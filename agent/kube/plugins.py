"""Recognises the pods and the DaemonSets that run a CSI node plugin.

Such a pod has a registrar, which is told the path of the plugin's socket. A mount of kubelet's
registration folder is not enough to go by: device plugins and DRA drivers have that mount too. The
flag alone is not enough either, since any tenant may write it. The pod must also have a hostPath.
"""

import json
import posixpath
import re
from dataclasses import dataclass

from agent.kube.client import Api, ApiError, Json, segment

_REGISTRATION_PATH = re.compile(r"-kubelet-registration-path[= ]\s*[\"']?([^\s\"']+)")
_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?")
_PLACEMENT = ("nodeName", "nodeSelector", "affinity", "tolerations")


@dataclass(frozen=True, order=True)
class DaemonSetName:
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class PluginDaemonSet:
    name: DaemonSetName
    folder: str
    placement: Json
    """The fields of its pods' spec that say on which nodes they run."""


def plugin_folder(spec: Json) -> str | None:
    """The node's folder for the CSI socket of a pod with this spec, or None if it has no plugin.

    The folder is often named after the driver, but need not be.
    """
    folders = [v["hostPath"]["path"] for v in spec.get("volumes") or () if v.get("hostPath")]
    if not folders:
        return None
    for container in (*(spec.get("containers") or ()), *(spec.get("initContainers") or ())):
        words = (*(container.get("command") or ()), *(container.get("args") or ()))
        if flag := _REGISTRATION_PATH.search(" ".join(words)):
            path = _expand(flag[1], container.get("env") or []).removeprefix("unix://")
            if "$" not in path:
                return posixpath.dirname(posixpath.normpath(path))
            # Only kubelet knows the variable's value, so go by the folder that the pod mounts.
            mounted = map(posixpath.normpath, folders)
            return next((f for f in mounted if posixpath.dirname(f).endswith("/plugins")), None)
    return None


def _expand(text: str, env: list[Json]) -> str:
    values: dict[str, str] = {}

    def expanded(value: str) -> str:
        return _VARIABLE.sub(lambda match: values.get(match[1], match[0]), value)[:4096]

    for variable in env:
        if "value" in variable:
            values[variable["name"]] = expanded(variable["value"])
    return expanded(text)


def list_plugin_daemonsets(api: Api) -> list[PluginDaemonSet]:
    """The cluster's DaemonSets that run a plugin.

    The API server answers from its cache, which spares etcd but allows no paging. So each
    DaemonSet is cut down as soon as it is parsed, and the whole list is never held as objects.
    """

    def cut_down(item: Json) -> object:
        spec = item.get("spec")
        return _plugin_of(item) if isinstance(spec, dict) and "template" in spec else item

    text = api.text("/apis/apps/v1/daemonsets", resourceVersion="0")
    try:
        return list(filter(None, json.loads(text, object_hook=cut_down)["items"] or ()))
    except (ValueError, KeyError, TypeError) as error:
        raise ApiError(0, "the API server's answer is not a list of DaemonSets") from error


def read_plugin_daemonset(api: Api, name: DaemonSetName) -> PluginDaemonSet | None:
    """The DaemonSet as it is now, or None if it has gone or no longer runs a plugin."""
    path = f"/apis/apps/v1/namespaces/{segment(name.namespace)}/daemonsets/{segment(name.name)}"
    item = api.find(path)
    return _plugin_of(item) if item else None


def _plugin_of(daemonset: Json) -> PluginDaemonSet | None:
    metadata, spec = daemonset["metadata"], daemonset["spec"]["template"].get("spec") or {}
    if "deletionTimestamp" in metadata or not (folder := plugin_folder(spec)):
        return None
    placement = {key: spec[key] for key in _PLACEMENT if key in spec}
    return PluginDaemonSet(
        DaemonSetName(metadata["namespace"], metadata["name"]), folder, placement
    )
