"""The plugin, as a user runs it."""

import sys
import tomllib

from hack.paths import REPO


def from_a_laptop(lab, kubeconfig, *arguments, before=(), **options):
    """Through kubectl, with the package's commands on PATH under the names that pip gives them."""
    folder = lab.machine.folder / "plugins"
    if not folder.exists():
        folder.mkdir()
        scripts = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["scripts"]
        for name, entry in scripts.items():
            module, function = entry.split(":")
            (folder / name).write_text(
                f"#!{sys.executable}\nimport {module}\n{module}.{function}()\n"
            )
            (folder / name).chmod(0o755)
    env = {"KUBECONFIG": str(kubeconfig), "PATH": f"{folder}:{lab.machine.env['PATH']}"}
    return lab.run("kubectl", *before, "csi-node-agent", *arguments, env=env, **options)
