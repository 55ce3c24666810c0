"""Winners that the first release stored and that are inaccurate: they open, and something else runs."""

import warnings

import pytest
from msgspec.structs import replace

import tuner
from tests.cache.samples import INACCURATE_BUNDLE, entry, inaccurate_entries, on, running
from tests.problems import problem
from tuner.cache import Cache, missed_items
from tuner.cache.bundle import import_bundle, write_bundle
from tuner.cache.checking import check_files
from tuner.cache.format import encode
from tuner.cache.vetting import NO_COMPILERS
from tuner.graphs.stages import AS_GIVEN
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate
from tuner.model import parts
from tuner.model.file import SavedModel
from tuner.providers.cudnn.attention import AttentionPlanner
from tuner.providers.cudnn.planner import Planner
from tuner.providers.registry import Providers
from tuner.settings import resolve
from tuner.tuning import lookup
from tuner.tuning.workloads import cached_result

LAYER = "conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1"


@pytest.fixture
def planner(monkeypatch):
    planner = Planner.for_profile("h100")
    monkeypatch.setattr(Providers, "for_device", lambda ordinal: Providers.for_profile("h100"))
    monkeypatch.setattr(AttentionPlanner, "for_device", lambda ordinal: AttentionPlanner.for_profile("h100"))
    for module in (lookup, parts):
        monkeypatch.setattr(module, "live_platform", lambda ordinal: planner.platform)
    return planner


def here(planner, stored, **limits):
    """The entry on the profile's card, with a baseline that builds there."""
    space = planner.space(stored.key.problem)
    first = next(c for c in space.fallbacks[::-1] if not space.engine(c.engine).numerical_notes)
    stored = on(planner.platform, stored)
    key = replace(stored.key, limits=Limits(max_workspace_bytes=2**30, **limits))
    return replace(
        stored, key=key, baseline=replace(stored.baseline, candidate=Candidate(AS_GIVEN, (first,)))
    )


def settings_for(stored):
    return resolve(on_miss="error", max_workspace="1GiB", allow_tf32=stored.key.limits.allow_tf32)


def found(stored):
    return lookup.find(stored.key.problem, settings_for(stored), 0)[0]


def assert_stands_in(stored, folder, cause):
    cache = Cache(folder)
    cache.put(stored)
    with pytest.warns(tuner.CacheWarning, match=f"{cause}.*tune --missed") as caught:
        assert found(stored).winner == found(stored).winner == stored.baseline
    assert len(caught) == 1
    assert cache.get(stored.key) == stored
    assert [item.problem for item, _ in missed_items(cache, stored.key.platform)] == [stored.key.problem]


@pytest.mark.parametrize("name", ["shift_add", "patches", "folded_keep_view2"])
def test_the_baseline_runs_for_a_formulation_that_rounds_early(name, planner, private_cache):
    assert_stands_in(here(planner, inaccurate_entries()[name]), private_cache, "rounds partial sums")


def test_the_baseline_runs_for_an_engine_that_cuts_float32_to_16_bits(planner, private_cache):
    layer = problem(f"{LAYER} dtype=float32")
    cutting = next(e for e in planner.space(layer).engines if "DOWN_CONVERT_INPUTS" in e.numerical_notes)
    stored = here(planner, running(entry(layer), configs=(EngineConfig(cutting.id),)), allow_tf32=True)
    assert_stands_in(stored, private_cache, "DOWN_CONVERT_INPUTS")


def test_a_stored_error_tells_of_an_engine_that_rounds_partial_sums(planner, private_cache):
    stored = here(planner, entry(problem(f"{LAYER} direction=wgrad")))
    stored = running(stored, configs=planner.space(stored.key.problem).heuristics[:1])
    # Measured on an H100: one rounding, and a weight gradient in parts that were each rounded.
    for error, checked in ((2.1e-4, False), (7.9e-4, True)):
        sound = replace(stored, winner=replace(stored.winner, error=error, hard_checked=checked))
        Cache(private_cache).put(sound)
        with warnings.catch_warnings(action="error"):
            assert found(sound) == sound
    assert_stands_in(replace(stored, winner=replace(stored.winner, error=7.9e-4)), private_cache, "7.9e-04")


def rounding(planner):
    """An entry whose winner is its baseline and the heuristics' first choice, and rounds partial sums."""
    stored = here(planner, entry(problem(f"{LAYER} direction=wgrad")))
    untuned = lookup._untuned(stored.key, settings_for(stored), 0)[0].winner.candidate
    bad = replace(stored.winner, candidate=untuned, error=7.9e-4)
    sound = replace(stored.baseline, error=2.1e-4)
    assert sound.candidate != untuned
    return replace(running(stored, configs=untuned.configs), winner=bad, baseline=bad, trials=(bad,)), sound


def test_another_trial_runs_where_the_baseline_rounds_too(planner, private_cache):
    stored, sound = rounding(planner)
    Cache(private_cache).put(replace(stored, trials=(*stored.trials, sound)))
    with pytest.warns(tuner.CacheWarning):
        assert found(stored).program.configs == sound.candidate.configs


def test_the_heuristics_may_not_choose_the_withheld_winner(planner, private_cache, monkeypatch):
    stored, sound = rounding(planner)
    verified = running(stored, configs=sound.candidate.configs)
    monkeypatch.setattr("tuner.tuning.searches.heuristic_entry", lambda *_: verified)  # needs a GPU
    Cache(private_cache).put(stored)
    with pytest.warns(tuner.CacheWarning):
        assert found(stored).program.configs == sound.candidate.configs


def test_without_a_sound_baseline_the_heuristics_choose(planner, private_cache):
    stored = here(planner, inaccurate_entries()["shift_add"])
    Cache(private_cache).put(replace(stored, baseline=stored.winner))
    with pytest.warns(tuner.CacheWarning):
        chosen = found(stored)
    assert (chosen.tuned, chosen.program.formulation.name) == (False, AS_GIVEN)


@pytest.mark.parametrize("trust", [False, True])
def test_a_saved_model_runs_the_baseline_until_the_cache_has_a_sound_winner(trust, planner, private_cache):
    stored = here(planner, inaccurate_entries()["shift_add"])
    graph = tuner.Graph.from_problem(stored.key.problem)
    saved = SavedModel(graph.to_json(), (), {}, planner.platform, stored.key.limits, (encode(stored),), {})

    def winner():
        loaded = parts.Parts(lambda fuses: {}, settings_for(stored), 0, saved, trust)
        return loaded._plan(stored.key.problem, stored, trust, settings_for(stored), 0)[0].winner

    with pytest.warns(tuner.CacheWarning, match="is not run"):
        assert winner() == stored.baseline
    assert len(Cache(private_cache).missed()) == 1
    retuned = running(
        replace(entry(stored.key.problem), key=stored.key), configs=stored.baseline.candidate.configs
    )
    Cache(private_cache).put(retuned)
    assert winner() == retuned.winner


@pytest.mark.parametrize("trust", [False, True])
def test_a_bundle_imports_whole_and_leaves_its_problems_to_the_next_tune(trust, private_cache):
    cache, entries = Cache(private_cache), inaccurate_entries().values()
    imported = list(import_bundle(INACCURATE_BUNDLE, cache, trust=trust))
    assert [(each.status, "is not run" in each.reason) for each in imported] == [("added", True)] * len(
        entries
    )
    assert {item.problem for item, _ in cache.missed()} == {each.key.problem for each in entries}
    assert [check.status for check, _ in check_files(cache)] == ["failed"] * len(entries)


def test_tune_does_not_count_one_as_cached(private_cache):
    stored = inaccurate_entries()["padded"]
    Cache(private_cache).put(stored)
    key = stored.key
    assert cached_result(Cache(private_cache), Item("", key.problem), key.platform, key.limits) is None


@pytest.mark.parametrize("checked", [False, True])
def test_tune_counts_a_tf32_winner_only_if_it_was_checked_on_hard_data(checked, private_cache):
    stored = entry(problem(f"{LAYER} dtype=float32"), limits=Limits(allow_tf32=True))
    key, cache = stored.key, Cache(private_cache)
    cache.put(replace(stored, winner=replace(stored.winner, hard_checked=checked)))
    assert bool(cached_result(cache, Item("", key.problem), key.platform, key.limits)) == checked


@pytest.mark.parametrize("flaw", [{"hard_checked": False}, {"reason": f"{NO_COMPILERS}: no room"}])
def test_an_import_mends_an_unchecked_or_partial_winner_and_never_brings_one_back(flaw, tmp_path):
    sound = replace(entry(), winner=replace(entry().winner, hard_checked=True))
    flawed = replace(sound, winner=replace(sound.winner, **flaw))
    cache, path = Cache(tmp_path / "cache"), tmp_path / "plans.zip"

    def imported(each):
        write_bundle(path, [each])
        return next(import_bundle(path, cache, trust=True)).status

    assert imported(flawed) == "added"
    assert len(cache.missed()) == ("reason" in flaw)
    assert (imported(sound), imported(flawed)) == ("added", "kept")
    assert (cache.get(sound.key).winner, cache.missed()) == (sound.winner, [])
