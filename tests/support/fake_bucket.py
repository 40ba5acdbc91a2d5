"""A store in memory, behind the staged daemon's bucket interface. Its faults come from a seed."""

import asyncio
import hashlib
import itertools
from collections import Counter

from agent.helpers.stagedfs.store.bucket import (
    Page,
    Part,
    Stored,
    StoreError,
    Trouble,
    Upload,
)

LATEST = 15
"""A request that got no answer is carried out within this many seconds, if at all."""


class FakeStore:
    """`on_change` is called after each request that changed an object."""

    def __init__(self, chance, clock):
        self.chance, self.clock = chance, clock
        self.objects, self.versions = {}, {}
        self.on_change = lambda: None
        self.requests = Counter()
        self.fault_rate = 0
        self.refuses = lambda kind, key: False
        self.is_silent = False
        self.uploads, self._late, self._ids = {}, [], itertools.count()

    def put(self, key, data, headers=()):
        self.objects[key] = data
        etag, modified = hashlib.md5(data).hexdigest(), int((1e9 + self.clock()) * 1e9)
        self.versions[key] = Stored(key, len(data), etag, modified, dict(headers))
        self.on_change()
        return etag

    def delete(self, keys):
        for key in keys:
            self.objects.pop(key, None)
            self.versions.pop(key, None)
        self.on_change()

    def later(self, action):
        self._late.append((self.clock() + self.chance.random() * LATEST, action))

    def carry_out_late_requests(self):
        for entry in [entry for entry in self._late if entry[0] <= self.clock()]:
            self._late.remove(entry)
            try:
                entry[1]()
            except StoreError:
                continue

    def require(self, key, etag):
        if (self.versions[key].etag if key in self.versions else "") != etag:
            raise StoreError(Trouble.CHANGED, "PreconditionFailed")


class FakeBucket:
    """One daemon's connection."""

    lists_any_prefix = True

    def __init__(self, store):
        self._store, self._under_way = store, {}
        self.is_cut = False

    def cut(self):
        """Its daemon has died. What it had sent may still arrive."""
        self.is_cut = True
        for action, _ in self._under_way.values():
            if self._store.chance.random() < 0.7:
                self._store.later(action)

    def quiet_seconds(self):
        began = (began for _, began in self._under_way.values())
        now = self._store.clock()
        return now - min(began, default=now) if self._store.is_silent else 0

    async def _request(self, kind, key, action, *, changes=False):
        store, chance = self._store, self._store.chance
        store.requests[kind] += 1
        self._under_way[mark := object()] = action, store.clock()
        try:
            await asyncio.sleep(chance.choice((0.01, 0.01, 0.02, 0.05, 0.3)))
            while store.is_silent:
                await asyncio.sleep(0.5)
        finally:
            del self._under_way[mark]
        if self.is_cut:
            raise asyncio.CancelledError
        if store.refuses(kind, key):
            raise StoreError(Trouble.REFUSED, "AccessDenied")
        if changes and chance.random() < store.fault_rate:
            fault = chance.choice(("refused", "late", "answer lost"))
            if fault == "refused":
                raise StoreError(Trouble.PASSING, "SlowDown")
            store.later(action) if fault == "late" else action()
            raise StoreError(Trouble.UNKNOWN, "no answer")
        answer = action()
        await asyncio.sleep(chance.choice((0, 0.01, 0.1)))
        return answer

    async def list(self, prefix, *, recursive=False, token="", most=1000):
        def action():
            found = {}
            for key in sorted(key for key in self._store.objects if key.startswith(prefix)):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and not recursive:
                    found[prefix + name + slash] = None
                else:
                    found[key] = self._store.versions[key]._replace(headers=None)
            keys = [key for key in found if key > token]
            objects = [found[key] for key in keys[:most] if found[key]]
            folders = [key for key in keys[:most] if not found[key]]
            return Page(objects, folders, keys[most - 1] if len(keys) > most else "")

        return await self._request("LIST", prefix, action)

    async def head(self, key):
        return await self._request("HEAD", key, lambda: self._store.versions.get(key))

    def _bytes(self, version):
        self._store.require(version.key, version.etag)
        return self._store.objects[version.key]

    async def get(self, version, start, end):
        def action():
            return self._bytes(version)[start:end], self._store.versions[version.key].headers

        return await self._request("GET", version.key, action)

    async def _write(self, kind, key, data, headers, condition):
        def action():
            if condition:
                self._store.require(key, condition.etag)
            return self._store.put(key, data(), headers)

        return await self._request(kind, key, action, changes=True)

    async def put(self, key, data, headers, condition):
        return await self._write("PUT", key, lambda: data, headers, condition)

    async def copy(self, source, key, headers, condition):
        return await self._write("COPY", key, lambda: self._bytes(source), headers, condition)

    async def begin(self, key, headers):
        def action():
            upload = Upload(key, str(next(self._store._ids)))
            self._store.uploads[upload] = dict(headers), {}
            return upload

        return await self._request("BEGIN", key, action)

    def _open(self, upload):
        if upload not in self._store.uploads:
            raise StoreError(Trouble.PASSING, "NoSuchUpload")
        return self._store.uploads[upload]

    async def _part(self, kind, upload, number, data):
        def action():
            self._open(upload)[1][number] = part = data()
            return Part(hashlib.md5(part).hexdigest())

        return await self._request(kind, upload.key, action, changes=True)

    async def put_part(self, upload, number, data):
        return await self._part("PART", upload, number, lambda: data)

    async def copy_part(self, upload, number, source, start, end):
        return await self._part("PART_COPY", upload, number, lambda: self._bytes(source)[start:end])

    async def complete(self, upload, parts, condition):
        headers, sent = self._open(upload)

        def data():
            self._open(upload)
            pieces = [sent[number] for number in range(1, len(parts) + 1)]
            if [Part(hashlib.md5(piece).hexdigest()) for piece in pieces] != parts:
                raise StoreError(Trouble.PASSING, "InvalidPart")
            del self._store.uploads[upload]
            return b"".join(pieces)

        return await self._write("COMPLETE", upload.key, data, headers, condition)

    async def abort(self, upload):
        await self._request("ABORT", upload.key, lambda: self._store.uploads.pop(upload, None))

    async def delete(self, keys):
        store = self._store
        refused = [key for key in keys if store.refuses("DELETE", key)]
        allowed = [key for key in keys if key not in refused]
        await self._request("DELETE_MANY", "", lambda: store.delete(allowed), changes=True)
        return dict.fromkeys(refused, StoreError(Trouble.REFUSED, "AccessDenied"))
