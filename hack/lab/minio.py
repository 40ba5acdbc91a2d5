"""A real S3 store, which checks signatures and policies."""

import functools
import json
import secrets
import ssl
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hack.lab import certificates, tools
from hack.lab.machine import Machine, clean_environment
from hack.lab.process import Process, run
from hack.lab.waiting import wait_until

REGION = "us-east-1"


@dataclass(frozen=True)
class Keys:
    key_id: str
    access_key: str


class S3Server:
    """What tests ask of any store. `keys` are its administrator's."""

    def __init__(self, endpoint: str, keys: Keys) -> None:
        self.endpoint, self.keys = endpoint, keys
        self.ca_file: Path | None = None

    @functools.cached_property
    def s3(self) -> Any:
        """A boto3 client with the administrator's keys."""
        return self.client(self.keys)

    def client(self, keys: Keys) -> Any:
        import boto3
        from botocore.config import Config

        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=REGION,
            aws_access_key_id=keys.key_id,
            aws_secret_access_key=keys.access_key,
            verify=str(self.ca_file) if self.ca_file else None,
            config=Config(proxies={}, s3={"addressing_style": "path"}),
        )

    def bucket(self, name: str = "") -> str:
        """Create a bucket and return its name."""
        name = name or f"bucket-{secrets.token_hex(4)}"
        self.s3.create_bucket(Bucket=name)
        return name

    def put(self, bucket: str, key: str, body: bytes | str) -> None:
        self.s3.put_object(Bucket=bucket, Key=key, Body=body)

    def get(self, bucket: str, key: str) -> bytes | None:
        try:
            return self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        except self.s3.exceptions.NoSuchKey:
            return None

    def objects(self, bucket: str) -> list[str]:
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]


class Minio(S3Server):
    """A MinIO server.

    It starts at once: on `machine`, or without one beside the caller, who is in a sandbox. With
    `tls_names` it serves HTTPS for them and `host`, signed by the authority in `ca_file`.
    """

    def __init__(
        self,
        folder: Path,
        *,
        machine: Machine | None = None,
        host: str = "127.0.0.1",
        port: int = 9000,
        env: Mapping[str, str] | None = None,
        tls_names: tuple[str, ...] = (),
    ) -> None:
        tools.require("minio", "mc")
        self.folder, self.host, self.port = folder, host, port
        endpoint = f"{'https' if tls_names else 'http'}://{host}:{port}"
        super().__init__(endpoint, Keys("lab-admin", secrets.token_hex(16)))
        certs = folder / "certs"
        certs.mkdir(parents=True)
        if tls_names:
            names = [host, "127.0.0.1", *tls_names]
            self.ca_file = certificates.issue(certs / "public.crt", certs / "private.key", names)
        command = ["minio", "server", "--quiet", f"--address=:{port}", f"--certs-dir={certs}"]
        command.append(str(folder / "data"))
        settings = {
            "MINIO_ROOT_USER": self.keys.key_id,
            "MINIO_ROOT_PASSWORD": self.keys.access_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_SCANNER_SPEED": "slowest",
            "MINIO_API_DELETE_CLEANUP_INTERVAL": "5s",  # Or replaced objects fill the disk.
            "MINIO_CI_CD": "on",  # Without it MinIO sets gigabytes aside for buffers.
            **(env or {}),
        }
        if machine:
            self.process = machine.spawn(*command, env=settings)
        else:
            self.process = Process(command, folder / "minio.log", clean_environment() | settings)
        self.wait_ready()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def wait_ready(self) -> None:
        trust = ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )

        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"MinIO exited:\n{self.process.output()}")
            with opener.open(f"{self.endpoint}/minio/health/cluster", timeout=5):
                return True

        wait_until(ready, "MinIO", ignore=OSError, interval=0.1)

    def policy(self, name: str, *buckets: str, read_only: bool = False) -> None:
        """Create a policy that reaches only these buckets."""
        statement = {
            "Effect": "Allow",
            "Action": ["s3:GetObject", "s3:ListBucket"] if read_only else ["s3:*"],
            "Resource": [f"arn:aws:s3:::{b}{below}" for b in buckets for below in ("", "/*")],
        }
        file = self.folder / f"policy-{name}.json"
        file.write_text(json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
        self.mc("admin", "policy", "create", "lab", name, str(file))

    def user(self, name: str, *buckets: str, read_only: bool = False) -> Keys:
        """Create a user who reaches only these buckets."""
        keys = Keys(name, secrets.token_hex(16))
        self.policy(name, *buckets, read_only=read_only)
        self.mc("admin", "user", "add", "lab", keys.key_id, keys.access_key)
        self.mc("admin", "policy", "attach", "lab", name, f"--user={name}")
        return keys

    def mc(self, *arguments: str) -> str:
        """Run MinIO's client, in which this store has the alias `lab`."""
        alias = self.endpoint.replace("://", f"://{self.keys.key_id}:{self.keys.access_key}@")
        env = clean_environment() | {"MC_HOST_lab": alias}
        if self.ca_file:
            env["SSL_CERT_FILE"] = str(self.ca_file)
        return run(["mc", f"--config-dir={self.folder / 'mc'}", *arguments], env=env).stdout
