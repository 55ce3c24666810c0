import os
import stat

import pytest
from msgspec.structs import replace

from tests.cache.processes import files, finish, start
from tests.cache.samples import PLATFORM, conv, entry, matmul
from tuner.cache import Cache
from tuner.cache.format import VERSION, preamble
from tuner.errors import CacheWarning
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome

pytestmark = pytest.mark.filterwarnings("error::tuner.errors.CacheWarning")


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "outer" / "cache")


@pytest.mark.parametrize("problem", [matmul(), conv()])
def test_an_entry_comes_back_from_one_file(cache, problem):
    stored = entry(problem, code_bytes=2**20)
    assert cache.put(stored)
    assert files(cache) == [cache.path(stored.key)]
    assert cache.get(stored.key) == stored


def test_an_entry_that_was_read_can_be_stored_elsewhere(cache, tmp_path):
    cache.put(stored := entry())
    Cache(tmp_path).put(cache.get(stored.key))
    assert Cache(tmp_path).path(stored.key).read_bytes() == cache.path(stored.key).read_bytes()


def test_unsupported_trials_are_counted_but_not_kept(cache):
    cache.put(entry())
    found = cache.get(entry().key)
    assert found.outcomes == {"timed": 2, "unsupported": 1, "wrong": 1}
    assert [trial.outcome for trial in found.trials] == [Outcome.TIMED, Outcome.WRONG, Outcome.TIMED]


def test_reading_creates_nothing(cache):
    assert cache.get(entry().key) is None
    assert list(cache.entries()) == []
    assert not cache.folder.parent.exists()


@pytest.mark.parametrize(
    "change",
    [
        {"problem": matmul(65)},
        {"alignment_bytes": 2},
        {"limits": Limits(max_workspace_bytes=0)},
        {"limits": Limits(max_shared_memory_bytes=1024)},
        {"limits": Limits(deterministic=True)},
        {"limits": Limits(allow_tf32=True)},
        {"platform": replace(PLATFORM, device=replace(PLATFORM.device, multiprocessors=114))},
        *(
            {"platform": replace(PLATFORM, libraries=replace(PLATFORM.libraries, **{name: "99.0.0"}))}
            for name in ("cudnn", "cublaslt", "frontend")
        ),
    ],
)
def test_every_part_of_the_key_matters(cache, change):
    cache.put(entry())
    assert cache.get(replace(entry().key, **change)) is None


def test_a_later_winner_replaces_an_earlier_one(cache):
    cache.put(entry(name="first"))
    cache.put(entry(name="second"))
    assert [found.name for found in cache.entries()] == ["second"]


def test_other_keys_and_similar_problems_lie_close_by(cache):
    stored = [entry(conv()), entry(conv(), limits=Limits(0)), entry(conv(4)), entry(matmul())]
    for each in stored:
        cache.put(each)
    assert {summary.key for summary in cache.summaries(conv())} == {each.key for each in stored[:2]}
    assert {summary.key for summary in cache.summaries()} == {each.key for each in stored}
    families = [cache.path(each.key).parents[1] for each in stored]
    assert families[0] == families[2] != families[3]


def test_files_that_are_not_entries_are_ignored(cache):
    cache.put(stored := entry())
    for folder in cache.path(stored.key).parents[:3]:
        (folder / "notes.txt").write_text("mine")
    assert list(cache.entries()) == [stored]


def test_every_flipped_bit_and_every_cut_is_a_miss_with_a_warning(cache):
    cache.put(stored := entry())
    path = cache.path(stored.key)
    good = path.read_bytes()
    flips = [good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :] for at in range(len(good))]
    for data in (*flips, *(good[:at] for at in range(0, len(good), 7)), good + b"\0"):
        path.write_bytes(data)
        with pytest.warns(CacheWarning, match="damaged"):
            assert cache.get(stored.key) is None
    assert cache.put(stored)
    assert cache.get(stored.key) == stored


def test_an_entry_under_another_keys_name_is_a_miss(cache):
    wanted, other = entry(), entry(limits=Limits(0))
    cache.put(other)
    cache.path(other.key).rename(cache.path(wanted.key))
    with pytest.warns(CacheWarning, match="another key"):
        assert cache.get(wanted.key) is None


def test_a_newer_version_is_refused_by_name_and_left_untouched(cache):
    cache.put(stored := entry())
    cache.path(stored.key).write_bytes(newer := preamble(VERSION + 1) + b"a layout yet to come")
    with pytest.warns(CacheWarning, match=f"format version {VERSION + 1}"):
        assert cache.get(stored.key) is None
    with pytest.warns(CacheWarning, match=f"untouched.*format version {VERSION + 1}"):
        assert not cache.put(stored)
    assert cache.path(stored.key).read_bytes() == newer


def test_new_folders_are_private_and_old_ones_are_left_alone(cache, tmp_path):
    tmp_path.chmod(0o755)
    cache.put(stored := entry())
    modes = [stat.S_IMODE(folder.stat().st_mode) for folder in cache.path(stored.key).parents[:5]]
    assert modes == [0o700] * 4 + [0o755]


def test_a_folder_that_cannot_be_made_is_a_warning(cache):
    cache.folder.parent.write_text("a file in the way")
    with pytest.warns(CacheWarning, match="not stored"):
        assert not cache.put(entry())
    assert cache.get(entry().key) is None


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to read-only folders")
def test_a_read_only_folder_is_a_warning(cache):
    cache.put(stored := entry())
    cache.folder.chmod(0o500)
    with pytest.warns(CacheWarning, match="Permission denied"):
        assert not cache.put(entry(conv()))
    assert cache.get(stored.key) == stored


def test_a_write_that_runs_out_of_room_keeps_the_old_entry(cache):
    cache.put(stored := entry())
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))
        assert not cache.put(entry(code_bytes=2**20))
    """
    assert "CacheWarning: the winner was not stored" in finish(start(cache, code))
    assert files(cache) == [cache.path(stored.key)]
    assert cache.get(stored.key) == stored


def test_processes_that_share_a_key_never_read_a_torn_entry(cache):
    code = """
        import warnings
        warnings.simplefilter("error")
        mine = entry(name="{size}", code_bytes={size})
        for _ in range(100):
            assert cache.put(mine)
            found = cache.get(mine.key)
            assert len(found.program.binaries[0].code) == int(found.name)
    """
    for process in [start(cache, code.format(size=size)) for size in (10, 50_000, 200_000)]:
        finish(process)
    assert len(files(cache)) == 1


@pytest.mark.parametrize("name", ["../../up", "卷积\n[bold]", "undecodable \udcff"])
def test_any_name_can_be_stored(cache, name):
    assert cache.put(entry(name=name))
    assert cache.get(entry().key).name == name.replace("\udcff", "?")
