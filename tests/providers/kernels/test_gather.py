"""The gather kernel's real code, run on the CPU and compiled for a GPU."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.emulator import emulate
from tests.interpreter import view
from tests.providers.kernels import gathers
from tests.providers.kernels.gathers import (
    ACTIVATION_CASES,
    CASES,
    NHWC,
    assert_gathered,
    configs_of,
    random_buffers,
)
from tuner.errors import CudaError
from tuner.graphs import dtypes
from tuner.graphs.problem import Step
from tuner.graphs.stages import Axis, Coordinate, Gather, Ref
from tuner.graphs.tensor import Tensor
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.kernels import compile_cubin, compile_kernel, kernel_source, kernel_space
from tuner.providers.kernels.gather import DIRECT, KNOB_RANGES, TILED

LARGE = {
    "epilogue": gathers.in_place((32, 256, 56, 56), NHWC, "relu"),
    "transpose": gathers.relayout((32, 256, 56, 56), None, NHWC),
    "patches": gathers.patches(32, 224, 224, 3, 7, 7, 2, 3),
    "col2im": gathers.col2im(32, 224, 224, 3, 7, 2, 3),
    "partials": gathers.partials(64, 36864),
    "past_32_bits": gathers.resize(90001, 50264, 50257),
}


def check(stage, config, buffers=None):
    before = buffers or random_buffers(stage)
    after = [buffer.copy() for buffer in before]
    emulate(kernel_source(stage, config), after, stage.refs)
    assert_gathered(stage, before, after)


def constant(source, name):
    return int(source.code.split(f"constexpr Offset {name} = ")[1].split(";")[0])


@pytest.mark.parametrize("name", CASES)
def test_each_use_matches_the_interpreter(name):
    stage = CASES[name]
    # Unrolled, as the default is for a large tensor.
    check(stage, EngineConfig.of(DIRECT, {"UNROLL_LOG2": 1}))
    if kernel_source(stage, EngineConfig(TILED)):
        check(stage, EngineConfig(TILED))


@pytest.mark.parametrize("kind", ACTIVATION_CASES)
def test_activations_keep_nan_and_survive_extremes(kind):
    stage = ACTIVATION_CASES[kind]
    buffers = random_buffers(stage)
    view(buffers, stage.refs[0], stage.source)[:7] = [np.nan, np.inf, -np.inf, 1e30, -1e30, 40, -40]
    check(stage, EngineConfig(DIRECT), buffers)


SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 12, 16])
DTYPES = st.sampled_from(list(dtypes.FLOAT_DTYPES))


@st.composite
def tensors(draw, shape, dtype):
    strides, reach = [0] * len(shape), 1
    for axis in reversed(draw(st.permutations(range(len(shape))))):
        strides[axis] = reach
        reach = reach * shape[axis] + draw(st.sampled_from([0, 0, 0, 0, 1, 8]))
    return Tensor(tuple(shape), tuple(strides), dtype)


@st.composite
def stages(draw):
    """Mostly regular, so that wide accesses are chosen, with irregularities that must narrow them."""
    nudges = st.sampled_from([0, 0, 0, 0, 0, 1, -1, 2, -2, 4, -4, 8])
    splits = draw(
        st.lists(st.lists(SIZES, min_size=1, max_size=3), min_size=1, max_size=3).filter(
            lambda splits: prod(map(prod, splits)) <= 4096
        )
    )
    shape = [max(1, prod(split) + draw(nudges)) for split in splits]
    axes = tuple(Axis(tuple(split), draw(nudges)) for split in splits)
    sums = draw(st.sampled_from([(), (), (), (1,), (2,), (3, 2), (37,)]))
    extents = [*(extent for split in splits for extent in split), *sums]

    groups = []
    for variable in draw(st.permutations(range(len(extents)))):
        factor = draw(st.sampled_from([1, 1, 1, 1, 1, 2, -1, 0]))
        if groups and draw(st.integers(0, 3)) == 3:
            groups[-1].append((variable, factor))
        else:
            groups.append([(variable, factor)])
    coordinates, source_shape = [], []
    for terms in groups:
        spans = [factor * (extents[variable] - 1) for variable, factor in terms]
        coordinates.append(Coordinate(tuple(terms), draw(nudges) // 2 - sum(min(span, 0) for span in spans)))
        source_shape.append(max(1, sum(map(abs, spans)) + 1 + draw(nudges)))

    dtype = draw(DTYPES)
    epilogue = []
    for kind in draw(st.sampled_from([(), (), ("add",), ("mul", "add", "relu")])):
        sizes = [draw(st.sampled_from([size, 1])) for size in shape]
        epilogue.append(Step(kind, None if kind == "relu" else draw(tensors(sizes, draw(DTYPES)))))
    source = draw(tensors(source_shape, dtype))
    target = draw(tensors(shape, draw(st.just(dtype) | DTYPES)))
    every = [source, *(step.operand for step in epilogue if step.operand), target]
    refs = tuple(Ref(n, abs(draw(nudges)) * tensor.item_bytes) for n, tensor in enumerate(every))
    return Gather(source, target, axes, tuple(coordinates), refs, sums, tuple(epilogue))


@st.composite
def stages_with_configs(draw):
    stage = draw(stages())
    engine = draw(st.sampled_from([engine.id for engine in reversed(kernel_space(stage).engines)]))
    knobs = {name: draw(st.sampled_from(values)) for name, values in KNOB_RANGES[engine].items()}
    config = EngineConfig.of(engine, knobs)
    if kernel_source(stage, config) is None:
        config = EngineConfig.of(engine, knobs | {"LANES_LOG2": 0})
    return stage, config


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(stages_with_configs())
def test_any_gather_matches_the_interpreter(drawn):
    check(*drawn)


def test_offsets_past_32_bits():
    # The second row is far outside the source, and would be inside if its coordinate wrapped.
    stage = gathers.resize(2, 16, 16)
    where = (gathers.at((0, 2**32)), gathers.at(1))
    check(gathers.gather(stage.source, stage.target, (2, 16), where), EngineConfig(DIRECT))


@pytest.mark.parametrize(
    ("name", "vector", "width"),
    [
        ("epilogue_odd_nchw", 8, 8),
        ("crop_255", 8, 1),
        ("gaps", 4, 4),
        ("misaligned", 2, 1),
        ("patches_16x16", 8, 8),
        ("patches_5x20", 8, 2),
        ("space_to_depth", 8, 2),
        ("many_partials", 4, 4),
    ],
)
def test_accesses_are_as_wide_as_is_safe(name, vector, width):
    source = kernel_source(CASES[name], EngineConfig(DIRECT))
    assert (constant(source, "VECTOR"), constant(source, "WIDTH")) == (vector, width)


@pytest.mark.parametrize("stage", (CASES | LARGE).values(), ids=CASES | LARGE)
def test_the_space_is_small_and_all_of_it_applies(stage):
    space = kernel_space(stage)
    configs = configs_of(space)
    assert set(space.heuristics) <= set(configs)
    assert 1 <= len(space.heuristics) <= 3
    assert len(configs) <= 12
    assert all(kernel_source(stage, config) for config in configs)


def test_a_large_transpose_is_tiled_by_default():
    assert kernel_space(LARGE["transpose"]).heuristics[0].engine == TILED


@pytest.mark.parametrize(
    "config",
    [
        EngineConfig(TILED),
        EngineConfig(2),
        EngineConfig.of(DIRECT, {"UNROLL_LOG2": 4}),
        EngineConfig.of(DIRECT, {"LANES_LOG2": 1}),
        EngineConfig.of(DIRECT, {"TILE_SIZE": 1}),
    ],
    ids=str,
)
def test_a_config_that_does_not_apply_has_no_source(config):
    assert kernel_source(CASES["pad_255"], config) is None


def test_every_use_compiles_for_the_gpu():
    every = [*CASES.values(), *ACTIVATION_CASES.values(), *LARGE.values()]
    jobs = [(kernel_source(stage, kernel_space(stage).heuristics[0]), 90) for stage in every]
    jobs += [(kernel_source(CASES["to_odd_nchw"], EngineConfig(TILED)), 90)]
    jobs += [(kernel_source(CASES["epilogue_odd_nchw"], EngineConfig(DIRECT)), 75)]
    with ThreadPoolExecutor(4) as pool:
        for kernel in pool.map(lambda job: compile_kernel(*job), jobs):
            assert kernel.code.startswith(b"\x7fELF")
            assert kernel.name.encode() in kernel.code


def test_a_compile_error_carries_the_log():
    with pytest.raises(CudaError, match='"missing" is undefined'):
        compile_cubin("__global__ void kernel() { missing(); }", 90)
