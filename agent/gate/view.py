"""The Node or the CSINode as last seen, by the watch or by a request of our own."""

from collections.abc import Callable

from agent.kube.client import Json
from agent.kube.watch import Watched


class View:
    """One object as last seen.

    A watch can lag, repeat itself or go silent, so an answer that we were given outranks it.
    """

    def __init__(self, watch: Watched, read: Callable[[], Json | None]) -> None:
        self.watch = watch
        self._read = read
        self._answer: tuple[Json | None, Json | None] | None = None

    def known(self) -> bool:
        return self._answer is not None or self.watch.synced.is_set()

    def current(self) -> Json | None:
        watched = self.watch.one()
        if self._answer is None:
            return watched
        watched_then, answer = self._answer
        return answer if watched is watched_then or _is_older(watched, answer) else watched

    def refresh(self) -> Json | None:
        return self.learn(self._read)

    def learn(self, request: Callable[[], Json | None]) -> Json | None:
        """Make a request that answers with the object, and remember the answer."""
        watched, earlier = self.watch.one(), self._answer
        answer = request()
        meanwhile = None if self._answer is earlier else self._answer
        if meanwhile is None or not _is_older(answer, meanwhile[1]):
            self._answer = watched, answer
        return answer


def _is_older(one: Json | None, other: Json | None) -> bool:
    if one is None or other is None:
        return False
    versions = [item["metadata"]["resourceVersion"] for item in (one, other)]
    return all(v.isdecimal() for v in versions) and int(versions[0]) < int(versions[1])
