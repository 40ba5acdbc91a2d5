"""The names of this node's stuck attachments, kept on disk for the next agent.

The Node's status drops a volume before its detach, so a restart would otherwise end the finding
while the trouble lasts. The names are hints: each attachment is read and judged again.
"""

import re
from pathlib import Path

from agent.base.logs import Log
from agent.linux.files import write_atomic

log = Log(__name__)

_NAME = re.compile(r"^[a-z0-9][-a-z0-9.]{0,252}$", re.MULTILINE)
_SIZE_LIMIT = 64 << 10


class Notes:
    """The file that names the stuck attachments. It exists only while something is stuck."""

    def __init__(self, kubelet_dir: Path) -> None:
        self.path = kubelet_dir / "csi-node-agent-attachments"
        self._written: set[str] | None = None

    def read(self) -> set[str]:
        try:
            with self.path.open(errors="replace") as file:
                return set(_NAME.findall(file.read(_SIZE_LIMIT)))
        except FileNotFoundError:
            return set()
        except OSError as error:
            log.warning(
                "the notes on stuck attachments are unreadable", path=self.path, error=error
            )
            return set()

    def write(self, names: set[str]) -> None:
        if names == self._written:
            return
        self._written = names
        try:
            if names:
                write_atomic(self.path, "".join(f"{name}\n" for name in sorted(names)).encode())
            elif self.path.exists():
                self.path.unlink()
        except OSError as error:
            log.warning("a restart will forget stuck attachments", path=self.path, error=error)
