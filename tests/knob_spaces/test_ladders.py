from contextlib import suppress

import pytest
from msgspec.structs import replace

from tests.search.synthetic import SPACE, config, conv_graph
from tuner.errors import UnsupportedError
from tuner.graphs.workload import Item, in_direction
from tuner.knob_spaces.ladders import configs_of, core, reduce
from tuner.providers.cudnn.planner import Planner


def test_small_ranges_stay_whole_and_huge_ones_become_ladders():
    engine = reduce(SPACE).engine(4)
    assert engine.knob("TILE_SIZE").values == tuple(range(8))
    splits = engine.knob("SPLIT_K").values
    assert len(splits) < 80
    assert {2**power for power in range(12)} <= set(splits)


def test_a_ladder_holds_the_neighbours_of_a_heuristic_split():
    space = replace(SPACE, heuristics=(config(4, SPLIT_K=746), config(4, SPLIT_K=-1)))
    reduced = reduce(space)
    assert {-1, 373, 744, 745, 746, 747, 748, 1492} <= set(reduced.engine(4).knob("SPLIT_K").values)
    assert 0 not in reduced.engine(4).knob("SPLIT_K").values
    assert reduced.heuristics == space.heuristics


@pytest.mark.parametrize("shrink", [reduce, core])
def test_chosen_values_are_never_widened(shrink):
    assert shrink(SPACE.narrow(SPLIT_K=[7, 900])).engine(4).knob("SPLIT_K").values == (7, 900)
    assert 8 not in shrink(SPACE.exclude(SPLIT_K=8)).engine(4).knob("SPLIT_K").values


@pytest.mark.parametrize("shrink", [reduce, core])
def test_the_split_of_a_runtime_compiled_engine_stays_as_the_heuristics_set_it(shrink):
    assert shrink(SPACE).engine(9).knob("SPLIT_K_SLC").values == (-1,)
    assert not shrink(replace(SPACE, heuristics=())).engine(9).has_knob("SPLIT_K_SLC")
    assert shrink(SPACE.pin(9, SPLIT_K_SLC=52)).engines == ()


@pytest.mark.parametrize(
    "item", in_direction(Item("", conv_graph(batch=64).problem()), "all"), ids=lambda item: item.problem.op
)
def test_the_core_of_a_real_convolution_can_be_run_through(item):
    planner = Planner.for_profile("h100")
    whole = planner.space(item.problem)
    space = core(whole)
    assert space.size < 30_000 < whole.size
    assert all(space.allows(entry) for entry in whole.heuristics if len(entry.knobs) > 2)
    building = 0
    for engine in space.engines:
        for each in configs_of(engine):
            with suppress(UnsupportedError):
                planner.screen(item.problem, each)
                building += 1
    assert len(whole.heuristics) < building <= 3000
