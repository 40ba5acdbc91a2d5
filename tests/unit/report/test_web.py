"""What a client of the health and metrics port can cost the agent, and other clients."""

import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily

from agent.report import bounded, metrics, web
from agent.report.health import Checks
from hack.lab.waiting import wait_until


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def connect(registry):
    server = web.WebServer("127.0.0.1", 0, Checks(), Checks(), registry)
    server.start()
    with ExitStack() as stack:

        def connect(request=b"", source="127.0.0.1"):
            client = socket.create_connection(server.socket.getsockname(), 5, (source, 0))
            with suppress(ConnectionError):
                stack.enter_context(client).sendall(request)
            return client

        yield connect


def status(client):
    return int(client.recv(12).split()[1])


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        pytest.param(b"GET /healthz HTTP/1.0\n\n", 200, id="bare-newlines"),
        pytest.param(b"GET /livez HTTP/1.1\r\nA: " + b"a" * 8000 + b"\r\n\r\n", 200, id="a-token"),
        pytest.param(b"GET http://[x/ HTTP/1.1\r\n\r\n", 400, id="not-a-url"),
        pytest.param(b"POST /healthz HTTP/1.1\r\nContent-Length: 9999999\r\n\r\n", 501, id="post"),
        pytest.param(b"GET / HTTP/1.1\r\nA: " + b"a" * 65000 + b"\r\n", 431, id="a-long-header"),
        pytest.param(b"GET /" + b"a" * 20000, 431, id="a-line-without-end"),
    ],
)
def test_a_request_is_answered_at_once_and_without_a_traceback(connect, request_, code, caplog):
    assert status(connect(request_)) == code
    assert not caplog.records


def test_a_crowd_from_one_address_cannot_push_out_a_probe_from_another(connect):
    probe = connect(b"GET /healthz HTTP/1.1\r\n")
    before = threading.active_count()
    crowd = [connect(source="127.0.0.2") for _ in range(200)]
    assert crowd[100].recv(1) == b""
    wait_until(lambda: threading.active_count() - before <= 64, interval=0.01)
    probe.sendall(b"\r\n")
    assert status(probe) == 200


def test_a_request_that_trickles_in_has_one_deadline(connect, monkeypatch):
    monkeypatch.setattr(bounded, "_SECONDS", 0.1)
    client = connect(b"GET /healthz HTTP/1.1\r\nA: ")

    def is_closed():
        try:
            client.sendall(b"a")
        except ConnectionError:
            return True

    assert wait_until(is_closed, interval=0.02, timeout=5)


def test_scrapes_that_come_together_share_one_rendering_and_arrive_whole(connect, registry):
    renderings = []

    def collect():
        renderings.append(time.thread_time())
        while time.thread_time() < renderings[-1] + 0.1:
            pass
        yield GaugeMetricFamily("large", "x" * 1_000_000, 7)

    metrics.register(registry, collect)
    scrapes = [connect(b"GET /metrics HTTP/1.1\r\n\r\n") for _ in range(20)]
    assert status(connect(b"GET /healthz HTTP/1.1\r\n\r\n")) == 200
    assert all(scrape.makefile("rb").read().endswith(b"large 7.0\n") for scrape in scrapes)
    assert len(renderings) < 10


def test_an_answer_that_is_never_read_is_not_left_with_the_kernel(connect, registry, monkeypatch):
    monkeypatch.setattr(bounded, "_SECONDS", 0.1)
    metrics.register(registry, lambda: iter([GaugeMetricFamily("large", "x" * 1_000_000, 7)]))
    client = connect(b"GET /metrics HTTP/1.1\r\n\r\n")
    wait_until(
        lambda: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), interval=0.02, timeout=5
    )
