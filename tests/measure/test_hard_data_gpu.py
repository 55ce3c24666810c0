"""Cases that were once wrong on real data, through the real engines."""

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tests.cache.samples import inaccurate_entries, on
from tests.oracle import evaluate
from tests.problems import problem
from tuner.cache import Cache
from tuner.graphs.formulations.layout import as_given
from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.ladders import configs_of, core
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Outcome
from tuner.program import Program
from tuner.providers.platform import live_platform
from tuner.search.baseline import listed_candidates
from tuner.search.trial_log import TrialLog
from tuner.tuning import live

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


def around(mean, spread, *shape, dtype):
    generator = torch.Generator("cuda").manual_seed(0)
    return (mean + spread * (2 * torch.rand(shape, generator=generator, device="cuda") - 1)).to(dtype)


@pytest.fixture
def measurer():
    import cupy

    from tuner.measure.measurer import Measurer

    yield (measurer := Measurer(0))
    measurer.close()
    cupy.cuda.Stream.null.use()


def test_a_large_mean_under_a_filter_that_cancels():
    x = around(30, 1, 8, 512, 64, 64, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    w = torch.zeros(2, 512, 3, 3, dtype=x.dtype, device="cuda").contiguous(memory_format=torch.channels_last)
    w[:, :, 1, 0], w[:, :, 1, 2] = -1 / 512, 1 / 512
    exact = torch.conv2d(x.double(), w.double())
    assert error(tuner.conv(x, w), exact) <= 3 * error(torch.conv2d(x, w), exact)


def test_a_one_channel_data_gradient_that_cancels():
    dy = around(30, 1, 8, 64, 128, 128, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    w = torch.zeros(64, 1, 3, 3, dtype=dy.dtype, device="cuda")
    w[:, :, 1, 0], w[:, :, 1, 2] = -1 / 64, 1 / 64
    exact = torch.conv_transpose2d(dy.double(), w.double(), padding=2)
    theirs = torch.conv_transpose2d(dy, w, padding=2)
    assert error(tuner.conv_dgrad(dy, w, exact.shape, padding=2), exact) <= 3 * error(theirs, exact)


def test_a_scale_brings_attention_scores_back_into_range():
    q = around(40, 10, 12, 197, 64, dtype=torch.float16)
    k = q.flip(0).transpose(1, 2)
    graph = tuner.Graph()
    left, right = (graph.input(n, t.shape, "float16", strides=t.stride()) for n, t in (("q", q), ("k", k)))
    graph.output("scores", graph.scale(graph.matmul(left, right), 0.125))
    result = tuner.tune(graph, 1.0)
    assert result.winner.hard_checked
    with live.gpu_runner(0) as runner:  # a short search need not reach these two
        log = TrialLog(runner, graph.problem(), result.limits)
        for name in ("padded", "unfused"):
            timed = next(c for c in listed_candidates(log, name, True) if log.run(c).time_us)
            assert log.finals([timed], 0)
    assert error(tuner.load(graph)(q, k), q.double() @ k.double() * 0.125) < 3e-4


def test_engines_that_cut_float32_to_16_bits_are_denied_and_fail_on_hard_data_too(measurer):
    layer = problem("conv n=8 c=64 h=28 w=28 k=64 r=3 s=3 pad=1 dtype=float32")
    graph = tuner.Graph.from_problem(layer)
    space = tuner.knob_space(graph)
    cutting = [engine.id for engine in space.engines if "DOWN_CONVERT_INPUTS" in engine.numerical_notes]
    with pytest.raises(tuner.NoCandidateError, match="DOWN_CONVERT_INPUTS"):
        tuner.tune(graph, 0.1, space=space.narrow(*cutting), allow_tf32=True)

    measurer.open(layer, Limits(allow_tf32=True))
    configs = (config for number in cutting for config in configs_of(core(space).engine(number)))
    config = next(
        config for config in configs if isinstance(measurer.screen(as_given(layer).stages[0], config), int)
    )
    (trial,) = measurer.finals([Program(as_given(layer), (config,), (None,))], 0)
    assert trial.outcome is Outcome.WRONG and trial.reason.startswith("on data")


@pytest.mark.parametrize("name", inaccurate_entries())
def test_an_inaccurate_winner_fails_the_finals_and_is_not_run(name, measurer, private_cache):
    stored = on(live_platform(0), inaccurate_entries()[name])
    given, formulation = stored.key.problem, stored.program.formulation
    measurer.open(given, Limits())
    configs = tuple(measurer.space(stage).heuristics[0] for stage in formulation.stages)
    (trial,) = measurer.finals([Program(formulation, configs, (None,) * len(configs))], 0)
    assert trial.outcome is Outcome.WRONG and trial.reason.startswith("on data"), trial

    Cache(private_cache).put(replace(stored, baseline=stored.winner))
    with pytest.warns(tuner.CacheWarning, match="is not run"):
        plan = tuner.load(tuner.Graph.from_problem(given))
    arrays = [
        torch.empty_strided(t.shape, t.strides, dtype=getattr(torch, t.dtype), device="cuda").uniform_(30, 50)
        for t in given.inputs
    ]
    arrays[1] /= 1 if given.epilogue else 64
    exact = evaluate(given, [array.double().cpu().numpy() for array in arrays])
    np.testing.assert_allclose(plan(*arrays).double().cpu().numpy(), exact, rtol=1e-2)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "gelu", "silu", "relu6", "hardswish"])
def test_a_nan_comes_through_a_fused_activation(activation):
    tuner.configure(budget=0.1)
    x, w = (around(0, 1, *shape, dtype=torch.float16) for shape in ((2, 32, 8, 8), (32, 32, 1, 1)))
    x = x.contiguous(memory_format=torch.channels_last)
    x[1, 3, 4, 5] = torch.nan
    assert tuner.conv(x, w, w[:, 0, 0, 0].clone(), activation=activation)[1, :, 4, 5].isnan().all()


def test_fft_engines_do_not_get_to_stall_a_depthwise_search():
    words = "conv n=8 c=128 h=128 w=128 k=128 r=3 s=3 pad=1 groups=128 layout=nchw direction=dgrad"
    graph = tuner.Graph.from_problem(problem(words))
    slow = {engine.id for engine in tuner.knob_space(graph).engines if "FFT" in engine.numerical_notes}
    trials = [each for each in tuner.tune(graph, 1.0).trials if each.candidate.formulation == AS_GIVEN]
    assert slow and all(t.outcome is Outcome.DENIED for t in trials if t.candidate.configs[0].engine in slow)
