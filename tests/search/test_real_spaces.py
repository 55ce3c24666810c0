"""The spaces that users get from the real cuDNN, held to those that a search is given."""

import pytest

import tuner
from tuner.knob_spaces.ladders import check_belongs, reduce
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.providers.cudnn.planner import Planner

RECORDING = read_recording(SHIPPED_RECORDING)
PROBLEM = RECORDING.items[0].problem


def test_the_space_that_a_user_gets_belongs_to_the_one_that_a_runner_gives():
    whole = Planner.for_profile("h200").space(PROBLEM)
    check_belongs(tuner.knob_space(tuner.Graph.from_problem(PROBLEM), "h200"), whole)
    check_belongs(reduce(whole), whole)
    check_belongs(whole, reduce(whole))


def test_the_space_of_another_operation_is_refused():
    planner = Planner.for_profile("h200")
    other = next(item.problem for item in RECORDING.items if item.problem.op == "conv_dgrad")
    with pytest.raises(tuner.InputError, match="does not have"):
        check_belongs(planner.space(other), planner.space(PROBLEM))
