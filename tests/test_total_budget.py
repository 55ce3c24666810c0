import pickle
import subprocess
import sys
from contextlib import nullcontext

import pytest

import tuner
from tests.cache.samples import entry, running
from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PLATFORM, SyntheticRunner, conv_graph, record
from tuner.cache import Cache, missed_items
from tuner.cache.format import preamble
from tuner.cache.vetting import is_cut_short
from tuner.graphs.workload import Item
from tuner.measure.recording import write_recording
from tuner.search.request import run_search
from tuner.settings import resolve
from tuner.tuning import ahead, live, models, workloads
from tuner.tuning.searches import tune_all

COUNTS = {conv_graph(batch=batch).problem(): count for batch, count in ((4, 1), (5, 100_000), (6, 1))}
HEAVY = max(COUNTS, key=COUNTS.get)


@pytest.fixture
def runner(monkeypatch):
    """A made-up GPU, whose clock is the pool's too."""
    runner, pool_for = SyntheticRunner(), workloads.pool_for

    def search_on(ordinal, item, request, tape):
        result = run_search(runner, item, request, "searched")
        return result, running(entry(item.problem), configs=result.winner.candidate.configs).program

    monkeypatch.setattr(live, "search_on", search_on)
    monkeypatch.setattr(live, "platform_of", lambda ordinal: PLATFORM)
    monkeypatch.setattr(models, "live_platform", lambda ordinal: PLATFORM)
    monkeypatch.setattr(workloads, "pool_for", lambda *arguments: pool_for(*arguments, runner.now_s))
    return runner


def test_the_total_holds_and_goes_where_it_matters(runner, private_cache):
    assert models.tune_missing(COUNTS, resolve(total_budget=1.5), 0) == []
    cache = Cache(private_cache)
    stored = {each.key.problem: each for each in cache.entries()}
    assert runner.clock_s <= 1.5
    assert stored.keys() == COUNTS.keys()
    assert stored[HEAVY].winner.time_us < stored[HEAVY].baseline.time_us
    assert [stored[problem].winner.candidate for problem in COUNTS if problem != HEAVY] == [FIRST_CHOICE] * 2
    assert all(cache.path(each.key).read_bytes().startswith(preamble(1)) for each in stored.values())


def test_what_was_cut_short_serves_and_is_gone_on_with(runner, private_cache):
    cache = Cache(private_cache)
    models.tune_missing(COUNTS, resolve(total_budget=0.01), 0)
    assert [each.winner.candidate for each in cache.entries()] == [FIRST_CHOICE] * 3
    assert all(is_cut_short(each.winner) for each in cache.entries())
    runner.ran.clear()
    models.tune_missing(COUNTS, resolve(), 0)
    assert not runner.ran

    missed = [item for item, _ in missed_items(cache, PLATFORM)]
    assert {item.problem: item.count for item in missed} == COUNTS
    assert [r.winner.candidate for r in tune_all(missed, resolve(), ordinal=0)] == [OPTIMUM] * 3
    assert FIRST_CHOICE not in runner.ran
    assert not missed_items(cache, PLATFORM)
    list(tune_all(missed[:1], resolve(), ordinal=0, force=True))
    assert FIRST_CHOICE in runner.ran


@pytest.mark.parametrize(("chosen", "cut"), [({}, True), ({"budget": 2.0}, False)])
def test_the_default_total_yields_to_a_chosen_budget(runner, private_cache, monkeypatch, chosen, cut):
    monkeypatch.setattr(models, "_DEFAULT_TOTAL_S", 0.01)
    tuner.configure(**chosen)
    models.tune_missing(COUNTS, resolve(deterministic=False), 0)
    assert [is_cut_short(each.winner) for each in Cache(private_cache).entries()] == [cut] * 3


@pytest.mark.parametrize("on_miss", ["error", "heuristic"])
def test_on_miss_can_rule_out_the_search(runner, on_miss):
    models.tune_missing(COUNTS, resolve(on_miss=on_miss), 0)
    assert not runner.ran


@pytest.mark.parametrize("interrupted", [False, True])
def test_later_problems_are_compiled_for_until_their_turn_has_passed(runner, monkeypatch, interrupted):
    held, seen, search_on = set(), [], live.search_on

    def watched(ordinal, item, *rest):
        seen.append(set(held))
        if interrupted:
            raise KeyboardInterrupt
        return search_on(ordinal, item, *rest)

    monkeypatch.setattr(ahead, "start", lambda items, *_: held.update(item.problem for item in items))
    monkeypatch.setattr(ahead, "drop", lambda ordinal, problems: held.difference_update(problems))
    monkeypatch.setattr(live, "search_on", watched)
    with pytest.raises(KeyboardInterrupt) if interrupted else nullcontext():
        models.tune_missing(COUNTS, resolve(total_budget=0.5), 0)
    assert seen[0] == COUNTS.keys() - {HEAVY}
    assert ([len(each) for each in seen], held) == ([2] if interrupted else [2, 2, 1], set())


def test_a_warm_start_imports_no_search_and_prints_nothing(runner, monkeypatch):
    models.tune_missing({HEAVY: 1}, resolve(total_budget=0.01), 0)
    script = f"""
import pickle, sys
from tuner.settings import resolve
from tuner.tuning import lookup, models
problem, platform = pickle.loads({pickle.dumps((HEAVY, PLATFORM))!r})
models.live_platform = lambda ordinal: platform
models.compile_ahead({{problem: 1}}, resolve(), 0)
assert models.tune_missing({{problem: 1}}, resolve(), 0) == []
heavy = {{"rich", "optuna", "tuner.status", "tuner.tuning.workloads", "tuner.tuning.ahead"}}
assert not heavy & set(sys.modules)
"""
    monkeypatch.delenv("CUDNN_TUNER_PROGRESS")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_command_keeps_to_a_total(cli):
    write_recording(cli.folder / "r.json.gz", record(problems=tuple(COUNTS)))
    printed = cli.json("tune", "--replay", "r.json.gz", "--total-budget", 0.6)
    assert printed["cut_short"] > 0
    assert sum(result["elapsed_s"] for result in printed["results"]) <= 0.6
    refused = cli("tune", "--replay", "r.json.gz", "--total-budget", 1, "--trials", 3, status=2)
    assert "--total-budget" in refused.stderr


@pytest.mark.gpu
def test_a_model_that_was_cut_short_starts_warm_and_is_finished_later(private_cache):
    graph = conv_graph()
    tuner.Model(graph, total_budget=0.01).close()
    (short,) = Cache(private_cache).entries()
    assert is_cut_short(short.winner)
    tuner.Model(graph, on_miss="error").close()
    (result,) = tune_all([Item("layer", short.key.problem)], resolve(budget=0.3))
    assert result.source == "searched"
    assert not is_cut_short(Cache(private_cache).get(short.key).winner)
    assert short.winner.noisy or {t.candidate for t in short.trials if t.time_us} <= {
        t.candidate for t in result.trials
    }
