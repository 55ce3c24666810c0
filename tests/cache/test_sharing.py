"""Layers, locks, permissions, notes of missed problems, and what a miss says."""

import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

import tuner
from tests.cache.processes import files, finish, start
from tests.cache.samples import PLATFORM, conv, elsewhere, entry, matmul
from tests.problems import problem
from tuner.cache import Cache, explain_miss, misses, open_cache, stale_items
from tuner.cache.locks import MARKER
from tuner.errors import CacheWarning
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits
from tuner.settings import current

pytestmark = pytest.mark.filterwarnings("error::tuner.errors.CacheWarning")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def test_read_only_caches_lie_under_the_writable_one(cache, tmp_path):
    cache.put(entry(name="baked"))
    cache.put(entry(conv(), name="only baked"))
    before = {path: path.read_bytes() for path in files(cache)}
    tuner.configure(read_only_caches=[tmp_path / "absent", cache.folder])
    layered = open_cache(current())
    assert layered.get(entry().key).name == "baked"
    layered.put(entry(name="fresh"))
    assert layered.get(entry().key).name == "fresh"
    assert sorted(summary.name for summary in layered.summaries()) == ["fresh", "only baked"]
    assert {path: path.read_bytes() for path in files(cache)} == before

    layered.path(entry().key).write_bytes(b"")
    with pytest.warns(CacheWarning, match="damaged"):
        assert layered.get(entry().key).name == "baked"


def test_a_shared_cache_is_open_to_its_group_whoever_writes_next(cache):
    Cache(cache.folder, shared=True).put(entry())
    cache.put(entry(conv()))
    cache.note_missed(Item("late", matmul(7)), Limits())
    paths = [cache.folder, *cache.folder.rglob("*")]
    assert {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in paths} == {(True, 0o2770), (False, 0o660)}


def test_processes_tune_each_problem_once_between_them(cache, tmp_path):
    code = f"""
        import time
        for each in (entry(matmul(m)) for m in range(1, 6)):
            with cache.lock(each.key):
                if cache.get(each.key) is None:
                    with open({str(tmp_path / "log")!r}, "a") as log:
                        print(each.key.digest, file=log)
                    time.sleep(0.2)
                    cache.put(each)
    """
    for process in [start(cache, code) for _ in range(3)]:
        finish(process)
    assert len((tmp_path / "log").read_text().split()) == 5


def taker(cache, key):
    """An event that is set once another thread has had the lock."""
    taken = threading.Event()

    def take():
        with cache.lock(key):
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    return taken


def test_a_lock_holds_off_threads_but_not_other_keys_or_its_own_holder(cache):
    with cache.lock(entry().key):
        with Cache(cache.folder).lock(entry().key):
            same = taker(cache, entry().key)
        assert taker(cache, entry(conv()).key).wait(30)
        assert not same.wait(0.2)
    assert same.wait(30)


def test_a_killed_holder_frees_its_lock_even_if_its_forked_child_lives(cache):
    code = f"""
import os, sys
from tests.cache.samples import entry
from tuner.cache import Cache
with Cache({str(cache.folder)!r}).lock(entry().key):
    if os.fork() == 0:
        print("held", flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        taken = taker(cache, entry().key)
        assert not taken.wait(0.2)
        holder.kill()
        assert taken.wait(30)
    assert os.listdir(cache.folder) == [MARKER]


def test_a_folder_that_gives_no_lock_does_not_stop_the_work(tmp_path):
    (tmp_path / "file").write_text("in the way")
    assert taker(Cache(tmp_path / "file" / "cache"), entry().key).wait(30)


def test_a_missed_problem_is_noted_once_until_it_is_stored(cache):
    wanted = [(Item("a", matmul()), Limits()), (Item("b", matmul()), Limits(deterministic=True))]
    for item, limits in wanted * 2:
        cache.note_missed(item, limits)
    assert sorted(cache.missed(), key=lambda each: each[0].name) == wanted
    cache.put(entry())
    assert cache.missed() == wanted[1:]


def test_notes_are_bounded(cache, monkeypatch):
    monkeypatch.setattr(misses, "MOST_NOTES", 3)
    with pytest.warns(CacheWarning, match="tune --missed"):
        for m in range(1, 6):
            cache.note_missed(Item("", matmul(m)), Limits())
    assert len(files(cache)) == 3


@pytest.mark.parametrize(("text", "cause"), [("{", "cannot be read"), ('{"version": 9}', "version 9")])
def test_a_note_that_cannot_be_read_is_skipped(cache, text, cause):
    cache.note_missed(Item("", matmul()), Limits())
    files(cache)[0].write_text(text)
    with pytest.warns(CacheWarning, match=cause):
        assert cache.missed() == []


def test_an_untuned_entry_is_never_stored(cache):
    with pytest.raises(ValueError, match="untuned"):
        cache.put(replace(entry(), tuned=False))


@pytest.mark.parametrize(
    ("stored", "changed", "words"),
    [
        (entry(conv()), (), "not cached under any key"),
        (elsewhere(entry(), cudnn="9.10.2"), ("libraries",), "cuDNN 9.10.2, not 9.19.0"),
        (elsewhere(entry(), "Old card"), ("device",), "Old card, not Test card"),
        (entry(limits=Limits(1024)), ("limits",), "max_workspace=1024, not None"),
        (elsewhere(entry(limits=Limits(cold_l2=True)), cublaslt="1.0.0"), ("libraries", "limits"), "cold_l2"),
        (entry(problem("matmul m=64 n=16 k=32 bias=1")), ("problem",), "fused steps"),
    ],
)
def test_a_miss_says_which_part_of_the_key_changed(cache, stored, changed, words):
    cache.put(stored)
    miss = explain_miss(cache, entry().key)
    assert miss.changed == changed
    assert words in miss.reason


def test_a_miss_is_explained_by_the_nearest_entry(cache):
    for each in (elsewhere(entry(), "Old card", cudnn="9.1.0"), elsewhere(entry(), frontend="1.0.0")):
        cache.put(each)
    assert explain_miss(cache, entry().key).reason.endswith("for cuDNN frontend 1.0.0, not 1.35.1")


def test_stale_items_are_those_cached_only_for_other_platforms(cache):
    limited = entry(limits=Limits(0))
    old = [elsewhere(each, cudnn="9.1.0") for each in (entry(), limited)]
    for each in (entry(), entry(conv()), *old, elsewhere(limited, "Old card")):
        cache.put(each)
    assert stale_items(cache, PLATFORM) == [(Item("layer", matmul(), 3), Limits(0))]
