import subprocess
import sys

import pytest

from bench.layers.searching import tune_for_comparison
from tests.cache.samples import entry, noisy
from tests.search.synthetic import FIRST_CHOICE, OPTIMUM, PLATFORM, PROBLEM, SPACE, conv_graph, given, record
from tuner.cache import Cache
from tuner.errors import InputError, NoCandidateError
from tuner.graphs.workload import Item
from tuner.measure.recording import read_recording, write_recording
from tuner.measure.replay import ReplayRunner
from tuner.result import TuneFailure
from tuner.search.request import run_search
from tuner.settings import resolve
from tuner.tuning import live
from tuner.tuning.searches import heuristic_entry, tune, tune_all

OTHER = conv_graph(batch=4).problem()


@pytest.fixture(scope="module")
def tape(tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "synthetic.json.gz"
    write_recording(path, record(problems=(PROBLEM, OTHER)))
    return path


def test_a_replay_is_labelled_and_never_stored(tape, tmp_path):
    result = tune(conv_graph(), replay=tape, cache=tmp_path / "cache")
    assert (result.source, result.platform) == ("replayed", PLATFORM)
    assert (result.winner.candidate, result.baseline.candidate) == (OPTIMUM, FIRST_CHOICE)
    assert result.speedup == 2.0
    assert result.tflops == pytest.approx(PROBLEM.flops / 50e6)
    assert result.study.best_value == 50.0
    assert "replayed" in repr(result)
    assert not (tmp_path / "cache").exists()


def test_budgets_spaces_configs_and_limits_reach_the_search(tape):
    graph = conv_graph()
    assert len(tune(graph, trials=3, replay=tape).study.trials) == 3
    assert tune(graph, 0.2, trials=1000, replay=tape).elapsed_s < 0.22
    assert tune(graph, space=SPACE.pin(6), replay=tape).winner.candidate == given(6, TILE_SIZE=0)
    assert tune(graph, config=SPACE.config(0), replay=tape).speedup < 1
    with pytest.raises(NoCandidateError, match="needs 256 bytes"):
        tune(graph, max_workspace="100B", replay=tape)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": 0}, "budget"),
        ({"trials": 0}, "trials"),
        ({"seed": "x"}, "seed"),
        ({"space": [4]}, "space must come from"),
        ({"config": 4}, "config must come from"),
        ({"space": SPACE, "config": SPACE.config(0)}, "not both"),
        ({"config": given(99).configs[0]}, r"0\.\.11"),
        ({"store": True}, "cannot be stored"),
        ({"cold_l2": True}, "recorded with cold_l2=False"),
    ],
)
def test_bad_arguments_are_named(tape, arguments, message):
    with pytest.raises(InputError, match=message):
        tune(conv_graph(), replay=tape, **arguments)


def test_one_failing_problem_does_not_stop_the_rest(tape, tmp_path):
    first, last = read_recording(tape).items
    items = [first, Item("absent", conv_graph(batch=3).problem()), last]
    results = list(tune_all(items, resolve(cache=tmp_path), replay=tape))
    assert [(r.name, r.count, isinstance(r, TuneFailure)) for r in results] == [
        ("layer0", 2, False),
        ("absent", 1, True),
        ("layer1", 2, False),
    ]
    assert list(tmp_path.iterdir()) == []


def test_conflicting_or_unwritable_requests_fail_before_any_work(tape, tmp_path):
    for arguments in (
        {"replay": tape, "record": tmp_path / "r"},
        {"exhaustive": True, "trials": 3},
        {"record": tmp_path},
    ):
        with pytest.raises(InputError):
            tune_all([], resolve(), **arguments)


def test_one_config_does_not_replace_a_faster_winner_that_is_noisy(tape, tmp_path, monkeypatch):
    graph, cache = conv_graph(), Cache(tmp_path)

    def replayed(ordinal, item, request, recorder):
        result = run_search(ReplayRunner(read_recording(tape)), item, request, "searched")
        return result, entry(PROBLEM).program

    monkeypatch.setattr(live, "search_on", replayed)
    monkeypatch.setattr(live, "platform_of", lambda ordinal: PLATFORM)
    tune(graph, cache=tmp_path, device=0)
    cache.put(fast := noisy(*cache.entries()))
    slow = tune(graph, config=SPACE.config(0), cache=tmp_path, device=0)
    assert cache.get(fast.key).winner == fast.winner
    cache.note_unbuildable(fast)
    tune(graph, config=SPACE.config(0), cache=tmp_path, device=0)
    assert cache.get(fast.key).winner.candidate == slow.winner.candidate


def test_importing_needs_no_optuna_and_a_replay_no_gpu_library(tape):
    script = f"""
import sys
from tuner.tuning.searches import read_recording, resolve, tune_all
assert "optuna" not in sys.modules
results = tune_all(read_recording({str(tape)!r}).items, resolve(), replay={str(tape)!r}, trials=3)
assert [result.source for result in results] == ["replayed"] * 2
assert not {{"cudnn", "cupy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_a_workload_is_searched_recorded_and_then_skipped(tmp_path):
    settings, items = resolve(cache=tmp_path / "cache", budget=0.3), [Item("layer", PROBLEM, 3)]
    (searched,) = tune_all(items, settings, record=tmp_path / "r.json.gz")
    (cached,) = tune_all(items, settings)
    (replayed,) = tune_all(items, settings, replay=tmp_path / "r.json.gz")
    if searched.noisy:
        pytest.skip("other work was using the GPU, and a noisy winner is searched for again")
    assert [result.source for result in (searched, cached, replayed)] == ["searched", "cached", "replayed"]
    assert searched.speedup >= 1
    assert (cached.winner, cached.trials, cached.study) == (searched.winner, (), None)
    assert replayed.baseline.candidate == searched.baseline.candidate


@pytest.mark.gpu
def test_a_slow_config_replaces_a_faster_winner_only_on_request(tmp_path):
    def stored():
        (entry,) = Cache(tmp_path).entries()
        return entry.winner.candidate

    graph, slow = conv_graph(batch=64), given(0)
    fast = tune(graph, trials=3, cache=tmp_path).winner.candidate
    assert tune(graph, config=slow.configs[0], cache=tmp_path).winner.candidate == slow
    assert stored() == fast
    tune(graph, config=slow.configs[0], cache=tmp_path, store=True)
    assert stored() == slow


@pytest.mark.gpu
def test_the_heuristic_entry_is_not_stored(tmp_path):
    entry = heuristic_entry(PROBLEM, resolve(cache=tmp_path), 0)
    assert entry.winner == entry.baseline
    assert entry.program.configs == entry.winner.candidate.configs
    assert list(Cache(tmp_path).entries()) == []


@pytest.mark.gpu
def test_a_cold_l2_is_slower_and_one_search_gives_three_programs(tmp_path):
    item = Item("layer", conv_graph(batch=256).problem())
    warm, programs = tune_for_comparison(item, resolve(cache=tmp_path, budget=0.1))
    cold, _ = tune_for_comparison(item, resolve(cache=tmp_path, cold_l2=True, budget=0.1))
    assert programs["tuned"].configs == warm.winner.candidate.configs
    assert programs["heuristic"].configs == warm.baseline.candidate.configs
    assert programs["knobs_only"].formulation.name == "as_given"
    assert cold.baseline.time_us > warm.baseline.time_us
    assert len(list(Cache(tmp_path).entries())) == 2
