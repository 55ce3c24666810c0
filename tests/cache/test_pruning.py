import os
import time

import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, conv, elsewhere, entry, matmul
from tuner.cache import Cache
from tuner.cache.format import VERSION, preamble
from tuner.cache.pruning import removals, remove
from tuner.graphs.workload import Item
from tuner.knob_spaces.limits import Limits

DAY_S = 86400


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path / "cache")
    for days in (1, 5, 9):
        cache.put(replace(entry(matmul(days), f"{days}d"), created_s=time.time() - days * DAY_S))
    return cache


def pruned(cache, **rules):
    chosen = removals(cache.folder, **rules)
    for removal in chosen:
        remove(removal, cache.folder)
    return sorted((removal.name, removal.reason) for removal in chosen)


def test_by_age(cache):
    cache.note_missed(Item("note", conv()), Limits())
    assert pruned(cache, older_than_s=3 * DAY_S) == [("5d", "age"), ("9d", "age")]
    assert pruned(cache, older_than_s=-1) == [("1d", "age"), ("note", "age")]
    assert list(cache.folder.iterdir()) == []


def test_by_size_the_oldest_go_first(cache):
    total_bytes = sum(path.stat().st_size for path in cache.folder.rglob("*.entry"))
    assert pruned(cache, most_bytes=total_bytes) == []
    assert pruned(cache, most_bytes=total_bytes - 1) == [("9d", "size")]


def test_stale_means_other_libraries_and_not_other_cards(cache):
    cache.put(elsewhere(entry(name="old"), cudnn="9.1.0"))
    cache.put(elsewhere(entry(name="neighbour"), "Another card"))
    assert pruned(cache, libraries=PLATFORM.libraries) == [("old", "stale")]


def test_damaged_entries_and_abandoned_writes_always_go(cache):
    path = cache.path(entry(matmul(1)).key)
    path.write_bytes(path.read_bytes()[:-1])
    abandoned, in_progress = (path.with_name(f".{path.stem}.{digit * 16}.tmp") for digit in "01")
    for each in (abandoned, in_progress):
        each.touch()
    os.utime(abandoned, (0, 0))
    assert pruned(cache) == [("", "abandoned"), ("", "damaged")]
    assert list(path.parent.iterdir()) == [in_progress]


def test_an_entry_goes_whichever_of_its_first_bytes_is_damaged(cache):
    path = cache.path(entry(matmul(1)).key)
    good = path.read_bytes()
    for at in range(len(preamble())):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert pruned(cache) == [("", "damaged")]


def test_only_our_own_files_are_touched(cache, tmp_path):
    outside = Cache(tmp_path / "outside")
    outside.put(linked := entry(conv()))
    target = outside.path(linked.key)
    folder = cache.path(entry(matmul(1)).key).parent
    foreign = {each / "notes.txt": b"mine" for each in (folder, *folder.parents[:2])}
    foreign[folder / f"{'a' * 32}.entry"] = b"named like ours, but not ours"
    foreign[folder / f"{'b' * 32}.entry"] = preamble(VERSION + 1)
    foreign[folder / "backup.entry"] = target.read_bytes()
    for path, data in foreign.items():
        path.write_bytes(data)
    (folder / target.name).symlink_to(target)
    (cache.folder / target.parents[1].name).symlink_to(target.parents[1])

    assert len(pruned(cache, most_bytes=0, older_than_s=0)) == 3
    assert {path: path.read_bytes() for path in foreign} == foreign
    assert (folder / target.name).is_symlink()
    assert outside.get(linked.key) == linked
