"""Reads from a daemon's log which call of a program it refused, and knows the cures."""

import re
from dataclasses import dataclass

_LOCAL = "Write the file in an emptyDir, and copy it here when it is complete."
_STAGED = " Or give the volume the attribute writeMode: staged, on which this works."


@dataclass(frozen=True)
class RefusalCause:
    name: str
    signs: str
    """Matches the start of `call: error`, where `inode ""` stands for the file."""
    why: str
    cure: str


_CAUSES = (
    RefusalCause(
        "overwrite",
        r'open: inode "" is not writable$|\w+: file overwrite is disabled'
        r"|write: file handle is not open for writes|\w+: Can't (?:open for write|change size)",
        "a stored file cannot be appended to or changed, only replaced whole",
        "Write a new file. To replace one, truncate it on opening, and give the volume the mount "
        "option allow-overwrite." + _STAGED,
    ),
    RefusalCause(
        "seek",
        r"write: (?:out-of-order write|can't seek)|read: (?:file handle is not open|Can't read)",
        "a file can only be written from start to end, with no seeking or reading back",
        _LOCAL + _STAGED,
    ),
    RefusalCause(
        "attributes",
        r'setattr: inode "" is a remote inode',
        "a stored file's mode, owner, times and size cannot be changed",
        "Copy only the content: cp without -p, or shutil.copyfile in place of copy and copy2."
        + _STAGED,
    ),
    RefusalCause(
        "delete",
        r"\w+: Deletes are disabled",
        "the volume does not allow deleting",
        "Give the volume the mount option allow-delete.",
    ),
    RefusalCause(
        "sync",
        r"write: upload already completed|open: O_SYNC",
        "fsync, or the close of a duplicated descriptor, ends a file, and O_SYNC is not supported",
        "Sync only after the last write, or write the file in an emptyDir and copy it here."
        + _STAGED,
    ),
    RefusalCause(
        "writers",
        r"open: cannot open file for writing: exceeded max",
        "the daemon has no memory for one more file that is open for writing",
        "Keep fewer files open at once, or raise the volume's attribute "
        "mountpointContainerResourcesLimitsMemory." + _STAGED,
    ),
    RefusalCause(
        "busy",
        r'\w+: inode "" (?:is already being written|[a-z ]+ while being (?:read|written))',
        "a file that is being written can have no other user",
        "Close the file everywhere first, or use another name." + _STAGED,
    ),
    RefusalCause(
        "rename",
        r'rename: (?:rename is not supported|inode "" is a directory)',
        "this store cannot rename it",
        "Write under the final name, or copy and delete, as mv and shutil.move do." + _STAGED,
    ),
    RefusalCause(
        "special",
        r"(?:sym)?link: (?:operation|symlinks) not supported|mknod: invalid mknod type",
        "a bucket holds only files and folders, and no links, pipes or sockets",
        "Copy the file in place of a link, or use an emptyDir. Symlinks work with the attribute "
        "writeMode: staged.",
    ),
    RefusalCause(
        "size",
        r"\w+: object (?:exceeded maximum upload size|too big)",
        "the file needs more than 10,000 parts",
        "Raise the volume's mount option write-part-size.",
    ),
)

_QUOTED = r'"(?:\\.|[^"\\])*+"'
_MOUNTPOINT = re.compile(
    rf'\S+ +WARN (?:ThreadId\(\d+\) )?(?P<call>\w+)\{{(?P<fields>(?:{_QUOTED}|[^"}}])*+)\}}: '
    r"[\w:]+: (?P=call) failed(?: with errno \d+)?: (?:(?:inode|upload) error: )?(?P<error>.*)"
)
_FIELD = re.compile(rf"(\w+)=({_QUOTED}|\d+)")
_INODE = re.compile(rf"inode \d+ \((?:bucket {_QUOTED}, full|partial) key ({_QUOTED})\)")
# rclone does not quote a name, so its own words are found from the end of the line.
_RCLONE = re.compile(
    r"[\d/]+ [\d:]+ ERROR : (?P<path>.*?): (?:WriteFileHandle(?:\.|: )?(?P<call>\w*): )?"
    r"(?P<error>[^:]* without (?:--vfs-cache-mode >= \w+|the --links flag))$"
)
_RCLONE_CLOSE = re.compile(
    r"[\d/]+ [\d:]+ ERROR : (?P<path>.*?): WriteFileHandle\.(?:Flush|Release) error: "
)
_RCLONE_CALLS = {"": "open", "ReadAt": "read", "Read": "read", None: "symlink"}
_PATH_LIMIT = 200


@dataclass(frozen=True)
class Refusal:
    call: str
    cause: RefusalCause
    path: str
    """Quoted and bounded. It is only the file's name, or empty, if the log has no more."""
    pid: str = ""


def refusal_in(line: str) -> Refusal | None:
    """The refusal in a line of either backend's log, if it has a known cause."""
    if match := _MOUNTPOINT.match(line):
        call, fields = match["call"], dict(_FIELD.findall(match["fields"]))
        inode = _INODE.match(match["error"])
        error = f'inode ""{match["error"][inode.end() :]}' if inode else match["error"]
        path = (inode[1] if inode else fields.get("name") or fields.get("newname", ""))[1:-1]
    elif match := _RCLONE.match(line):
        call, fields = _RCLONE_CALLS.get(match["call"]) or match["call"].lower(), {}
        error, path = match["error"], re.sub(r'["\\]', r"\\\g<0>", match["path"])
    else:
        return None
    cause = next((each for each in _CAUSES if re.match(each.signs, f"{call}: {error}")), None)
    return Refusal(call[:20], cause, _shown(path), fields.get("pid", "")) if cause else None


def failed_upload_in(line: str) -> str | None:
    """The file whose upload failed as it was closed, or empty if the line does not name it.

    A program that leaves the closing to its exit, as under a shell's `>`, gets no error.
    """
    if (match := _MOUNTPOINT.match(line)) and match["call"] in ("flush", "release"):
        name: str = dict(_FIELD.findall(match["fields"])).get("name", "")
        return re.sub(r'\\(["\\])', r"\1", name[1:-1])
    return match["path"] if (match := _RCLONE_CLOSE.match(line)) else None


def _shown(path: str) -> str:
    end = re.sub(r'^\\*"?', "...", path[-_PATH_LIMIT:]) if len(path) > _PATH_LIMIT else path
    return end and '"' + "".join(c if c.isprintable() else "?" for c in end) + '"'
