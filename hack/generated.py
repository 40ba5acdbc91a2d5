"""The files that are derived from others: `hack/update` rewrites them, `hack/verify` compares."""

import difflib
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import REPO

Files = dict[Path, str | None]  # Relative to the checkout. None: the file should not exist.

_LOCKS = {
    "runtime": ["pyproject.toml"],
    "build": ["hack/locks/build.in"],
    "programs": ["hack/locks/programs.in"],
    "dev": ["pyproject.toml", "hack/locks/build.in", "--extra=dev", "--constraint={runtime}"],
}


def locks(scratch: Path) -> Files:
    """The lock files.

    Versions that are already locked stay. Delete a lock file to move to the newest.
    """
    files: Files = {}
    for name, sources in _LOCKS.items():
        path, output = Path(f"hack/locks/{name}.txt"), scratch / f"{name}.txt"
        if (REPO / path).exists():
            shutil.copy(REPO / path, output)
        command = [sys.executable, "-m", "uv", "pip", "compile", "--system-certs", "--universal"]
        command += ["--python-version=3.11", "--generate-hashes", "--no-annotate"]
        command += ["--custom-compile-command=hack/update", f"--output-file={output}"]
        run([*command, *(s.format(runtime=scratch / "runtime.txt") for s in sources)], cwd=REPO)
        files[path] = output.read_text()
    return files


def stubs(scratch: Path) -> Files:
    package = Path("agent/csi/gen")
    programs = Path(sys.executable).parent
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{package}=protos"]
    command += [f"--plugin={programs}/protoc-gen-{name}" for name in ("mypy", "mypy_grpc")]
    command += [
        f"--{kind}_out={scratch}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
    ]
    run([*command, *sorted(p.relative_to(REPO) for p in REPO.glob("protos/*.proto"))], cwd=REPO)
    present: Files = {package / file.name: None for file in (REPO / package).glob("*_pb2*")}
    return present | {package / f.name: f.read_text() for f in (scratch / package).iterdir()}


def manifest(_scratch: Path) -> Files:
    command = [tool("helm"), "template", "csi-node-agent", "daemonset/chart"]
    rendered = run([*command, "--namespace=kube-system"], cwd=REPO).stdout
    header = "# Rendered from daemonset/chart by hack/update. Do not edit.\n"
    return {Path("daemonset/csi-node-agent.yaml"): header + rendered}


def settings(_scratch: Path) -> Files:
    from hack.reference import settings_page

    return {Path("docs/reference/settings.md"): settings_page()}


def dashboard(_scratch: Path) -> Files:
    from hack.dashboard import dashboard

    return {Path("daemonset/monitoring/dashboard.json"): dashboard()}


GENERATORS: dict[str, Callable[[Path], Files]] = {
    generator.__name__: generator for generator in (locks, stubs, manifest, settings, dashboard)
}


def main(names: list[str], *, rewrite: bool) -> int:
    if unknown := set(names) - set(GENERATORS):
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(GENERATORS)}.")
    failed = False
    for name in names or GENERATORS:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                files = GENERATORS[name](Path(scratch))
        except Exception as error:  # Report it, and go on to the others.
            print(f"Could not generate the {name}: {error}")
            failed = True
            continue
        for path, wanted in files.items():
            found = (REPO / path).read_text() if (REPO / path).exists() else None
            if found == wanted:
                continue
            if rewrite:
                _write(path, wanted)
            else:
                _report(name, path, found, wanted)
                failed = True
    if not failed:
        print(f"Up to date: {', '.join(names or GENERATORS)}")
    return int(failed)


def _write(path: Path, text: str | None) -> None:
    print(f"{'Removing' if text is None else 'Writing'} {path}")
    if text is None:
        (REPO / path).unlink()
    else:
        (REPO / path).write_text(text)


def _report(name: str, path: Path, found: str | None, wanted: str | None) -> None:
    print(f"{path} is out of date. Run: hack/update {name}")
    lines = difflib.unified_diff((found or "").splitlines(), (wanted or "").splitlines(), n=1)
    for line in list(lines)[2:22]:
        print(f"    {line.rstrip()[:160]}")
