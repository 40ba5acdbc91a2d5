"""What a watch asks of the API server after each kind of failure."""

from unittest.mock import MagicMock

import pytest

from agent.kube import client, watch
from agent.kube.client import ApiError

AHEAD, SILENT = "ahead", "silent"


class Api:
    """Each request takes the next status. A watch that succeeds brings one bookmark."""

    def __init__(self, *statuses):
        self.statuses, self.lists = list(statuses), []

    def _answer(self):
        if (status := self.statuses.pop(0)) != 200:
            raise (
                ApiError(504, "Too large resource version")
                if status == AHEAD
                else ApiError(status, "no")
            )

    def get(self, path, *, fieldSelector, **query):
        self.lists.append(query)
        self._answer()
        return {"metadata": {"resourceVersion": "7"}, "items": None}

    def watch(self, path, seconds, **query):
        if self.statuses[0] == SILENT:
            self.statuses.pop(0)
            return
        self._answer()
        yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}}


FIRST = {"resourceVersion": "0", "resourceVersionMatch": "NotOlderThan"}
CACHED = FIRST | {"resourceVersion": "9"}


@pytest.mark.parametrize(
    ("statuses", "lists"),
    [
        pytest.param([200], [], id="a-watch-that-ends-is-resumed"),
        pytest.param([429, 200, 200], [CACHED], id="throttled"),
        pytest.param([0, 0, 200, 200], [CACHED, CACHED], id="an-outage"),
        pytest.param([410, 200, 200], [CACHED], id="too-old"),
        pytest.param([504, 504, 200, 200], [CACHED, CACHED], id="a-gateway-times-out"),
        pytest.param([504, AHEAD, 200, 200], [CACHED, {}], id="etcd-was-restored"),
    ],
)
def test_a_list_is_served_from_the_cache_and_never_goes_back_in_time(monkeypatch, statuses, lists):
    monkeypatch.setattr(watch, "_BACKOFF", lambda _: 0)
    api = Api(200, 200, *statuses)
    watched = watch.Watched(api, "/api/v1/pods", "x", lambda item: item)
    while api.statuses:
        watched.step()
    assert api.lists == [FIRST, *lists]
    assert watched.error is None


@pytest.mark.parametrize(("first_watch", "relist"), [(200, CACHED), (SILENT, {})])
def test_the_periodic_list_passes_over_a_cache_that_has_not_moved(monkeypatch, first_watch, relist):
    monkeypatch.setattr(watch, "_RELIST_SECONDS", 0)
    api = Api(200, first_watch, 200, 200)
    watched = watch.Watched(api, "/api/v1/pods", "x", lambda item: item)
    while api.statuses:
        watched.step()
    assert api.lists == [FIRST, relist]


@pytest.mark.parametrize("body", [b"{}", b"[]", b"null", b'{"type": "ADDED", "object": 1}'])
def test_json_that_is_no_object_is_the_api_servers_failure_and_not_ours(body):
    api = object.__new__(client.Api)
    api._send = lambda *_: MagicMock(data=body, __iter__=lambda _: iter([body]))
    with pytest.raises(ApiError):
        api.get("/api/v1/pods")
    with pytest.raises(ApiError):
        list(api.watch("/api/v1/pods", 1))
