"""Reads a kubeconfig by kubectl's rules.

The Kubernetes client departs from them in ways that ask the wrong cluster, or ask as the wrong
user: it takes the last file's context, ignores `as`, and goes on anonymously after a failed login.
"""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any, Self
from urllib.parse import quote

import urllib3
import yaml
from kubernetes import config
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject

_Entry = dict[str, Any]

_KINDS = ("context", "cluster", "user")
_PATHS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_INVALID = "it is not a valid kubeconfig"  # The parser's own message would quote the file.


class ConfigError(Exception):
    """There is no usable kubeconfig or in-cluster identity."""


@dataclass(frozen=True)
class Kubeconfig:
    current: str
    entries: dict[str, dict[str, _Entry]]
    """The contexts, clusters and users, by kind and then by name."""

    @classmethod
    def read(cls, paths: str) -> Self:
        """Merges a list of files as in $KUBECONFIG. The first file to set something wins."""
        files = [f for f in map(os.path.expanduser, paths.split(os.pathsep)) if os.path.exists(f)]
        if not files:
            raise ConfigError("there is no such file")
        current, entries = "", {kind: dict[str, _Entry]() for kind in _KINDS}
        try:
            for file in files:
                with open(file, "rb") as stream:
                    content = yaml.safe_load(stream) or {}
                current = current or str(content.get("current-context") or "")
                for kind in _KINDS:
                    for each in content.get(f"{kind}s") or ():
                        entry = _anchored(each[kind] or {}, os.path.dirname(os.path.abspath(file)))
                        entries[kind].setdefault(str(each["name"]), entry)
        except OSError as error:
            raise ConfigError(str(error)) from error
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ConfigError(_INVALID) from error
        return cls(current, entries)

    def entry(self, kind: str, name: str) -> _Entry:
        if name not in self.entries[kind]:
            lacks = f"it has no {kind} {name}" if name else f"no {kind} is chosen"
            raise ConfigError(f"{lacks}; it has {', '.join(self.entries[kind]) or 'none'}")
        return self.entries[kind][name]


def _anchored(entry: _Entry, folder: str) -> _Entry:
    """The entry, with the paths that are relative to its file made absolute."""
    entry = entry | {key: os.path.join(folder, entry[key]) for key in _PATHS if entry.get(key)}
    if os.sep in (command := (entry.get("exec") or {}).get("command", "")):
        entry["exec"] = entry["exec"] | {"command": os.path.join(folder, command)}
    return entry


@dataclass(frozen=True)
class Login:
    """Which server to ask, and as whom."""

    configuration: Configuration
    context: str = ""
    namespace: str = "default"
    impersonation: tuple[tuple[str, str], ...] = ()

    def pool(self, connections: int) -> urllib3.PoolManager:
        self.configuration.keep_alive = True
        self.configuration.connection_pool_maxsize = connections
        try:
            pool: urllib3.PoolManager = RESTClientObject(self.configuration).pool_manager
        except (OSError, ValueError) as error:
            raise ConfigError(f"its certificates or its proxy cannot be used: {error}") from error
        return pool

    def headers(self) -> list[tuple[str, str]]:
        """The headers that say who asks. A rotated token is read again, which may raise OSError."""
        try:
            settings = self.configuration.auth_settings().values()
        except config.ConfigException as error:
            raise OSError(str(error)) from error
        # A token's file may end in a newline.
        return [*((each["key"], each["value"].strip()) for each in settings), *self.impersonation]

    @classmethod
    def of_this_pod(cls) -> Self:
        configuration = Configuration()
        try:
            config.load_incluster_config(client_configuration=configuration)
        except (config.ConfigException, OSError) as error:
            raise ConfigError(str(error)) from error
        return cls(configuration)

    @classmethod
    def of_kubeconfig(
        cls, paths: str, context: str | None = None, user: str = "", groups: Sequence[str] = ()
    ) -> Self:
        """`context`, `user` and `groups` are kubectl's --context, --as and --as-group."""
        kubeconfig = Kubeconfig.read(paths)
        name = context or kubeconfig.current
        chosen = kubeconfig.entry("context", name)
        cluster = kubeconfig.entry("cluster", str(chosen.get("cluster") or ""))
        identity = kubeconfig.entry("user", str(chosen["user"])) if chosen.get("user") else {}
        overrides = {key: value for key, value in (("as", user), ("as-groups", groups)) if value}
        return cls(
            _log_in(name, cluster, identity),
            name,
            str(chosen.get("namespace") or "default"),
            tuple(_impersonation(identity | overrides)),
        )


def _log_in(context: str, cluster: _Entry, user: _Entry) -> Configuration:
    if not cluster.get("server"):
        raise ConfigError(f"the cluster of context {context} has no server")
    entries = {"context": {"cluster": "it", "user": "it"}, "cluster": cluster, "user": user}
    content = {f"{kind}s": [{"name": "it", kind: entry}] for kind, entry in entries.items()}
    configuration = Configuration()
    complaints = BufferingHandler(100)  # The client only logs why a login failed.
    logging.root.addHandler(complaints)
    try:
        config.load_kube_config_from_dict(content, "it", configuration, persist_config=False)
    except Exception as error:  # The client raises many kinds.
        known = isinstance(error, config.ConfigException | OSError)
        raise ConfigError(str(error) if known else _INVALID) from error
    finally:
        logging.root.removeHandler(complaints)
    has_credentials = configuration.api_key or configuration.cert_file
    if (user.get("exec") or user.get("auth-provider")) and not has_credentials:
        why = "; ".join(r.getMessage() for r in complaints.buffer if r.levelno >= logging.ERROR)
        raise ConfigError(f"the login of context {context} failed: {why or 'it gave no token'}")
    return configuration


def _impersonation(user: _Entry) -> Iterator[tuple[str, str]]:
    for key, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(key):
            yield header, str(user[key])
    for group in user.get("as-groups") or ():
        yield "Impersonate-Group", str(group)
    for key, values in (user.get("as-user-extra") or {}).items():
        yield from ((f"Impersonate-Extra-{quote(key, safe='')}", str(value)) for value in values)
