"""Installed outside the checkout, the agent runs as a plain process and serves a volume."""

import shutil
import sys
from pathlib import Path

import pytest

from hack.lab import images, objects
from hack.lab.agent import AgentProcess
from hack.lab.network import NODE_NAME, host_network
from hack.lab.options import STARTUP_TAINT
from hack.lab.process import run
from hack.lab.waiting import wait_until
from hack.paths import CACHE, REPO

UV = [sys.executable, "-m", "uv", "--system-certs", f"--cache-dir={CACHE / 'uv'}"]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with the working tree's files, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(REPO / "agent", folder / "agent")
    for name in ("hatch_build.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPO / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Test"]):
        run([*git, *step], cwd=folder)
    return folder


def wheel(clone, scratch):
    run([*UV, "build", f"--python={sys.executable}", f"--out-dir={scratch}", clone])
    (built,) = scratch.glob("*.whl")
    return built


def git_url(clone, _scratch):
    return f"git+file://{clone}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_agent_lifts_the_taint_and_serves(lab, clone, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("UV_BUILD_CONSTRAINT", str(REPO / "hack/locks/build.txt"))
    venv = tmp_path / "venv"
    with host_network():
        run([*UV, "venv", f"--python={sys.executable}", venv])
        locked = f"--constraint={REPO / 'hack/locks/runtime.txt'}"
        run([*UV, "pip", "install", f"--python={venv}", locked, source(clone, tmp_path)])
    origin = run([venv / "bin/python", "-c", "import agent; print(agent.__file__)"]).stdout
    assert Path(origin.strip()).is_relative_to(venv)
    lab.kubectl("taint", "node", NODE_NAME, STARTUP_TAINT)
    name, bucket = source.__name__.replace("_", "-"), lab.minio.bucket()
    driver = {"attachRequired": False, "podInfoOnMount": True}
    lab.apply(
        objects.resource("CSIDriver", objects.S3_DRIVER, api="storage.k8s.io/v1", spec=driver)
    )
    lab.apply(*objects.s3_volume(name, bucket, lab.minio.endpoint))
    lab.apply(objects.pod(name, claims={"/data": name}))

    backend = f"--s3-backend={images.default_backend()}"
    with AgentProcess(lab, backend, program=venv / "bin/csi-node-agent") as agent:
        agent.wait_ready()
        wait_until(lambda: STARTUP_TAINT not in lab.taints(), "the taint to go")
        lab.wait_running(name)
        lab.exec(name, "echo hello >/data/greeting")
        assert lab.minio.get(bucket, "greeting") == b"hello\n"
        assert [daemon["bucket"] for daemon in agent.daemons()] == [bucket]
        lab.delete("Pod", name)
