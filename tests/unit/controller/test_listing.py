"""Claims that arrive together share a list of the PVs, and none of them gets an old one."""

import threading
from concurrent.futures import ThreadPoolExecutor

from agent.controller.volumes import VolumeLister


def pv(version, phase):
    metadata = {"name": "pv", "resourceVersion": version}
    return {"metadata": metadata, "spec": {}, "status": {"phase": phase}}


def test_a_list_that_began_before_the_question_is_not_the_answer():
    volumes, began, may_end = [pv("1", "Released")], threading.Event(), threading.Event()

    def read():
        found = list(volumes)
        began.set()
        may_end.wait(60)
        return found

    listing = VolumeLister(read)
    with ThreadPoolExecutor() as threads:
        early = threads.submit(listing)
        began.wait(60)
        volumes[0] = pv("2", "Bound")
        late = [threads.submit(listing) for _ in range(3)]
        may_end.set()
    assert [each.result()[0].is_released for each in (early, *late)] == [True, False, False, False]
    assert listing()[0] is late[0].result()[0]
