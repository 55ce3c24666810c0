"""When launches are captured, and that replays give what direct launches give."""

import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tuner
from tests.runtime import staged
from tests.runtime.capturing import captures
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.runtime import cached_graphs
from tuner.runtime.cached_graphs import MOST_IN_TABLE, MOST_PATIENCE, GraphCache, may_capture_unasked
from tuner.runtime.captures import _retired, tidy, unloading


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(cached_graphs, "may_capture_unasked", lambda: True)
    return GraphCache()


def test_only_pointers_that_repeat_are_captured(table):
    assert captures(table, range(20_000)) == 0
    assert len(table._sightings) <= cached_graphs.MOST_COUNTED
    assert captures(table, [-1] * 10) == 1


def test_short_bursts_soon_stop_being_captured(table):
    assert 0 < captures(table, (key for key in range(2000) for _ in range(5))) <= 5


def test_a_cycle_longer_than_the_table_is_captured_once(table):
    assert captures(table, list(range(700)) * 200) == MOST_IN_TABLE


def test_graphs_that_fall_out_of_use_make_room_and_are_not_destroyed_on_the_spot(table):
    captures(table, list(range(MOST_IN_TABLE)) * MOST_PATIENCE)
    old = weakref.ref(table.ready[0].launch.__self__)
    assert captures(table, [-1] * 3 * cached_graphs.REFUSALS_PER_SWEEP) == 1
    assert list(table.ready) == [-1]
    assert old() in [getattr(each, "__self__", None) for each in _retired]


def test_the_process_has_a_bound_and_idle_tables_give_way(table, monkeypatch):
    monkeypatch.setattr(cached_graphs, "_alive", weakref.WeakSet())
    monkeypatch.setattr(cached_graphs, "MOST_IN_PROCESS", 4)
    assert captures(table, list(range(6)) * MOST_PATIENCE) == 4
    other = GraphCache()
    assert captures(other, [0] * 100) == 0
    assert captures(other, [0] * 3 * cached_graphs.REFUSALS_PER_SWEEP) == 1


def test_the_variable_turns_replay_off(monkeypatch):
    monkeypatch.setenv("CUDNN_TUNER_REPLAY", "0")
    assert captures(GraphCache(), [0] * 100) == captures(GraphCache(eager=True), [0] * 100) == 0


def test_nothing_is_captured_unasked_beside_worker_threads(monkeypatch):
    before, everyone = set(threading.enumerate()) - {threading.main_thread()}, threading.enumerate
    monkeypatch.setattr(threading, "enumerate", lambda: set(everyone()) - before)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(may_capture_unasked).result()
        assert not may_capture_unasked()
        with monkeypatch.context() as patch:
            patch.setenv("CUDNN_TUNER_REPLAY", "always")
            assert pool.submit(may_capture_unasked).result() and may_capture_unasked()
    assert may_capture_unasked()


def test_no_kernel_is_unloaded_while_a_daemon_thread_captures(monkeypatch):
    unloaded = []
    monkeypatch.setattr("tuner.runtime.captures.runs_alone", lambda: True)
    monkeypatch.setattr("tuner.runtime.captures.unload_modules", lambda: unloaded.append(1))
    monkeypatch.setattr("tuner.runtime.captures._retired", [])
    with unloading:
        tidy()
    assert not unloaded
    tidy()
    assert unloaded


@pytest.mark.gpu
def test_replays_read_new_values_and_follow_new_pointers(xw, direct_launches):
    x, w = xw
    tuner.configure(on_miss="heuristic")
    plan, xs, out = staged.plan(), (x, x.clone()), randn(*staged.Y, channels_last=True)
    calls = (lambda x: plan(w=w, y=out, x=x), lambda x: tuner.conv(x, w, out=out))
    for warm, call, x in itertools.product([False] * 8 + [True], calls, xs):
        direct_launches.clear()
        assert_matches(call(x.normal_()), conv(x, w))
        assert not (warm and direct_launches)


@pytest.mark.gpu
def test_a_replay_leaves_a_workspace_that_has_been_replaced(xw, direct_launches):
    x, w = xw
    plan = staged.plan()
    bound = plan.bind(x, w)
    bound()
    (lane,) = bound._launcher._local.lanes.values()
    old = lane.workspace.block
    lane.workspace.grow(old.size_bytes + 256)  # as a larger plan on this stream would
    stale = bound._library.wrap(
        old.pointer, bound._library.view("", x)._replace(shape=(64,), strides=(1,)), old
    )
    stale.fill_(7)
    bound()
    assert_matches(bound(), conv(x, w))
    assert (stale == 7).all()


@pytest.mark.gpu
def test_a_bound_plan_replays_and_refuses_copies(xw, direct_launches):
    x, w = xw
    plan = staged.plan()
    bound = plan.bind(x, w)
    bound()
    direct_launches.clear()
    x.normal_()
    assert bound() is bound.output and not direct_launches
    assert_matches(bound.output, conv(x, w))

    shared = randn(*staged.Y, channels_last=True)
    for arguments, message in [
        ({"x": x.contiguous()}, "x has strides"),
        ({"x": randn(x.numel() + 1)[1:].as_strided(x.shape, x.stride())}, "x does not start at"),
        ({"w": w.cpu().numpy()}, "w is in host memory"),
        ({"x": shared.as_strided(x.shape, x.stride()), "y": shared}, "y overlaps"),
    ]:
        with pytest.raises(tuner.InputError, match=message):
            plan.bind(**{"x": x, "w": w} | arguments)


@pytest.mark.gpu
def test_constants_are_repacked_once_until_refreshed_or_replaced(xw):
    x, w = xw
    plan, first = staged.plan(), w.clone()
    calls = (lambda: plan(x, w), plan.bind(x, w))
    for call in calls:
        assert_matches(call(), conv(x, first))
    w.normal_()
    for call in calls * 5:
        assert_matches(call(), conv(x, first))
    plan.refresh_constants()
    for call in calls:
        assert_matches(call(), conv(x, w))
    for other in (first, first.contiguous(), torch.randn_like(first).contiguous()):
        assert_matches(plan(x, other), conv(x, other))


@pytest.mark.gpu
def test_threads_share_a_plan(xw):
    _, w = xw
    plan = staged.plan()
    xs = [randn(*staged.X, channels_last=True) for _ in range(4)]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            bound = plan.bind(x, w)
            results = torch.stack([each for _ in range(30) for each in (plan(x, w), bound().clone())])
            return results.cpu()

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(xs, list(pool.map(work, xs)), strict=True):
            assert_matches(results, conv(x, w).cpu().expand_as(results))
