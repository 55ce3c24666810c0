from msgspec.structs import replace

from tests.search.synthetic import PLATFORM, SyntheticRunner, conv_graph, given
from tuner.cache import Cache, Entry, Key
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome, Trial
from tuner.program import Program
from tuner.tuning.hints import hints_for


def key(batch, platform=PLATFORM):
    return Key(conv_graph(batch=batch).problem(), platform, Limits())


def store(cache, key, engine):
    trial = Trial(given(engine), Outcome.TIMED, time_us=1.0)
    (formulation,) = SyntheticRunner().open(key.problem, key.limits)
    cache.put(Entry(key, "", 1, Program(formulation, trial.candidate.configs, (None,)), trial, trial))


def test_hints_are_the_stale_winner_and_then_the_nearest_shapes_of_every_layer(tmp_path):
    cache, below = Cache(tmp_path / "own", [tmp_path / "below"]), Cache(tmp_path / "below")
    assert hints_for(cache, key(16)) == ()
    for batch in (1, 2, 12, 32):
        store(cache, key(batch), batch)
    store(below, key(18), 18)
    store(cache, key(16, replace(PLATFORM, libraries=replace(PLATFORM.libraries, cudnn="9.1.0"))), 16)
    cache.path(key(12)).write_bytes(b"damaged")
    assert hints_for(cache, key(16)) == (given(16), given(18), given(32), given(2))
    assert cache.get(key(16)) is None
