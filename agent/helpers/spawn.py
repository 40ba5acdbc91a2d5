"""Starting the helper processes, and giving them their jobs."""

import marshal
import os
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import agent

_MAIN = (
    "import sys; sys.path += sys.argv[2:]; "
    "__import__('agent.helpers.' + sys.argv[1], fromlist=['main']).main()"
)
_PATH = [str(Path(agent.__file__).parent.parent), *site.getsitepackages()]
"""Where the agent's own package is, and the libraries that it was installed with."""

Helper = subprocess.Popen[bytes]


def spawn(name: str, *, stdout: int, stderr: int, pass_fds: Sequence[int] = ()) -> Helper:
    """Start the helper `name`, which then waits for a job from `send`.

    It inherits neither the agent's secrets nor its container's output.
    """
    environment = {key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ}
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-X", "utf8", "-c", _MAIN, name, *_PATH],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        env=environment,
        cwd="/",
        start_new_session=True,
        bufsize=0,
    )


def send(helper: Helper, job: Mapping[str, object], *, last: bool = True) -> None:
    """Give a helper its job. A helper that is already dead is no error here: its exit says more."""
    assert helper.stdin
    data = marshal.dumps(dict(job))
    try:
        while data:
            data = data[helper.stdin.write(data) :]
    except BrokenPipeError:
        pass
    if last:
        helper.stdin.close()
        helper.stdin = None
