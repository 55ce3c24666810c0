"""The space, with a stand-in for the four calls that cuBLASLt answers only on a device."""

import ctypes
from ctypes import byref

import pytest

from tests.problems import problem
from tests.quantised import E4M3, scaled
from tuner.errors import UnsupportedError
from tuner.graphs.formulations import formulations
from tuner.graphs.gemm import as_gemm
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.ladders import reduce
from tuner.knob_spaces.limits import Limits
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.algorithms import KNOBS, Algorithms, config_of, configure
from tuner.providers.cublaslt.descriptors import Matmul
from tuner.providers.cublaslt.space import space_of
from tuner.providers.cublaslt.tiles import ranked_tilings, tile_shapes
from tuner.providers.cudnn.library import cublaslt
from tuner.providers.registry import Providers

PROVIDERS = Providers.for_profile("h100")
DEVICE = PROVIDERS.platform.device
PLAIN = dict.fromkeys(KNOBS, 0) | {"TILE": 20, "SPLIT_K": 1, "STAGES": 35, "CLUSTER_SHAPE": 3}
IN_PLACE = PLAIN | {"SPLIT_K": 4, "REDUCTION_SCHEME": 1}
CAPABILITIES = {0: [1], 1: [7], 2: [0], 6: list(range(1, 640)), 7: [3], 13: [35], 15: [1]}


def stage_of(words):
    return next(each.stages[0] for each in formulations(problem(words)) if each.name == "cublaslt")


@pytest.fixture
def device(monkeypatch):
    """One algorithm, with the id 0, whose only tiles have a multiple of 64 rows."""

    def heuristic(*given):
        count, results, found = given[-3:]
        listed = [IN_PLACE] if count == 1 else [PLAIN]
        for place, knobs in enumerate(listed):
            for name, value in knobs.items():
                api.set_attribute("MatmulAlgoConfig", results + place * 96, KNOBS[name], value)
        ctypes.c_int.from_address(found).value = len(listed)
        return 0

    def check(*given):
        tile = ctypes.c_uint32()
        real("cublasLtMatmulAlgoConfigGetAttribute")(given[-2], 1, byref(tile), 4, None)
        return 15 if tile_shapes()[tile.value][0] % 64 else 0

    def capability(algo, number, values, size_bytes, written):
        answer = ((ctypes.c_uint64 if number == 15 else ctypes.c_int32) * len(CAPABILITIES[number]))()
        answer[:] = CAPABILITIES[number]
        ctypes.c_size_t.from_address(written).value = ctypes.sizeof(answer)
        if size_bytes:
            ctypes.memmove(values, answer, size_bytes)
        return 0

    real, answers = api.function, {}
    calls = {"GetHeuristic": heuristic, "Check": check, "CapGetAttribute": capability, "Init": lambda *_: 0}
    for name, answer in ((f"cublasLtMatmulAlgo{name}", answer) for name, answer in calls.items()):
        answers[name] = ctypes.CFUNCTYPE(ctypes.c_int, *api.SIGNATURES[name])(answer)
    monkeypatch.setattr(api, "function", lambda name: answers.get(name) or real(name))


def space_for(stage, *in_tf32):
    return space_of([Algorithms(0, Matmul(as_gemm(stage.problem), each)) for each in in_tf32], DEVICE, True)


def test_the_list_has_the_heuristics_and_then_other_tiles(device):
    space = space_for(stage_of("matmul m=16 n=4096 k=4096 trans_b=1"), False)
    first, second, *others = space.heuristics
    assert [first, second] == [
        EngineConfig.of(0, each | {"REDUCTION_SCHEME": 2}) for each in (IN_PLACE, PLAIN)
    ]
    shapes = [tile_shapes()[config.get("TILE")] for config in others]
    assert len(others) > 10 and all(rows % 64 == 0 and columns <= 64 for rows, columns in shapes)
    (engine,) = reduce(space).engines
    assert engine.knob("REDUCTION_SCHEME").values == (2,)
    assert max(engine.knob("SPLIT_K").values) == 32
    assert all(map(reduce(space).allows, space.heuristics))


def test_tf32_and_atomics_are_denied_by_the_limits(device):
    stage = stage_of("matmul m=64 n=64 k=4096 dtype=float32")
    space = space_for(stage, True, False)

    def allowed(**limits):
        denials = Denials(stage, space, PROVIDERS.platform, Limits(**limits))
        return {(c.engine, c.get("REDUCTION_SCHEME")) for c in space.heuristics if not denials.reason(c)}

    assert allowed(allow_tf32=True) == {(0, 1), (0, 2), (1000, 1), (1000, 2)}
    assert allowed() == {(0, 1), (0, 2)}
    assert allowed(deterministic=True) == {(0, 2)}


def test_fast_accumulation_is_asked_for_only_by_engines_that_need_its_limit(device):
    layer = scaled("matmul m=64 n=64 k=4096 trans_b=1", (E4M3, E4M3, "bfloat16"))
    stage = next(each.stages[0] for each in formulations(layer) if each.name == "cublaslt")
    space = space_for(stage, True, False)
    for fast in (False, True):
        denials = Denials(stage, space, PROVIDERS.platform, Limits(fast_accumulation=fast))
        assert {c.engine for c in space.heuristics if not denials.reason(c)} == {0, 1000 * fast}
        flag, matmul = ctypes.c_int8(-1), Matmul(as_gemm(stage.problem), fast)
        cublaslt().cublasLtMatmulDescGetAttribute(matmul.operation, 25, byref(flag), ctypes.c_size_t(1), None)
        assert flag.value == fast


def test_a_config_comes_back_from_the_real_library():
    matmul, algo = Matmul(as_gemm(stage_of("matmul m=8 n=8 k=8 dtype=float32").problem), False), api.Algo()
    config = EngineConfig.of(0, {name: 3 + n for n, name in enumerate(KNOBS)} | {"REDUCTION_SCHEME": 1})
    configure(algo, config, matmul)
    assert config_of(algo, matmul) == config


@pytest.mark.parametrize(
    ("knobs", "reason"),
    [
        ({"SPLIT_K": 2, "REDUCTION_SCHEME": 1}, "rounds partial sums to float16"),
        ({"SPLIT_K": 2, "REDUCTION_SCHEME": 4}, "rounds partial sums to float16"),
        ({"SPLIT_K": 1, "REDUCTION_SCHEME": 0}, "needs a SPLIT_K"),
        ({"CLUSTER_SHAPE": 2**16}, "out of range"),
        ({"TILES": 1}, "no knob TILES"),
    ],
)
def test_declined_configs(knobs, reason):
    matmul = Matmul(as_gemm(stage_of("matmul m=8 n=8 k=8").problem), False)
    with pytest.raises(UnsupportedError, match=reason):
        configure(api.Algo(), EngineConfig.of(0, knobs), matmul)


def test_large_products_get_large_tiles_and_long_sums_get_splits():
    def best(words):
        gemm = as_gemm(stage_of(words).problem)
        tile, split = ranked_tilings(gemm, tile_shapes(), (1, 2, 8, 32), DEVICE, False)[0]
        return min(tile_shapes()[tile]), split

    side, split = best("matmul m=4096 n=4096 k=4096")
    assert side >= 128 and split == 1
    assert best("matmul m=64 n=64 k=65536")[1] > 1


def test_without_a_device_it_offers_nothing():
    stage = stage_of("matmul m=8 n=8 k=8")
    assert not PROVIDERS.space(stage).engines
    assert PROVIDERS.screen(stage, EngineConfig(0)) == "it needs a GPU"
