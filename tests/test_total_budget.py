import pickle
import subprocess
import sys
import threading
from contextlib import nullcontext
from itertools import count

import pytest
from msgspec.structs import replace

import tuner
from tests.cache.samples import entry, running
from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PLATFORM, SyntheticRunner, conv_graph, record
from tuner.cache import Cache, Key, missed_items
from tuner.cache.format import preamble
from tuner.cache.vetting import is_cut_short
from tuner.graphs.workload import Item
from tuner.knob_spaces.trials import Outcome
from tuner.measure.recording import SHIPPED_RECORDING, read_recording, write_recording
from tuner.measure.worker import WorkerStartError
from tuner.search.request import run_search
from tuner.settings import resolve
from tuner.tuning import ahead, live, models, workloads
from tuner.tuning.searches import tune_all

COUNTS = {conv_graph(batch=batch).problem(): times for batch, times in ((4, 1), (5, 100_000), (6, 1))}
HEAVY = max(COUNTS, key=COUNTS.get)


@pytest.fixture
def runner(monkeypatch):
    """A made-up GPU, whose clock is the pool's too."""
    runner = SyntheticRunner()

    def search_on(ordinal, item, request, tape):
        result = run_search(runner, item, request, "searched")
        return result, running(entry(item.problem), configs=result.winner.candidate.configs).program

    monkeypatch.setattr(live, "search_on", search_on)
    monkeypatch.setattr(live, "platform_of", lambda ordinal: PLATFORM)
    monkeypatch.setattr(models, "live_platform", lambda ordinal: PLATFORM)
    monkeypatch.setattr(workloads, "_clock", runner.now_s)
    monkeypatch.setattr(ahead, "start", lambda *_: None)
    return runner


def test_the_total_holds_and_goes_where_it_matters(runner, private_cache):
    assert models.tune_missing(COUNTS, resolve(total_budget=1.5), 0) == []
    cache = Cache(private_cache)
    stored = {each.key.problem: each for each in cache.entries()}
    assert runner.clock_s <= 1.5
    assert stored.keys() == COUNTS.keys()
    assert stored[HEAVY].winner.time_us < stored[HEAVY].baseline.time_us
    assert all(stored[HEAVY].elapsed_s > 2 * stored[other].elapsed_s for other in COUNTS.keys() - {HEAVY})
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
        models.tune_missing(COUNTS, resolve(total_budget=6), 0)
    assert seen[0] == COUNTS.keys() - {HEAVY}
    assert ([len(each) for each in seen], held) == ([2] if interrupted else [2, 2, 1], set())


def watch(monkeypatch, before_search):
    search_on, numbers = live.search_on, count(1)

    def watched(ordinal, item, request, tape):
        before_search(next(numbers), item, request)
        return search_on(ordinal, item, request, tape)

    monkeypatch.setattr(live, "search_on", watched)


def test_the_last_problem_gets_the_most_if_it_measures_far_above_its_floor(
    runner, private_cache, monkeypatch
):
    counts = {conv_graph(batch=batch).problem(): 20 - batch for batch in range(4, 12)}
    outlier, looked = min(counts, key=counts.get), []

    def slow_for_the_outlier(number, item, request):
        runner.slowdown = 40 if item.problem == outlier else 1
        looked.append(item.problem)

    watch(monkeypatch, slow_for_the_outlier)
    models.tune_missing(counts, resolve(total_budget=3), 0)
    longest = max(Cache(private_cache).entries(), key=lambda each: each.elapsed_s)
    assert looked[len(counts) - 1] == looked[len(counts)] == longest.key.problem == outlier
    assert runner.clock_s <= 3


def test_replayed_visits_log_each_problem_once(tmp_path, caplog):
    write_recording(path := tmp_path / "r.json.gz", record(problems=tuple(COUNTS)))
    items = [Item(f"layer {number}", problem) for number, problem in enumerate(COUNTS)]
    with caplog.at_level("INFO", "tuner"):
        list(tune_all(items, resolve(total_budget=1.5), replay=path))
    assert [sum(f"replayed {item.name}" in line for line in caplog.messages) for item in items] == [1] * 3


def test_a_rank_that_comes_during_the_visits_waits_for_their_last_winners(runner, private_cache, monkeypatch):
    cache, seen = Cache(private_cache), []
    key = Key(HEAVY, PLATFORM, resolve().limits)

    def other_rank():
        with cache.lock(key):
            seen.append(cache.get(key).winner)

    def at_the_second_visit(number, *_):
        if number == 2:
            assert not cache.get(key)
            rank.start()
            rank.join(0.05)

    rank = threading.Thread(target=other_rank)
    watch(monkeypatch, at_the_second_visit)
    models.tune_missing(COUNTS, resolve(total_budget=3), 0)
    rank.join()
    assert seen == [cache.get(key).winner] and seen[0].candidate == OPTIMUM


@pytest.mark.parametrize(
    ("at", "kept", "error"),
    [(1, 0, KeyboardInterrupt), (4, 3, KeyboardInterrupt), (3, 2, WorkerStartError), (4, 3, OSError)],
)
def test_an_interruption_keeps_every_winner_so_far(runner, private_cache, monkeypatch, at, kept, error):
    def interrupt(number, *_):
        if number == at:
            raise error("stop")

    watch(monkeypatch, interrupt)
    with pytest.raises(error):
        models.tune_missing(COUNTS, resolve(total_budget=3), 0)
    assert [is_cut_short(each.winner) for each in Cache(private_cache).entries()] == [True] * kept


@pytest.mark.parametrize(("at", "failed"), [(1, [HEAVY]), (4, [])])
def test_only_a_first_visit_that_fails_is_a_failure(runner, private_cache, monkeypatch, at, failed):
    def fail(number, *_):
        if number == at:
            raise tuner.NoCandidateError("no room")

    watch(monkeypatch, fail)
    assert [each.problem for each in models.tune_missing(COUNTS, resolve(total_budget=3), 0)] == failed
    assert {each.key.problem for each in Cache(private_cache).entries()} == COUNTS.keys() - failed


def test_a_first_choice_that_does_not_build_is_tried_once(runner, private_cache):
    runner.faults = {FIRST_CHOICE: Outcome.UNSUPPORTED}
    models.tune_missing(COUNTS, resolve(total_budget=3), 0)
    assert len(runner.final_rounds) > len(COUNTS) == runner.ran.count(FIRST_CHOICE)


def test_one_noisy_visit_marks_the_winner(runner, private_cache, monkeypatch):
    finals = runner.finals

    def noisy_at_first(candidates, seed):
        is_first = not runner.final_rounds
        return [replace(trial, noisy=is_first) for trial in finals(candidates, seed)]

    monkeypatch.setattr(runner, "finals", noisy_at_first)
    with pytest.warns(RuntimeWarning, match="other work"):
        models.tune_missing(COUNTS, resolve(total_budget=3), 0)
    assert [each.key.problem for each in Cache(private_cache).entries() if each.winner.noisy] == [HEAVY]


def test_winners_that_are_not_yet_stored_are_hints(runner, monkeypatch):
    hints = []
    watch(monkeypatch, lambda number, item, request: hints.append(request.hints))
    models.tune_missing(COUNTS, resolve(total_budget=0.01), 0)
    assert hints == [(), (FIRST_CHOICE,), (FIRST_CHOICE,)]


def test_more_problems_than_can_be_locked_share_the_total(runner, private_cache, monkeypatch):
    monkeypatch.setattr(workloads, "_MOST_LOCKS", 2)
    models.tune_missing(dict.fromkeys(COUNTS, 1), resolve(total_budget=3), 0)
    assert [each.winner.time_us < each.baseline.time_us for each in Cache(private_cache).entries()] == [
        True
    ] * 3
    assert runner.clock_s <= 3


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


def test_a_replay_ends_though_its_seconds_run_out_during_a_compile(cli):
    printed = cli.json("tune", "--replay", SHIPPED_RECORDING, "--total-budget", 3, "--sampler", "random")
    assert len(printed["results"]) == len(read_recording(SHIPPED_RECORDING).problems)
