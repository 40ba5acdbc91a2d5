#!/usr/bin/python3 -IS
"""A strict stand-in for mount-s3, for machines that cannot install the real one.

It enforces mount-s3's flags, ranges, conflicts, descriptor rules and exit codes, lists the
bucket once, and then lets rclone serve the mount. tests/node/test_option_table.py holds its
refusals to the real program's. It imports nothing from the agent, so that it cannot share a
mistake with it.

It does not model mount-s3's file semantics or memory use: in particular a file can be
deleted and overwritten without the allow flags. rclone does not read through the C library, so
the rename guard has no effect on it, and it renames safely by a copy. The agent's self-test of the
guard is therefore served here, through the C library.

Where it is stricter than the real program it says "stand-in:".
"""

import errno
import fcntl
import os
import re
import stat
import struct
import subprocess
import sys
import time

VERSION = "1.24.0"
RCLONE = "/usr/local/bin/rclone"

FUSE_DEVICE = os.makedev(10, 229)
POSITIVE, WHOLE, TEXT = r"0*[1-9]\d*", r"\d+", r"(?s).+"
TTL, MODE = r"\d+|indefinite|minimal", r"0*[0-7]{1,3}"
BUCKET = r"[\w.-]{3,255}|arn:.{,251}|s3://[\w.-]{3,255}(/(.*/)?)?"
ACCESS_POINT = r"arn:[^:]+:s3[^:]*:[^:]*:\w+:(outpost[:/][\w-]+[:/])?accesspoint[:/][\w.-]+"
MIB = 1 << 20
LARGEST = {
    **dict.fromkeys(("uid", "gid"), 2**32 - 1),
    **dict.fromkeys(("metadata-ttl", "negative-metadata-ttl"), 100 * 365 * 86400),
}
SWITCHES = {
    *("read-only", "allow-delete", "allow-overwrite", "incremental-upload", "auto-unmount"),
    *("force-path-style", "transfer-acceleration", "dual-stack", "requester-pays"),
    *("no-sign-request", "infer-content-type", "foreground", "debug", "debug-crt"),
    *("log-metrics", "help", "version", "allow-other", "allow-root", "no-log"),
}
VALUES = {
    "prefix": r"(?s)(.*/)?",
    **dict.fromkeys(("region", "endpoint-url", "profile", "storage-class", "bind"), TEXT),
    **dict.fromkeys(("expected-bucket-owner", "user-agent-prefix", "otlp-endpoint"), TEXT),
    **dict.fromkeys(("cache", "log-directory", "ca-bundle"), TEXT),
    **dict.fromkeys(("uid", "gid", "max-threads", "maximum-throughput-gbps"), POSITIVE),
    **dict.fromkeys(("part-size", "read-part-size", "write-part-size"), POSITIVE),
    "otlp-export-interval": POSITIVE,
    "bucket-type": "general-purpose|directory",
    "dir-mode": MODE,
    "file-mode": MODE,
    "max-cache-size": WHOLE,
    "cache-xz": BUCKET,
    "metadata-ttl": TTL,
    "negative-metadata-ttl": TTL,
    "sse": "aws:kms|aws:kms:dsse|AES256",
    "sse-kms-key-id": "arn:.*:key.*",
    "upload-checksums": "crc32c|crc64nvme|off",
}
SHORT = {"-f": "--foreground", "-d": "--debug", "-l": "--log-directory", "-h": "--help"}
CONFLICTS = [
    ("allow-other", "allow-root"),
    ("part-size", "read-part-size"),
    ("part-size", "write-part-size"),
    *(("no-log", other) for other in ("log-directory", "debug", "debug-crt", "log-metrics")),
]
NEEDS = {
    "max-cache-size": "cache",
    "sse-kms-key-id": "sse",
    "otlp-export-interval": "otlp-endpoint",
}
FILE_VARIABLES = {
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
    *("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
}
VARIABLES = FILE_VARIABLES | {
    *("AWS_PROFILE", "AWS_ROLE_ARN", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_MAX_ATTEMPTS"),
    *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_STS_REGIONAL_ENDPOINTS", "AWS_ENDPOINT_URL"),
    *(
        "AWS_ENDPOINT_URL_STS",
        "AWS_EC2_METADATA_DISABLED",
        "MOUNTPOINT_LOG",
        "GUARD_ALLOWS_RENAMES",
        "GUARD_SOURCE",
    ),
    *("OTEL_EXPORTER_OTLP_HEADERS", "UNSTABLE_MOUNTPOINT_MAX_PREFETCH_WINDOW_SIZE"),
    *("HTTPS_PROXY", "NO_PROXY", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    "LC_CTYPE",  # Python itself sets this.
}
PAIRS = [
    ("AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_PROFILE", "AWS_SHARED_CREDENTIALS_FILE"),
]


class UsageError(Exception):
    """Exit status 2."""


class StartError(Exception):
    """Exit status 1. The arguments are the chain of causes."""


def script(*, python, rclone, version=VERSION):
    """This file as the text of a `mount-s3` program, which runs with no PATH."""
    with open(__file__) as file:
        text = file.read().partition("\n")[2]
    text = re.sub(r"(?m)^VERSION = .*", f"VERSION = {version!r}", text)
    return f"#!{python} -IS\n" + re.sub(r"(?m)^RCLONE = .*", f"RCLONE = {str(rclone)!r}", text)


def is_1_24(version):
    return tuple(map(int, version.split(".")[:2])) >= (1, 24)


def value_flags(version):
    return VALUES | ({"memory-target": WHOLE} if is_1_24(version) else {})


def help_text(version):
    lines = [f"      --{name}" for name in sorted(SWITCHES)]
    lines += [f"      --{name} <VALUE>" for name in sorted(value_flags(version))]
    return "Usage: mount-s3 [OPTIONS] <BUCKET_NAME> <DIRECTORY>\n\nOptions:\n" + "\n".join(lines)


def parse(arguments, version=VERSION):
    """The flags as a dictionary, and the positional arguments."""
    patterns, flags, positional, rest = value_flags(version), {}, [], list(arguments)
    while rest:
        argument = rest.pop(0)
        if argument == "--":
            positional += rest
            break
        if not argument.startswith("-"):
            positional.append(argument)
            continue
        typed, equals, value = SHORT.get(argument, argument).partition("=")
        name = typed.removeprefix("--")
        if name in flags and name != "bind":
            raise UsageError(f"the argument '{typed}' cannot be used multiple times")
        if name in SWITCHES:
            if equals:
                raise UsageError(f"unexpected value '{value}' for '{typed}' found")
        elif name not in patterns:
            raise UsageError(f"unexpected argument '{typed}' found")
        else:
            if not equals and (not rest or rest[0].startswith("-")):
                raise UsageError(f"a value is required for '{typed}' but none was supplied")
            value = value if equals else rest.pop(0)
            is_number = patterns[name] != TEXT and re.fullmatch(WHOLE, value, re.ASCII)
            too_large = is_number and int(value) > LARGEST.get(name, 2**64 - 1)
            if too_large or not re.fullmatch(patterns[name], value, re.ASCII):
                raise UsageError(f"invalid value '{value}' for '{typed}'")
        flags[name] = value
    if not {"help", "version"} & set(flags):
        check_together(flags, positional)
        check_mount(flags, positional[1])
        check_client(flags, positional[0])
    return flags, positional


def check_together(flags, positional):
    for one, other in CONFLICTS:
        if one in flags and other in flags:
            raise UsageError(f"the argument '--{one}' cannot be used with '--{other}'")
    for flag, needed in NEEDS.items():
        if flag in flags and needed not in flags:
            raise UsageError(f"the following required arguments were not provided: --{needed}")
    if int(flags.get("memory-target", 512)) < 512:
        raise UsageError("invalid value for '--memory-target': it must be at least 512")
    if len(positional) != 2:
        raise UsageError(f"expected a bucket and a directory, but got {len(positional)} arguments")
    if not re.fullmatch(BUCKET, positional[0], re.ASCII):
        raise UsageError(f"invalid value '{positional[0]}' for '<BUCKET_NAME>'")
    if positional[0].startswith("s3://") and "prefix" in flags:
        raise StartError("explicit prefix option not allowed with S3 URI")
    if "sse-kms-key-id" in flags and flags["sse"] == "AES256":
        raise StartError("--sse-kms-key-id can not be used with --sse AES256")
    if re.fullmatch(r"s3://[^/]+/.+", flags.get("cache-xz", "")):
        raise StartError("cache-xz argument must not contain a prefix")


def check_mount(flags, mount_point):
    for flag in ("read-only", "auto-unmount"):
        if flag in flags and mount_point.startswith("/dev/fd/"):
            raise StartError(f"Mount options: --{flag} are ignored with FUSE fd mount point")


def check_client(flags, bucket):
    """What the real program finds wrong as it builds its client and its first request."""
    read, write = (
        int(flags.get(f"{kind}-part-size", flags.get("part-size", 8 * MIB)))
        for kind in ("read", "write")
    )
    target = int(flags.get("memory-target", 0)) * MIB
    if target and read > target - max(128 * MIB, target // 8):
        raise StartError("read part size exceeds the memory available for data buffers")
    url, is_arn = flags.get("endpoint-url"), bucket.startswith("arn:")
    path_style, accelerate = "force-path-style" in flags, "transfer-acceleration" in flags
    bad_part = not all(5 * MIB <= size <= 5120 * MIB for size in (read, write))
    in_host = not path_style and re.fullmatch(r"[a-z0-9][a-z0-9-]{1,61}[a-z0-9]", bucket)
    for is_wrong, cause in [
        (in_host and "_" in flags.get("region", ""), "the region is not a valid DNS name"),
        (bad_part, "a part size must be between 5MiB and 5GiB"),
        (url and not re.fullmatch(r"https?://[^?]+", url), "the endpoint is not a valid URI"),
        (url and "dual-stack" in flags, "dual-stack cannot be used with a custom endpoint"),
        (accelerate and (url or path_style or is_arn), "S3 Accelerate cannot be used here"),
        (is_arn and path_style, "path-style addressing cannot be used with an ARN"),
        (is_arn and not re.fullmatch(ACCESS_POINT, bucket), "the ARN is no access point's"),
    ]:
        if is_wrong:
            raise StartError("Failed to create S3 client", cause)


def check_attempts(environ):
    if int(environ.get("AWS_MAX_ATTEMPTS", 10)) > 64:
        raise StartError("stand-in: mount-s3 panics if AWS_MAX_ATTEMPTS is over 64")


def check_descriptor(path):
    if not re.fullmatch(r"/dev/fd/\d+", path):
        raise StartError("stand-in: only a /dev/fd/N mount point is served")
    fd = int(path.rpartition("/")[2])
    try:
        status, access = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError as error:
        raise StartError(f"file descriptor {fd} is not open", error.strerror) from None
    if not stat.S_ISCHR(status.st_mode) or status.st_rdev != FUSE_DEVICE:
        raise StartError(f"expected mount point {path} to be a /dev/fuse device file descriptor")
    if access != os.O_RDWR:
        raise StartError(f"expected mount point {path} to be open for reading and writing")


def check_environment(environ):
    if unknown := sorted(set(environ) - VARIABLES):
        raise StartError(f"stand-in: the environment must not hold {', '.join(unknown)}")
    if environ.get("AWS_EC2_METADATA_DISABLED") != "true":
        raise StartError("stand-in: tests must set AWS_EC2_METADATA_DISABLED=true")
    for one, other in PAIRS:
        if (one in environ) != (other in environ):
            raise StartError(f"stand-in: {one} and {other} go together")
    if re.search("[:/]", environ.get("AWS_ENDPOINT_URL_STS", "")):
        raise StartError("stand-in: mount-s3 takes AWS_ENDPOINT_URL_STS for a host name")
    for name in sorted(FILE_VARIABLES & set(environ) - {"AWS_SHARED_CREDENTIALS_FILE"}):
        if not os.access(environ[name], os.R_OK):
            raise StartError(f"cannot read {environ[name]} ({name})")


def check_folders(flags):
    for needed in ("/proc/self/status", "/sys/fs"):
        if not os.path.exists(needed):
            raise StartError(f"stand-in: mount-s3 reads {needed}")
    if "cache" in flags:
        try:
            os.makedirs(f"{flags['cache']}/mountpoint-cache", 0o700, exist_ok=True)
        except OSError as error:
            raise StartError("failed to create cache directory", error.strerror) from None


def serve(flags, bucket, mount_point):
    environ = dict(os.environ, HOME="/tmp")
    endpoint = flags.get("endpoint-url") or environ.pop("AWS_ENDPOINT_URL", "")
    if not endpoint:
        raise StartError("stand-in: tests must name their endpoint")
    if bundle := flags.get("ca-bundle", environ.pop("AWS_CA_BUNDLE", "")):
        environ["SSL_CERT_FILE"] = bundle
    if sts := environ.get("AWS_ENDPOINT_URL_STS"):
        environ["AWS_ENDPOINT_URL_STS"] = f"https://{sts}"
    remote = f":s3:{bucket.removeprefix('s3://').rstrip('/')}/{flags.get('prefix', '')}"
    store = ["--config=", "--s3-provider=Other", "--s3-no-check-bucket"]
    store += [f"--s3-endpoint={endpoint}", f"--s3-env-auth={'no-sign-request' not in flags}"]
    store += [f"--s3-region={flags.get('region') or environ.get('AWS_REGION', 'us-east-1')}"]

    quick = ["--retries=1", "--low-level-retries=1", "--contimeout=5s"]
    listing = [RCLONE, "lsf", *store, *quick, "--", remote]
    print("INFO ThreadId(01) mountpoint_s3::cli: target network throughput 10 Gbps", flush=True)
    for attempt in range(int(environ.get("AWS_MAX_ATTEMPTS", 10))):
        time.sleep(min(attempt, 10))
        listed = subprocess.run(listing, env=environ, capture_output=True, text=True)
        if "request send failed" not in listed.stderr:  # Such failures are retried in silence.
            break
    if listed.returncode not in (0, 3):  # MinIO does not tell mount-s3 that a bucket is missing.
        step = f"initial ListObjectsV2 failed for bucket {bucket}"
        cause = listed.stderr.strip().rpartition("\n")[2]
        raise StartError("Failed to create S3 client", step, cause)

    # The real program turns other users away itself. rclone can only leave that to the modes.
    mask = 0o777 if "allow-other" in flags else 0o700
    mount = ["--allow-non-empty", "--s3-directory-markers", "--dir-cache-time=1s", "--umask=0"]
    mount += [f"--uid={flags.get('uid', os.getuid())}", f"--gid={flags.get('gid', os.getgid())}"]
    mount += [f"--dir-perms={int(flags.get('dir-mode', '755'), 8) & mask:04o}"]
    mount += [f"--file-perms={int(flags.get('file-mode', '644'), 8) & mask:04o}"]
    print(f"bucket {bucket} is mounted at {mount_point}", flush=True)
    os.execve(RCLONE, [RCLONE, "mount2", *store, *mount, "--", remote, mount_point], environ)


def serve_one_folder(fuse):
    """Let one folder be made, and report success for any rename, as mount-s3 would."""
    lookup, forget, getattr_, mkdir, rename, init = 1, 2, 3, 9, 12, 26
    folder = struct.pack("<60x2I20x", stat.S_IFDIR | 0o777, 2)
    entry = struct.pack("<Q32x", 2) + folder
    answers = {init: struct.pack("<2I12xI40x", 7, 28, 4096), getattr_: bytes(16) + folder}
    answers |= {mkdir: entry, rename: b""}
    made = None
    while True:
        request = os.read(fuse, 1 << 17)
        opcode, unique = struct.unpack_from("<4xIQ", request)
        made = request[48:] if opcode == mkdir else made
        body = entry if (opcode, request[40:]) == (lookup, made) else answers.get(opcode)
        error = 0 if body is not None else errno.ENOENT if opcode == lookup else errno.ENOSYS
        if opcode != forget:
            body = body or b""
            os.write(fuse, struct.pack("<IiQ", 16 + len(body), -error, unique) + body)


def main(arguments):
    try:
        flags, positional = parse(arguments)
        if "help" in flags or "version" in flags:
            print(help_text(VERSION) if "help" in flags else f"mount-s3 {VERSION}")
            return 0
        if "foreground" not in flags:
            raise StartError("stand-in: without --foreground the daemon would leave its parent")
        check_descriptor(positional[1])
        check_environment(os.environ)
        check_attempts(os.environ)
        check_folders(flags)
        if positional[0] == "selftest":
            serve_one_folder(int(positional[1].rpartition("/")[2]))
        serve(flags, *positional)
    except UsageError as error:
        print(f"error: {error}\n\nFor more information, try '--help'.", file=sys.stderr)
        return 2
    except StartError as error:
        causes = "".join(f"\n    {n}: {cause}" for n, cause in enumerate(error.args[1:]))
        print(f"Error: {error.args[0]}" + (causes and f"\n\nCaused by:{causes}"), file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
