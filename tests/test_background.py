"""A real search in a real process, on a made-up runner that takes its turns as the GPU's does."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import tuner
from tests.search.synthetic import PLATFORM, SyntheticRunner, conv_graph
from tuner.cache import Cache, Key
from tuner.cache.vetting import is_cut_short
from tuner.graphs.workload import Item
from tuner.measure import turns
from tuner.settings import current
from tuner.tuning.background import BackgroundSearch

ITEM = Item("layer", conv_graph().problem())


class Runner(SyntheticRunner):
    def run(self, *arguments):
        with self.turns.take():
            time.sleep(0.01)
            return super().run(*arguments)


def service():
    from tests.cache.samples import entry, running
    from tuner.tuning import live
    from tuner.tuning.pausing import PausingSearch

    turns.device_handle, turns.call = id, lambda *_: SimpleNamespace(bytes=b"made-up %d" % os.getpid())
    turns.tempfile = SimpleNamespace(gettempdir=lambda: "/nowhere")
    Runner.turns = turns.Turns(0)
    Runner.program = lambda _, candidate: running(entry(), configs=candidate.configs).program
    live.platform_of, live.gpu_runner = lambda _: PLATFORM, lambda _: nullcontext(Runner())
    return PausingSearch()


class Service:
    def __new__(cls):
        return service()

    def __init__(self):
        """It takes no arguments."""


class OnMadeUpRunner(BackgroundSearch):
    _service = f"{__name__}:Service"


def next_report(search):
    until_s = time.monotonic() + 120
    while (report := search.report()) is None:
        assert time.monotonic() < until_s
        time.sleep(0.01)
    return report


def test_a_search_runs_only_in_its_turns_and_holds_up_no_other_process(private_cache):
    first, second, cache = OnMadeUpRunner(60), OnMadeUpRunner(0), Cache(private_cache)
    settings, key = replace(current(), budget_s=0.3), Key(ITEM.problem, PLATFORM, current().limits)
    try:
        first.begin(0, ITEM, settings)
        assert (next_report(first).state, first.report().busy_s) == ("paused", 0)
        second.begin(0, ITEM, settings)
        assert next_report(second).state == "claimed"
        with cache.lock(key):
            assert cache.get(key) is None
        busy_s = []
        while first.report().state == "paused":
            first.give_turn(0, 0)
            busy_s.append(next_report(first).busy_s)
        found = cache.get(key)
        assert first.report().state == "stored" and is_cut_short(found.winner)
        assert len(busy_s) > 3 and min(busy_s) >= 0.01
        assert not second._worker.alive  # it was idle
    finally:
        first.stop(), second.stop()


@pytest.mark.gpu
def test_a_plan_that_was_found_in_turns_loads(private_cache):
    g = tuner.Graph()
    g.output("y", g.matmul(g.input("x", (256, 512), "float16"), g.input("w", (512, 128), "float16")))
    search = BackgroundSearch(60)
    try:
        search.begin(0, Item("layer", g.problem()), replace(current(), budget_s=0.5))
        while next_report(search).state == "paused":
            search.give_turn(0.12, 0.2)
        assert search.report().state == "stored" and tuner.load(g)
    finally:
        search.stop()
