"""The bytes of one file: a stored object, with layers of changes on top.

A layer is a sparse file on the node's disk, with each byte at its own offset. It goes through three
states. Writes go to the *draft*. A `close` or an `fsync` makes that *committed*, after which it
never changes, so that each version stays whole while the program writes on. Once the bucket has
that version, the layer is *cached*, and may be dropped.

Invariants, which `Content.check` tests:
- Layers are in the order of their ranks: the cached ones, the committed ones, at most one draft.
- The cached layers, where they have bytes, agree with `base`.
- While a layer patches the base, all of the base that shows through is cached and stays so. So the
  file can still be stored whole if another writer replaces the object.
"""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from agent.helpers.stagedfs.local.ranges import Ranges, Span
from agent.helpers.stagedfs.store.bucket import Stored
from agent.helpers.stagedfs.store.metadata import Metadata, metadata_of

DRAFT = 2**62
"""The rank of a draft, above every committed layer."""
UNCUT = 2**62


class Edit(IntEnum):
    """How a layer relates to what is below it. Several layers count as the highest of theirs."""

    APPEND = 0
    """It only adds to the end, so it would fit on the end of any other version too."""
    PATCH = 1
    """It is right only on this very version, or only as a new file."""
    REPLACE = 2
    """It was emptied first, so it does not matter what was there."""


class Standing(Enum):
    LIVE = auto()
    OVERTAKEN = auto()
    """Another writer's object has its name now. It can still be read, but not changed."""
    CONFLICTED = auto()
    """Another writer has changed it too, so ours goes under another name. Calls on it fail."""
    DISCARDED = auto()
    """An operator has given its bytes up."""


@dataclass(eq=False, slots=True)
class Layer:
    file: int
    """The name of its file."""
    rank: int
    """A change includes the layers whose ranks are below its number."""
    size: int
    """The size of the whole file, as of this layer."""
    cut: int
    """What is below shows only before this offset. After it, a byte that it lacks is zero."""
    edit: Edit
    ranges: Ranges = field(default_factory=Ranges)


class Piece(NamedTuple):
    start: int
    end: int
    file: int


@dataclass(eq=False, slots=True)
class Content:
    number: int
    base: Stored | None = None
    """The object that the layers are on top of. After a rename, it has the old key for a while."""
    base_rank: int = 0
    """The layers up to this rank are cached ones."""
    layers: list[Layer] = field(default_factory=list)
    metadata: Metadata = field(default_factory=Metadata)
    """What programs have set here. The rest is the base's."""
    changes: list[int] = field(default_factory=list)
    """The numbers of the pending changes that store it, in order."""
    standing: Standing = Standing.LIVE
    node: int = 0
    """The number of the node that shows it, or 0 once there is none."""
    handles: int = 0
    appenders: int = 0
    """How many of its handles only append. They go on when another writer has appended too."""
    misses: int = 0
    """How many reads have had to ask the store."""
    filling: bool = False
    """All of the base is being fetched, for a patch."""
    recorded: dict[int, tuple[int, int]] | None = None
    """If the journal has it: for each layer's file, the rank and the bytes that were recorded."""
    charged: tuple[int, int] = (0, 0)
    """The room that it is known to take: what must stay, and what may be dropped."""

    @property
    def draft(self) -> Layer | None:
        return self.layers[-1] if self.layers and self.layers[-1].rank == DRAFT else None

    @property
    def size(self) -> int:
        return self.size_at(DRAFT)

    @property
    def is_pending(self) -> bool:
        return bool(self.changes or self.draft)

    def shown_metadata(self) -> Metadata:
        if not self.base or None not in self.metadata:
            return self.metadata
        return self.metadata.over(metadata_of(self.base))

    def size_at(self, rank: int) -> int:
        for layer in reversed(self.layers):
            if self.base_rank < layer.rank <= rank:
                return layer.size
        return self.base.size if self.base else 0

    def unstored(self, rank: int = DRAFT) -> list[Layer]:
        """The layers up to that rank that the bucket lacks."""
        return [layer for layer in self.layers if self.base_rank < layer.rank <= rank]

    def edit_at(self, rank: int) -> Edit:
        return max((layer.edit for layer in self.unstored(rank)), default=Edit.APPEND)

    def needs_cache(self, rank: int = DRAFT) -> bool:
        """Whether a layer up to that rank patches the base."""
        for layer in self.unstored(rank):
            if layer.edit is not Edit.APPEND:
                return layer.edit is Edit.PATCH
        return False

    def pieces(self, start: int, end: int, rank: int = DRAFT) -> tuple[list[Piece], list[Span]]:
        """Where the disk has these bytes, and which must come from the base. The rest are zeros."""
        found, gaps = [], [(start, end)] if start < end else []
        for layer in reversed(self.layers):
            if layer.rank > rank:
                continue
            gaps, above = [], gaps
            for span in above:
                for first, stop, has in layer.ranges.split(*span):
                    if has:
                        found.append(Piece(first, stop, layer.file))
                    elif first < layer.cut:
                        gaps.append((first, min(stop, layer.cut)))
            if not gaps:
                break
        return found, gaps

    def is_untouched(self, start: int, end: int, rank: int) -> bool:
        """Whether the version at that rank has the base's own bytes in this span."""
        return bool(self.base) and all(
            end <= layer.cut and layer.ranges.lacking(start, end) == end - start
            for layer in self.unstored(rank)
        )

    def check(self) -> None:
        ranks = [layer.rank for layer in self.layers]
        assert ranks == sorted(set(ranks))
        assert self.changes == sorted(self.changes)
        for layer in self.unstored():
            if layer.edit is Edit.PATCH or not self.base:
                assert not self.pieces(0, layer.size, layer.rank)[1]
