"""What `tune --missed` and `tune --stale` take up, with agents that stand in for cards A and B."""

import json

import pytest

from tests.cache.samples import elsewhere, entry
from tests.fleet.scenes import CARD
from tuner.cache import Cache
from tuner.cli import tune as command
from tuner.cli.app import main
from tuner.fleet.devices import LocalFleet
from tuner.graphs.workload import Item
from tuner.settings import configure

ON_A, ON_B = (elsewhere(entry(), kind) for kind in "AB")


@pytest.fixture
def tune(folder, monkeypatch, capsys):
    """Runs the command, and gives each result's card and status."""
    monkeypatch.setattr(command, "_fleet", lambda *_: LocalFleet([0, 1], service=CARD))

    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(["tune", "--devices", "0,1", "--json", *arguments])
        kinds = json.loads(capsys.readouterr().out)
        return [(kind["platform"]["device"]["name"], r["status"]) for kind in kinds for r in kind["results"]]

    return run


def test_an_entry_that_did_not_build_is_tuned_again_on_its_own_card_only(tune, private_cache, tmp_path):
    image = Cache(tmp_path / "image")
    image.put(ON_A)
    image.put(ON_B)
    configure(read_only_caches=[image.folder])
    Cache(private_cache).note_unbuildable(ON_B)
    assert tune("--missed") == [("A", "cached"), ("B", "searched")]
    assert tune("--missed") == []


@pytest.mark.parametrize("option", ["--missed", "--stale"])
def test_the_same_command_measures_its_noisy_winners_again(tune, private_cache, folder, option):
    cache = Cache(private_cache)
    cache.put(ON_A)
    cache.note_missed(Item("layer", ON_A.key.problem), ON_A.key.limits)
    (folder / "noise").touch()
    assert ("B", "searched") in tune(option)
    assert cache.get(ON_B.key).winner.noisy
    (folder / "noise").unlink()
    assert tune(option) == [("B", "searched")]
    assert not cache.get(ON_B.key).winner.noisy
