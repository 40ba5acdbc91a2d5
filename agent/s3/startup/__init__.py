"""Finds out why a daemon does not start, and whether its bucket exists.

mount-s3 tells neither. It retries a dead endpoint in silence for over a minute, and it starts with
a listing of no keys, which MinIO answers even for a bucket that it does not have.
"""

from agent.s3.startup.store import Store, store_of
from agent.s3.startup.watch import StartWatch

__all__ = ["StartWatch", "Store", "store_of"]
