import os

import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, conv, elsewhere, entry, noisy, on
from tuner.cache import Cache
from tuner.cli.app import main
from tuner.graphs.builder import Graph
from tuner.knob_spaces.limits import Limits
from tuner.providers.platform import libraries
from tuner.settings import configure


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


def test_list_tells_apart_entries_that_differ_in_any_library(cli):
    for each in (entry(), elsewhere(entry(), cublaslt="13.2.0")):
        Cache(cli.cache).put(each)
    headings = {line for line in cli("cache", "list").stdout.splitlines() if "limits:" in line}
    assert len(headings) == 2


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
    assert "stage 1        cuDNN computes" in text


def test_show_by_name(cli, stored):
    found = cli.json("cache", "show", stored[0].name)
    assert found["winner"]["configs"] == [{"engine": 7, "knobs": {"SPLIT_K_BUF": -1, "TILE_SIZE": 0}}]
    assert (found["trials"], len(found["history"])) == (4, 3)


@pytest.mark.parametrize(("wanted", "cause"), [("layer", "matches 2 entries"), ("../*", "cache list")])
def test_show_needs_exactly_one_entry(cli, stored, wanted, cause):
    assert cause in cli("cache", "show", wanted, status=2).stderr


def test_list_matches_and_stops_at_a_limit(cli, stored):
    assert len(cli.json("cache", "list", "--match", "CONV")) == 2
    assert f"after 1 entry; {cli.cache} holds 2 problems" in cli("cache", "list", "--limit", 1).stdout


def test_export_a_workload_then_import_it(cli):
    here = on(replace(PLATFORM, libraries=libraries()), entry())
    Cache(cli.cache).put(here)
    Cache(cli.cache).put(elsewhere(entry(), "Other"))
    Cache(cli.cache).put(entry(conv()))
    (cli.folder / "layer.json").write_text(Graph.from_problem(here.key.problem).to_json())
    done = cli(
        "cache", "export", "plans.zip", "layer.json", "matmul m=1 n=1 k=1", "--device", "test", status=1
    )
    assert "Wrote 1 entry" in done.stdout
    assert "lacks 1 of 2 problems" in done.stderr

    target = Cache(cli.folder / "target")
    target.put(here)
    Cache(cli.cache).put(old := elsewhere(entry(conv(4)), cudnn="9.0.1"))
    Cache(cli.cache).put(new := on(here.key.platform, entry(conv(5))))
    assert cli.json("cache", "export", "plans.zip")["entries"] == 5
    done = cli("cache", "import", "plans.zip", "--cache", target.folder)
    assert all(part in done.stdout for part in ("cuDNN 9.0.1, not", "1 kept", "0 refused", "--trust"))
    assert all(target.get(each.key).needs_rebuild for each in (old, new))


def test_a_noisy_winner_is_marked_wherever_it_shows(cli):
    Cache(cli.cache).put(noisy(entry(name="disturbed")))
    Cache(cli.cache).put(entry(conv(), name="clean"))
    listed = cli("cache", "list").stdout
    assert "disturbed (noisy)" in listed and listed.count("(noisy)") == 1
    assert "other work" in cli("cache", "show", "disturbed").stdout
    assert "other work" not in cli("cache", "show", "clean").stdout
    assert "1 of the 2 were timed beside other work" in cli("cache", "export", "plans.zip").stderr


def test_export_does_not_take_a_gpus_number_for_part_of_a_name(cli):
    Cache(cli.cache).put(elsewhere(entry(), "RTX 4090"))
    assert "--device here" in cli("cache", "export", "plans.zip", "--device", 0, status=2).stderr
    assert cli.json("cache", "export", "plans.zip", "--device", 4090)["entries"] == 1
    assert "on --device h100" in cli("cache", "export", "plans.zip", "--device", "h100", status=1).stderr


def test_sharing_opens_a_new_cache_and_says_how_to_open_an_old_one(cli, stored):
    cli("cache", "export", "plans.zip")
    assert cli("cache", "import", "plans.zip", "--shared-cache", "--cache", "new").stderr == ""
    assert (cli.folder / "new").stat().st_mode & 0o777 == 0o770
    assert cli("cache", "import", "plans.zip", "--shared-cache", "--replace").stderr.count("chmod -R") == 1
    assert cli.cache.stat().st_mode & 0o777 == 0o700


def test_export_never_replaces_a_file_that_is_not_a_bundle(cli, stored):
    (cli.folder / "model.csv").write_text("mine")
    assert "left untouched" in cli("cache", "export", "model.csv", status=2).stderr
    assert "not a whole bundle" in cli("cache", "import", "model.csv", status=2).stderr
    assert (cli.folder / "model.csv").read_text() == "mine"


def test_verify_does_not_pass_a_folder_that_is_not_there(cli):
    assert "does not exist" in cli("cache", "verify", "--cache", cli.folder / "mistyped", status=2).stderr


def test_verify_does_not_pass_a_read_only_cache_that_is_not_there(cli, stored):
    layers = {"CUDNN_TUNER_READ_ONLY_CACHES": "mistyped"}
    assert "mistyped does not exist" in cli("cache", "verify", env=layers, status=2).stderr


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("depth", range(3))
def test_verify_does_not_pass_a_folder_that_it_cannot_read(
    cli, stored, monkeypatch, capsys, depth, read_only
):
    closed, access = str(Cache(cli.cache).path(stored[0].key).parents[depth]), os.access
    # No mode closes a folder to root.
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != closed and access(path, mode))
    configure(read_only_caches=[cli.cache] * read_only)
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "verify", "--cache", str(cli.folder / "empty" if read_only else cli.cache)])
    assert f"{closed} cannot be read" in capsys.readouterr().err


def test_verify_finds_damage_and_prune_removes_it(cli, stored):
    path = Cache(cli.cache).path(stored[0].key)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    done = cli("cache", "verify", status=1)
    assert "only the checksums" in done.stderr
    assert all(part in done.stdout for part in (str(path), "2 intact, 1 damaged"))

    assert "Would remove 3 files" in cli("cache", "prune", "--older-than", "0s", "--dry-run").stdout
    assert cli.json("cache", "prune", "--older-than", "30d")["counts"] == {"damaged": 1}
    assert cli.json("cache", "verify")["counts"]["intact"] == 2
    assert "such as 30d" in cli("cache", "prune", "--older-than", "30", status=2).stderr
