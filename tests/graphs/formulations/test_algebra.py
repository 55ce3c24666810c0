"""Every formulation computes what its problem says, and writes nothing else."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from tests.graphs.formulations.strategies import convolutions, matmuls, mixed_problems
from tests.interpreter import run_stage, view
from tests.oracle import evaluate
from tests.problems import problem
from tests.quantised import scaled
from tuner.graphs.dtypes import numpy_dtype, rounded
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.folds import mixtures
from tuner.graphs.formulations.retired import retired
from tuner.graphs.formulations.rounding import rounding_fault
from tuner.graphs.formulations.splitting import split_batch
from tuner.graphs.formulations.views import simplified
from tuner.graphs.stages import Ref
from tuner.memory_plan import memory_plan

EXAMPLES = settings(
    max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


def poisoned(size_bytes):
    return np.full(size_bytes, 0xFF, np.uint8)


def check(problem, offered):
    # Small integers add up exactly in float16, in any order. With 8 bits, an early rounding must show.
    most = 7 if problem.is_quantised else 1
    generator = np.random.default_rng(0)
    values = [generator.integers(-most, most + 1, tensor.shape) for tensor in problem.inputs]
    expected = [poisoned(tensor.span_bytes) for tensor in problem.tensors]
    for number, value in enumerate([*values, evaluate(problem, values)]):
        view(expected, Ref(number), problem.tensors[number])[...] = rounded(
            value, problem.tensors[number].dtype
        )

    assert len({formulation.name for formulation in offered}) == len(offered)
    for formulation in offered:
        assert rounding_fault(problem, formulation) is None
        buffers = [poisoned(size) for size in (*map(len, expected), *formulation.scratch_bytes)]
        stages = list(zip(formulation.stages, memory_plan(problem, formulation).once, strict=True))
        # The stages that run once see only the constants.
        for once, inputs in ((True, problem.constants), (False, range(len(values)))):
            for number in inputs:
                buffers[number][:] = expected[number]
            for stage in (stage for stage, flag in stages if flag == once):
                run_stage(stage, buffers)
        for tensor, *pair in zip(problem.tensors, buffers, expected, strict=False):
            got, wanted = (each.view(numpy_dtype(tensor.dtype)).astype(np.float64) for each in pair)
            np.testing.assert_array_equal(got, wanted, formulation.name)


@EXAMPLES
@given(convolutions() | matmuls() | convolutions("float32") | matmuls("float32"))
def test_everything_on_offer(problem):
    check(problem, formulations(problem))
    check(problem, list(retired(problem)))


@settings(EXAMPLES, max_examples=80)
@given(mixed_problems())
def test_every_rule_with_mixed_dtypes(problem):
    plain = simplified(problem)
    seldom = [*islice(mixtures(plain), 0, None, 4), *split_batch(plain, problem.a.span_bytes // 2)]
    check(problem, {each.name: each for each in (*formulations(problem), *seldom)}.values())


def test_no_int8_sum_is_added_up_in_float32():
    for words in ("matmul m=5 n=3 k=131071", "conv n=1 c=2048 h=4 w=4 k=2 r=3 s=3 pad=1"):
        offered = formulations(scaled(words, ("int8", "int8", "int32")))
        assert not any(getattr(stage, "sums", ()) for each in offered for stage in each.stages)


@EXAMPLES
@given(convolutions())
def test_every_mixture_of_folds(problem):
    """Problems this small are never offered one, as an extra launch costs more than it saves."""
    check(problem, list(mixtures(simplified(problem))))


@EXAMPLES
@given(convolutions() | matmuls())
def test_the_batch_split_with_a_small_limit(problem):
    check(problem, list(split_batch(simplified(problem), problem.a.span_bytes // 2)))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("conv n=2 c=2 h=6 w=16 k=4 r=3 s=3 pad=1 bias=1 residual=1 activation=relu", "folded_keep_view4"),
        ("conv n=2 c=4 h=7 w=16 k=4 r=5 s=5 pad=2 stride=2 direction=dgrad", "folded_keep_view2"),
        ("conv n=2 c=4 h=7 w=16 k=4 r=5 s=5 pad=2 stride=2 direction=wgrad", "folded_keep_view2"),
        ("conv n=4 c=8 h=16 w=17 k=8 r=1 s=1 direction=wgrad", "as_matmul+split_k4"),
        ("conv n=2 c=8 h=5 w=3 k=16 r=1 s=1 layout=nchw bias=1 residual=1", "as_matmul"),
        ("matmul m=5 n=3 k=1031", "split_k4"),
    ],
)
def test_cases_that_random_problems_seldom_reach(words, name):
    given = problem(words)
    (chosen,) = {each for each in (*formulations(given), *mixtures(given)) if each.name == name}
    check(given, [chosen])


def test_no_part_of_a_huge_problem_passes_2_to_the_31_bytes():
    huge = problem("conv n=100 c=64 h=512 w=512 k=64 r=3 s=3 pad=1")
    (split,) = (each for each in formulations(huge) if each.name == "split_batch")
    assert sum(stage.problem.x.shape[0] for stage in split.stages) == 100
    assert max(tensor.span_bytes for stage in split.stages for tensor in stage.problem.tensors) < 2**31
