import gc
import threading
import time
import weakref

import numpy
import pytest

from tuner.thread_pool import ThreadPool


def test_results_come_in_order_from_as_many_threads_as_were_asked_for():
    together, running, counts = threading.Barrier(3, timeout=10), set(), []

    def work(number):
        running.add(number)
        together.wait()
        counts.append(len(running))
        together.wait()
        running.remove(number)
        return -number

    with ThreadPool(3) as pool:
        assert list(pool.map(work, range(9))) == [-number for number in range(9)]
    assert counts == [3] * 9


def test_leaving_waits_for_the_work():
    with ThreadPool(1) as pool:
        future = pool.submit(time.sleep, 0.05)
    assert future.done()


def test_a_failure_reaches_the_caller_and_frees_its_slot_and_its_variables():
    held = []

    def fail():
        tensor = numpy.zeros(8)
        held.append(weakref.ref(tensor))
        raise MemoryError("no room")

    gc.disable()
    try:
        with ThreadPool(1) as pool:
            with pytest.raises(MemoryError, match="no room"):
                pool.submit(fail).result()
            assert pool.submit(int, "11", base=2).result() == 3
        assert held[0]() is None
    finally:
        gc.enable()
