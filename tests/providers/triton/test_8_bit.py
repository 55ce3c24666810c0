"""The kernels on 8-bit operands and results: their values when interpreted, and their instructions."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cards import CARDS
from tests.interpreter import run_stage, view
from tests.providers.triton.cases import (
    H100,
    IN_8_BITS,
    TIE_CONFIGS,
    random_configs,
    stage_of,
    ties_and_extremes,
)
from tests.providers.triton.interpreting import interpret, interpreter_process
from tests.quantised import E4M3, E5M2, assert_rounded, filled_buffers, scaled
from tuner.graphs.formulations.implicit_gemm import triton
from tuner.graphs.problem import Step
from tuner.graphs.stages import Ref
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.providers.registry import Providers
from tuner.providers.triton import compiler
from tuner.providers.triton.compiler import triton_compile
from tuner.providers.triton.shortlist import tiling_for, triton_space
from tuner.providers.triton.source import sources
from tuner.providers.triton.steps import ROUND, forms
from tuner.providers.triton.tiling import FAST_ENGINE

pytest.importorskip("triton")

LARGE = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 128, "WARPS": 8, "STAGES": 3, "SPLIT_K": 1, "SWAP_AB": 0}
LAYER = "conv n=4 c=128 h=14 w=14 k=128 kernel=3 pad=1"
STEPS = ("mul:channel:float32", "add:channel:float32", "relu")


@pytest.fixture(scope="module")
def run():
    def run(given, config, buffers, device=H100):
        tiling = tiling_for(given, device, config)
        workspace = np.full(max(1, tiling.workspace_bytes), 255, np.uint8)
        kernels = sources(tiling, given.epilogue, dependent_launch=False)
        return process.submit(interpret, kernels, [*buffers, workspace]).result()

    with interpreter_process() as process:
        yield run


@pytest.mark.parametrize("name", IN_8_BITS)
def test_each_kind_of_problem_whole_and_split(run, name):
    given = IN_8_BITS[name]
    device = CARDS["l40s"] if name == "mixed_to_e5m2" else H100
    tilings = {config: tiling_for(given, device, config) for config in random_configs(given, 30, 0, device)}
    by_cost = sorted(tilings, key=lambda config: -tilings[config].tiles * tilings[config].steps)
    before = filled_buffers(given)
    for config in {config.get("SPLIT_K") > 1: config for config in by_cost}.values():
        assert_rounded(given, before, run(given, config, before, device))


def test_split_integer_sums_are_exact_beyond_float32(run):
    given = scaled("matmul m=3 n=5 k=4099 trans_b=1", ("int8", "int8", "int32"))
    buffers = filled_buffers(given)
    view(buffers, Ref(0), given.a)[...], view(buffers, Ref(1), given.b)[...] = 127, -127
    config = EngineConfig.of(0, {"TILE_K": 64, "SPLIT_K": 3, "WARPS": 4})
    assert (view(run(given, config, buffers), Ref(2), given.out) == -127 * 127 * 4099).all()


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("config", TIE_CONFIGS, ids=["plain", "swapped", "split"])
def test_a_residual_layer_is_exact_on_ties_and_extremes(run, config, relu):
    given, inputs, expected = ties_and_extremes(relu)
    buffers = [each.ravel().view(np.uint8) for each in (*inputs, np.full_like(expected, 85))]
    np.testing.assert_array_equal(view(run(given, config, buffers), Ref(5), given.out), expected)


def rounding_after(low, high, to_int8=True):
    return forms([Step("clamp", bounds=(low, high)), Step("round")], to_int8)[-1]


def test_rounding_by_addition_is_exact_at_and_beside_every_tie_that_it_may_meet():
    """Both roundings are monotonic, so they then agree everywhere between."""
    ties = np.arange(-(2**22), 2**22, dtype=np.float32) + np.float32(0.5)
    ends = np.float32([-(2**22), 2**22, np.nan])
    for x in (ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf)), ends):
        scope = {"x": x}
        exec(rounding_after(-(2.0**22), 2.0**22), scope)
        assert scope["x"].dtype == np.float32
        assert np.array_equal(scope["x"], np.rint(x), equal_nan=True)


def test_it_is_kept_from_large_values_and_from_results_that_show_the_sign_of_zero():
    assert ROUND in rounding_after(0.0, None)
    assert ROUND in rounding_after(-(2.0**23), 0.0)
    assert ROUND in rounding_after(-128.0, 127.0, to_int8=False)
    assert (
        ROUND in forms([Step("clamp", bounds=(0.0, 1.0)), Step("scale", value=1e9), Step("round")], True)[-1]
    )


def test_an_int8_residual_is_loaded_before_the_sum_and_changes_layout_as_bytes():
    given, *_ = ties_and_extremes(relu=True)
    (source,) = sources(tiling_for(given, H100, TIE_CONFIGS[0]), given.epilogue, dependent_launch=True)
    code = triton_compile(source, 90).asm
    assert set(re.findall(r"convert_layout .*-> tensor<64x128x(\w+)", code["ttgir"])) == {"i8"}
    waits, loads, sums = map(code["ptx"].index, ("griddepcontrol.wait", "ld.global.v4", "wgmma.mma_async"))
    assert waits < loads < sums


@pytest.mark.parametrize(
    ("registers", "shared", "spilled", "limits", "kept"),
    [
        (132, 80_000, 0, [None, 128], 128),
        (132, 80_000, 8, [None, 128], 132),
        (132, 160_000, 0, [None], 132),
        (128, 1000, 0, [None], 128),
        (200, 1000, 0, [None], 200),
    ],
)
def test_registers_are_given_up_only_for_another_program(
    monkeypatch, registers, shared, spilled, limits, kept
):
    asked = []

    def compiled(source, architecture, most=None):
        asked.append(most)
        values = {compiler._REGISTER_COUNT: most or registers, compiler._FRAME_BYTES: spilled if most else 0}
        return SimpleNamespace(metadata=SimpleNamespace(shared=shared), values=values)

    monkeypatch.setattr(compiler, "triton_compile", compiled)
    monkeypatch.setattr(compiler, "_attribute", lambda made, number: made.values[number])
    source = SimpleNamespace(warps=8)
    assert compiler._squeezed(source, compiled(source, 90), H100).values[compiler._REGISTER_COUNT] == kept
    assert asked == limits


def test_a_cubin_tells_its_registers_and_spills():
    given = scaled(LAYER, ("int8",) * 3, *STEPS)
    (source,) = sources(tiling_for(given, H100, EngineConfig.of(0, LARGE)), given.epilogue, False)
    tight = triton_compile(source, 90, most_registers=96)
    assert compiler._attribute(tight, compiler._REGISTER_COUNT) == 96
    assert compiler._attribute(tight, compiler._FRAME_BYTES) > 0


def ptx_of(given, card, engine=0, **knobs):
    tiling = tiling_for(given, CARDS[card], EngineConfig.of(engine, LARGE | knobs))
    (source,) = sources(tiling, given.epilogue, dependent_launch=False)
    return triton_compile(source, CARDS[card].architecture).asm["ptx"]


@pytest.mark.parametrize(
    ("card", "dtype", "instruction"),
    [
        ("h100", "int8", r"wgmma.mma_async\S*m64n128k32.s32.s8.s8"),
        ("h100", E4M3, r"wgmma.mma_async\S*m64n128k32.f32.e4m3.e4m3"),
        ("a100", "int8", r"mma.sync\S*m16n8k32\S*s32.s8.s8"),
        ("l40s", E5M2, r"mma.sync\S*m16n8k32\S*f32.e5m2.e5m2"),
        ("b200", E4M3, r"tcgen05.mma\S*kind::f8f6f4"),
    ],
)
def test_operands_are_copied_ahead_and_multiplied_in_8_bits(card, dtype, instruction):
    ptx = ptx_of(scaled(LAYER, (dtype,) * 3, *STEPS), card)
    assert re.search(instruction, ptx)
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global.*?\], (\w+)", ptx)) == {"0x10"}
    assert set(re.findall(r"st\.global\.([\w.]+)", ptx)) == {"v4.b32"}
    assert ("cvt.pack.sat.s8" if dtype == "int8" else "cvt.rn.satfinite.e") in ptx


@pytest.mark.parametrize("card", ["h100", "l40s"])
def test_fp8_sums_are_promoted_unless_the_engine_is_the_fast_one(card):
    given = scaled("matmul m=256 n=256 k=16384 trans_b=1", (E4M3, E4M3, "float32"))
    knobs = {"TILE_M": 64, "TILE_N": 32, "WARPS": 4}
    added = [
        len(re.findall(r"add(\.rn)?\.f32", ptx_of(given, card, each, **knobs))) for each in (0, FAST_ENGINE)
    ]
    assert added == [64 * 32 // 128, 0]  # once for each of a thread's sums
    assert triton_space(given, CARDS[card]).engines[0].knob("TILE_K").maximum == 128


def test_the_fast_engine_needs_its_limit():
    stage, providers = stage_of(IN_8_BITS["row_scaled"]), Providers.for_profile("h100")
    for fast, denied in ((False, {FAST_ENGINE}), (True, set())):
        limits = Limits(fast_accumulation=fast)
        assert Denials(stage, providers.space(stage), providers.platform, limits).engines.keys() == denied


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3, "float16"), ("float16", "float16", E5M2)])
def test_a_card_without_fp8_has_no_engine_for_it(dtypes):
    assert not triton_space(scaled("matmul m=64 n=64 k=64", dtypes), CARDS["a100"]).engines


@pytest.mark.parametrize(
    "words",
    [
        "matmul m=5 n=24 k=40",
        "matmul m=5 n=24 k=32 trans_a=1 trans_b=1 batch=3",
        "conv n=2 c=3 h=9 w=9 k=8 kernel=3 stride=2",
        "conv n=2 c=20 h=5 w=4 k=8 kernel=1 layout=nchw",
        "conv n=1 c=32 h=5 w=4 k=8 kernel=3 groups=2 layout=nchw",
    ],
)
def test_other_layouts_are_copied_so_that_sums_run_along_memory(words):
    given = scaled(words, ("int8",) * 3, *STEPS)
    formulation = next(each for each in triton(given) if each.name == "triton_packed")
    tiling = tiling_for(formulation.stages[-1].problem, H100, EngineConfig(0))
    assert all(walk.along == "k" and walk.is_asynchronous for walk, _ in tiling.operands)
    buffers = filled_buffers(given, formulation.scratch_bytes)
    for stage in formulation.stages:
        run_stage(stage, buffers)
    assert_rounded(given, buffers, buffers)
