"""Makes one request to a store, step by step, and says in plain words which step failed.

The words reach a pod's Events. They quote nothing that the far end sent, apart from its status.
"""

import functools
import http.client
import os
import re
import socket
import ssl
from contextlib import closing, suppress
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import SplitResult, urlsplit

from urllib3 import make_headers
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError

from agent.s3.startup.store import Store

CONNECT_SECONDS = 3.5
"""mount-s3 gives a connection 3 s, so one that takes longer than this is of no use to it."""

_SILENT = "takes the connection but does not answer"
_MOST_ADDRESSES = 8
_MOST_BYTES = 16 << 10
_CERTIFICATE_TIMES = (9, 10)  # OpenSSL's codes for "not yet valid" and "has expired".
_CERTIFICATE_NAMES = (62, 64)  # For another host name, and for another address.


class StoreState(Enum):
    ANSWERS = auto()
    WAITING = auto()
    """It may yet work."""
    UNREACHABLE = auto()
    NO_BUCKET = auto()


@dataclass(frozen=True)
class StoreAnswer:
    verdict: StoreState
    words: str


class _Unreachable(Exception):
    pass


class Inquiry:
    def __init__(self, store: Store, *, for_bucket: bool) -> None:
        self._store = store
        self._for_bucket = for_bucket
        self._connection: HTTPConnection | None = None
        self._cancelled = False
        self.so_far = self._outcome(StoreState.WAITING, "has not been asked yet")
        """The last outcome, or what to make of the step that `ask` is waiting in."""

    def ask(self) -> StoreAnswer:
        """Make the request, and return the outcome. It waits for a slow store until `cancel`."""
        try:
            self.so_far = self._ask()
        except _Unreachable as error:
            self.so_far = self._outcome(StoreState.UNREACHABLE, str(error))
        except TimeoutError:
            self._waits(_SILENT)
        except (OSError, ValueError) as error:  # Our own trouble says nothing about the store.
            self._waits(f"was not checked: {type(error).__name__}")
        return self.so_far

    def cancel(self) -> None:
        self._cancelled = True
        if self._connection and (in_use := self._connection.sock):
            with suppress(OSError):
                socket.socket.shutdown(in_use, socket.SHUT_RDWR)

    def _outcome(self, verdict: StoreState, words: str) -> StoreAnswer:
        return StoreAnswer(verdict, f"endpoint {self._store.endpoint} {words}")

    def _waits(self, words: str) -> StoreAnswer:
        self.so_far = self._outcome(StoreState.WAITING, words)
        return self.so_far

    def _ask(self) -> StoreAnswer:
        store, is_plain, proxy = self._store, self._store.url.scheme == "http", None
        if store.proxy:
            proxy = urlsplit(store.proxy if "://" in store.proxy else f"//{store.proxy}")
        if proxy and proxy.scheme == "https":  # No tunnel is tried through a TLS proxy.
            self._connect(None, proxy).close()
            return self._waits("is behind a proxy that takes connections")
        tls = None if is_plain else _context(store.trust.read_bytes())
        with closing(self._connect(tls, proxy)) as connection:
            self._waits(_SILENT)
            request = store.listing(signed=self._for_bucket)
            status, answer = (0, b"") if self._cancelled else _exchange(connection.sock, request)
        if is_plain and status in (0, 400) and self._speaks_tls():
            raise _Unreachable("speaks TLS; write https:// in endpoint-url")
        if not status:
            raise _Unreachable("takes the connection but gives no HTTP answer; check its port")
        if self._for_bucket and status == 404 and b"NoSuchBucket</" in answer:
            return StoreAnswer(StoreState.NO_BUCKET, store.no_bucket)
        if status >= 500 or status == 429:
            return self._waits(f"answers with HTTP {status}")
        return self._outcome(StoreState.ANSWERS, "answers")

    def _connect(self, tls: ssl.SSLContext | None, proxy: SplitResult | None) -> HTTPConnection:
        """Connect to the first address that works, as one is enough for the daemon."""
        store, failure = self._store, "cannot be reached"
        if proxy:
            failure += f" through proxy {proxy.netloc.rpartition('@')[2]}"
            if not proxy.port:
                raise _Unreachable(f"{failure}: mount-s3 needs a port in HTTPS_PROXY")
        host, port = (proxy or store.url).hostname or "", _port(proxy or store.url)
        self._waits(f"{failure} yet: DNS is silent about {host}")
        try:
            found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        except socket.gaierror as error:
            advice = "check the name, and write a Service's in full"
            if store.bucket_in_host and not store.is_aws and not proxy:
                advice = "the bucket is part of that name unless the volume has force-path-style"
            unknown = f"the name {host} does not resolve ({error.strerror})"
            raise _Unreachable(f"{failure}: {unknown}; {advice}") from None
        why = "has not taken the connection yet"
        for *_, address in found[:_MOST_ADDRESSES]:
            self._waits(why)
            connection = self._connection = _connection(str(address[0]), port, store, tls, proxy)
            try:
                if not self._cancelled:
                    connection.connect()
                return connection
            except ConnectTimeoutError as error:  # urllib3 raises this for a refusal too.
                why = f"{failure}: {_not_connected(error.__cause__, host, port)}"
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if isinstance(error, TimeoutError):
                    raise
                if proxy and not isinstance(error, ssl.SSLError):
                    raise _Unreachable(f"{failure}: {_no_tunnel(error, store.url)}") from None
                raise _Unreachable(_no_handshake(error, store)) from error
        raise _Unreachable(why)

    def _speaks_tls(self) -> bool:
        """Whether the server speaks TLS.

        No authority is trusted here, so such a server shows itself by failing verification.
        """
        try:
            self._connect(_context(b""), None).close()
        except (OSError, _Unreachable) as error:
            return isinstance(error.__cause__, ssl.SSLCertVerificationError)
        return False


def _connection(
    address: str, port: int, store: Store, tls: ssl.SSLContext | None, proxy: SplitResult | None
) -> HTTPConnection:
    if not tls:
        return HTTPConnection(address, port, timeout=CONNECT_SECONDS)
    name = store.url.hostname or ""
    connection = HTTPSConnection(
        address, port, timeout=CONNECT_SECONDS, ssl_context=tls, server_hostname=name
    )
    if proxy:
        login = f"{proxy.username}:{proxy.password}" if proxy.password else None
        connection.set_tunnel(name, _port(store.url), make_headers(proxy_basic_auth=login))
    return connection


@functools.lru_cache(maxsize=3)  # Loading a system's bundle takes as long as starting a daemon.
def _context(trusted: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # mount-s3 needs no root either.
    if trusted.strip():
        context.load_verify_locations(cadata=trusted.decode("ascii", "ignore"))
    return context


def _exchange(connection: socket.socket, request: bytes) -> tuple[int, bytes]:
    """The status or 0, and the start of the answer. A library would read megabytes of headers."""
    answer = b""
    with suppress(OSError):
        connection.settimeout(None)
        connection.sendall(request)
        while b"</" not in answer and (more := connection.recv(_MOST_BYTES - len(answer))):
            answer += more
    match = re.match(rb"HTTP/1\.[01] ([0-9]{3})", answer)
    return int(match[1]) if match else 0, answer


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _not_connected(error: BaseException | None, host: str, port: int) -> str:
    if isinstance(error, OSError) and error.errno:
        return f"{os.strerror(error.errno).lower()} ({host}, port {port})"
    return (
        f"connecting to {host}, port {port}, timed out; a firewall or a missing route may be "
        "dropping the node's packets"
    )


def _no_tunnel(error: Exception, url: SplitResult) -> str:
    status = re.match(r"Tunnel connection failed: ([0-9]{3})", str(error))
    return (
        f"it answers {f'HTTP {status[1]}' if status else 'nothing'} when asked for "
        f"{url.hostname}:{_port(url)}; correct HTTPS_PROXY, or put the host in NO_PROXY"
    )


def _no_handshake(error: Exception, store: Store) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = "put its authority under ca.crt in the volume's Secret, or in --s3-ca-bundle"
        if error.verify_code in _CERTIFICATE_TIMES:
            advice = "check its dates and the node's clock"
        elif error.verify_code in _CERTIFICATE_NAMES:
            advice = "use a name that it lists"
            advice += ", or add force-path-style" if store.bucket_in_host else ""
        why = error.verify_message.rstrip(".")
        return f"has a certificate that is not trusted ({why}); {advice}"
    reason = getattr(error, "reason", None) or "the connection was closed"
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "does not speak TLS; check its port, or write http://"
    return f"fails the TLS handshake ({reason})"
