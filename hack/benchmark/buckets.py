"""Fills a bucket before a job, and tells when it held the job's result. Both bypass the proxy."""

import hashlib
import time
from pathlib import PurePath

from hack.benchmark.file_jobs import Files, archive
from hack.benchmark.rows import MIB
from hack.lab.front import Front
from hack.lab.minio import Minio
from hack.lab.waiting import wait_until

_QUIET_SECONDS = 0.5


def filled(minio: Minio, files: Files) -> str:
    """Returns a new bucket with these objects."""
    bucket = minio.bucket()
    if len(files) > 1:  # MinIO unpacks this, which is far quicker than a request for each.
        unpack = {"snowball-auto-extract": "true", "minio-snowball-ignore-dirs": "true"}
        minio.s3.put_object(Bucket=bucket, Key="all.tar", Body=archive(files), Metadata=unpack)
    else:
        for key, body in files.items():
            minio.put(bucket, key, body)
    return bucket


def holds(minio: Minio, bucket: str, files: Files) -> bool:
    """Whether the bucket has these bytes and nothing else, apart from their folders' markers."""
    markers = {f"{folder}/" for key in files for folder in PurePath(key).parents}
    pages = minio.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
    found = {item["Key"]: item for page in pages for item in page.get("Contents", [])}

    def is_right(key: str, body: bytes) -> bool:
        if found[key]["Size"] != len(body):
            return False
        if len(body) < MIB and hashlib.md5(body).hexdigest() in found[key]["ETag"]:
            return True
        stream = minio.s3.get_object(Bucket=bucket, Key=key)["Body"]
        return all(stream.read(MIB) == body[at : at + MIB] for at in range(0, len(body), MIB))

    return found.keys() - markers == files.keys() and all(map(is_right, files, files.values()))


def last_change(store: Front, since: int) -> float:
    """When the last request that changed an object ended, from the index `since` on."""
    changes = (request for request in store.requests[since:] if request.changes_objects)
    return max((request.ended or 0 for request in changes), default=0)


def stored_at(minio: Minio, store: Front, since: int, bucket: str, files: Files) -> float:
    """Waits until the bucket holds `files`, and returns since when it has.

    It looks only while the store is quiet, so that looking slows no upload.
    """
    looked_at = None

    def is_stored() -> bool:
        nonlocal looked_at
        count, latest = len(store.requests), time.monotonic() - _QUIET_SECONDS
        is_quiet = all(r.ended and r.ended < latest for r in store.requests[since:])
        if not is_quiet or count == looked_at:
            return False
        looked_at = count
        return holds(minio, bucket, files)

    wait_until(is_stored, "the bucket to hold the job's result", interval=0.25, timeout=300)
    return last_change(store, since)
