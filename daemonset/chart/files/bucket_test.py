"""What `helm test` runs in a pod: bucket_test.py MOUNT BACKEND [WHAT THE STORE IS TRUSTED WITH]...

It works in a new folder, on a volume that declares both rename and append. The agent lets through
those that pass its own trial. For a staged volume, BACKEND is `staged`.
"""

import errno
import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path

FIRST, SECOND = b"first\n", b"second\n"
BARRIER, CONDITIONS = ".wait-for-uploads", ".csi-node-agent-conditional-writes"
REFUSED_BY_AGENT = (errno.EXDEV, errno.EPERM)


def renames(file: Path) -> bool:
    renamed = file.rename(file.with_name("renamed"))
    return renamed.exists() and renamed.read_bytes() == FIRST and not file.exists()


def appends(file: Path) -> bool:
    with file.open("ab") as stream:
        stream.write(SECOND)
    return file.read_bytes() == FIRST + SECOND


def try_store(folder: Path, trusted: list[str]) -> None:
    harmful = []
    for action, works in {"rename": renames, "append": appends}.items():
        (folder / action).write_bytes(FIRST)
        try:
            if works(folder / action):
                print(f"{action}: works")
            else:
                print(f"{action}: the store reports success and DESTROYS DATA")
                harmful.append(action)
        except OSError as error:
            if error.errno in REFUSED_BY_AGENT:
                print(f"{action}: failed the agent's trial; this pod's Events say how")
                harmful.append(action)
            else:
                print(f"{action}: fails with an error ({error.strerror})")
    if wrong := [action for action in harmful if action in trusted]:
        sys.exit(f"Remove {' and '.join(wrong)} from s3.storeSupports.")
    if harmful:
        print(f"Do not declare {' or '.join(harmful)} in storeSupports for this store.")


def try_conditions(folder: Path) -> None:
    """The daemon tries the store's conditions with its first small upload."""
    (folder / "small").write_bytes(FIRST)
    (folder / BARRIER).read_bytes()
    try:
        (folder / CONDITIONS).stat()
    except OSError as error:
        if error.errno == errno.ENOENT:
            print("conditional writes: work")
        elif error.errno == errno.ENOTSUP:
            print("conditional writes: the store IGNORES them, so write each file from one node")
        else:
            raise


def main(mount: str, backend: str, *trusted: str) -> None:
    folder, content = Path(mount, uuid.uuid4().hex), os.urandom(1 << 20)
    folder.mkdir()
    try:
        (folder / "file").write_bytes(content)
        if backend == "staged":
            (folder / BARRIER).read_bytes()
        if (folder / "file").read_bytes() != content:
            sys.exit("write and read: the file came back changed")
        print("write and read: works")
        if backend == "mountpoint":
            try_store(folder, list(trusted))
        elif backend == "staged":
            try_conditions(folder)
        else:
            print("rename and append: not tried, as only mount-s3 asks the store for them")
    finally:
        for file in list(folder.iterdir()):
            file.unlink()
        with suppress(FileNotFoundError):  # A bucket's folder goes with its last file.
            folder.rmdir()
    if backend == "staged":
        Path(mount, BARRIER).read_bytes()
    print("delete: works")


if __name__ == "__main__":
    main(*sys.argv[1:])
