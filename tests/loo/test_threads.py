import threading

import pytest

from jaxmc.loo._lanes import on_threads


def test_passes_share_their_workers():
    def worker(_):
        return threading.current_thread()

    assert len({thread for _ in range(5) for thread in on_threads(worker, range(9), 2)}) <= 2


def test_a_worker_can_have_workers():
    def total(count):
        return sum(on_threads(abs, range(count), 2))

    assert list(on_threads(total, range(8), 2)) == [sum(range(count)) for count in range(8)]


def test_no_work_outlives_a_failure():
    begun, ended = set(), set()

    def work(item):
        if not item:
            raise KeyError(item)
        begun.add(item)
        threading.Event().wait(0.05)
        ended.add(item)

    with pytest.raises(KeyError):
        list(on_threads(work, range(100), 2))
    assert begun == ended
    assert len(begun) <= 4
