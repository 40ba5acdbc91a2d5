"""The API server's objects as plain dictionaries, without the cost of a kubectl per call."""

import json
from pathlib import Path
from typing import Any

import requests
import yaml

Object = dict[str, Any]


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Api:
    """A client of the API server. A `kind` is anything that kubectl takes: Pod, pod, pods or po."""

    def __init__(self, kubeconfig: Path) -> None:
        config = yaml.safe_load(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self._server = cluster["server"]
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = cluster["certificate-authority"]
        self._session.headers["Authorization"] = f"Bearer {config['users'][0]['user']['token']}"
        self._resources: dict[str, tuple[str, str, bool]] = {}

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        response = self._session.request(method, self._server + path, timeout=60, **options)
        if not response.ok:
            raise ApiError(response.status_code, response.text)
        return response

    def apply(self, *objects: Object) -> None:
        for item in objects:
            metadata = item["metadata"]
            self.request(
                "PATCH",
                self._path(item["kind"], metadata["name"], metadata.get("namespace", "default")),
                params={"fieldManager": "lab", "force": "true", "fieldValidation": "Strict"},
                headers={"Content-Type": "application/apply-patch+yaml"},
                data=json.dumps(item),
            )

    def get(self, kind: str, name: str, namespace: str = "default") -> Object | None:
        try:
            return self.request("GET", self._path(kind, name, namespace)).json()
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(
        self, kind: str, namespace: str | None = "default", *, labels: str = "", fields: str = ""
    ) -> list[Object]:
        """List objects. A namespace of None means all."""
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        return self.request("GET", self._path(kind, "", namespace), params=selectors).json()[
            "items"
        ]

    def patch(
        self,
        kind: str,
        name: str,
        change: Object | list[Object],
        namespace: str = "default",
        *,
        subresource: str = "",
    ) -> Object:
        """Patch an object. A dictionary is a merge patch, a list a JSON patch."""
        path = f"{self._path(kind, name, namespace)}/{subresource}".rstrip("/")
        style = "json" if isinstance(change, list) else "merge"
        headers = {"Content-Type": f"application/{style}-patch+json"}
        return self.request("PATCH", path, headers=headers, json=change).json()

    def delete(
        self, kind: str, name: str, namespace: str = "default", *, grace: int | None = None
    ) -> None:
        """Ask for deletion, without waiting. An object that is already gone is fine."""
        try:
            path = self._path(kind, name, namespace)
            self.request("DELETE", path, params={"gracePeriodSeconds": grace})
        except ApiError as error:
            if error.status != 404:
                raise

    def _path(self, kind: str, name: str, namespace: str | None) -> str:
        if kind.lower() not in self._resources:
            self._discover()
        prefix, plural, namespaced = self._resources[kind.lower()]
        scope = f"/namespaces/{namespace}" if namespaced and namespace else ""
        return f"{prefix}{scope}/{plural}/{name}".rstrip("/")

    def _discover(self) -> None:
        groups = self.request("GET", "/apis").json()["groups"]
        versions = [f"/apis/{v['groupVersion']}" for group in groups for v in group["versions"]]
        for prefix in ["/api/v1", *versions]:
            for resource in self.request("GET", prefix).json()["resources"]:
                plural = resource["name"]
                if "/" not in plural:
                    for alias in (
                        plural,
                        resource["kind"].lower(),
                        *resource.get("shortNames", []),
                    ):
                        self._resources.setdefault(alias, (prefix, plural, resource["namespaced"]))
