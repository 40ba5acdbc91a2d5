"""The rename guard, for an agent that runs from a checkout and not from a built package."""

from pathlib import Path

from hack import apt
from hatch_build import compile_guard


def build_guard(checkout: Path) -> None:
    apt.install("gcc", "libc6-dev")
    compile_guard(checkout)
