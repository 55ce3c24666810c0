"""The depthwise kernels' real code, run on the CPU and compiled for a GPU."""

import re
from math import prod

import pytest
from hypothesis import HealthCheck, assume, given, settings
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
    planes,
    random_buffers,
    stage_of,
    valid_configs,
)
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.stages import Depthwise
from tuner.graphs.tensor import Tensor, channels_first, channels_last, packed, packed_strides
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
def problems(draw, layout):
    rank = draw(st.sampled_from([2, 3, 1]))
    order = layout(max(rank, 2) + 2)

    def each(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    def image(tensor):
        roomy = [size + draw(st.sampled_from([0, 0, 0, 0, 2, 1])) for size in tensor.shape]
        return Tensor(tensor.shape, packed_strides(roomy, order), dtype)

    taps = each(3, 1, 2, 5, *{1: (4, 31), 2: (7, 12), 3: ()}[rank])
    stride, dilation = each(1, 1, 2, 3), each(1, 1, 2, 3)
    padding, dtype = (each(1, 0, 2, 7), each(1, 0, 2, 7)), draw(st.sampled_from(list(FLOAT_DTYPES)))
    extra = each(9, 0, 1, 4, *{1: (255, 2047), 2: (15, 63), 3: (15,)}[rank])
    axes = zip(taps, dilation, *padding, extra, strict=True)
    sizes = [max(1, (t - 1) * d + 1 - before - after) + more for t, d, before, after, more in axes]
    channels = [8, 2, 3, *([12, 70, 88] if prod(sizes) < 500 else [])]
    x = (draw(st.integers(1, 3)), draw(st.sampled_from(channels)), *sizes)
    problem = convolution(
        draw(st.sampled_from(OPS)), x, taps, stride, dilation, padding, dtype, layout=layout
    )
    a, b, out = (
        draw(tensors(t.shape, order, dtype)) if t is problem.w else image(t) for t in problem.tensors
    )
    epilogue, constants = draw(epilogues(out, order)), draw(st.sampled_from([(), (1,)]))
    problem = replace(problem, a=a, b=b, out=out, epilogue=epilogue, constants=constants)
    assume(list(depthwise(problem)))
    return problem


@pytest.mark.parametrize("layout", [channels_last, channels_first])
@settings(max_examples=6, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_config_of_any_problem_matches_the_oracle(layout, data):
    problem = data.draw(problems(layout))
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
@pytest.mark.parametrize("build", [convolution, planes])
def test_a_tensor_past_32_bits_compiles_with_wide_indices(op, build):
    source = kernel_source(stage_of(build(op, (40, 256, 512, 512), 3)), EngineConfig(0))
    assert "typedef u64 Index" in source.code
    assert compile_kernel(source, 90).code.startswith(b"\x7fELF")


def test_the_rule_leaves_other_convolutions_alone():
    problem = convolution("fprop", (2, 8, 9, 9), 3)
    grouped = replace(problem, b=packed((8, 2, 3, 3), "float16"), conv=replace(problem.conv, groups=4))
    mixed_layouts = replace(problem, a=packed(problem.a.shape, "float16"))
    assert [len(list(depthwise(each))) for each in (problem, grouped, mixed_layouts)] == [1, 0, 0]


@pytest.mark.parametrize("op", OPS)
def test_a_change_of_layout_leads_only_to_channels_last(op):
    def names(problem):
        return {each.name for each in formulations(problem) if "depthwise" in each.name}

    assert names(planes(op, (2, 8, 9, 9), 3)) == {"depthwise", "channels_last+depthwise"}
    assert names(planes(op, (2, 8, 40, 40), 31)) == {"channels_last+depthwise"}
    assert names(convolution(op, (2, 8, 5, 9, 9), 3)) == {"depthwise"}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("x", "taps", "stride", "dilation"),
    [
        ((1, 2, 3_000_000), 128, 8, 1),
        ((2, 4, 9000), 7, 1, 350),
        ((2, 4, 3000, 3000), 3, 1, 18),
        ((1, 2, 300, 300, 300), 5, 4, 1),
        ((900, 700, 1, 2), 1, 1, 1),
    ],
)
def test_the_limits_of_the_rule_leave_a_box_that_fits(op, x, taps, stride, dilation):
    stage = stage_of(planes(op, x, taps, stride, dilation, dtype="float32"))
    assert kernel_source(stage, EngineConfig(0)).shared_memory_bytes <= 48 * 1024


@pytest.mark.parametrize("op", OPS)
def test_planes_cut_along_every_axis_match_the_oracle(op):
    problem = planes(op, (1, 2, 9, 10, 301), 3, (1, 2, 2), dtype="float32")
    config = EngineConfig.of(0, {"BOX_KB": 4, "TILE_D": 2, "TILE_H": 2, "TILE_W": 8})
    code = kernel_source(stage_of(problem), config).code
    for axis in "DHW":
        in_box, in_all = (
            re.search(each, code) for each in (rf"BOX_{axis} = (\d+)", rf"{axis} {{.* TILES = (\d+)")
        )
        assert int(in_box[1]) < int(in_all[1])
    check(problem, config)


def test_stages_and_configs_that_were_stored_before_3d_are_still_made():
    forward, gradient = (stage_of(convolution(op, (32, 192, 28, 28), 7)) for op in ("fprop", "wgrad"))
    assert gradient.parts == 44
    for stage, knobs, blocks in (
        (forward, {"CHANNELS": 2, "PREFETCH": 1, "TILE_H": 2, "TILE_W": 14}, 672),
        (gradient, {"CHANNELS": 2, "FILTER_ROWS": 4, "TILE_H": 1, "TILE_W": 14}, 528),
    ):
        assert kernel_source(stage, EngineConfig.of(0, knobs)).grid == (blocks, 1, 1)
