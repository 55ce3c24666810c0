"""A stream that is destroyed with work queued, and the next one, which gets its handle."""

import cupy
import pytest

from tests.runtime import staged
from tests.runtime.reference import assert_matches, conv, torch
from tests.runtime.simulated import HANDLE, filled
from tuner.cuda.successions import succession_of
from tuner.runtime.allocators import collect


def test_work_on_the_new_stream_follows_the_old_ones_whichever_plan_queued_it(machine):
    plan, arrays = machine.plan(), {"x": filled(0), "w": filled(1), "y": filled(0)}
    bound = plan.bind(**arrays)
    for call in (bound, bound, *[lambda: plan(**arrays)] * 2, lambda: machine.plan()(**arrays)):
        machine.new_stream()
        call()
        assert machine.after[HANDLE] == set(range(1, machine.launches + 1))
    assert len(machine.buffers) == 1


def test_no_pool_gets_memory_back_before_the_old_streams_work_has_ended(machine):
    plan, arrays = machine.plan(repacks=True), {"x": filled(0), "w": filled(1), "y": filled(0)}
    machine.new_stream()
    plan(**arrays)
    plan(**arrays)
    held = set(machine.buffers)
    del plan
    machine.new_stream()
    machine.plan()(**arrays)
    for finished, kept in [({1}, held), ({1, 2}, set())]:  # the third launch delays nothing
        machine.finished = finished
        collect()
        assert held & set(machine.buffers) == kept
    assert len(held) == 2


def test_the_default_stream_pays_nothing(machine):
    machine.plan()(filled(0), filled(1), y=filled(0))
    assert machine.launches == 1 and not machine.id_queries and not machine.events


@pytest.mark.gpu
def test_only_pytorchs_own_streams_are_known_to_last(monkeypatch):
    monkeypatch.setattr("tuner.cuda.successions._successions", {})
    borrowed = cupy.cuda.Stream()
    for stream, lasts in ((torch.cuda.Stream(), True), (torch.cuda.ExternalStream(borrowed.ptr), False)):
        with torch.cuda.stream(stream):
            assert (succession_of(stream.cuda_stream, 0) is None) == lasts


@pytest.mark.gpu
def test_a_stream_with_a_destroyed_ones_handle_waits_for_its_work(xw):
    x, w = xw
    plan, arrays = staged.plan(), [cupy.from_dlpack(each) for each in xw]
    bound, expected, ends = plan.bind(*arrays), conv(x, w), {}
    for _ in range(2):  # what is slow the first time would outlast the delay
        torch.cuda._sleep(1)
        bound()
    torch.cuda.synchronize()
    followed = 0
    for number in range(12):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            if number % 2 == 0:
                with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                    torch.cuda._sleep(40_000_000)
            before, earlier = stream.record(), ends.get(stream.ptr)
            bound()
            if number % 2:
                stream.synchronize()
                followed += earlier is not None
                assert earlier is None or earlier.done
            ends[stream.ptr] = before
        del stream
    torch.cuda.synchronize()
    assert_matches(torch.from_dlpack(bound.output), expected)
    if not followed:
        pytest.skip("this driver gave no handle out twice")
