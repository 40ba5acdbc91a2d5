"""Takes memory in a daemon's cgroup, as a daemon will not grow on request.

It fills the budget to where the agent acts. With `overflow` it then goes on until the kernel does.
The memory is in a file and not in this process, so the kernel picks a daemon and not this.
"""

import os
import select
import sys

_STEP = 8 << 20
_NEARLY_FULL = 0.93
_HOLD_SECONDS = 0.6


def main(cgroup: str, daemon: int, budget: int, overflow: bool) -> None:
    def held() -> int:
        with open(f"{os.path.dirname(cgroup)}/memory.stat") as file:
            counts = dict(map(str.split, file))
        names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
        return sum(int(counts[name]) for name in names)

    def has_died(seconds: float = 0) -> bool:
        return bool(select.select([watched], [], [], seconds)[0])

    watched, memory = os.pidfd_open(daemon), os.memfd_create("hog")
    with open(f"{cgroup}/cgroup.procs", "w") as file:
        file.write("0")
    has_waited = False
    for offset in range(0, budget, _STEP):
        if not has_waited and held() >= budget * _NEARLY_FULL:
            has_waited = True
            if has_died(_HOLD_SECONDS) or not overflow:
                return
        if has_died():
            return
        os.posix_fallocate(memory, offset, _STEP)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "overflow")
