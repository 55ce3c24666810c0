"""The default sampler on recorded H100 times of layers that it was not developed on."""

import pytest

from bench.search.quality import LAYERS, half, runs, summary
from tuner.measure.recording import read_recording
from tuner.search.budget import Budget


@pytest.fixture(scope="module")
def replayed():
    recording = read_recording(LAYERS)
    problems = half(recording, held_out=True)
    return lambda seconds: summary(list(runs(recording, problems, Budget(seconds), seed=0)))


@pytest.mark.parametrize(("seconds", "most_percent"), [(0.5, 10.0), (2.0, 1.5)])
def test_the_winners_are_near_the_best_recorded_times(replayed, seconds, most_percent):
    figures = replayed(seconds)
    assert 0 <= figures["percent_above_best"] <= most_percent
    assert figures["seconds"] <= 1.2 * seconds
