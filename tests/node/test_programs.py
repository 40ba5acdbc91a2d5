"""Runs common programs on each kind of volume. The manual's table is what they do.

With REWRITE_TABLE=1 in the environment, the table is written instead of compared.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile

import pytest

from agent.linux import mounts
from hack.lab import everyday
from hack.lab.bare_node import BACKEND, until
from hack.lab.programs import libraries
from hack.paths import REPO
from tests.support.staged import objects_for, objects_in, staged, wait_for_uploads

PAGE = REPO / "docs/writing.md"
HEAD = "| Program | `direct` | `staged` |\n|---|---|---|\n"
DIRECT, STAGED = range(2)
# The capability lets it read this checkout and its Python. A staged volume takes no notice of it.
NOT_ROOT = ["setpriv", "--reuid=4321", "--regid=4321", "--groups=2000"]
NOT_ROOT += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
ONLY_THESE = """
import os, runpy, sys
everyday, top = runpy.run_path(sys.argv[1]), os.getcwd()
for number, label in enumerate(sys.argv[2:]):
    os.mkdir(folder := f"{top}/{number}")
    os.chdir(folder)
    everyday["USES"][label](everyday["SIZES"]["small"])
"""


def failures_on(pod, user=()):
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o777)
        os.mkdir(volume := f"{home}/volume")
        mounts.bind(str(pod.target), volume, read_only=False)
        env = {"PATH": os.defpath, "PYTHONPATH": str(libraries()), "HOME": home, "TMPDIR": home}
        try:
            command = [*user, sys.executable, "-P", everyday.__file__, volume]
            return json.loads(subprocess.check_output(command, env=env))
        finally:
            mounts.detach(volume)


def compare_with_the_manual(column, failures):
    before, _, rest = PAGE.read_text().partition(HEAD)
    table, _, after = rest.partition("\n\n")
    cells = (line.strip("| ").split(" | ") for line in table.splitlines())
    known = {label: words for label, *words in cells}
    rows = {label: known.get(label, ["?", "?"]) for label in failures}
    for label, failure in failures.items():
        rows[label][column] = "no" if failure else "yes"
    found = "\n".join(f"| {' | '.join((label, *words))} |" for label, words in rows.items())
    if os.environ.get("REWRITE_TABLE"):
        PAGE.write_text(f"{before}{HEAD}{found}\n\n{after}")
    else:
        assert found == table, {label: failure for label, failure in failures.items() if failure}


@pytest.mark.parametrize("user", [(), NOT_ROOT], ids=["root", "fsGroup"])
def test_on_a_staged_volume(node, minio, user):
    pod = staged(node.start())
    pod.request.volume_capability.mount.volume_mount_group = "2000" if user else ""
    compare_with_the_manual(STAGED, failures_on(pod.publish(), user))
    written = objects_for(pod.target)
    wait_for_uploads(pod.target)
    assert objects_in(minio, pod.bucket) == written


@pytest.mark.skipif(BACKEND != "mountpoint", reason="the column `direct` needs the real mount-s3")
def test_on_a_direct_volume(node):
    compare_with_the_manual(DIRECT, failures_on(node.start().pod().publish()))


@pytest.mark.skipif(BACKEND != "mountpoint", reason="the column `direct` needs the real mount-s3")
def test_no_program_that_works_on_a_direct_volume_keeps_its_pod_from_ending(node, tmp_path):
    pod = node.start().pod(sandbox=True).publish()
    labels = re.findall(r"(?m)^\| (.*) \| yes \| \w+ \|$", PAGE.read_text())
    assert labels
    command = [sys.executable, "-P", "-c", ONLY_THESE, everyday.__file__, *labels]
    env = {"PATH": os.defpath, "PYTHONPATH": str(libraries()), "HOME": str(tmp_path)}
    assert pod.run(shlex.join(command), env=env).wait() == 0
    pod.sandbox.stop()
    until(pod.sandbox.has_stopped, "the sandbox to stop")
