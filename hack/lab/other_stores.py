"""SeaweedFS and Garage, each with one bucket. The caller is in a sandbox."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.lab import tools
from hack.lab.machine import clean_environment
from hack.lab.minio import REGION, Keys, S3Server
from hack.lab.process import Process, run
from hack.lab.waiting import wait_until

_PORT = 9100


class OtherStore(S3Server):
    def __init__(self) -> None:
        super().__init__(
            f"http://127.0.0.1:{_PORT}", Keys(f"GK{secrets.token_hex(12)}", secrets.token_hex(32))
        )
        self.option, self.name = f"endpoint-url={self.endpoint}", "bucket"


@contextmanager
def _running(command: list[str], folder: Path) -> Iterator[None]:
    process = Process(command, folder / "store.log", clean_environment())
    try:
        yield
    finally:
        process.kill()


@contextmanager
def seaweedfs(folder: Path) -> Iterator[OtherStore]:
    folder.mkdir()
    store = OtherStore()
    keys = [{"accessKey": store.keys.key_id, "secretKey": store.keys.access_key}]
    identity = {"name": "lab", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [str(tools.tool("weed")), "server", f"-dir={folder}", "-ip=127.0.0.1", "-s3"]
    command += [f"-s3.port={_PORT}", f"-s3.config={folder}/s3.json", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-master.raftHashicorp"]
    with _running(command, folder):
        wait_until(lambda: store.bucket(store.name), "SeaweedFS", ignore=Exception, interval=0.2)
        yield store


@contextmanager
def garage(folder: Path) -> Iterator[OtherStore]:
    folder.mkdir()
    store, settings = OtherStore(), folder / "garage.toml"
    settings.write_text(
        f'metadata_dir = "{folder}/meta"\ndata_dir = "{folder}/data"\nreplication_factor = 1\n'
        f'db_engine = "sqlite"\nrpc_secret = "{secrets.token_hex(32)}"\n'
        'rpc_bind_addr = "127.0.0.1:3901"\nrpc_public_addr = "127.0.0.1:3901"\n'
        f'[s3_api]\ns3_region = "{REGION}"\napi_bind_addr = "127.0.0.1:{_PORT}"\n'
    )
    program = [str(tools.tool("garage")), f"--config={settings}"]

    def ask(*arguments: str) -> str:
        return run([*program, *arguments], env=clean_environment()).stdout

    with _running([*program, "server"], folder):
        wait_until(lambda: ask("status"), "Garage", ignore=Exception, interval=0.2)
        ask("layout", "assign", "--zone=lab", "--capacity=1G", ask("node", "id", "-q")[:16])
        ask("layout", "apply", "--version=1")
        ask("key", "import", "--yes", store.keys.key_id, store.keys.access_key)
        ask("bucket", "create", store.name)
        ask("bucket", "allow", "--read", "--write", store.name, f"--key={store.keys.key_id}")
        yield store
