"""Every kernel compiles for the architecture of every shipped device profile."""

from functools import cache
from importlib.resources import files

import pytest

from tests.cards import CARDS
from tests.problems import problem
from tests.providers.kernels import depthwises, fusions, gathers, halos
from tuner.graphs.pooling import MaxPooling, window_for
from tuner.graphs.tensor import packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.measure.launch import SOURCES
from tuner.providers.kernels import compile_cubin, kernel_source, norm
from tuner.providers.kernels.compiler import read_code
from tuner.providers.kernels.fused import fused_sources
from tuner.providers.kernels.gather import DIRECT, TILED
from tuner.providers.kernels.pool import max_pool_source


@cache
def sources():
    """Between them, the generated ones read and write each dtype, singly and in vectors."""
    direct = ("epilogue_nhwc", "epilogue_odd_nchw", "crop_255", "two_partials", "many_partials")
    stages = [(gathers.CASES[name], DIRECT) for name in direct]
    stages += [(gathers.CASES[name], TILED) for name in ("to_odd_nchw", "transpose_float32")]
    pixels = ("3x3_stride_2", "dgrad_5x5_stride_2", "wgrad_3x3_stride_2", "3d_dgrad")
    for name in (*pixels, "planes_causal", "planes_wgrad_31"):
        stages.append((depthwises.stage_of(depthwises.CASES[name]), 0))
    images = [packed((2, 16, 8, 8), dtype, gathers.NHWC) for dtype in ("bfloat16", "int8")]
    poolings = [MaxPooling(each, each, window_for(each.shape, 3, 1, 1, 1, False)) for each in images]
    fused = [fusions.CASES[name] for name in ("to_channels_last", "softmax_apart", "average_split")]
    norms = [problem(f"group_norm n=2 c=32 h=8 w=8 groups=4 direction={each}") for each in ("fprop", "bprop")]
    divisions = [next(iter(norm._divisions(each, CARDS["t4"]).values())) for each in norms]
    return [
        *(division.sources()[0].code for division in divisions),
        *(kernel_source(stage, EngineConfig(engine)).code for stage, engine in stages),
        *(max_pool_source(each).code for each in poolings),
        *(each.code for work in fused for each in fused_sources(work, 2).kernels),
        read_code(*SOURCES),
        read_code("common.cuh", "convert.cu", "averages.cu"),
        read_code("watch.cu"),
    ]


@cache
def tensor_core_sources():
    chosen = (halos.CASES[name] for name in ("dilated_row", "wgrad_groups_of_8"))
    return [source.code for each in chosen for source in halos.ranked_divisions(each)[0].sources()]


def test_no_file_is_left_out():
    names = [
        file.name
        for file in files("tuner.providers.kernels").iterdir()
        if file.name.endswith((".cu", ".cuh"))
    ]
    assert names
    every = sources() + tensor_core_sources()
    assert [name for name in names if not any(read_code(name) in code for code in every)] == []


@pytest.mark.parametrize("architecture", sorted({device.architecture for device in CARDS.values()}))
def test_every_kernel_compiles(architecture):
    for code in sources() + (tensor_core_sources() if architecture >= 80 else []):
        assert compile_cubin(code, architecture).startswith(b"\x7fELF")
