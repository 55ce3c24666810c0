import json
import zipfile

import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, conv, elsewhere, entry, noisy, running
from tests.problems import problem
from tuner.cache import Cache
from tuner.cache.bundle import FORMAT, import_bundle, write_bundle
from tuner.cache.format import encode
from tuner.errors import InputError, TunerError
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.retired import retired
from tuner.graphs.stages import Ref
from tuner.graphs.workload import Item
from tuner.knob_spaces.engines import EngineConfig


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plans.zip"


def merge(path, cache, entries, **options):
    write_bundle(path, entries)
    return list(import_bundle(path, cache, **options))


def craft(path, members, compression=zipfile.ZIP_DEFLATED, **manifest):
    stated = {"entries": len(members), "unpacked_bytes": sum(map(len, members.values()))}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": FORMAT, "version": 1} | stated | manifest))
        for name, data in members.items():
            archive.writestr(name, data, compression)


def member(each):
    return {f"entries/{each.key.digest}.entry": encode(each)}


def test_native_code_is_dropped_unless_trusted(path, cache):
    stored = entry()
    assert merge(path, cache, [stored])[0].status == "added"
    bare = replace(stored, program=replace(stored.program, binaries=(None,)), needs_rebuild=True)
    assert cache.get(stored.key) == bare
    assert stored.program.binaries[0].code not in cache.path(stored.key).read_bytes()
    assert merge(path, cache, [stored], trust=True)[0].status == "added"
    assert cache.get(stored.key) == stored


def test_what_is_there_is_kept_and_what_is_for_elsewhere_is_unusable(path, cache):
    cache.put(entry(name="ours"))
    entries = [entry(name="theirs"), entry(conv()), elsewhere(entry(), cudnn="9.1.0")]
    results = merge(path, cache, entries, device=PLATFORM.device, libraries=PLATFORM.libraries)
    assert [each.status for each in results] == ["kept", "added", "unusable"]
    assert results[2].reason.startswith("tuned for cuDNN 9.1.0, not 9.19.0;")
    assert [cache.get(each.key).name for each in entries] == ["ours", "layer", "layer"]
    merge(path, cache, entries, replace=True)
    assert cache.get(entry().key).name == "theirs"


def test_a_clean_winner_replaces_a_noisy_one_and_never_the_reverse(path, cache):
    cache.put(noisy(entry(name="ours")))
    assert merge(path, cache, [noisy(entry())], trust=True)[0].status == "kept"
    assert merge(path, cache, [entry(name="clean")])[0].status == "added"
    assert merge(path, cache, [noisy(entry())], trust=True)[0].status == "kept"
    assert cache.get(entry().key).name == "clean"


def test_a_missed_problem_stays_noted_until_a_usable_entry_comes(path, cache):
    key, here = entry().key, {"device": PLATFORM.device, "libraries": PLATFORM.libraries}
    cache.note_missed(Item("layer", key.problem), key.limits)
    merge(path, cache, [elsewhere(entry(), "Other")], **here)
    assert len(cache.missed()) == 1
    merge(path, cache, [entry()], **here)
    assert cache.missed() == []


def out_of_bounds():
    formulation = entry().program.formulation
    stage = replace(formulation.stages[0], refs=(Ref(0), Ref(1), Ref(2, 2**20)))
    return running(entry(), replace(formulation, stages=(stage,)))


@pytest.mark.parametrize(
    ("words", "name"), [("direction=dgrad", "as_forward"), ("groups=4", "channels_first")]
)
def test_a_retired_formulation_is_not_offered_but_needs_no_trust(words, name, path, cache):
    layer = problem(f"conv n=2 c=16 h=9 w=9 k=16 r=3 s=3 {words}")
    (old,) = retired(layer)
    assert old.name == name and name not in {each.name for each in formulations(layer)}
    stored = running(entry(layer), old, entry().program.configs * len(old.stages))
    assert [each.status for each in merge(path, cache, [stored])] == ["added"]


def test_stages_that_this_release_does_not_make_are_stored_only_on_trust(path, cache):
    other = out_of_bounds()
    unusable, added = merge(path, cache, [other, entry(conv())])
    assert (unusable.status, added.status) == ("unusable", "added")
    assert all(way in unusable.reason for way in ("--trust", "tune --missed"))
    assert cache.get(other.key) is None
    assert [(item.problem, limits) for item, limits in cache.missed()] == [
        (other.key.problem, other.key.limits)
    ]

    assert merge(path, cache, [other], trust=True)[0].status == "added"
    assert (cache.get(other.key), cache.missed()) == (other, [])
    assert merge(path, cache, [other], replace=True)[0].status == "kept"


def test_a_formulation_is_known_by_its_stages_and_not_its_name(path, cache):
    renamed = running(entry(), replace(entry().program.formulation, name="an earlier name"))
    assert merge(path, cache, [renamed])[0].status == "added"


def denied():
    gradient = problem("conv n=2 c=8 h=9 w=9 k=8 r=3 s=3 direction=dgrad")
    return running(entry(gradient), configs=(EngineConfig(23),))


@pytest.mark.parametrize(
    ("bad", "trust", "cause"),
    [
        (denied(), False, "engine 23 is denied"),
        (denied(), True, "engine 23 is denied"),
        (running(entry(), configs=(EngineConfig(1), EngineConfig(2))), True, "one config for each stage"),
        (running(entry(), configs=(EngineConfig.of(1, {"STAGES": 2**40}),)), False, "32 bits"),
        (replace(entry(), winner=entry().baseline), False, "not its winner"),
        (replace(entry(), winner=replace(entry().winner, time_us=0.0)), False, "times"),
        (replace(entry(), created_s=1e300), False, "times"),
    ],
)
def test_an_unsafe_entry_is_refused_and_the_rest_are_added(path, cache, bad, trust, cause):
    refused, added = merge(path, cache, [bad, entry(conv())], trust=trust)
    assert (refused.status, added.status) == ("refused", "added")
    assert cause in refused.reason
    assert [each.key for each in cache.entries()] == [entry(conv()).key]


def test_no_name_in_a_bundle_chooses_a_path(path, cache, tmp_path):
    data = encode(entry())
    names = ["../outside", str(tmp_path / "absolute"), "entries/../../up.entry", f"entries/{'0' * 32}.entry"]
    craft(path, dict.fromkeys(names, data))
    assert [each.status for each in import_bundle(path, cache)] == ["refused"] * 4
    assert list(tmp_path.iterdir()) == [path]


def test_a_bundle_cannot_unpack_past_the_limit_or_its_stated_size(path, cache):
    members = member(entry()) | {"zeros": bytes(2**22)}
    craft(path, members)
    with pytest.raises(InputError, match="over the limit of 1048576"):
        list(import_bundle(path, cache, most_bytes=2**20))
    craft(path, members, unpacked_bytes=10)
    with pytest.raises(InputError, match="manifest states"):
        list(import_bundle(path, cache))
    craft(path, member(entry()), zipfile.ZIP_BZIP2)
    assert "not deflate" in next(import_bundle(path, cache)).reason
    assert not cache.folder.exists()


def test_no_flipped_bit_or_cut_gets_a_wrong_entry_in(path, cache):
    write_bundle(path, [stored := entry()])
    good, caught = path.read_bytes(), 0
    flips = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
    for data in (*flips, *(good[:at] for at in range(0, len(good), 11))):
        path.write_bytes(data)
        try:
            caught += any(each.status == "refused" for each in import_bundle(path, cache, trust=True))
        except InputError:
            caught += 1
        assert cache.get(stored.key) in (None, stored)
        cache.discard(stored.key)
    assert caught > len(good) * 0.8


def test_equal_entries_give_equal_bytes(path, tmp_path):
    entries = [entry(), entry(conv())]
    for each in (path, tmp_path / "again.zip"):
        write_bundle(each, entries)
    assert path.read_bytes() == (tmp_path / "again.zip").read_bytes()


def test_a_cache_that_cannot_be_written_fails_the_import(path):
    with pytest.raises(TunerError, match="cannot be written"):
        merge(path, Cache(path / "cache"), [entry()])
