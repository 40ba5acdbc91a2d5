"""Runs in the image. Loads all that the agent can load, and prints the name of each thing.

The Dockerfile leaves parts of libraries out. Only a server that this script starts is called.
"""

import importlib
import json
import os
import pkgutil
import ssl
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import boto3

import agent
from agent.cli import cli
from agent.kube.client import Api


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        who = self.headers["Authorization"] or (self.connection.getpeercert() and "certificate")
        self.wfile.write(json.dumps({"metadata": {"who": who}}).encode())


def serve():
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out crt"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="crt")
    tls.load_cert_chain("crt", "key")
    tls.verify_mode = ssl.CERT_OPTIONAL
    server = HTTPServer(("127.0.0.1", 0), Echo)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return {"server": f"https://127.0.0.1:{server.server_port}", "certificate-authority": "crt"}


def connect(cluster, user):
    config = {"current-context": "it"}
    context = {"cluster": "it", "user": "it"}
    for kind, entry in {"cluster": cluster, "user": user, "context": context}.items():
        config[f"{kind}s"] = [{"name": "it", kind: entry}]
    with open("config", "w") as file:
        json.dump(config, file)
    return Api(os.path.abspath("config"))


os.chdir(tempfile.mkdtemp())
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]

for module in pkgutil.walk_packages(agent.__path__, "agent."):
    if not module.name.endswith(("__main__", "rename_guard")):
        print(importlib.import_module(module.name).__name__)
for command in cli.list_commands(None):
    cli([command, "--help"], standalone_mode=False)

cluster, version = serve(), {"apiVersion": "client.authentication.k8s.io/v1"}
credential = json.dumps(version | {"kind": "ExecCredential", "status": {"token": "exec"}})
for kind, user in {
    "token": {"token": "token"},
    "exec": {"exec": version | {"command": "echo", "args": [credential]}},
    "oidc": {"auth-provider": {"name": "oidc", "config": {"id-token": "e30.e30.oidc"}}},
    "certificate": {"client-certificate": "crt", "client-key": "key"},
}.items():
    assert connect(cluster, user).get("/")["metadata"]["who"].endswith(kind)
    print(kind)
connect(cluster | {"proxy-url": cluster["server"]}, {"token": "token"})

session = boto3.Session("key", "secret", region_name="us-east-1")
for service in ("s3", "sts"):
    print(session.client(service).meta.service_model.service_name)
session.client("s3").get_paginator("list_objects_v2")
