import pytest

from tests.cache.samples import PLATFORM, conv, matmul, trial
from tuner.cli.results import Results, results_json, say_results
from tuner.errors import NoCandidateError
from tuner.knob_spaces.limits import Limits
from tuner.result import TuneFailure, TuneResult

LONG_NAME = "encoder.layers.11.attention.output.dense"


@pytest.fixture
def results():
    shared = {"problem": matmul(), "platform": PLATFORM, "limits": Limits(), "winner": trial(0)}
    finished = [
        TuneResult(name=LONG_NAME, count=3, baseline=trial(10), trials=(trial(0), trial(10)), **shared),
        TuneFailure("broken", conv(), 1, NoCandidateError("nothing fits")),
        TuneResult(name="head", count=1, baseline=trial(70), source="cached", **shared),
    ]
    return Results(finished, 4, PLATFORM, Limits(), replayed=False, elapsed_s=1.0)


def test_the_totals(results):
    found = results_json(results)
    assert found["geometric_mean_speedup"] == pytest.approx(4.0)
    assert (found["total_baseline_us"], found["total_tuned_us"], found["trials"]) == (140.0, 40.0, 2)
    assert found["counts"] == {"searched": 1, "cached": 1, "replayed": 0, "failed": 1, "unfinished": 1}
    assert found["results"][1]["error"] == "nothing fits"


def test_the_table_fits_80_columns_with_nothing_cut(results, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    say_results(results)
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in (LONG_NAME, "20.0 us", "2.00x", "227 KiB", "engine 7", "Test card"))


def test_a_pipe_gets_each_problem_and_its_knobs_on_one_line(results, capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    say_results(results)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if LONG_NAME in line)
    assert line.endswith("engine 7 SPLIT_K_BUF=-1 TILE_SIZE=0")
