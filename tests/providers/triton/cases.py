"""Problems that reach each part of the Triton kernels, and configs for them."""

from random import Random

import numpy as np
from msgspec.structs import replace

from tests.cards import CARDS
from tests.problems import problem
from tests.quantised import E4M3, E5M2, scaled
from tuner.graphs.operations import matmul_problem
from tuner.graphs.problem import Step
from tuner.graphs.stages import Ref, TritonStage
from tuner.graphs.tensor import Tensor, packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.triton.shortlist import tiling_for, triton_space

H100 = CARDS["h100"]


def stage_of(given):
    return TritonStage(given, tuple(map(Ref, range(len(given.tensors)))))


def far_rows():
    """A small matmul whose last row starts past element 2^31."""
    return matmul_problem(Tensor((3, 16), (2**30 + 8, 1), "float16"), packed((16, 16), "float16"))


def batched(count, m, n, k, dtype="float16"):
    a, b, out = (packed((count, *shape), dtype) for shape in ((m, k), (k, n), (m, n)))
    plain = problem(f"matmul m={m} n={n} k={k}")
    return replace(
        plain, a=a, b=b, out=out, epilogue=(Step("add", packed((count, 1, n), dtype)),), constants=()
    )


CASES = {
    "stem": problem("conv n=1 c=3 h=3 w=131 k=24 kernel=5 stride=2 pad=2 bias=1 activation=silu"),
    "batch_1": problem("conv n=1 c=72 h=7 w=9 k=40 kernel=3 pad=1 bias=1 residual=1 activation=relu"),
    "strided_1x1_dgrad": problem("conv n=3 c=24 h=9 w=11 k=40 kernel=1 stride=2 direction=dgrad"),
    "strided_dgrad_3d": problem("conv n=1 c=16 d=5 h=7 w=9 k=24 kernel=3 stride=1x2x2 pad=1 direction=dgrad"),
    "transposed_patches": problem(
        "conv_transpose n=2 c=24 h=5 w=7 k=11 kernel=2 stride=2 layout=nchw bias=1"
    ),
    "transposed_1d": problem(
        "conv_transpose n=1 c=24 w=45 k=9 kernel=8 stride=4 pad=2 layout=nchw residual=1"
    ),
    "grouped_wgrad": problem("conv n=3 c=64 h=9 w=7 k=80 kernel=3 pad=1 groups=2 direction=wgrad"),
    "channels_first_1x1": problem("conv n=3 c=27 h=8 w=9 k=54 kernel=1 layout=nchw bias=1 activation=gelu"),
    "channels_first_wgrad": problem("conv n=5 c=40 h=12 w=10 k=19 kernel=1 layout=nchw direction=wgrad"),
    "float32": problem(
        "conv n=2 c=12 h=11 w=9 k=20 kernel=3 dilation=2 dtype=float32 bias=1 activation=tanh"
    ),
    "only_padding": problem("conv n=1 c=2 h=1 w=1 k=3 kernel=1 stride=3 pad=1 bias=1"),
    "skinny": problem("matmul m=3 n=136 k=520 bias=1 activation=gelu_tanh"),
    "odd_matmul": problem("matmul m=67 n=35 k=129"),
    "small_batched": batched(21, 24, 9, 16),
    "tiny_batched": batched(77, 3, 4, 5),
}

_INT8, _SCALE, _BIAS = ("int8", "int8"), "mul:channel:float32", "add:channel:float32"
IN_8_BITS = {
    "requantised": scaled(
        "conv n=1 c=48 h=7 w=9 k=48 kernel=3 pad=1",
        (*_INT8, "int8"),
        *(_SCALE, _BIAS, "add_scaled:all:int8", "relu", "mul:one:float32"),
    ),
    "int8_stem": scaled(
        "conv n=1 c=3 h=9 w=31 k=24 kernel=5 stride=2 pad=2", (*_INT8, "int8"), _SCALE, _BIAS
    ),
    "int8_channels_first": scaled(
        "conv n=2 c=40 h=5 w=7 k=19 kernel=1 layout=nchw", (*_INT8, "float16"), _SCALE
    ),
    "exact_sums": scaled("matmul m=19 n=35 k=129", (*_INT8, "int32")),
    "int8_tiny": scaled("matmul m=3 n=4 k=5 batch=9", (*_INT8, "float32"), "add:all:int32", "round"),
    "row_scaled": scaled(
        "matmul m=17 n=48 k=272 trans_b=1",
        (E4M3, E4M3, "bfloat16"),
        "mul:row:float32",
        _SCALE,
        "add:channel:float16",
    ),
    "fp8_conv": scaled(
        "conv n=1 c=32 h=6 w=5 k=32 kernel=3 pad=1", (E4M3,) * 3, _SCALE, f"add:all:{E4M3}", "silu"
    ),
    "mixed_to_e5m2": scaled("matmul m=17 n=24 k=80 batch=2 trans_b=1", (E5M2, E4M3, E5M2), "mul:one:float32"),
    "float16_to_int8": scaled("matmul m=33 n=40 k=72", ("float16", "float16", "int8"), _SCALE),
}

TIE_CONFIGS = [
    EngineConfig.of(0, {"TILE_M": 64, "TILE_N": 128, "TILE_K": 32, "WARPS": 4, "STAGES": 3} | knobs)
    for knobs in ({"SPLIT_K": 1, "SWAP_AB": 0}, {"SPLIT_K": 1, "SWAP_AB": 1}, {"SPLIT_K": 2, "SWAP_AB": 0})
]


def ties_and_extremes(relu):
    """A residual layer that rounds twice, its inputs, and its result. Float32 does all else exactly."""
    steps = (_SCALE, Step("clamp", bounds=(-128.0, 127.0)), "round", "mul:one:float32", "add:all:int8")
    given = scaled("matmul m=250 n=256 k=64 trans_b=1", (*_INT8, "int8"), *steps, *["relu"] * relu)
    rows, columns = np.indices(given.out.shape)
    a, b = np.zeros((250, 64), np.int8), np.zeros((256, 64), np.int8)
    a[:, 0], b[:, 0] = np.linspace(-128, 127, 250).round(), 1
    scale = np.resize(np.float32([0.5, -0.5, 0.25, 1.5, 2.5, 1, 2**-30, 2**20, 2**100, np.inf, np.nan]), 256)
    residual = (rows * 7 + columns).astype(np.int8)
    with np.errstate(invalid="ignore"):
        exact = np.rint(np.clip(a[:, :1] * scale.astype(np.float64), -128, 127)) * 0.5 + residual
    expected = np.clip(np.rint(np.nan_to_num(exact)), 0 if relu else -128, 127)
    return given, [a, b, scale, np.float32([0.5]), residual], expected.astype(np.int8)


def large_config(given, device=H100):
    """The nearest to a tile that large problems use. The guesses for problems this small are all tiny."""
    engine = triton_space(given, device).engines[0]
    wanted = {"TILE_M": 128, "TILE_N": 64, "TILE_K": 32, "WARPS": 4, "STAGES": 3, "SPLIT_K": 1, "SWAP_AB": 0}
    knobs = {knob.name: min(wanted.get(knob.name, 8), knob.maximum) for knob in engine.knobs}
    return EngineConfig.of(engine.id, knobs)


def random_configs(given, count, seed=0, device=H100):
    """Configs that pass the screen, from anywhere in the space."""
    rng, engines, configs = Random(seed), triton_space(given, device).engines, []
    while len(configs) < count:
        engine = rng.choice(engines)
        knobs = {knob.name: rng.choice(knob.values) for knob in engine.knobs}
        knobs["SPLIT_K"] = rng.choice(engine.knob("SPLIT_K").values[:3])
        if not isinstance(tiling_for(given, device, config := EngineConfig.of(engine.id, knobs)), str):
            configs.append(config)
    return configs
