import ctypes
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tests.cards import CARDS
from tests.problems import problem
from tuner.cache import Key, open_cache
from tuner.cache.checking import EntryCheck
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import Ref
from tuner.knob_spaces.cold_weights import ColdWeights, cold_weights
from tuner.knob_spaces.floor import peak_bandwidth, stage_floor_us
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate
from tuner.measure import rotation
from tuner.measure.timing import TimedGraph
from tuner.settings import resolve

H100 = CARDS["h100"]
DECODING = "matmul m=1 n=4096 k=4096 trans_b=1"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (DECODING, (1, 4)),
        ("conv n=1 c=512 h=7 w=7 k=512 r=3 s=3 pad=1 direction=dgrad", (1, 23)),
        ("conv n=1 c=512 h=7 w=7 k=512 r=3 s=3 pad=1 direction=wgrad", None),
        ("matmul m=4096 n=4096 k=4096", None),  # mostly activations
        ("matmul m=4096 n=1 k=4096", None),  # the large operand is not known to be weights
        ("matmul m=1 n=256 k=256", None),  # a model of these stays in L2
        ("matmul m=1 n=14336 k=4096", None),  # cold by itself
    ],
)
def test_the_rule(words, expected):
    assert cold_weights(problem(words), H100) == expected


def test_a_constant_first_operand_is_weights():
    assert cold_weights(replace(problem("matmul m=4096 n=1 k=4096"), constants=(0,)), H100) == (0, 4)


def test_the_floor_reads_the_callers_weights_from_memory_and_scratch_from_l2():
    (stage,) = formulations(problem(DECODING))[0].stages
    from_memory_us = stage.problem.b.size_bytes / peak_bandwidth(H100) * 1e6
    repacked = replace(stage, refs=(Ref(0), Ref(3), Ref(2)))
    assert stage_floor_us(repacked, H100) < from_memory_us < stage_floor_us(stage, H100)


def test_runs_take_turns_on_whole_copies_of_weights_and_repacked_constants(monkeypatch):
    def allocate(size_bytes):
        memory = np.zeros(size_bytes, np.uint8)
        return SimpleNamespace(ptr=memory.ctypes.data, memory=memory)

    def launch(pointers, workspace, constants, stream):
        runs.append((*pointers, constants))
        assert ctypes.string_at(pointers[1], 600) + ctypes.string_at(constants, 10) == data

    def capture(work, repeats):
        return TimedGraph([work() for _ in range(repeats)], repeats)

    monkeypatch.setattr(rotation, "allocate", allocate)
    monkeypatch.setattr(rotation, "call", lambda name, *given: ctypes.memmove(*given[:3]))
    data, runs = np.random.default_rng(0).bytes(610), []
    at = np.frombuffer(data, np.uint8).ctypes.data
    turns = rotation.Rotation(problem("matmul m=1 n=20 k=15"), (7, at, 9), ColdWeights(1, 5), 0)
    timer, executable = (
        SimpleNamespace(stream=0, capture=capture),
        SimpleNamespace(constant_bytes=10, launch=launch),
    )
    assert turns.capture(timer, executable, 0, at + 600, 8).repeats == 10
    assert runs[:5] == runs[5:]
    assert [len(set(column)) for column in zip(*runs, strict=True)] == [1, 5, 1, 5]


def test_pytorchs_sides_share_one_round_of_copies():
    torch = pytest.importorskip("torch")
    from tuner.torch.measuring import rotated

    inputs = [torch.ones(2), torch.arange(4.0).requires_grad_()]
    works = rotated(dict.fromkeys("ab", lambda: inputs[1]), inputs, ColdWeights(1, 3))
    seen = [works[name]() for name in "aabba"]
    pointers = [each.data_ptr() for each in seen]
    assert len(set(pointers[:3])) == 3 and pointers[3:] == pointers[:2]
    assert all(each.is_leaf and each.requires_grad and each.tolist() == [0, 1, 2, 3] for each in seen)


@pytest.mark.gpu
def test_short_finalists_are_timed_with_l2_emptied_too():
    from tuner.measure.gpu_runner import shared_runner

    with shared_runner(0) as runner:
        runner.open(problem("conv n=2 c=64 h=8 w=8 k=64 r=1 s=1"), Limits())
        (space,) = runner.spaces("as_given")
        listed = (Candidate("as_given", (config,)) for config in space.heuristics)
        pair = list(islice((each for each in listed if runner.run(each).time_us), 2))
        together, (alone,) = runner.finals(pair, 0), runner.finals(pair[:1], 0)
        runner.close()
    assert len(together) == 2 and alone.time_us and alone.cold_us is None
    are_short = all(trial.time_us < 30 for trial in together)  # other work can make them longer
    assert [trial.cold_us is not None for trial in together] == [are_short] * 2


@pytest.mark.gpu
def test_an_entry_is_timed_again_as_it_was_tuned(monkeypatch):
    from tuner.measure import rerunning
    from tuner.runtime.timing import time_entry

    layer = problem("matmul m=1 n=2048 k=2048 trans_b=1")
    result = tuner.tune(tuner.Graph.from_problem(layer), trials=4)
    assert result.winner.cold_weights and result.baseline.cold_weights
    entry = open_cache(resolve()).get(Key(layer, result.platform, result.limits))
    monkeypatch.setattr(rerunning, "judged", lambda check, trial, most_slowdown: trial)
    runner = rerunning.StoredRunner(0)
    try:
        for cold in (True, False):
            stored = replace(entry, winner=replace(entry.winner, cold_weights=cold))
            assert runner.rerun(EntryCheck("", "intact"), stored, 2.0).cold_weights is cold
            assert time_entry(stored, 0) > 0
    finally:
        runner.stop()
