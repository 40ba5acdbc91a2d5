"""Makes one request to a store, step by step, and says in plain words which step failed.

The words reach a pod's Events. They quote nothing that the far end sent, apart from its status.
"""

import base64
import errno
import functools
import os
import re
import selectors
import socket
import ssl
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import SplitResult, urlsplit

from agent.s3.diagnosis.store import Store

CONNECT_SECONDS = 3.5
"""mount-s3 gives a connection 3 s, so one that takes longer than this is of no use to it."""

_MOST_ADDRESSES = 8
_MOST_BYTES = 16 << 10
_CERTIFICATE_TIMES = (9, 10)  # OpenSSL's codes for "not yet valid" and "has expired".
_CERTIFICATE_NAMES = (62, 64)  # For another host name, and for another address.


class Verdict(Enum):
    ANSWERS = auto()
    WAITING = auto()
    """It may yet work."""
    UNREACHABLE = auto()
    NO_BUCKET = auto()


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    words: str


class _Unreachable(Exception):
    pass


class Inquiry:
    def __init__(self, store: Store, *, for_bucket: bool) -> None:
        self._store = store
        self._for_bucket = for_bucket
        self._socket: socket.socket | None = None
        self._cancelled = False
        self.so_far = self._outcome(Verdict.WAITING, "has not been asked yet")
        """The last outcome, or what to make of the step that `ask` is waiting in."""

    def ask(self) -> Outcome:
        """Make the request, and return the outcome. It waits for a slow store until `cancel`."""
        try:
            with ExitStack() as sockets:
                self.so_far = self._ask(sockets)
        except _Unreachable as error:
            self.so_far = self._outcome(Verdict.UNREACHABLE, str(error))
        except (OSError, ValueError) as error:  # Our own trouble says nothing about the store.
            self.so_far = self._outcome(Verdict.WAITING, f"was not checked: {type(error).__name__}")
        return self.so_far

    def cancel(self) -> None:
        self._cancelled = True
        if self._socket:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _outcome(self, verdict: Verdict, words: str) -> Outcome:
        return Outcome(verdict, f"endpoint {self._store.endpoint} {words}")

    def _ask(self, sockets: ExitStack) -> Outcome:
        store, url = self._store, self._store.url
        if store.proxy:
            proxy = urlsplit(store.proxy if "://" in store.proxy else f"//{store.proxy}")
            connection = self._through(proxy, sockets)
            if connection is None:
                return self._outcome(Verdict.WAITING, "is behind a proxy that takes connections")
        else:
            connection = self._straight(sockets)
        if url.scheme == "https":
            connection = self._with_tls(connection, sockets)
        answer = _exchange(connection, store.listing(signed=self._for_bucket), until=b"</")
        status = _status(answer)
        if url.scheme == "http" and status in (0, 400) and self._speaks_tls(sockets):
            raise _Unreachable("speaks TLS; write https:// in endpoint-url")
        if not status:
            raise _Unreachable("takes the connection but gives no HTTP answer; check its port")
        if self._for_bucket and status == 404 and b"NoSuchBucket</" in answer:
            return Outcome(Verdict.NO_BUCKET, store.no_bucket)
        if status >= 500 or status == 429:
            return self._outcome(Verdict.WAITING, f"answers with HTTP {status}")
        return self._outcome(Verdict.ANSWERS, "answers")

    def _straight(self, sockets: ExitStack) -> socket.socket:
        store, url = self._store, self._store.url
        try:
            return self._connect(url.hostname or "", _port(url), "cannot be reached", sockets)
        except socket.gaierror as error:
            advice = "check the name, and write a Service's in full"
            if store.bucket_in_host and not store.is_aws:
                advice = "the bucket is part of that name unless the volume has force-path-style"
            raise _Unreachable(f"cannot be reached: {_unresolved(url, error)}; {advice}") from None

    def _through(self, proxy: SplitResult, sockets: ExitStack) -> socket.socket | None:
        """A tunnel to the store, or None if the proxy itself wants TLS and is not looked into."""
        failure = f"cannot be reached through proxy {proxy.netloc.rpartition('@')[2]}"
        if not proxy.port:
            raise _Unreachable(f"{failure}: mount-s3 needs a port in HTTPS_PROXY")
        try:
            connection = self._connect(proxy.hostname or "", proxy.port, failure, sockets)
        except socket.gaierror as error:
            raise _Unreachable(f"{failure}: {_unresolved(proxy, error)}") from None
        if proxy.scheme == "https":
            return None
        self.so_far = self._outcome(Verdict.WAITING, f"{failure}: it has opened no tunnel yet")
        url = self._store.url
        target = url.netloc if url.port else f"{url.netloc}:{_port(url)}"
        request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
        if proxy.password:
            login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode()).decode()
            request += f"Proxy-Authorization: Basic {login}\r\n"
        status = _status(_exchange(connection, f"{request}\r\n".encode(), until=b"\r\n\r\n"))
        if status != 200:
            raise _Unreachable(
                f"{failure}: it answers {f'HTTP {status}' if status else 'nothing'} when asked "
                f"for {target}; correct HTTPS_PROXY, or put the host in NO_PROXY"
            )
        return connection

    def _connect(self, host: str, port: int, failure: str, sockets: ExitStack) -> socket.socket:
        """Connect to the host.

        All its addresses are tried at once, as one that works is enough for the daemon.
        """
        self.so_far = self._outcome(Verdict.UNREACHABLE, f"{failure}: DNS is silent about {host}")
        found = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)
        self.so_far = self._outcome(Verdict.WAITING, "has not taken the connection yet")
        code = errno.ETIMEDOUT
        with selectors.PollSelector() as pending:
            for family, kind, _, _, address in found[:_MOST_ADDRESSES]:
                with suppress(OSError):  # This node may not have the address's family.
                    attempt = sockets.enter_context(socket.socket(family, kind))
                    attempt.setblocking(False)
                    if (result := attempt.connect_ex(address)) in (0, errno.EINPROGRESS):
                        pending.register(attempt, selectors.EVENT_WRITE, attempt)
                    else:
                        code = result
            while pending.get_map():
                if not (ready := pending.select(CONNECT_SECONDS)):
                    raise _Unreachable(
                        f"{failure}: connecting to {host}, port {port}, timed out; a firewall or "
                        "a missing route may be dropping the node's packets"
                    )
                attempt = ready[0][0].data
                pending.unregister(attempt)
                if not (code := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    attempt.setblocking(True)
                    return self._in_use(attempt)
        raise _Unreachable(f"{failure}: {os.strerror(code).lower()} ({host}, port {port})")

    def _in_use(self, connection: socket.socket) -> socket.socket:
        self.so_far = self._outcome(Verdict.WAITING, "takes the connection but does not answer")
        self._socket = connection
        if self._cancelled:
            self.cancel()
        return connection

    def _handshake(
        self, connection: socket.socket, trusted: bytes, sockets: ExitStack
    ) -> socket.socket:
        secure = _context(trusted).wrap_socket(
            connection, server_hostname=self._store.url.hostname, do_handshake_on_connect=False
        )
        self._in_use(sockets.enter_context(secure))
        secure.do_handshake()
        return secure

    def _with_tls(self, connection: socket.socket, sockets: ExitStack) -> socket.socket:
        trusted = self._store.trust.read_bytes()
        _context(trusted)  # A bundle that we cannot load is our trouble, and not the store's.
        try:
            return self._handshake(connection, trusted, sockets)
        except ssl.SSLCertVerificationError as error:
            advice = "put its authority under ca.crt in the volume's Secret, or in --s3-ca-bundle"
            if error.verify_code in _CERTIFICATE_TIMES:
                advice = "check its dates and the node's clock"
            elif error.verify_code in _CERTIFICATE_NAMES:
                advice = "use a name that it lists"
                advice += ", or add force-path-style" if self._store.bucket_in_host else ""
            why = error.verify_message.rstrip(".")
            raise _Unreachable(f"has a certificate that is not trusted ({why}); {advice}") from None
        except OSError as error:
            reason = getattr(error, "reason", None) or "the connection was closed"
            if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise _Unreachable("does not speak TLS; check its port, or write http://") from None
            raise _Unreachable(f"fails the TLS handshake ({reason})") from None

    def _speaks_tls(self, sockets: ExitStack) -> bool:
        """Whether the server speaks TLS.

        No authority is trusted here, so such a server shows itself by failing verification.
        """
        try:
            connection = self._straight(sockets)
            connection.settimeout(CONNECT_SECONDS)
            self._handshake(connection, b"", sockets)
        except (OSError, _Unreachable) as error:
            return isinstance(error, ssl.SSLCertVerificationError)
        return True


@functools.lru_cache(maxsize=3)  # Loading a system's bundle takes as long as starting a daemon.
def _context(trusted: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in mount-s3: any of them will do.
    if trusted.strip():
        context.load_verify_locations(cadata=trusted.decode("ascii", "ignore"))
    return context


def _exchange(connection: socket.socket, request: bytes, *, until: bytes) -> bytes:
    """The start of the answer, or nothing if the connection breaks first."""
    answer = b""
    with suppress(OSError):
        connection.sendall(request)
        while until not in answer and len(answer) < _MOST_BYTES:
            if not (more := connection.recv(_MOST_BYTES)):
                break
            answer += more
    return answer


def _status(answer: bytes) -> int:
    match = re.match(rb"HTTP/1\.[01] ([0-9]{3})", answer)
    return int(match[1]) if match else 0


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def _unresolved(url: SplitResult, error: socket.gaierror) -> str:
    return f"the name {url.hostname} does not resolve ({error.strerror})"
