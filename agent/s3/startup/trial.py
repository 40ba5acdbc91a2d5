"""Tries what a store is declared to support, before a daemon is allowed to ask that of it.

A second mount-s3 does it, with the daemon's own confinement and identity. So the store gets the
very requests that pods would cause, and the agent needs no S3 client.
"""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from agent.helpers.jobs import Confinement, LaunchJob, TrialJob
from agent.helpers.spawn import send, spawn
from agent.s3.model import FUSE_FD

TRIAL_FOLDER = ".csi-node-agent-trial/"
"""Below the volume's prefix, since the identity's rights may reach no further."""

_NEEDED = ("--allow-delete", "--allow-overwrite")
# A cache would answer in place of the store, and an archive's objects cannot be read back.
_LEFT_OUT = (
    *_NEEDED,
    *("--prefix=", "--cache", "--max-cache-size=", "--storage-class=", "--otlp-"),
    *("--metadata-ttl=", "--negative-metadata-ttl="),
)


class Trial:
    """One trial, whose helper lives for a `with` block."""

    def __init__(self, actions: Sequence[str]) -> None:
        self._actions = list(actions)
        self._helper = spawn("trial", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._helper:  # Leaving it closes the pipes, and waits.
            self.abort()

    def abort(self) -> None:
        """End the helper. Its mount-s3 must be killed as well, by the cgroup that both are in."""
        self._helper.kill()

    def run(
        self, argv: list[str], environment: dict[str, str], confinement: Confinement, folder: Path
    ) -> dict[str, str]:
        """For each action, why it does not work, or empty text if it does.

        `argv` is the daemon's command. The helper mounts over `folder`, in a namespace of its own.
        """
        environment = {name: value for name, value in environment.items() if name != "LD_PRELOAD"}
        launch = LaunchJob(
            confinement=confinement, argv=_for_trial(argv), environment=environment, descriptors={}
        )
        job = TrialJob(launch=launch, folder=str(folder), descriptor=FUSE_FD, actions=self._actions)
        send(self._helper, job)
        output = self._helper.communicate()[0]
        if self._helper.returncode:
            return dict.fromkeys(self._actions, "the trial did not finish")
        return dict(json.loads(output))


def _for_trial(argv: list[str]) -> list[str]:
    end = argv.index("--")
    flags = argv[1:end]
    prefix = next((flag for flag in flags if flag.startswith("--prefix=")), "--prefix=")
    kept = (flag for flag in flags if not flag.startswith(_LEFT_OUT))
    return [argv[0], *kept, *_NEEDED, prefix + TRIAL_FOLDER, *argv[end:]]
