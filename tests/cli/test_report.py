import json

import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, entry
from tests.problems import problem
from tuner.cache import Cache
from tuner.knob_spaces.limits import Limits
from tuner.measure.recording import SHIPPED_RECORDING

HOSTILE = "[bold]x[/bold]\x1b[2J\x9b\u202e"


def product(m):
    return problem(f"matmul m={m} n=16 k=32")


@pytest.fixture
def filled(cli):
    """Each entry has a count of 3, a baseline of 20 us and a winner of 10 us."""
    first = entry(product(8))
    other_card = replace(PLATFORM, device=replace(PLATFORM.device, name=HOSTILE))
    for each in (
        first,
        entry(product(16)),
        entry(product(8), limits=Limits(deterministic=True)),
        replace(first, key=replace(first.key, platform=other_card)),
    ):
        assert Cache(cli.cache).put(each)
    return cli


def sections(cli):
    return json.loads((cli.folder / "r.json").read_text())["sections"]


def test_cards_and_limits_are_not_added_together(filled):
    out = filled("report", "-o", "r.json", without=("cudnn", "cupy", "plotly", "optuna")).stdout
    assert [section["total_tuned_us"] for section in sections(filled)] == [60, 30, 30]
    assert r"[bold]x[/bold]\x1b[2J\x9b\u202e" in out and out.replace("\n", "").isprintable()


def test_a_workload_brings_its_names_and_counts_and_is_told_what_is_missing(filled):
    (filled.folder / "w.csv").write_text(f"name,m,n,k,count\nmine,8,16,32,7\n{HOSTILE},24,16,32,1\n")
    errors = filled("report", "w.csv", "-o", "r.json", status=1).stderr
    assert r"lacks 1 problem: [bold]x[/bold]\x1b" in errors and errors.replace("\n", "").isprintable()
    assert len(sections(filled)) == 3
    for section in sections(filled):
        assert section["total_tuned_us"] == 70
        assert [(r["name"], r["status"]) for r in section["results"]] == [
            ("mine", "cached"),
            (HOSTILE, "missing"),
        ]


def test_the_workload_is_not_overwritten(filled):
    (workload := filled.folder / "w.csv").write_text("m,n,k\n8,16,32\n")
    assert "would replace" in filled("report", "w.csv", "-o", "./w.csv", status=2).stderr
    assert workload.read_text() == "m,n,k\n8,16,32\n"


def test_an_empty_cache_writes_nothing(cli):
    assert "has no entries" in cli("report", "-o", "r.json", status=1).stderr
    assert not (cli.folder / "r.json").exists()


def test_a_page_without_plotly_says_what_to_install(filled):
    assert "pip install plotly" in filled("report", without=("plotly",), status=3).stderr


def test_a_replay_is_labelled(cli):
    assert "REPLAYED" in cli("report", "--replay", SHIPPED_RECORDING, "-o", "r.json").stdout
    (section,) = sections(cli)
    assert section["replayed"] and {result["status"] for result in section["results"]} == {"replayed"}
