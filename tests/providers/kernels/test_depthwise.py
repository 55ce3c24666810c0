"""The depthwise kernels' real code, run on the CPU and compiled for a GPU."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.emulator import emulate
from tests.graphs.formulations.strategies import epilogues, tensors
from tests.interpreter import run_gather
from tests.providers.kernels.depthwises import (
    CASES,
    assert_output,
    convolution,
    expected_output,
    random_buffers,
    stage_of,
    valid_configs,
)
from tests.providers.kernels.gathers import NHWC
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.stages import Depthwise
from tuner.graphs.tensor import Tensor, packed, packed_strides
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space

OPS = ("fprop", "dgrad", "wgrad")


def check(problem, config):
    (formulation,) = depthwise(problem)
    buffers = random_buffers(problem, formulation)
    expected = expected_output(problem, buffers)
    for stage in formulation.stages:
        if isinstance(stage, Depthwise):
            emulate(kernel_source(stage, config), buffers, stage.refs)
        else:
            run_gather(stage, buffers)
    assert_output(problem, buffers, expected)


@pytest.mark.parametrize("name", CASES)
def test_the_default_matches_the_oracle(name):
    check(CASES[name], EngineConfig(0))


@st.composite
def problems(draw):
    def pair(*values):
        return draw(st.sampled_from(values)), draw(st.sampled_from(values))

    def image(tensor):
        roomy = [size + draw(st.sampled_from([0, 0, 0, 0, 2, 1])) for size in tensor.shape]
        return Tensor(tensor.shape, packed_strides(roomy, NHWC), dtype)

    taps, stride, dilation = pair(3, 1, 2, 5, 7, 12), pair(1, 1, 2, 3), pair(1, 1, 2, 3)
    padding, dtype = (pair(1, 0, 2, 7), pair(1, 0, 2, 7)), draw(st.sampled_from(list(DTYPES)))
    axes = zip(taps, dilation, *padding, pair(9, 0, 1, 4, 18), strict=True)
    sizes = (max(1, (t - 1) * d + 1 - before - after) + more for t, d, before, after, more in axes)
    x = (draw(st.integers(1, 3)), draw(st.sampled_from([8, 2, 3, 12, 70, 88])), *sizes)
    problem = convolution(draw(st.sampled_from(OPS)), x, taps, stride, dilation, padding, dtype)
    a, b, out = (draw(tensors(t.shape, NHWC, dtype)) if t is problem.w else image(t) for t in problem.tensors)
    epilogue, constants = draw(epilogues(out, NHWC)), draw(st.sampled_from([(), (1,)]))
    return replace(problem, a=a, b=b, out=out, epilogue=epilogue, constants=constants)


@settings(max_examples=8, deadline=None, suppress_health_check=list(HealthCheck))
@given(problems(), st.data())
def test_any_config_of_any_problem_matches_the_oracle(problem, data):
    check(problem, data.draw(st.sampled_from(valid_configs(stage_of(problem)))))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (7, 1), (31, 1), (64, 8)])
def test_every_guess_is_in_the_space_and_can_launch(op, taps, stride):
    stage = stage_of(convolution(op, (32, 96, 56, 56), taps, stride))
    space = kernel_space(stage)
    assert kernel_source(stage, EngineConfig(0)) == kernel_source(stage, space.heuristics[0])
    for config in space.heuristics:
        assert space.allows(config)
        assert kernel_source(stage, config).shared_memory_bytes <= 48 * 1024
    assert kernel_source(stage, EngineConfig(1)) is None
    assert kernel_source(stage, EngineConfig.of(0, {"CHANNELS": 3})) is None


@pytest.mark.parametrize("op", OPS)
def test_a_tensor_past_32_bits_compiles_with_wide_indices(op):
    source = kernel_source(stage_of(convolution(op, (40, 256, 512, 512), 3)), EngineConfig(0))
    assert "typedef u64 Index" in source.code
    assert compile_kernel(source, 90).code.startswith(b"\x7fELF")


def test_the_rule_leaves_other_convolutions_alone():
    problem = convolution("fprop", (2, 8, 9, 9), 3)
    grouped = replace(problem, b=packed((8, 2, 3, 3), "float16"), conv=replace(problem.conv, groups=4))
    channels_first = replace(problem, a=packed(problem.a.shape, "float16"))
    assert [len(list(depthwise(each))) for each in (problem, grouped, channels_first)] == [1, 0, 0]
