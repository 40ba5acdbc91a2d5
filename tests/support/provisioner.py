"""An image for the chart's csi-provisioner container: the real program, or else a stand-in."""

import shutil
from dataclasses import replace
from pathlib import Path

from hack.lab import images
from hack.paths import REPO
from tests.support.sidecars import PROVISIONER


def image(backend: str) -> images.Image:
    """One layer on the base of the agent's image, which the node has already."""
    if found := shutil.which(PROVISIONER):
        files, command = {PROVISIONER: Path(found).resolve()}, f'["/added/{PROVISIONER}"]'
    else:
        files = {
            "standin.py": REPO / "tests/support/provisioner_standin.py",
            "csi_pb2.py": REPO / "agent/csi/gen/csi_pb2.py",
        }
        command = '["python", "/added/standin.py"]'
    base, layer = images.agent(backend).base, f"COPY {' '.join(files)} /added/\n"
    whole = images.custom("provisioner", f"FROM {base}\n{layer}ENTRYPOINT {command}\n", files)
    top = images.custom("provisioner-layer", f"FROM scratch\n{layer}", files)
    return replace(whole, base=base, top=top)
