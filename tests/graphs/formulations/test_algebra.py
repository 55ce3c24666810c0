"""Every formulation computes what its problem says, and writes nothing else."""

import numpy as np
from hypothesis import HealthCheck, given, settings

from graphs.formulations import formulations
from graphs.formulations.splitting import split_batch
from graphs.formulations.views import simplified
from graphs.stages import ALIGNMENT_BYTES, Gather, Ref
from tests.graphs.formulations.strategies import convolutions, matmuls
from tests.interpreter import run_gather, view
from tests.oracle import evaluate
from tuner.runtime.memory_plan import memory_plan

EXAMPLES = settings(
    max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


def poisoned(size_bytes):
    return np.full(size_bytes, 0xFF, np.uint8)


def run_stage(stage, buffers):
    if isinstance(stage, Gather):
        run_gather(stage, buffers)
        return
    assert all(ref.offset_bytes % ALIGNMENT_BYTES == 0 for ref in stage.refs)
    *inputs, out = (view(buffers, *each) for each in zip(stage.refs, stage.problem.tensors, strict=True))
    out[...] = evaluate(stage.problem, inputs)


def check(problem):
    # Small integers add up exactly in float16, in any order.
    generator = np.random.default_rng(0)
    values = [generator.integers(-1, 2, tensor.shape) for tensor in problem.inputs]
    expected = [poisoned(tensor.span_bytes) for tensor in problem.tensors]
    for number, value in enumerate([*values, evaluate(problem, values)]):
        view(expected, Ref(number), problem.tensors[number])[...] = value

    # A small limit stands in for 2^31 bytes.
    offered = [*formulations(problem), *split_batch(simplified(problem), problem.a.span_bytes // 2)]
    assert len({formulation.name for formulation in offered}) == len(offered)
    for formulation in offered:
        buffers = [poisoned(size) for size in (*map(len, expected), *formulation.scratch_bytes)]
        stages = list(zip(formulation.stages, memory_plan(problem, formulation).once, strict=True))
        # The stages that run once see only the constants.
        for once, inputs in ((True, problem.constants), (False, range(len(values)))):
            for number in inputs:
                buffers[number][:] = expected[number]
            for stage in (stage for stage, flag in stages if flag == once):
                run_stage(stage, buffers)
        for got, wanted in zip(buffers, expected, strict=False):
            np.testing.assert_array_equal(
                got.view(problem.dtype), wanted.view(problem.dtype), formulation.name
            )


@EXAMPLES
@given(convolutions())
def test_convolutions(problem):
    check(problem)


@EXAMPLES
@given(matmuls() | matmuls("float32"))
def test_matmuls(problem):
    check(problem)
