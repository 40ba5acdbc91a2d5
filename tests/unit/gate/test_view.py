"""Which of the watch and our own last request is believed."""

import threading

from agent.gate.view import View


class FakeWatch:
    def __init__(self, item):
        self.item, self.synced = item, threading.Event()

    def one(self):
        return self.item


def version(number):
    return {"metadata": {"resourceVersion": str(number)}}


def test_an_answer_outranks_the_watch_until_the_watch_passes_it():
    watch = FakeWatch(version(8))
    view = View(watch, lambda: version(10))
    view.refresh()
    watch.item = version(9)
    assert view.current() == version(10)
    watch.item = version(11)
    assert view.current() == version(11)
    watch.item = None
    assert view.current() is None


def test_a_deletion_that_the_watch_missed_is_believed():
    view = View(FakeWatch(version(8)), lambda: None)
    view.refresh()
    assert view.current() is None


def test_a_slow_answer_does_not_replace_a_newer_one():
    view = View(FakeWatch(version(1)), lambda: version(3))
    view.learn(lambda: view.refresh() and version(2))
    assert view.current() == version(3)


def test_versions_may_go_back_after_etcd_is_restored():
    view = View(FakeWatch(version(90)), lambda: version(5))
    view.learn(lambda: version(100))
    view.refresh()
    assert view.current() == version(5)
