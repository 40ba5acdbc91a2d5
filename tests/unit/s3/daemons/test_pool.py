"""A daemon's removal."""

import gc
import weakref
from unittest.mock import Mock

import pytest

from agent.s3.capacity.budget import NO_LIMIT, Budget
from agent.s3.daemons import pool
from agent.s3.daemons.collector import Collector
from agent.s3.daemons.lifecycle import State
from agent.s3.daemons.run import Role
from agent.s3.layout import Layout
from hack.lab.waiting import wait_until
from tests.support.fake_daemons import new_daemon, start

BUDGET = Mock(current=Budget(0, NO_LIMIT, 8, capped=True))


def new_pool():
    listeners = {name: Mock() for name in ("changed", "tend", "is_outdated", "on_output")}
    return pool.Pool(Mock(), Mock(), Mock(), BUDGET, linger=0, **listeners)


def test_a_daemon_with_no_pod_stays_in_sight_until_its_upload_ends(tmp_path, monkeypatch):
    uploads = Mock(return_value=False)
    monkeypatch.setattr(pool, "await_uploads", uploads)
    monkeypatch.setattr(pool, "destroy", destroy := Mock())
    daemons, daemon = new_pool(), new_daemon(tmp_path / "daemon")
    run = start(daemon)
    daemons.add(daemon)

    assert daemons.retire_if_unused(daemon)
    wait_until(lambda: uploads.call_count > 2)
    assert (daemons.all(), daemon.state, daemon.runs()) == ([daemon], State.STOPPING, [run])
    assert not destroy.called

    uploads.return_value = True
    wait_until(lambda: not daemons.all())
    destroy.assert_called_once()


def test_an_error_in_that_wait_leaves_the_daemon_to_the_collector(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "await_uploads", Mock(side_effect=OSError))
    monkeypatch.setattr(pool, "destroy", destroy := Mock(side_effect=OSError))
    daemons, daemon = new_pool(), new_daemon(tmp_path / "daemon")
    start(daemon)
    daemons.add(daemon)
    assert daemons.retire_if_unused(daemon)
    assert (daemons.all(), destroy.call_args.kwargs) == ([], {"awaited": False})


def test_a_removed_daemon_is_freed_without_the_garbage_collector(tmp_path, monkeypatch, request):
    monkeypatch.setattr(pool, "await_uploads", lambda *_, **__: True)
    monkeypatch.setattr(pool, "destroy", lambda *_, **__: None)
    gc.disable()
    request.addfinalizer(gc.enable)
    daemons, daemon = new_pool(), new_daemon(tmp_path / "daemon")
    start(daemon)
    daemons.add(daemon)
    assert daemons.retire_if_unused(daemon)
    remembered = weakref.ref(daemon)
    del daemon
    wait_until(lambda: remembered() is None, timeout=5)


def test_a_fault_in_a_removal_is_logged_and_the_collector_tries_again(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(pool, "await_uploads", Mock(side_effect=[RuntimeError("a fault"), True]))
    monkeypatch.setattr(pool, "destroy", Mock())
    daemons, daemon = new_pool(), new_daemon(tmp_path / "daemon")
    start(daemon)
    daemons.add(daemon)
    daemons.ask_to_retire(daemon).exception()
    assert (daemon.state, "a fault" in caplog.text) == (State.STOPPING, True)

    collector = Collector(
        Layout(tmp_path, "driver"), daemons, Mock(), Mock(names=set), Mock(), Mock()
    )
    wait_until(lambda: collector.collect() or not daemons.all(), timeout=5)


def test_a_new_run_that_cannot_be_recorded_changes_nothing(tmp_path):
    daemon = new_daemon(tmp_path / "daemon")
    serving = start(daemon)
    before = daemon.record, serving.started
    daemon.folder.record = tmp_path / "absent/record.json"
    with pytest.raises(FileNotFoundError):
        start(daemon)
    assert (daemon.runs(), serving.role) == ([serving], Role.SERVING)
    assert (daemon.record, serving.started) == before
