"""Where daemons get temporary credentials in the lab.

It stands in front of MinIO's real STS, which verifies each token against the lab's issuer and
each signature made with a user's keys, and issues all the credentials. It adds what MinIO lacks:
roles with a trust policy, and credentials that expire within seconds. It also models the EKS Pod
Identity Agent. Like that agent, it refuses the token of a pod that is gone.
"""

import base64
import json
import re
import ssl
import threading
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import requests
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from hack.lab import certificates
from hack.lab.minio import REGION, Keys

PORT = 8700
URL = f"http://127.0.0.1:{PORT}"
POD_IDENTITY_URL = f"{URL}/v1/credentials"
STS_HOST = "127.0.0.2"
STS_URL = f"https://{STS_HOST}"
"""mount-s3 reaches STS only with TLS, on port 443."""
API_SERVER_FLAGS = ("--permit-port-sharing",)
"""The API server has that port on every address, and this lets STS take it for one."""
STS, EKS = "sts.amazonaws.com", "pods.eks.amazonaws.com"

_DENIED = (
    "<ErrorResponse><Error><Code>AccessDenied</Code>"
    "<Message>Not authorized to perform sts:{}</Message>"
    "</Error></ErrorResponse>"
)


@dataclass(frozen=True)
class Role:
    """A role for AssumeRole. It has the rights of the MinIO user with `keys`."""

    keys: Keys
    callers: tuple[str, ...]
    """Who may assume it: the names of users, and the ARNs of roles."""
    external_id: str | None = None


def claims(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def pod_of(token):
    return claims(token)["kubernetes.io"]["pod"]["name"]


class TokenExchange:
    """`store` is the MinIO that trusts the issuer. `ca_file` is the authority of STS_URL."""

    def __init__(self, lab):
        self.lab = lab
        self.trusted = {}
        """For each role's ARN, the NAMESPACE:ACCOUNT that may assume it with a token."""
        self.associated = {}
        """For each NAMESPACE:ACCOUNT, the user whose rights Pod Identity hands out."""
        self.roles = {}
        """For each ARN, a Role."""
        self.accepted = []
        self.refused = []
        """The ARN of each role that STS refused."""
        self.holders = {}
        """For each temporary key ID, the user or the role that it stands for."""
        folder = lab.machine.folder / "sts"
        folder.mkdir()
        pair = (folder / "server.crt", folder / "server.key")
        self.ca_file = certificates.issue(*pair, [STS_HOST])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*pair)
        sts = _Server((STS_HOST, 443), _Handler)
        self._servers = [sts, _Server(("127.0.0.1", PORT), _Handler)]
        sts.socket = tls.wrap_socket(sts.socket, server_side=True, do_handshake_on_connect=False)
        for server in self._servers:
            server.exchange = self
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        openid = {"CONFIG_URL": f"{URL}/discovery", "CLIENT_ID": STS, "ROLE_POLICY": "readwrite"}
        self.store = lab.start_minio(
            env={f"MINIO_IDENTITY_OPENID_{name}": value for name, value in openid.items()}
        )
        listing = self.store.mc("idp", "openid", "list", "lab", "--json")
        self.minio_role = re.search(r"arn:minio:[^\"]+", listing)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def ask_minio(self, body, headers=None):
        with requests.Session() as session:
            session.trust_env = False
            return session.post(self.store.endpoint, data=body, headers=headers, timeout=60)

    def session_of(self, keys):
        """MinIO's answer to AssumeRole from this user."""
        form = {"Action": "AssumeRole", "Version": "2011-06-15", "DurationSeconds": "900"}
        kind = {"Content-Type": "application/x-www-form-urlencoded"}
        request = AWSRequest("POST", self.store.endpoint, kind, form)
        SigV4Auth(Credentials(keys.key_id, keys.access_key), "sts", REGION).add_auth(request)
        return self.ask_minio(request.body, dict(request.headers))

    def account_of(self, token, audience):
        """NAMESPACE:ACCOUNT, or None unless the API server still accepts the token."""
        review = {"spec": {"token": token, "audiences": [audience]}}
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        status = self.lab.api.request("POST", path, json=review).json()["status"]
        if not status.get("authenticated"):
            return None
        return status["user"]["username"].removeprefix("system:serviceaccount:")


class _Server(ThreadingHTTPServer):
    allow_reuse_port = True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    @property
    def exchange(self):
        return self.server.exchange

    def do_GET(self):
        api = self.exchange.lab.api
        if self.path == "/discovery":
            document = api.request("GET", "/.well-known/openid-configuration").json()
            self.answer(200, json.dumps(document | {"jwks_uri": f"{URL}/keys"}))
        elif self.path == "/keys":
            self.answer(200, api.request("GET", "/openid/v1/jwks").text)
        else:
            self.pod_identity(self.headers["Authorization"])

    def pod_identity(self, token):
        exchange = self.exchange
        keys = exchange.associated.get(exchange.account_of(token, EKS))
        if not keys:
            return self.answer(403, "no association for this service account")
        exchange.accepted.append(token)
        issued = exchange.session_of(keys)
        given = {name: _field(issued, name) for name in ("AccessKeyId", "SecretAccessKey")}
        exchange.holders[given["AccessKeyId"]] = keys.key_id
        given |= {"Token": _field(issued, "SessionToken"), "Expiration": _soon()}
        return self.answer(200, json.dumps(given))

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        form, exchange = dict(parse_qsl(body.decode())), self.exchange
        is_signed = form["Action"] == "AssumeRole"
        reply = self.assume_role(form, body) if is_signed else self.web_identity(form)
        if reply is None:
            exchange.refused.append(form["RoleArn"])
            return self.answer(403, _DENIED.format(form["Action"]))
        if reply.ok:
            exchange.holders[_field(reply, "AccessKeyId")] = form["RoleArn"]
        return self.answer(reply.status_code, re.sub("(?<=<Expiration>)[^<]+", _soon(), reply.text))

    def web_identity(self, form):
        token, exchange = form["WebIdentityToken"], self.exchange
        if exchange.trusted.get(form["RoleArn"], "") != exchange.account_of(token, STS):
            return None
        asked = form | {"RoleArn": exchange.minio_role, "DurationSeconds": "900"}
        reply = exchange.ask_minio(asked)
        if reply.ok:
            exchange.accepted.append(token)
        return reply

    def assume_role(self, form, body):
        """MinIO refuses AssumeRole to temporary keys, so those are known by their ID alone."""
        exchange = self.exchange
        key_id = re.search("Credential=([^/]+)", self.headers["Authorization"])[1]
        if key_id not in exchange.holders:
            verified = exchange.ask_minio(body, dict(self.headers))
            if not verified.ok:
                return verified
        role, caller = exchange.roles.get(form["RoleArn"]), exchange.holders.get(key_id, key_id)
        if not role or caller not in role.callers or form.get("ExternalId") != role.external_id:
            return None
        return exchange.session_of(role.keys)

    def answer(self, status, text):
        self.send_response_only(status)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())


def _field(reply, name):
    return ElementTree.fromstring(reply.text).findtext(f".//{{*}}{name}")


def _soon():
    return (datetime.now(UTC) + timedelta(seconds=2)).strftime("%Y-%m-%dT%H:%M:%SZ")
