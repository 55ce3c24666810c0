import pytest
from msgspec.structs import replace

from tests.quantised import E4M3, scaled
from tests.search.synthetic import PLATFORM, PROBLEM, SPACE, config, conv_graph
from tuner.graphs.operations import with_epilogue
from tuner.graphs.stages import CudnnStage
from tuner.graphs.workload import Item, in_direction
from tuner.knob_spaces.deny import Denials, rules
from tuner.knob_spaces.engines import Engine, Knob
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace

FPROP, DGRAD, WGRAD = (item.problem for item in in_direction(Item("", PROBLEM), "all"))
EVERY_ENGINE = KnobSpace(80, tuple(Engine(id) for id in range(80)))


def denials(problem=PROBLEM, space=SPACE, cudnn="9.19.0", architecture=90, **limits):
    device = replace(PLATFORM.device, architecture=architecture)
    platform = replace(PLATFORM, device=device, libraries=replace(PLATFORM.libraries, cudnn=cudnn))
    return Denials(CudnnStage(problem, ()), space, platform, Limits(**limits))


@pytest.mark.parametrize(
    ("problem", "cudnn", "architecture", "denied"),
    [
        (FPROP, "9.7.1", 90, set()),
        (FPROP, "9.8.0", 90, {23}),
        (FPROP, "9.14.9", 90, {23}),
        (FPROP, "9.15.0", 90, set()),
        (FPROP, "9.23.0", 90, set()),
        (FPROP, "9.23.1", 90, {5}),
        (FPROP, "9.24.0", 120, {58}),
        (with_epilogue(FPROP, activation="relu"), "9.10.0", 90, set()),
        (DGRAD, "9.19.0", 120, {23}),
        (DGRAD, "9.29.0", 120, {23, 63}),
        (WGRAD, "9.29.0", 90, set()),
    ],
)
def test_rules_are_scoped_by_version_architecture_and_operation(problem, cudnn, architecture, denied):
    assert set(denials(problem, EVERY_ENGINE, cudnn, architecture).engines) == denied


def test_every_rule_has_a_reason():
    assert all(rule.reason for rule in (*rules().engines, *rules().knobs))


def test_deterministic_denies_engines_so_noted():
    assert denials().reason(config(1)) is None
    assert "NONDETERMINISTIC" in denials(deterministic=True).reason(config(1))


def test_float32_needs_allow_tf32_for_tensor_cores():
    single = conv_graph("float32").problem()
    assert "allow_tf32" in denials(single).reason(config(4))
    assert denials(single).reason(config(6)) is None
    assert denials(single, allow_tf32=True).reason(config(4)) is None
    assert denials().reason(config(4)) is None


def test_only_the_heuristics_splits_of_a_runtime_compiled_engine_may_run():
    assert denials().reason(config(9, KERNEL_CFG=5, SPLIT_K_SLC=-1)) is None
    assert denials().reason(config(9, KERNEL_CFG=5)) is None
    assert "SPLIT_K_SLC=52" in denials().reason(config(9, KERNEL_CFG=5, SPLIT_K_SLC=52))


def test_kernel_cfg_marks_a_runtime_compiled_engine_even_without_the_note():
    split = Knob("SPLIT_K_SLC", 1, 128, 1)
    checks = denials(
        space=KnobSpace(2, (Engine(0, (split, Knob("KERNEL_CFG", 0, 3, 1))), Engine(1, (split,))))
    )
    assert checks.reason(config(0, SPLIT_K_SLC=2))
    assert checks.reason(config(1, SPLIT_K_SLC=2)) is None


@pytest.mark.parametrize(
    ("layout", "dtypes", "denied"),
    [
        ("nhwc", ("int8", "int8", "int32"), {0, 1, 4, 6}),
        ("nhwc", ("int8", "int8", "float32"), set()),
        ("nchw", ("int8", "int8", "int8"), {9}),
        ("nchw", (E4M3, E4M3, "float32"), {9}),
        ("nchw", ("float16", "float16", "int8"), set()),
    ],
)
def test_8_bit_convolutions_that_cudnn_gets_wrong(layout, dtypes, denied):
    layer = scaled(f"conv n=2 c=32 h=16 w=16 k=32 kernel=3 layout={layout}", dtypes)
    assert set(denials(layer).engines) == denied
