import pytest

from tests.search.synthetic import SPACE, config
from tuner.graphs.errors import InputError
from tuner.knob_spaces.engines import Knob, format_values


def ids(space):
    return [engine.id for engine in space.engines]


def test_size_counts_every_combination():
    assert SPACE.size == 1 + 8 + 8 * 6 * 2048 + 8 + 128 * 12
    assert SPACE.pin(4, STAGES=3).size == 8 * 2048


def test_pin_keeps_only_the_heuristic_entries_inside():
    space = SPACE.pin(4, STAGES=3)
    assert ids(space) == [4]
    assert space.heuristics == (config(4, TILE_SIZE=2, STAGES=3, SPLIT_K=8),)
    assert space.fallbacks == ()


def test_pinning_a_knob_drops_the_engines_without_it():
    assert ids(SPACE.pin(TILE_SIZE=3)) == [1, 4, 6]


def test_narrow_takes_engines_and_any_iterable():
    space = SPACE.narrow(6, 1, TILE_SIZE=(value for value in (5, 2)))
    assert ids(space) == [1, 6]
    assert space.engine(6).knob("TILE_SIZE").values == (2, 5)
    assert space.allows(config(6, TILE_SIZE=5))
    assert not space.allows(config(6, TILE_SIZE=3))
    assert not space.allows(config(6))


def test_exclude_removes_engines_and_values():
    space = SPACE.exclude(9, TILE_SIZE=range(1, 8))
    assert ids(space) == [0, 1, 4, 6]
    assert space.engine(4).knob("TILE_SIZE").values == (0,)
    assert space.heuristics == (config(1, TILE_SIZE=0),)
    assert ids(SPACE.exclude(TILE_SIZE=range(8))) == [0, 9]


def test_a_config_may_omit_knobs_and_repeat_a_heuristic_value_that_is_out_of_range():
    assert SPACE.config(4, STAGES=2) == config(4, STAGES=2)
    assert SPACE.config(9, SPLIT_K_SLC=-1).get("SPLIT_K_SLC") == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SPACE.pin(12), r"outside the range 0\.\.11"),
        (lambda: SPACE.exclude(-1), r"outside the range 0\.\.11"),
        (lambda: SPACE.config(2), "its engines are 0,1,4,6,9"),
        (lambda: SPACE.config(4, STAGES=6), r"STAGES=6 is out of range: engine 4 takes 0\.\.5"),
        (lambda: SPACE.narrow(TILE_SIZE=[7, 8]), r"TILE_SIZE=8 is out of range: engine 1 takes 0\.\.7"),
        (lambda: SPACE.config(1, STAGES=2), r"no knob STAGES; it has TILE_SIZE=0\.\.7"),
        (lambda: SPACE.pin(TILE=2), "no engine here has a knob TILE"),
        (lambda: SPACE.pin(TILE_SIZE=2.5), "must be an integer"),
        (lambda: SPACE.pin("4"), "must be an integer"),
        (lambda: SPACE.narrow(TILE_SIZE=[]), "no values"),
        (lambda: SPACE.pin(1).exclude(1), "leaves no engine"),
        (lambda: SPACE.pin(STAGES=2).pin(STAGES=3), "engine 4 takes 2"),
    ],
)
def test_errors_give_the_range(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_str_lists_each_engine():
    lines = str(SPACE).splitlines()
    assert lines[0].startswith("5 of 12 engines")
    assert lines[3] == "  engine 4 TILE_SIZE=0..7 STAGES=0..5 SPLIT_K=1..2048 [TENSOR_CORE]"
    assert str(Knob("K", 2, 16, 2)) == "K=2..16 step 2"
    assert format_values((-1, 1, 2, 4, 5, 6)) == "-1,1,2,4..6"
