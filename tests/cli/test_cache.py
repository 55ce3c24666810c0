import pytest

from knob_spaces.limits import Limits
from tests.cache.samples import conv, entry
from tuner.cache import Cache


@pytest.fixture
def stored(cli):
    entries = [entry(name="[red]fc\x1b[2J"), entry(conv()), entry(conv(), limits=Limits(2**20))]
    for each in entries:
        Cache(cli.cache).put(each)
    return entries


def test_an_empty_cache(cli):
    assert cli("cache", "list").stdout == f"0 entries in {cli.cache}\n"


def test_list(cli, stored):
    text = cli("cache", "list", without=("cupy", "cudnn")).stdout
    assert all(each.key.digest[:12] in text for each in stored)
    assert all(part in text for part in ("[red]fc\\x1b[2J", "workspace 1.0 MiB", "2.00x", "3 entries"))
    assert {each["id"] for each in cli.json("cache", "list")} == {each.key.digest for each in stored}


def test_the_option_comes_before_the_environment(cli, stored):
    assert cli.json("cache", "list", "--cache", "elsewhere") == []


def test_list_warns_of_a_damaged_entry_and_goes_on(cli, stored):
    Cache(cli.cache).path(stored[0].key).write_bytes(b"")
    done = cli("cache", "list")
    assert done.stderr.startswith("warning: cache entry")
    assert "2 entries" in done.stdout


def test_show_by_the_start_of_an_id(cli, stored):
    text = cli("cache", "show", stored[1].key.digest[:8]).stdout
    assert all(part in text for part in ("engine 7 SPLIT_K_BUF=-1 TILE_SIZE=0", "1 unsupported", "227 KiB"))


def test_show_by_name(cli, stored):
    found = cli.json("cache", "show", stored[0].name)
    assert found["winner"]["configs"] == [{"engine": 7, "knobs": {"SPLIT_K_BUF": -1, "TILE_SIZE": 0}}]
    assert (found["trials"], len(found["history"])) == (4, 3)


@pytest.mark.parametrize(("wanted", "cause"), [("layer", "matches 2 entries"), ("../*", "cache list")])
def test_show_needs_exactly_one_entry(cli, stored, wanted, cause):
    assert cause in cli("cache", "show", wanted, status=2).stderr
