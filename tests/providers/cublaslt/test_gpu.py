"""cuBLASLt on a device, through the real worker."""

import warnings

import pytest

from tests.problems import problem
from tuner.graphs.formulations import formulations
from tuner.graphs.gemm import as_gemm
from tuner.graphs.stages import CublasLtStage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import shared_runner
from tuner.providers.registry import Providers

pytestmark = pytest.mark.gpu


def finalists(words, name="cublaslt", **limits):
    """The first allowed config, one that divides its sum and the last, each checked on hard data too."""
    with shared_runner(0) as runner:
        (stages,) = (
            each.stages for each in runner.open(problem(words), Limits(**limits)) if each.name == name
        )
        spaces, at = runner.spaces(name), [type(stage) for stage in stages].index(CublasLtStage)
        denials = Denials(stages[at], spaces[at], runner.platform, Limits(**limits))
        listed = [config for config in spaces[at].heuristics if not denials.reason(config)]
        assert listed, spaces[at]
        divided = [config for config in listed if config.get("SPLIT_K") > 1]
        candidates = [
            Candidate(name, tuple(config if n == at else s.heuristics[0] for n, s in enumerate(spaces)))
            for config in dict.fromkeys([listed[0], *divided[:1], listed[-1]])
        ]
        trials = runner.finals(candidates, 0)
        runner.close()
    return trials


@pytest.mark.parametrize(
    ("words", "name", "limits"),
    [
        ("matmul m=1 n=1024 k=4096 trans_b=1 dtype=bf16", "cublaslt", {"deterministic": True}),
        ("matmul m=200 n=264 k=2048 trans_b=1 bias=1 residual=1", "cublaslt", {}),
        ("matmul m=200 n=264 k=136 trans_a=1 bias=1 activation=gelu_tanh dtype=bf16", "cublaslt", {}),
        ("matmul m=200 n=264 k=136 bias=1 activation=silu", "cublaslt", {}),
        ("matmul m=33 n=17 k=9 batch=5", "cublaslt", {}),
        ("matmul m=64 n=72 k=2048 bias=1 dtype=float32", "cublaslt", {"deterministic": True}),
        ("matmul m=64 n=72 k=2048 dtype=float32", "cublaslt", {"allow_tf32": True}),
        ("conv n=3 c=64 h=8 w=8 k=40 r=1 s=1 layout=nchw", "as_matmul+cublaslt", {}),
        ("conv n=8 c=64 h=28 w=28 k=40 r=1 s=1 direction=wgrad", "as_matmul+cublaslt", {}),
    ],
)
def test_listed_configs_are_right(words, name, limits):
    trials = finalists(words, name, **limits)
    assert [str(t.candidate) + t.reason for t in trials if t.outcome is not Outcome.TIMED] == []


FP8 = "matmul m=200 n=272 k=4096 trans_b=1 dtype=fp8"


@pytest.mark.parametrize(
    ("words", "fast"),
    [
        (f"{FP8} out_dtype=bf16 scale=tensor+tensor bias=1", False),
        (f"{FP8} out_dtype=bf16 scale=row+channel bias=1", True),
        (f"{FP8} out_dtype=fp16 scale=channel", False),
        (f"{FP8} out_dtype=fp8 scale=tensor activation=relu out_scale=tensor", False),
        (f"{FP8}:e5m2 scale=tensor residual=1", False),
        ("matmul m=200 n=272 k=4096 trans_b=1 dtype=int8", False),
    ],
)
def test_listed_configs_are_right_in_8_bits(words, fast):
    architecture = Providers.for_device(0).platform.device.architecture
    if ("fp8" in words and architecture < 89) or ("channel" in words and architecture != 90):
        pytest.skip("cuBLASLt has no such kernel for this card")
    trials = finalists(words, fast_accumulation=fast)
    assert [str(t.candidate) + t.reason for t in trials if t.outcome is not Outcome.TIMED] == []


def test_its_relu_passes_nan():
    """If it does not, the final rounds reject each such candidate, and `as_gemm` should not fuse it."""
    trials = finalists("matmul m=200 n=264 k=2048 trans_b=1 bias=1 activation=relu")
    assert [str(t.candidate) + t.reason for t in trials if t.outcome is not Outcome.TIMED] == []


@pytest.mark.parametrize("tokens", [1, 16, 512, 4096])
def test_its_first_choice_leads_the_list_and_is_rebuilt_from_its_knobs(tokens):
    from tuner.cuda.driver import on_device
    from tuner.providers.cublaslt import api
    from tuner.providers.cublaslt.algorithms import IN_FLOAT32, Algorithms, config_of
    from tuner.providers.cublaslt.descriptors import Matmul

    offered = formulations(problem(f"matmul m={tokens} n=4096 k=4096 trans_b=1 dtype=bf16"))
    (stage,) = next(each.stages for each in offered if each.name == "cublaslt")
    space, matmul = Providers.for_device(0).space(stage), Matmul(as_gemm(stage.problem), False)
    with on_device(0):
        algorithms = Algorithms(api.handle(0), matmul)
        (first,) = algorithms.heuristics(32 << 20, api.CUBLASLT_REDUCTION_SCHEME_MASK, 1)
        (exact,) = algorithms.heuristics(32 << 20, IN_FLOAT32, 1)
        rebuilt, _ = algorithms.build(config_of(exact, matmul))
    assert space.heuristics[0] == config_of(first, matmul), space
    assert len({config.get("TILE") for config in space.heuristics}) > 8, space
    assert config_of(rebuilt, matmul) == config_of(exact, matmul)
    if (ours := bytes(rebuilt).hex(" ", 4)) != (theirs := bytes(exact).hex(" ", 4)):
        warnings.warn(f"the public attributes give {ours}, and the heuristics {theirs}", stacklevel=1)
