"""The default search on recorded H100 times, with priors that never saw the layer's network."""

import gzip
from contextlib import nullcontext

import msgspec
import pytest

from bench.search import short_live, survey
from bench.search.composed import Composed, ComposedRunner
from bench.search.priors import MOST_BYTES, RECORDINGS, layers_in, made
from bench.search.quality import LAYERS, half, runs, summary
from bench.search.short import sources
from tuner.measure.recording import read_recording
from tuner.search.budget import Budget
from tuner.search.priors import SHIPPED_PRIORS


@pytest.fixture(scope="module")
def recording():
    return read_recording(LAYERS)


@pytest.fixture(scope="module")
def replayed(recording):
    problems, cases = half(recording, held_out=True), sources(recording)
    return lambda case, seconds, ahead=False: summary(
        list(runs(recording, problems, Budget(seconds), seed=0, priors=cases[case], ahead=ahead))
    )


@pytest.mark.parametrize(
    ("case", "seconds", "most_percent"),
    [("no priors", 0.5, 10.0), ("no priors", 2.0, 1.5), ("misleading priors", 2.0, 1.5)],
)
def test_the_winners_are_near_the_best_recorded_times(replayed, case, seconds, most_percent):
    figures = replayed(case, seconds)
    assert 0 <= figures["percent_above_best"] <= most_percent
    assert figures["seconds"] <= 1.2 * seconds


def test_priors_bring_a_short_search_that_was_compiled_for_near_the_best(replayed):
    informed, plain = (replayed(case, 0.3, ahead=True) for case in ("priors", "no priors"))
    assert informed["percent_above_best"] <= min(6.0, 0.75 * plain["percent_above_best"])
    assert informed["seconds"] <= 0.3


def test_the_shipped_priors_are_those_of_the_recordings():
    shipped = SHIPPED_PRIORS.read_bytes()
    assert len(shipped) < MOST_BYTES
    fresh = msgspec.json.encode([made(*each) for each in layers_in(RECORDINGS)])
    assert gzip.decompress(shipped) == fresh, "run python -m bench.search.priors"


def test_a_survey_makes_priors_and_the_live_comparison_runs(recording, monkeypatch):
    layers = [*map(Composed, recording.problems[:2])]
    runner, items = ComposedRunner(recording, layers), recording.items[:2]
    monkeypatch.setattr(survey.ahead, "start", lambda *_: None)
    monkeypatch.setattr(survey.time, "monotonic", runner.now_s)
    *_, surveyed = survey.surveyed(items, 1.5, lambda: nullcontext(runner))
    monkeypatch.undo()
    priors = made(recording.platform, map(Composed, surveyed.problems))
    assert surveyed.items == items and any(each.gains for seen in priors.stages.values() for each in seen)

    def prepare(likely):
        runner.prepared = [(each.stage, each.config) for each in likely]

    figures = short_live.summary([short_live.compared(runner, items[0], priors, 0.3, prepare)])
    assert (
        figures["short"]["percent_above_long"] > figures["short, compiled ahead"]["percent_above_long"] >= 0
    )
