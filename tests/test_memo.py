import threading

import pytest

import tuner
from tests.cache.samples import conv, entry, matmul
from tuner import memo
from tuner.cache import Cache
from tuner.memo import Memo


def test_a_hit_is_a_plain_lookup_and_the_oldest_value_makes_room():
    table = Memo(2)
    for key in "abbc":
        table.keep(key, key)
    assert list(table) == ["b", "c"]
    assert Memo.get is dict.get


def test_a_winner_drops_its_problems_values_and_new_settings_all_that_read_them(private_cache):
    table = Memo(8)
    table.keep("matmul", 1, memo.now(), [matmul()])
    table.keep("both", 2, memo.now(), [conv(), matmul()])
    table.keep("conv", 3, memo.now(), [conv()])
    table.keep("lasting", 4)
    Cache(private_cache).put(entry(matmul()))
    assert list(table) == ["conv", "lasting"]
    with pytest.raises(tuner.InputError):
        tuner.configure(budget=-1)
    assert "conv" in table
    tuner.configure(deterministic=True)
    assert list(table) == ["lasting"]


@pytest.mark.parametrize("change", [(), (matmul(),)], ids=["settings", "winner"])
def test_a_value_that_another_thread_outdated_meanwhile_is_not_kept(change):
    table, since = Memo(8), memo.now()
    thread = threading.Thread(target=memo.forget, args=change)
    thread.start()
    thread.join()
    table.keep("old", 1, since, [matmul()])
    table.keep("new", 2, memo.now(), [matmul()])
    assert list(table) == ["new"]


def test_a_lookup_that_stores_the_winner_itself_is_kept(private_cache):
    table, since = Memo(8), memo.now()
    Cache(private_cache).put(entry(matmul()))
    table.keep("tuned on the miss", 1, since, [matmul()])
    assert table
