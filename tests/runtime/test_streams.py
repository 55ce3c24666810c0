"""Each test holds a stream back and writes the input late, so that work on any other stream reads zeros."""

from contextlib import contextmanager

import cupy
import pytest

import tuner
from tests.runtime import staged
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.cuda.driver import call, driver
from tuner.cuda.streams import resolve_stream
from tuner.runtime import arguments

DELAY_CYCLES = 60_000_000


def test_a_stream_is_a_number_or_says_which_it_is():
    class Protocol:
        def __cuda_stream__(self):
            return 0, 1 << 40

    assert [resolve_stream(each) for each in (0, 1, 2, 1 << 40, Protocol())] == [0, 0, 2, 1 << 40, 1 << 40]
    for bad in (-1, 3, True, 0.0, "default", None, 1 << 64, Protocol):
        with pytest.raises(tuner.InputError, match="stream must be"):
            resolve_stream(bad)


def write_late(stream, target, source):
    target.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        target.copy_(source)


@contextmanager
def elsewhere():
    """Both libraries' current stream is one that no default stream waits for."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["legacy", "per_thread", "non_blocking"])
def test_work_goes_on_the_given_stream(xw, kind, direct_launches):
    x, w = xw
    own = cupy.cuda.Stream(non_blocking=True)
    theirs, ours = {
        "legacy": (torch.cuda.default_stream(), 0),
        "per_thread": (torch.cuda.ExternalStream(2), cupy.cuda.Stream.ptds),
        "non_blocking": (torch.cuda.ExternalStream(own.ptr), own),
    }[kind]
    plan, late, other_layout = staged.plan("async"), x.clone(), x.contiguous()
    out = randn(*staged.Y, channels_last=True)
    bound, cupy_late, cupy_other, cupy_w = plan.bind(late, w), *map(cupy.from_dlpack, (late, other_layout, w))
    for target, run in [
        (late, lambda: plan(late, w, stream=theirs)),
        (late, lambda: plan(late, w, y=out, stream=ours)),
        (late, lambda: plan(cupy_late, cupy_w, stream=ours)),
        (late, lambda: bound(ours)),
        (other_layout, lambda: plan(other_layout, w, stream=ours)),
        (other_layout, lambda: plan(cupy_other, cupy_w, stream=theirs)),
    ]:
        for _ in range(8):  # so that nothing below compiles or allocates, and replays are covered
            run()
        torch.cuda.synchronize()
        write_late(theirs, target, x.normal_())
        with elsewhere():
            result = run()
        torch.cuda.synchronize()
        assert_matches(torch.from_dlpack(result), conv(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "without_the_ordering"])
def test_libraries_on_different_streams_wait_for_each_other(xw, ordered, monkeypatch):
    x, w = xw
    tuner.configure(on_miss="heuristic")
    if not ordered:
        monkeypatch.setattr(arguments, "order", lambda first, then: None)
    expected, ours, theirs = conv(x, w), torch.cuda.Stream(), torch.cuda.Stream()
    late_x, late_w, out = x.clone(), w.clone(), randn(*staged.Y, channels_last=True)
    cupy_w, cupy_out, seen = cupy.from_dlpack(late_w), cupy.from_dlpack(out), out.clone()

    def is_right():
        with torch.cuda.stream(ours), cupy.cuda.Stream.from_external(theirs):
            tuner.conv(late_x, cupy_w, out=cupy_out)
        with torch.cuda.stream(theirs):
            seen.copy_(out)
        torch.cuda.synchronize()
        return bool((seen - expected).norm() < 0.01 * expected.norm())

    for _ in range(8):  # past the first call and the capture, which take long
        is_right()
    for stream, target, source in ((theirs, late_w, w), (ours, late_x, x)):
        out.zero_()
        write_late(stream, target, source)
        assert is_right() == ordered


@pytest.mark.gpu
def test_the_current_context_is_left_as_it_was(xw):
    x, w = xw
    plan = staged.plan()
    bound, before = plan.bind(x, w), call("cuCtxGetCurrent")
    # One GPU has only one other state to be in: no context at all, as in a new thread.
    call("cuCtxSetCurrent", driver().CUcontext(0))
    try:
        results = [plan(x, w), plan(x, w), bound()]
        assert int(call("cuCtxGetCurrent")) == 0
    finally:
        call("cuCtxSetCurrent", before)
    for result in results:
        assert_matches(result, conv(x, w))
