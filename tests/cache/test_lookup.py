"""Finding and building plans with the real cuDNN, from a device profile in the GPU's place."""

import json

import pytest
from msgspec.structs import replace

import tuner
from tests.cache.samples import entry, on, running
from tests.problems import problem
from tuner.cache import Cache
from tuner.cache.vetting import without_code
from tuner.cli import run
from tuner.cli.app import main
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig
from tuner.program import SerializedPlan
from tuner.providers.cudnn.planner import Planner
from tuner.providers.registry import Providers
from tuner.settings import resolve
from tuner.tuning import lookup
from tuner.tuning.workloads import cached_result

WORDS = "conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1"
LAYER = problem(WORDS)


@pytest.fixture
def stored(monkeypatch):
    """An entry that builds, for the card that the profile describes."""
    planner = Planner.for_profile("h100")
    monkeypatch.setattr(Providers, "for_device", lambda ordinal: Providers.for_profile("h100"))
    monkeypatch.setattr(lookup, "live_platform", lambda ordinal: planner.platform)
    monkeypatch.setattr(run, "require_gpu", lambda: planner.platform)
    return running(on(planner.platform, entry(LAYER)), configs=planner.space(LAYER).fallbacks[:1])


def find(**settings):
    return lookup.find(LAYER, resolve(**{"on_miss": "error"} | settings), 0)[0]


def test_the_first_load_of_an_import_is_written_to_the_writable_layer(stored, private_cache, tmp_path):
    Cache(tmp_path).put(without_code(stored))
    assert find(read_only_caches=[tmp_path]) == stored
    assert Cache(private_cache).get(stored.key) == stored
    assert Cache(tmp_path).get(stored.key).needs_rebuild


def test_native_code_that_does_not_load_is_rebuilt(stored, private_cache):
    broken = replace(stored.program, binaries=(SerializedPlan(b"not a plan"),))
    Cache(private_cache).put(replace(stored, program=broken))
    assert find() == Cache(private_cache).get(stored.key) == stored


def test_an_import_that_may_not_run_is_a_miss(stored, private_cache):
    Cache(private_cache).put(without_code(running(stored, configs=(EngineConfig(9999),))))
    with pytest.raises(tuner.CacheMissError, match=r"engine 9999.*tune --force"):
        find()


def test_run_leaves_a_plan_that_does_not_build_to_the_next_tune(stored, private_cache, monkeypatch, capsys):
    monkeypatch.setattr(run, "current_ordinal", lambda: 0)
    cache, item = Cache(private_cache), Item("layer", LAYER, 3)
    cache.put(without_code(running(stored, configs=(EngineConfig(9999),))))
    with pytest.raises(SystemExit, match="1"):
        main(["run", WORDS])
    assert "tune --missed" in capsys.readouterr().err
    assert cache.missed() == [(item, stored.key.limits)]
    assert cached_result(cache, item, stored.key.platform, stored.key.limits) is None


def test_a_heuristic_miss_is_untuned_noted_and_not_stored(stored, private_cache):
    cache = Cache(private_cache)
    assert not find(on_miss="heuristic", max_workspace="1GiB").tuned
    ((item, limits),) = cache.missed()
    assert (item.problem, limits.max_workspace_bytes, list(cache.entries())) == (LAYER, 2**30, [])


def test_a_miss_names_what_changed(stored, private_cache, capsys):
    Cache(private_cache).put(stored)
    with pytest.raises(tuner.CacheMissError, match="deterministic=False, not True; use those limits"):
        find(deterministic=True)

    def early(*arguments):
        with pytest.raises(SystemExit, match="1"):
            main(["run", WORDS, *arguments, "--require-cached", "--json"])
        out, errors = capsys.readouterr()
        return json.loads(out)["results"], errors

    (result,), errors = early("--cold-l2", "--dim", "a=1", "--dim", "b=2")
    assert result["changed"] == ["limits"]
    assert "cold_l2=False, not True" in errors
    assert errors.endswith(f"cudnn-tuner tune '{WORDS}' --cold-l2 --dim a=1 --dim b=2\n")
    results, _ = early("matmul m=8 n=8 k=8")
    assert [result["status"] for result in results] == ["skipped", "missing"]
