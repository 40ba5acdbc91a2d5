"""The lab's images, built from the project's Dockerfile and named after their contents.

No registry is used: debootstrap stands in for the base image and conda-forge for rclone's.
"""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from hack import apt
from hack.lab import buildah, release
from hack.lab.network import host_network
from hack.lab.process import run
from hack.lab.tools import tool
from hack.paths import CACHE, REPO, fingerprint, locked, say
from hatch_build import GUARD

STAND_IN = REPO / "hack/lab/mount_s3_standin.py"
# What the stand-in, unlike the real mount-s3, needs in a daemon's private root.
STAND_IN_EXTRAS = ("/usr/bin/python3", "/usr/lib/python3.11", "/usr/local/bin/rclone")
_SOURCES = ("agent", "hatch_build.py", "pyproject.toml", "README.md", "LICENSE")
# As in Debian's own images, apt keeps neither its index nor the packages that it has installed.
_APT_KEEPS_NOTHING = """Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };
"""


@dataclass(frozen=True)
class Image:
    repository: str
    tag: str
    base: "Image | None" = None
    top: "Image | None" = None
    """With `base`, which has all the other layers: an image of only the last one."""

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}"


def real_mount_s3() -> Path | None:
    found = shutil.which("mount-s3")
    return Path(found).resolve() if found else None


def default_backend() -> str:
    return "mountpoint" if real_mount_s3() else "rclone"


def describe(backend: str) -> str:
    if backend == "rclone":
        return "the real rclone"
    program = real_mount_s3()
    return f"the real mount-s3 at {program}" if program else "a stand-in for mount-s3"


def busybox() -> Image:
    """The workload image. It sleeps unless told otherwise."""
    dockerfile = """FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "sh", "-c", "/bin/busybox --install -s /bin && mkdir -m 1777 /tmp"]
CMD ["sh", "-c", "trap exit TERM; sleep 2147483647 & wait"]
"""
    return custom("busybox", dockerfile, {"busybox": tool("busybox")})


def pause() -> Image:
    """The sandboxes' image. Like the real one it is a single process, or no pod could be held."""
    return custom("pause", f'FROM {busybox()}\nCMD ["sleep", "2147483647"]\n')


def custom(name: str, dockerfile: str, files: Mapping[str, Path] | None = None) -> Image:
    """An image from a Dockerfile's text, which may start FROM any other image here."""
    files = files or {}
    key = fingerprint(dockerfile, *files, *files.values())
    return _once(name, key, lambda image: buildah.build_text(image, dockerfile, files))


def agent(backend: str = "rclone", tree: Path = REPO) -> Image:
    """The Dockerfile's target of that name, from the working tree as it is now, or a release's."""
    builder, base = _stage("builder"), _runtime(backend, is_released=tree != REPO)
    nothing = custom("empty", "FROM scratch\nLABEL empty=true\n")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        source = Path(scratch)
        present = [name for name in _SOURCES if (tree / name).exists()]
        run(["cp", "-r", *present, "Dockerfile", ".dockerignore", source], cwd=tree)
        (source / GUARD).unlink(missing_ok=True)  # The image compiles its own.
        tag = f"{backend}-{fingerprint(source, str(builder), str(base))}"

        def build_on(below: Image) -> Callable[[str], None]:
            stages = {"builder": str(builder), f"runtime-{backend}": str(below)}
            return lambda image: buildah.build(
                image, source, target=backend, arguments=_stand_ins(), stages=stages
            )

        whole = _once("csi-node-agent", tag, build_on(base))
        return replace(whole, base=base, top=_once("top-layer", tag, build_on(nothing)))


def verify_release(image: str, arguments: Mapping[str, str]) -> None:
    """Build the stage that downloads mount-s3 and checks its signature. The site may be file://."""
    scheme, _, site = arguments.get("MOUNTPOINT_URL", "").partition("://")
    with host_network():
        buildah.build(
            image,
            REPO,
            target="mountpoint-release",
            arguments=_stand_ins() | dict(arguments),
            stages={"builder": str(_stage("builder"))},
            volumes=[f"{site}:{site}"] if scheme == "file" else [],
        )


def _runtime(backend: str, *, is_released: bool) -> Image:
    if backend == "rclone":
        return _stage("runtime-rclone")
    program = real_mount_s3() or STAND_IN

    def build(image: str) -> None:
        with tempfile.TemporaryDirectory() as site:
            verify_release(image, release.publish(program, Path(site)))

    verified = _once("release", fingerprint(program, str(_stage("builder"))), build)
    # The stand-in runs rclone, and so do the last release's staged volumes.
    below = _stage("runtime" if real_mount_s3() and not is_released else "runtime-rclone")
    stages = {"mountpoint-release": str(verified), "runtime": str(below)}
    return _stage("runtime-mountpoint", stages)


def _stage(target: str, stages: Mapping[str, str] | None = None) -> Image:
    """A stage that does not depend on the agent's source."""

    def build(image: str) -> None:
        arguments, volumes = buildah.host_pip_settings()
        arguments |= _stand_ins()
        buildah.build(
            image, REPO, target=target, arguments=arguments, stages=stages, volumes=volumes
        )

    inputs = [REPO / "Dockerfile", REPO / "hack/locks/runtime.txt", REPO / "hack/locks/build.txt"]
    return _once(target, fingerprint(*inputs, str(tool("rclone")), *(stages or {}).values()), build)


def _stand_ins() -> dict[str, str]:
    rclone = tool("rclone")
    dockerfile = "FROM scratch\nCOPY rclone /usr/local/bin/rclone\n"
    rclone_image = _once(
        "rclone",
        fingerprint(str(rclone)),
        lambda image: buildah.build_text(image, dockerfile, {"rclone": rclone}),
    )
    base = _once("debian", "bookworm-slim", _bootstrap)
    return {"BASE_IMAGE": str(base), "RCLONE_IMAGE": str(rclone_image)}


def _bootstrap(image: str) -> None:
    apt.install("debootstrap", "debian-archive-keyring")
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        root = Path(scratch, "root")
        private = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
        run([*private, "debootstrap", "--variant=minbase", "bookworm", root])
        (root / "etc/apt/apt.conf.d/keep-nothing").write_text(_APT_KEEPS_NOTHING)
        slim = ["dev/*", "var/cache/apt", "var/lib/apt/lists/*"]
        slim += [f"usr/share/{name}/*" for name in ("doc", "info", "locale", "man")]
        files = Path(scratch, "root.tar")
        run(["tar", "-C", root, *(f"--exclude=./{path}" for path in slim), "-cf", files, "."])
        buildah.build_text(image, "FROM scratch\nADD root.tar /\n", {"root.tar": files})


def _once(name: str, tag: str, build: Callable[[str], None]) -> Image:
    image = Image(f"localhost/{name}", tag)
    built = CACHE / "buildah/built" / f"{name}@{tag}"
    with locked(f"image-{name}"):
        if not built.exists():
            say(f"Building {image}")
            with host_network():
                build(str(image))
            built.parent.mkdir(exist_ok=True)
            built.touch()
    return image
