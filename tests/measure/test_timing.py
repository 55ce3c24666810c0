"""What the timer makes of its samples."""

import pytest

from tuner.measure.timing import Timer

CLEAN, DISTURBED, WORSE = [9.0, 5.0, 5.1, 5.0], [9.0, 5.0, 145.0, 300.0], [9.0, 200.0, 400.0, 900.0]


class Sampled(Timer):
    def __init__(self, batches):
        self.batches, self._events = list(batches), []

    def samples_us(self, graphs):
        return self.batches.pop(0)


@pytest.mark.parametrize(
    ("batches", "time_us", "unused"),
    [
        ([CLEAN, WORSE], 5.0, 1),
        ([DISTURBED, CLEAN, WORSE], 5.0, 1),
        ([WORSE, DISTURBED, WORSE, CLEAN], 145.0, 1),
    ],
)
def test_disturbed_samples_are_taken_again_a_few_times(batches, time_us, unused):
    timer = Sampled(batches)
    assert (timer.time(None, 3).time_us, len(timer.batches)) == (time_us, unused)
