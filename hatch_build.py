"""The build's one extra step: compiling the rename guard, where there is a C compiler."""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

GUARD = "agent/s3/backends/rename_guard.so"


def compile_guard(root: Path) -> None:
    """Compile it beside its source in the tree at `root`. A reader never sees half a file."""
    library = root / GUARD
    with tempfile.TemporaryDirectory(prefix=".guard-", dir=root) as scratch:
        built = Path(scratch, library.name)
        sources = sorted(library.parent.glob("*.c"))
        command = ["cc", "-shared", "-fPIC", "-pthread", "-O2", "-Wall", "-o", built, *sources]
        subprocess.run(command, check=True)
        built.replace(library)


class GuardHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        try:
            compile_guard(Path(self.root))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building without the rename guard: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(f"/{GUARD}")
