"""Where daemons exchange service account tokens in the lab.

For IRSA it stands in front of MinIO's real STS, which verifies each token against the lab's
issuer. It adds what MinIO lacks: a trust policy for each role, and credentials that expire within
seconds. It also models the EKS Pod Identity Agent. Like that agent, it refuses the token of a pod
that is gone.
"""

import base64
import json
import re
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import requests

PORT = 8700
URL = f"http://127.0.0.1:{PORT}"
POD_IDENTITY_URL = f"{URL}/v1/credentials"
STS, EKS = "sts.amazonaws.com", "pods.eks.amazonaws.com"

_DENIED = (
    "<ErrorResponse><Error><Code>AccessDenied</Code>"
    "<Message>Not authorized to perform sts:AssumeRoleWithWebIdentity</Message>"
    "</Error></ErrorResponse>"
)


def claims(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))


def pod_of(token):
    return claims(token)["kubernetes.io"]["pod"]["name"]


class TokenExchange(ThreadingHTTPServer):
    """Listens on the node's loopback address. `store` is the MinIO that trusts the issuer."""

    def __init__(self, lab):
        super().__init__(("127.0.0.1", PORT), _Handler)
        self.lab = lab
        self.trusted = {}
        """For each role's ARN, the NAMESPACE:ACCOUNT that may assume it."""
        self.associated = {}
        """For each NAMESPACE:ACCOUNT, the keys that Pod Identity hands out."""
        self.accepted = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        openid = {"CONFIG_URL": f"{URL}/discovery", "CLIENT_ID": STS, "ROLE_POLICY": "readwrite"}
        self.store = lab.start_minio(
            env={f"MINIO_IDENTITY_OPENID_{name}": value for name, value in openid.items()}
        )
        listing = self.store.mc("idp", "openid", "list", "lab", "--json")
        self.minio_role = re.search(r"arn:minio:[^\"]+", listing)[0]

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def account_of(self, token, audience):
        """NAMESPACE:ACCOUNT, or None unless the API server still accepts the token."""
        review = {"spec": {"token": token, "audiences": [audience]}}
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        status = self.lab.api.request("POST", path, json=review).json()["status"]
        if not status.get("authenticated"):
            return None
        return status["user"]["username"].removeprefix("system:serviceaccount:")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        api = self.server.lab.api
        if self.path == "/discovery":
            document = api.request("GET", "/.well-known/openid-configuration").json()
            self.answer(200, json.dumps(document | {"jwks_uri": f"{URL}/keys"}))
        elif self.path == "/keys":
            self.answer(200, api.request("GET", "/openid/v1/jwks").text)
        else:
            self.pod_identity(self.headers["Authorization"])

    def pod_identity(self, token):
        keys = self.server.associated.get(self.server.account_of(token, EKS))
        if not keys:
            return self.answer(403, "no association for this service account")
        self.server.accepted.append(token)
        given = {"AccessKeyId": keys.key_id, "SecretAccessKey": keys.access_key}
        return self.answer(200, json.dumps(given | {"Expiration": _soon()}))

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        token, server = form["WebIdentityToken"], self.server
        if server.trusted.get(form["RoleArn"], "") != server.account_of(token, STS):
            return self.answer(403, _DENIED)
        with requests.Session() as session:
            session.trust_env = False
            form |= {"RoleArn": server.minio_role, "DurationSeconds": "900"}
            reply = session.post(server.store.endpoint, data=form, timeout=60)
        if reply.ok:
            server.accepted.append(token)
        return self.answer(reply.status_code, re.sub("(?<=<Expiration>)[^<]+", _soon(), reply.text))

    def answer(self, status, text):
        self.send_response_only(status)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())


def _soon():
    return (datetime.now(UTC) + timedelta(seconds=2)).strftime("%Y-%m-%dT%H:%M:%SZ")
