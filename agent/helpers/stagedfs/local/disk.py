"""All changes to a content's layers, and the room that they take."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator

from agent.helpers.stagedfs import DATA
from agent.helpers.stagedfs.local.content import DRAFT, UNCUT, Content, Edit, Layer, Piece
from agent.helpers.stagedfs.local.layer_files import LayerFiles
from agent.helpers.stagedfs.local.ranges import Ranges
from agent.helpers.stagedfs.store.bucket import Stored

BLOCK = 4096

_MOST_LAYERS = 16
_COPY_PIECE = 1 << 20


def cost_of(size: int, spans: int = 1) -> int:
    """Whole blocks, with one more for each span's ends and for the file's name and inode."""
    return (-(-size // BLOCK) + spans) * BLOCK


class Disk:
    """It takes at most `limit` bytes, and never the last `keep_free` of the node's disk.

    The cache has whatever the pending bytes leave, and gives way to them.
    """

    def __init__(self, folder: str, numbers: Iterator[int], limit: int, keep_free: int) -> None:
        self.limit = limit
        self.files = LayerFiles(f"{folder}/{DATA}")
        self._numbers = numbers
        self._keep_free = keep_free
        self._kept = self._cached = 0
        self._cache: OrderedDict[Content, None] = OrderedDict()
        """The contents that have bytes to drop, the least recently used first."""
        self.unrecorded: dict[Content, None] = {}
        """The contents whose rows in the journal are out of date."""
        self.obsolete: list[int] = []
        """The files to remove once the journal has durably forgotten them."""
        self.on_rebase: Callable[[Content], None] = lambda _: None

    def room(self) -> int:
        """How much more may be pending."""
        return max(0, self._unused() + self._cached)

    def _unused(self) -> int:
        disk = os.statvfs(self.files.folder)
        on_disk = disk.f_bavail * disk.f_frsize - self._keep_free - self.files.in_memory
        return min(self.limit - self._kept - self._cached, on_disk)

    def make_room(self, size: int) -> bool:
        """Drop as much of the cache as it takes. Returns whether `size` more bytes fit."""
        lacking = size - self._unused()
        if lacking > self._cached:
            return False
        while lacking > 0:
            content = next(iter(self._cache))
            lacking -= content.charged[1]
            self.drop_cache(content)
        return True

    def drop_cache(self, content: Content) -> None:
        self._replace_layers(content, content.unstored())

    def touch(self, content: Content) -> None:
        if content in self._cache:
            self._cache.move_to_end(content)

    def update(self, content: Content) -> None:
        """Call this after each change to a content's base, committed layers or users."""
        if not (content.node or content.handles or content.changes):
            for layer in content.layers:
                self._retire(content, layer)
            content.layers = []
        if content.changes or content.recorded is not None:
            self.unrecorded[content] = None
        self.charge(content)

    def charge(self, content: Content) -> None:
        kept = cached = 0
        for layer in content.layers:
            cost = cost_of(layer.ranges.total, len(layer.ranges) or 1)
            if layer.rank > content.base_rank:
                kept += cost
            else:
                cached += cost
        if cached and (content.filling or content.needs_cache()):
            kept, cached = kept + cached, 0
        self._kept += kept - content.charged[0]
        self._cached += cached - content.charged[1]
        content.charged = kept, cached
        if cached:
            self._cache[content] = None
        else:
            self._cache.pop(content, None)

    def _retire(self, content: Content, layer: Layer) -> None:
        if content.recorded and layer.file in content.recorded:
            self.obsolete.append(layer.file)
        else:
            self.files.remove(layer.file)

    def _replace_layers(self, content: Content, layers: list[Layer]) -> None:
        files = {layer.file for layer in layers}
        for layer in content.layers:
            if layer.file not in files:
                self._retire(content, layer)
        content.layers = layers
        self.update(content)

    def read(self, pieces: list[Piece], start: int, end: int) -> bytes | bytearray:
        """The bytes of a span, with zeros where there is no piece."""
        if len(pieces) == 1 and pieces[0][:2] == (start, end):
            return self.files.read(pieces[0].file, start, end)
        data = bytearray(end - start)
        for first, stop, file in pieces:
            data[first - start : stop - start] = self.files.read(file, first, stop)
        return data

    def draft_of(self, content: Content, edit: Edit) -> Layer:
        """The layer to write to. The caller has made sure that the content allows this edit."""
        if not (draft := content.draft):
            draft = Layer(next(self._numbers), DRAFT, content.size, content.size, edit)
            content.layers.append(draft)
        draft.edit = max(draft.edit, edit)
        return draft

    def write(self, content: Content, edit: Edit, offset: int, data: bytes | memoryview) -> None:
        draft = self.draft_of(content, edit)
        self._put(draft, offset, data)
        draft.size = max(draft.size, offset + len(data))
        self.charge(content)

    def truncate(self, content: Content, edit: Edit, size: int) -> None:
        draft = self.draft_of(content, edit)
        if draft.ranges and size < draft.size:
            self.files.shorten(draft.file, size)
        draft.ranges.cut(size)
        draft.size, draft.cut = size, min(draft.cut, size)
        self.charge(content)

    def _put(self, layer: Layer, offset: int, data: bytes | memoryview) -> None:
        self.files.write(layer.file, offset, data)
        layer.ranges.add(offset, offset + len(data))

    def commit(self, content: Content) -> None:
        """End the draft, if there is one. The caller then queues a change."""
        if draft := content.draft:
            draft.rank = next(self._numbers)

    async def cache(self, content: Content, start: int, data: bytes) -> bool:
        """Keep bytes of the content's base. False if there is no room, or its cache has gone."""
        self.touch(content)
        if not self.make_room(cost := cost_of(len(data))):
            return False
        gaps = content.pieces(start, start + len(data), content.base_rank)[1]
        if not content.layers or content.layers[0].rank > content.base_rank:
            content.layers.insert(0, Layer(next(self._numbers), 0, 0, UNCUT, Edit.APPEND))
        layer = content.layers[0]
        writes = [(at, memoryview(data)[at - start : stop - start]) for at, stop in gaps]
        self._kept += cost
        try:
            await self.files.write_all(layer.file, writes)
        except OSError:
            return False
        finally:
            self._kept -= cost
        if not content.layers or content.layers[0] is not layer:
            return False
        for gap in gaps:
            layer.ranges.add(*gap)
        self.charge(content)
        return True

    def note_stored(self, content: Content, rank: int, version: Stored) -> None:
        """The bucket now has the layers up to that rank, as this object."""
        content.base, content.base_rank = version, rank
        self.tidy(content, rank if len(content.layers) > _MOST_LAYERS else -1)

    def merge_if_deep(self, content: Content, durable_rank: int) -> None:
        if len(content.layers) > _MOST_LAYERS:
            self.tidy(content, durable_rank)

    def drop_draft(self, content: Content) -> None:
        self._replace_layers(content, [each for each in content.layers if each.rank < DRAFT])

    def discard(self, content: Content) -> None:
        self._replace_layers(content, [])

    def tidy(self, content: Content, durable_rank: int = -1) -> None:
        """Drop the layers that no version shows, and merge those that no version lies between.

        A merge writes into the lower layer's file. After a power cut the upper layer must hide
        that, so only a layer up to `durable_rank` is merged down.
        """
        layers: list[Layer] = []
        edges = (content.base_rank, *content.changes, DRAFT - 1)
        for upper in content.layers:
            while layers and not any(layers[-1].rank <= edge < upper.rank for edge in edges):
                if upper.cut and upper.rank > durable_rank:
                    break
                try:
                    upper = self._merged(layers[-1], upper)
                except OSError:  # The disk is full.
                    break
                layers.pop()
            layers.append(upper)
        self._replace_layers(content, layers)

    def _merged(self, lower: Layer, upper: Layer) -> Layer:
        edit, cut = max(lower.edit, upper.edit), min(lower.cut, upper.cut)
        if not upper.cut:
            return Layer(upper.file, upper.rank, upper.size, 0, edit, upper.ranges)
        self._copy(upper, lower.file, shift=0)
        lower.ranges.cut(upper.cut)
        for span in upper.ranges:
            lower.ranges.add(*span)
        return Layer(lower.file, upper.rank, upper.size, cut, edit, lower.ranges)

    def _copy(self, layer: Layer, file: int, shift: int) -> None:
        for start, end in layer.ranges:
            for first in range(start, end, _COPY_PIECE):
                data = self.files.read(layer.file, first, min(end, first + _COPY_PIECE))
                self.files.write(file, first + shift, data)

    def rebase(self, content: Content, base: Stored | None) -> None:
        """Move appended bytes to the end of another object. No layer may patch the old one."""
        shift = (base.size if base else 0) - (content.base.size if content.base else 0)
        layers, made = content.unstored(), []
        try:
            for index, old in enumerate(layers):
                if old.edit is not Edit.APPEND:
                    break
                made.append(file := next(self._numbers))
                self._copy(old, file, shift)
                ranges = Ranges((start + shift, end + shift) for start, end in old.ranges)
                layers[index] = Layer(
                    file, old.rank, old.size + shift, old.cut + shift, old.edit, ranges
                )
        except OSError:
            for file in made:
                self.files.remove(file)
            raise
        content.base = base
        self._replace_layers(content, layers)
        self.on_rebase(content)
