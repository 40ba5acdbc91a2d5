"""What the bucket has, as far as this daemon has asked or has changed it. Its memory is bounded.

Nothing here knows of pending changes. A name is asked for alone until its folder has been asked
about so often that listing it is cheaper.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from agent.helpers.stagedfs import LINK_SUFFIX
from agent.helpers.stagedfs.store.bucket import Bucket, Page, Stored, StoreError
from agent.helpers.stagedfs.waiting import SharedTasks, Wait, call_began, call_was_let_down, now

NEVER = float("-inf")
PATIENCE = 3.0
"""If the store is quiet for this long, a call goes by what was known of a name before."""

_LOOK_AGAIN = 0.25
_LONGEST_PAUSE = 10.0  # After a listing has failed.
_MOST_NAMES = 100_000
_MOST_PAGES = 20
_PAGE = 1000
_LOOKUPS_A_PAGE = 8
_LISTING_SHARE = 0.2  # The most of its time that a program waits for one folder's listings.


@dataclass(eq=False, slots=True)
class Listing:
    prefix: str
    entries: dict[str, Stored | None] = field(default_factory=dict)
    """By the rest of the key. None is a folder, which ends in a slash. "" is this one's marker."""
    whole_until: float = NEVER
    """Until when `entries` counts as all that the folder has."""
    fresh_until: dict[str, float] = field(default_factory=dict)
    """The same for single names, as programs see them."""
    rest: str = ""
    """If it was too large to list whole: the token of the page after `entries`."""
    pages: int = 0
    """How many pages it may take. Zero until it has been listed."""
    lookups: int = 0
    """How many names were asked for alone since then."""
    newest_ns: int = 0
    """When anything below it was last stored."""
    surveyed_until: float = NEVER
    is_vast: bool = False
    """More is below it than one request can list, so `newest_ns` is not known."""
    misses: int = 0
    """How many requests for names below it have been made since it was last surveyed."""
    survey_pages: int = 1
    """How many pages a survey of all below it may take."""
    failed_at: float = NEVER
    counted: int = 0

    def until(self, name: str) -> float:
        return max(self.fresh_until.get(name, NEVER), NEVER if self.rest else self.whole_until)


def split_key(key: str) -> tuple[str, str]:
    """A key's folder, and the rest. A folder's own key is split as a name in its parent."""
    edge = key.rfind("/", 0, -1) + 1
    return key[:edge], key[edge:]


def shown_name(rest: str) -> str:
    """The name that programs see for an entry of a listing."""
    return rest[:-1] if rest.endswith("/") else rest.removesuffix(LINK_SUFFIX) or rest


class Listings:
    def __init__(self, bucket: Bucket, ttl: float) -> None:
        self.ttl = ttl
        self._bucket = bucket
        self._known: OrderedDict[str, Listing] = OrderedDict()
        self._names = 0
        self._asking = SharedTasks()
        self._overtaking: dict[object, dict[str, Stored | None]] = {}
        """For each listing under way: our own changes since it began, which it may lack."""
        self._below: dict[str, dict[str, Stored | None]] = {}

    def known(self, prefix: str) -> Listing | None:
        return self._known.get(prefix)

    def _of(self, prefix: str) -> Listing:
        if listing := self._known.get(prefix):
            self._known.move_to_end(prefix)
            return listing
        self._known[prefix] = listing = Listing(prefix)
        self._count(listing)
        return listing

    def _count(self, listing: Listing) -> None:
        if len(listing.entries) + len(listing.fresh_until) > _MOST_NAMES // 2:
            listing.entries, listing.fresh_until, listing.rest = {}, {}, ""
            listing.whole_until = listing.surveyed_until = NEVER
        size = len(listing.entries) + len(listing.fresh_until) + 3
        self._names, listing.counted = self._names + size - listing.counted, size
        while self._names > _MOST_NAMES:
            self._names -= self._known.popitem(last=False)[1].counted

    def with_name(self, prefix: str, name: str) -> Listing:
        """The folder's listing, once that can say whether it has the name. Raises Wait."""
        listing = self._of(prefix)
        if (until := listing.until(name)) >= call_began.get():
            return listing
        self._count_miss(prefix)
        pages = listing.pages or 1
        is_earned = listing.lookups >= _LOOKUPS_A_PAGE * pages and pages <= _MOST_PAGES
        if self._asking.get(("survey", prefix)):
            self._wait(listing, until, "survey", lambda: self._survey(prefix))
        elif is_earned or not listing.pages:
            self._wait(listing, until, "list", lambda: self._list(prefix, pages, keep_part=False))
        else:
            self._wait(listing, until, f"/{name}", lambda: self._look_up(prefix, name))
        return listing

    def _count_miss(self, prefix: str) -> None:
        """A program that asks all over a tree, as for a shuffled dataset, earns a survey of it."""
        if self._asking.get("tree"):
            return
        while prefix:
            listing = self._of(prefix := split_key(prefix)[0])
            listing.misses += 1
            pages = listing.survey_pages
            if listing.misses > _LOOKUPS_A_PAGE * pages and pages <= _MOST_PAGES:
                self._asking.join("tree", partial(self._survey, prefix, pages))
                return

    def whole(self, prefix: str) -> Listing:
        """The folder's listing with all its names, or with its first ones and `rest`."""
        listing = self._of(prefix)
        if (until := listing.whole_until) >= call_began.get():
            return listing
        if listing.is_vast:
            self._wait(
                listing, until, "all", lambda: self._list(prefix, _MOST_PAGES, keep_part=True)
            )
        else:
            self._wait(listing, until, "survey", lambda: self._survey(prefix))
        return listing

    def surveyed(self, prefix: str) -> Listing:
        """The folder's listing, with its marker, and `newest_ns` unless it is vast."""
        listing = self._of(prefix)
        until = listing.surveyed_until
        if until < call_began.get():
            self._wait(listing, until, "survey", lambda: self._survey(prefix))
        return listing

    def survey_ahead(self, prefix: str) -> bool:
        """Start listing a folder that a program will soon ask for. False if there is no need."""
        listing = self._of(prefix)
        if listing.surveyed_until >= now() or self._asking.get(("survey", prefix)):
            return False
        self._asking.join(("survey", prefix), lambda: self._survey(prefix))
        return True

    def _wait(
        self,
        listing: Listing,
        until: float,
        kind: str,
        ask: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        """Raise Wait, unless there is an earlier answer and the store fails or is quiet."""
        if until == NEVER:
            raise Wait(self._asking.join((kind, listing.prefix), ask))
        if listing.failed_at + min(self.ttl, _LONGEST_PAUSE) < call_began.get():
            news = self._asking.join((kind, listing.prefix), ask)
            if self._is_worth_waiting():
                raise Wait(news, _LOOK_AGAIN, optional=True)

    def _is_worth_waiting(self) -> bool:
        return self._bucket.quiet_seconds() < PATIENCE and not call_was_let_down.get()

    def wait_briefly(self, news: "asyncio.Future[Any]") -> None:
        """Raise Wait for what a call can do without, unless the store fails or is slow."""
        left = call_began.get() + PATIENCE - now()
        if left > 0 and self._is_worth_waiting():
            raise Wait(news, left, optional=True)

    @contextmanager
    def _answering(self, prefix: str) -> Iterator[None]:
        """Ask the store and take its answer in this block, with no wait after the first change."""
        overtaking = self._overtaking[mark := object()] = {}
        try:
            yield
        except StoreError:
            self._of(prefix).failed_at = now()
            raise
        finally:
            del self._overtaking[mark]
        for key, version in overtaking.items():
            self._apply(key, version)

    async def _list(self, prefix: str, most_pages: int, *, keep_part: bool) -> None:
        began, token, pages = now(), "", 0
        entries: dict[str, Stored | None] = {}
        with self._answering(prefix):
            while pages < most_pages and (token or not pages):
                page = await self._bucket.list(prefix, token=token)
                entries |= _entries_of(page, prefix)
                token, pages = page.rest, pages + 1
            listing = self._of(prefix)
            listing.pages, listing.lookups = 2 * pages if token else pages, 0
            listing.is_vast |= bool(token)
            if keep_part or not token:
                self._fill(listing, entries, token, self._fresh_until(began, pages))

    def _fresh_until(self, began: float, pages: int) -> float:
        return now() + max(self.ttl, (now() - began) / _LISTING_SHARE if pages > 1 else 0)

    def _fill(
        self, listing: Listing, entries: dict[str, Stored | None], rest: str, until: float
    ) -> None:
        listing.entries, listing.fresh_until = entries, {}
        listing.rest, listing.whole_until = rest, until
        if rest:
            listing.fresh_until = dict.fromkeys(map(shown_name, entries), until)
        self._count(listing)

    async def _survey(self, prefix: str, most_pages: int = 1) -> None:
        """List all that is below a folder at once, if it fits into that many answers."""
        began, token, pages, objects = now(), "", 0, list[Stored]()
        self._of(prefix).misses = 0
        with self._answering(prefix):
            while pages < most_pages and (token or not pages):
                page = await self._bucket.list(prefix, recursive=True, token=token)
                objects += page.objects
                token, pages = page.rest, pages + 1
            listing, until = self._of(prefix), self._fresh_until(began, pages)
            listing.survey_pages = max(listing.survey_pages, 2 * pages) if token else pages
            if token:
                listing.is_vast, listing.surveyed_until = True, now() + max(self.ttl, 60)
                if marker := next((each for each in objects if each.key == prefix), None):
                    listing.entries[""] = marker
                return
            folders: dict[str, dict[str, Stored | None]] = {prefix: {}}
            newest = {prefix: 0}
            for version in objects:
                folder, rest = prefix, version.key.removeprefix(prefix)
                while True:
                    newest[folder] = max(newest.get(folder, 0), version.modified_ns if rest else 0)
                    name, slash, rest = rest.partition("/")
                    folders.setdefault(folder, {})[name + slash] = None if slash else version
                    if not slash:
                        break
                    folder += name + slash
            for folder, entries in folders.items():
                listing = self._of(folder)
                listing.pages, listing.lookups, listing.is_vast = 1, 0, False
                listing.newest_ns, listing.surveyed_until = newest[folder], until
                self._fill(listing, entries, "", until)

    async def _look_up(self, prefix: str, name: str) -> None:
        forms = (name, f"{name}/", name + LINK_SUFFIX)
        self._of(prefix).lookups += 1
        with self._answering(prefix):
            page = None
            if self._bucket.lists_any_prefix:
                page = await self._bucket.list(prefix + name, most=20)
            if not page or page.rest:
                page = await self._ask_for_each(prefix + name)
            listing, found = self._of(prefix), _entries_of(page, prefix)
            for form in forms:
                if form in found:
                    listing.entries[form] = found[form]
                else:
                    listing.entries.pop(form, None)
            listing.fresh_until[name] = now() + self.ttl
            self._count(listing)

    async def _ask_for_each(self, key: str) -> Page:
        async def find(key: str) -> list[Stored]:
            if self._bucket.lists_any_prefix:  # Unlike HEAD, it needs no right to read the object.
                return (await self._first_with(key)).objects
            return [found] if (found := await self._bucket.head(key)) else []

        file, link, below = await asyncio.gather(
            find(key), find(key + LINK_SUFFIX), self._first_with(f"{key}/")
        )
        return Page(file + link, [f"{key}/"] if below.objects or below.folders else [], "")

    async def _first_with(self, prefix: str) -> Page:
        """A page can be empty and still not be the last, as among many delete markers."""
        page = await self._bucket.list(prefix, most=1)
        while page.rest and not (page.objects or page.folders):
            page = await self._bucket.list(prefix, token=page.rest, most=1)
        return page

    async def more(self, prefix: str, token: str) -> tuple[list[str], str]:
        """A further page of a large folder: its entries' names, and the next token."""
        with self._answering(prefix):
            page = await self._bucket.list(prefix, token=token)
            listing, entries = self._of(prefix), _entries_of(page, prefix)
            if len(listing.entries) > _MOST_PAGES * _PAGE // 2:
                listing.entries, listing.fresh_until, listing.whole_until = {}, {}, NEVER
            listing.entries |= entries
            listing.fresh_until |= dict.fromkeys(map(shown_name, entries), now() + self.ttl)
            self._count(listing)
        return list(entries), page.rest

    def all_below(self, prefix: str, most: int) -> list[Stored] | None:
        """Every object below a folder as of now, or None if there are over `most`. Raises Wait."""
        if (found := self._below.pop(prefix, None)) is None:
            raise Wait(self._asking.join(("below", prefix), lambda: self._list_below(prefix, most)))
        if len(found) > most:
            return None
        overtaking = self._overtaking.pop(prefix)
        found |= {key: version for key, version in overtaking.items() if key.startswith(prefix)}
        return [version for version in found.values() if version]

    async def _list_below(self, prefix: str, most: int) -> None:
        found: dict[str, Stored | None] = {}
        overtaking = self._overtaking[prefix] = {}

        def forget() -> None:
            if self._overtaking.get(prefix) is overtaking:
                del self._overtaking[prefix]
                self._below.pop(prefix, None)

        try:
            token = None
            while token != "" and len(found) <= most:
                page = await self._bucket.list(prefix, recursive=True, token=token or "")
                found |= {version.key: version for version in page.objects}
                token = page.rest
            self._below[prefix] = found
        finally:
            asyncio.get_running_loop().call_later(1, forget)  # In case its caller has been killed.

    def note(self, key: str, version: Stored | None) -> None:
        """Take in that the key now has this object, or none."""
        for overtaking in self._overtaking.values():
            overtaking.pop(key, None)
            overtaking[key] = version
        self._apply(key, version)

    def _apply(self, key: str, version: Stored | None) -> None:
        if key.endswith("/"):
            self._set(key, "", version, exists=bool(version))
        folder, rest = split_key(key)
        self._set(folder, rest, None if key.endswith("/") else version, exists=bool(version))
        while version and folder:
            folder, rest = split_key(folder)
            self._set(folder, rest, None, exists=True)

    def _set(self, prefix: str, rest: str, version: Stored | None, *, exists: bool) -> None:
        listing = self._of(prefix)
        if exists:
            listing.entries[rest] = version and version._replace(headers=None)
            listing.fresh_until[shown_name(rest)] = now() + self.ttl
        else:
            listing.entries.pop(rest, None)
        self._count(listing)

    def note_new_folder(self, prefix: str) -> None:
        """A folder that a program has just made needs no listing."""
        listing = self._of(prefix)
        listing.pages, listing.newest_ns, listing.is_vast = 1, 0, False
        listing.surveyed_until = now() + self.ttl
        self._fill(listing, {}, "", now() + self.ttl)

    def expire(self, prefix: str | None = None) -> None:
        """Ask again about that folder, or about all. What is known stays for an outage."""
        for listing in self._known.values() if prefix is None else [self._of(prefix)]:
            listing.whole_until = min(listing.whole_until, 0)
            listing.surveyed_until = min(listing.surveyed_until, 0)
            listing.fresh_until = dict.fromkeys(listing.fresh_until, 0)


def _entries_of(page: Page, prefix: str) -> dict[str, Stored | None]:
    found = chain(
        ((each.key, each) for each in page.objects), ((key, None) for key in page.folders)
    )
    # Some stores list a folder's marker as an object of its parent.
    return {
        key.removeprefix(prefix): None if key.endswith("/") and key != prefix else version
        for key, version in sorted(found, key=lambda pair: pair[0])
        if key.startswith(prefix) and (version or key != prefix)
    }
