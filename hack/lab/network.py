"""The lab's addresses, and moving a thread between its network and the host's.

A network namespace belongs to a thread. One that has joined the lab's reaches the API server and
MinIO with ordinary clients, and nothing else; so do the threads and processes that it starts.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from hack.lab import linux

NODE_NAME = "node1"
NODE_IP = "10.77.0.1"
SERVICE_RANGE = "10.78.0.0/24"
API_SERVICE_IP = "10.78.0.1"
DNS_IP = "10.78.0.10"
POD_RANGE = "10.79.0.0/22"
MAX_NODES = 250

_OWN = "/proc/thread-self/ns/net"
_HOST = os.open(_OWN, os.O_RDONLY)


def worker_addresses(number: int) -> tuple[str, str]:
    """The address and the pod range of the lab's second node, its third, and so on."""
    if number > MAX_NODES:
        raise ValueError(f"A lab has addresses for {MAX_NODES} nodes, and reuses none")
    return f"10.77.0.{number}", f"10.79.{number + 2}.0/24"


@contextmanager
def joined(namespace: str) -> Iterator[None]:
    with open(_OWN) as before, open(namespace) as after:
        if os.path.sameopenfile(before.fileno(), after.fileno()):
            yield
            return
        linux.setns(after.fileno(), linux.NEWNET)
        try:
            yield
        finally:
            linux.setns(before.fileno(), linux.NEWNET)


def host_network() -> AbstractContextManager[None]:
    """Step out of the lab for a download."""
    return joined(f"/proc/self/fd/{_HOST}")
