"""Publishes a release: the image, the chart, their signatures, and the files to attach.

Everything is checked and built before the first push. A run that fails can be repeated.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

from agent import __version__
from hack.lab.process import CommandError, run
from hack.lab.tools import tool
from hack.paths import REPO, say

NAME = "csi-node-agent"
ARCHITECTURES = ("amd64", "arm64")
_CHART = REPO / "daemonset/chart"


def check_tag(tag: str) -> None:
    chart = yaml.safe_load((_CHART / "Chart.yaml").read_text())
    versions = {"the agent's version": __version__}
    versions |= {f"the chart's {field}": chart[field] for field in ("version", "appVersion")}
    for what, version in versions.items():
        if tag != f"v{version}":
            raise SystemExit(f"The tag is {tag}, but {what} is {version}. Tag v{version}.")


def image_archives(folder: Path) -> dict[str, Path]:
    """The output of `docker save` for each architecture, by what the images themselves say."""
    found = {}
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as archive:
            (manifest,) = json.load(archive.extractfile("manifest.json"))
            found[path] = json.load(archive.extractfile(manifest["Config"]))["architecture"]
    if sorted(found.values()) != sorted(ARCHITECTURES):
        raise SystemExit(
            f"{folder} needs one image archive (*.tar) for each of {', '.join(ARCHITECTURES)}; "
            f"it has {', '.join(found.values()) or 'none'}."
        )
    return {architecture: path for path, architecture in found.items()}


def package_chart(repository: str, output: Path) -> Path:
    """The chart, with `repository` as its image."""
    with tempfile.TemporaryDirectory() as scratch:
        values = shutil.copytree(_CHART, Path(scratch, NAME)) / "values.yaml"
        # As text, to keep the comments for `helm show values`.
        values.write_text(values.read_text().replace(f"localhost/{NAME}", repository))
        run([tool("helm"), "package", values.parent, f"--destination={output}"])
    return output / f"{NAME}-{__version__}.tgz"


def plain_manifest(chart: Path, digest: str) -> str:
    command = [tool("helm"), "template", NAME, chart, "--namespace=kube-system"]
    return run([*command, f"--set=image.digest={digest}"]).stdout


def _describe_images(archives: dict[str, Path], output: Path) -> None:
    for architecture, archive in archives.items():
        say(f"Listing what the {architecture} image holds")
        command = [tool("syft"), "scan", f"docker-archive:{archive}", f"--source-name={NAME}"]
        command += [f"--source-version={__version__}"]
        command += [f"--output=spdx-json={output}/{NAME}-{__version__}-{architecture}.spdx.json"]
        run(command, env=os.environ | {"SYFT_CHECK_FOR_APP_UPDATE": "false"})


def _digest(reference: str) -> str:
    return run([tool("crane"), "digest", reference]).stdout.strip()


def _push_image(archives: dict[str, Path], repository: str) -> str:
    """Push one image for all architectures, and return its digest."""
    image, parts = f"{repository}:{__version__}", []
    say(f"Pushing {image}")
    for architecture, archive in archives.items():
        pushed = run([tool("crane"), "push", archive, f"{image}-{architecture}"])
        parts.append(f"--manifest={pushed.stdout.strip()}")
    run([tool("crane"), "index", "append", "--docker-empty-base", *parts, f"--tag={image}"])
    return _digest(image)


def _push_chart(chart: Path, folder: str) -> str:
    """Push the chart, and return its reference by digest."""
    say(f"Pushing {folder}/{NAME}:{__version__}")
    # As crane and cosign do by themselves.
    plain = ["--plain-http"] if folder.startswith(("localhost:", "127.0.0.1:")) else []
    run([tool("helm"), "push", chart, f"oci://{folder}", *plain])
    return f"{folder}/{NAME}@{_digest(f'{folder}/{NAME}:{__version__}')}"


def _write_checksums(output: Path) -> Path:
    lines = [
        f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n"
        for file in sorted(output.iterdir())
    ]
    (output / "SHA256SUMS").write_text("".join(lines))
    return output / "SHA256SUMS"


def _publish(owner: str, images: Path, output: Path, key: str | None) -> None:
    archives, repository = image_archives(images), f"{owner}/{NAME}"
    output.mkdir(parents=True, exist_ok=True)
    if any(output.iterdir()):
        raise SystemExit(f"{output} is not empty, and all that is in it would be released.")
    say("Building the wheel and the chart")
    run([sys.executable, "-m", "build", "--no-isolation", f"--outdir={output}", REPO])
    chart = package_chart(repository, output)
    _describe_images(archives, output)

    signer = ["--yes"]
    if key:
        signer += [f"--key={key}", "--use-signing-config=false", "--tlog-upload=false"]
    digest = _push_image(archives, repository)
    run([tool("cosign"), "sign", *signer, "--recursive", f"{repository}@{digest}"])
    # Only now, so that no published chart names an image that is missing or unsigned.
    run([tool("cosign"), "sign", *signer, _push_chart(chart, f"{owner}/charts")])
    (output / f"{NAME}.yaml").write_text(plain_manifest(chart, digest))
    sums = _write_checksums(output)
    run([tool("cosign"), "sign-blob", *signer, f"--bundle={sums}.sigstore.json", sums])
    say(f"Attach the files in {output}")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="hack/release", description=__doc__)
    parser.add_argument("tag", help=f"v{__version__}")
    parser.add_argument("owner", help="where to push, like registry.example.com/OWNER")
    parser.add_argument("images", type=Path, help="a folder with a `docker save` of each image")
    parser.add_argument("output", type=Path, help="an empty folder for the files to attach")
    parser.add_argument(
        "--key", help="sign with this cosign key and no public log, not as the workflow"
    )
    given = parser.parse_args(arguments)
    check_tag(given.tag)
    try:  # A registry takes no capitals, which an account's name may have.
        _publish(given.owner.lower().rstrip("/"), given.images, given.output, given.key)
    except CommandError as error:
        raise SystemExit(str(error)) from None
    return 0
