"""Writes files in its working directory until it is killed, and prints each that it has closed."""

import itertools
import random
import signal
import time
from pathlib import Path


def content(name):
    return random.Random(name).randbytes(100_000)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    for number in itertools.count():
        name = f"{'stopping' if signal.sigpending() else 'running'}-{number}"
        Path(name).write_bytes(content(name))
        print(name, flush=True)
        time.sleep(0.2)
