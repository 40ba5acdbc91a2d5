"""Runs inside the machine, once for each boot. Exiting with 0 asks systemd for the next boot."""

import json
import os
import platform
import signal
import subprocess
from pathlib import Path

JOB = "vm-job.json"
RESET = Path("/run/vm-reset")
"""A test makes this to have its boot end in a hard reset, which loses all that is not synced."""
POWEROFF = Path("/run/vm-poweroff")
"""A test makes this to have its boot end in `systemctl poweroff`, under what it left running."""
_RESULTS = Path("/var/lib/vm-results.json")
_OUTPUT, _VERDICT = "/dev/ttyS1", "/dev/ttyS2"


def main() -> None:
    source = Path(__file__).resolve().parents[2]
    job = json.loads((source / JOB).read_text())
    results = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else []
    Path(job["cache"]).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "/dev/vdc", job["cache"]], check=True)
    subprocess.run(["mkswap", "--quiet", "/dev/vde"], check=True)
    subprocess.run(["swapon", "/dev/vde"], check=True)
    subprocess.run(["modprobe", "fuse"], check=True)
    subprocess.run(["systemctl", "start", "dbus", "systemd-logind"], check=True)
    with open(_OUTPUT, "w", buffering=1) as output:
        print(f"==> Boot {len(results) + 1}: Linux {platform.release()}", file=output)
        result = subprocess.run(
            job["boots"][len(results)],
            cwd=source,
            env=job["env"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    results.append(result.returncode)
    with _RESULTS.open("w") as file:
        print(json.dumps(results), file=file, flush=True)
        os.fsync(file)
    if RESET.exists():
        Path("/proc/sysrq-trigger").write_text("b")
    if POWEROFF.exists():
        subprocess.run(["systemctl", "poweroff"], check=True)
        signal.pause()
    os.sync()
    if len(results) == len(job["boots"]):
        Path(_VERDICT).write_text(json.dumps(results))
        subprocess.run(["systemctl", "poweroff", "--force", "--force"], check=True)


if __name__ == "__main__":
    main()
