"""Keeps a pod to its own mount options on a staged volume that pods with other options share.

The daemon checks them for each caller, but it takes a relay to have the rights of all its pods.
"""

import errno
import os
from collections.abc import Callable

from agent.helpers.fuse import requests
from agent.helpers.fuse.requests import Request

_NO_REPLACE = 1


class PodRights:
    def __init__(
        self, pod_of: Callable[[str], str], may_not_delete: set[str], may_not_overwrite: set[str]
    ) -> None:
        self._pod_of = pod_of
        self._may_not_delete, self._may_not_overwrite = may_not_delete, may_not_overwrite

    def limit(self, request: Request) -> None:
        """Raise EPERM for what the caller's pod may not do, or make the request replace nothing."""
        if isinstance(request, requests.Remove | requests.Rename):
            self._refuse(request, self._may_not_delete)
        if isinstance(request, requests.Rename) and self._is_of(request, self._may_not_overwrite):
            request.flags |= _NO_REPLACE
        elif isinstance(request, requests.Create) and self._is_of(request, self._may_not_overwrite):
            request.flags |= os.O_EXCL
        elif _changes_an_existing_file(request):
            self._refuse(request, self._may_not_overwrite)

    def _refuse(self, request: Request, pods: set[str]) -> None:
        if self._is_of(request, pods):
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    def _is_of(self, request: Request, pods: set[str]) -> bool:
        return bool(pods) and self._pod_of(str(request.pid)) in pods


def _changes_an_existing_file(request: Request) -> bool:
    if isinstance(request, requests.SetAttributes):
        return request.size is not None and request.handle is None
    return isinstance(request, requests.Open) and request.writes
