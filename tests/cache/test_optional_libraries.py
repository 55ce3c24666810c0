"""Winners that use a library whose version is not in the key. NumPy stands for one that is installed."""

import io

import numpy as np
import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, entry, running
from tests.problems import problem
from tuner.cache import Cache, explain_miss, missed_items, stale_items
from tuner.cache.bundle import import_bundle, write_bundle
from tuner.cache.format import encode, preamble, read_entry
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import Depthwise, TritonStage
from tuner.knob_spaces.platform import optional_libraries
from tuner.program import NULL, Argument, CompiledKernel, KernelSequence, Launch

OUTDATED = ("numpy", "0.1")


def using(*libraries):
    return replace(entry(), winner=replace(entry().winner, libraries=libraries))


def test_only_the_libraries_of_its_own_stages_are_recorded(monkeypatch):
    monkeypatch.setattr(Depthwise, "traits", replace(Depthwise.traits, library="numpy"))
    offered = formulations(problem("conv n=2 c=16 h=9 w=9 k=16 r=3 s=3 groups=16"))
    recorded = {each.name: optional_libraries(each.stages) for each in offered}
    assert (recorded["as_given"], recorded["depthwise"]) == ((), (("numpy", np.__version__),))


@pytest.mark.parametrize("library", [("numpy", np.__version__), ("not_installed", "0.1")])
def test_the_same_version_or_none_at_all_is_a_hit(library, private_cache):
    cache, stored = Cache(private_cache), using(library)
    cache.put(stored)
    assert cache.get(entry().key).winner == stored.winner
    assert stale_items(cache, PLATFORM) == []


def test_another_version_is_a_stale_miss_that_names_it(private_cache, tmp_path):
    cache, key = Cache(private_cache), entry().key
    cache.put(using(OUTDATED))
    miss = explain_miss(cache, key)
    assert cache.get(key) is None
    assert miss.stale and miss.reason.endswith(f"numpy 0.1, not {np.__version__}")
    assert [item.problem for item, _ in stale_items(cache, PLATFORM)] == [key.problem]

    Cache(tmp_path).put(entry())
    assert Cache(private_cache, [tmp_path]).get(key).winner == entry().winner


def test_an_outdated_import_does_not_replace_a_winner_that_runs(private_cache, tmp_path):
    cache, ours = Cache(private_cache), replace(entry(), needs_rebuild=True)
    cache.put(ours)
    write_bundle(tmp_path / "plans.zip", [using(OUTDATED)])
    (imported,) = import_bundle(tmp_path / "plans.zip", cache, trust=True)
    assert imported.status == "unusable" and "numpy 0.1" in imported.reason
    assert cache.get(ours.key).winner == ours.winner


@pytest.mark.parametrize(("installed", "trust"), [(False, False), (False, True), (True, False)])
def test_an_import_says_when_its_code_cannot_be_made_again(
    installed, trust, monkeypatch, private_cache, tmp_path
):
    library = "numpy" if installed else "not_installed"
    monkeypatch.setattr(TritonStage, "traits", replace(TritonStage.traits, library=library))
    (triton,) = (each for each in formulations(entry().key.problem) if each.name == "triton")
    cache = Cache(private_cache)
    write_bundle(tmp_path / "plans.zip", [running(entry(), triton)])
    (imported,) = import_bundle(tmp_path / "plans.zip", cache, trust=trust)
    is_stuck = not installed and not trust
    assert imported.status == "added"
    assert (f"without {library}" in imported.reason) == is_stuck
    assert len(missed_items(cache, PLATFORM)) == is_stuck


def test_only_an_entry_that_the_first_release_could_not_run_has_the_second_version():
    kernel = CompiledKernel(b"code", "name", (1, 1, 1), (32, 1, 1), dependent=True)
    sequence = KernelSequence((Launch(kernel, (Argument(0), Argument(NULL))),), 64)
    for binary, version in ((kernel, 1), (sequence, 2)):
        program = replace(entry().program, binaries=(binary,))
        data = encode(replace(entry(), program=program))
        assert data.startswith(preamble(version)) and b'libraries":[' not in data
        assert read_entry(io.BytesIO(data)).program == program
