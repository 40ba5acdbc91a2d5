"""A set of byte offsets."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Span = tuple[int, int]
"""A start, and the first offset after it."""


class Ranges:
    __slots__ = ("_edges", "total")

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []
        """Starts and ends by turns, strictly rising."""
        self.total = 0
        for start, end in spans:
            self.add(start, end)

    def __iter__(self) -> Iterator[Span]:
        return zip(self._edges[::2], self._edges[1::2], strict=True)

    def __len__(self) -> int:
        return len(self._edges) // 2

    def add(self, start: int, end: int) -> None:
        edges = self._edges
        if start >= end:
            return
        if edges and edges[-1] == start:
            edges[-1] = end
            self.total += end - start
            return
        self.total += self.lacking(start, end)
        first, last = bisect_left(edges, start), bisect_right(edges, end)
        edges[first:last] = [start][first % 2 :] + [end][last % 2 :]

    def cut(self, end: int) -> None:
        """Keep only what is before `end`."""
        if self._edges and end < self._edges[-1]:
            self.total -= self._edges[-1] - end - self.lacking(end, self._edges[-1])
            first = bisect_left(self._edges, end)
            self._edges[first:] = [end] * (first % 2)

    def split(self, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
        """The span in consecutive pieces, and whether the set has each."""
        edges, index = self._edges, bisect_right(self._edges, start)
        while start < end:
            stop = min(end, edges[index]) if index < len(edges) else end
            yield start, stop, index % 2 == 1
            start, index = stop, index + 1

    def lacking(self, start: int, end: int) -> int:
        return sum(stop - first for first, stop, has in self.split(start, end) if not has)

    def pack(self) -> bytes:
        return array("q", self._edges).tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> "Ranges":
        edges = array("q", data)
        return cls(zip(edges[::2], edges[1::2], strict=True))
