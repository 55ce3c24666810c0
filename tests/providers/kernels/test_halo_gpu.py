"""The halo kernels on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from tests.interpreter import run_gather
from tests.problems import problem
from tests.providers.kernels.depthwises import assert_output, expected_output, random_buffers
from tests.providers.kernels.halos import random_problem
from tuner.cuda.launch import load_cubin
from tuner.graphs.formulations.halo import halo
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import shared_runner
from tuner.providers.kernels.halo import HaloProvider, divisions
from tuner.providers.platform import live_platform

pytestmark = pytest.mark.gpu

SEEDS = range(64, 96)
LAYERS = [
    "n=33 c=128 h=29 w=31 k=128 kernel=3 pad=1 groups=32 dtype=bf16 bias=1 residual=1 activation=relu",
    "n=9 c=96 h=27 w=30 k=96 kernel=3 stride=2 pad=1 groups=4 direction=dgrad layout=nchw",
    "n=1 c=128 w=20008 k=72 kernel=7 pad=9 dilation=3 layout=nchw bias=1 activation=silu",
    "n=1 c=96 d=4 h=45 w=82 k=3 kernel=3 layout=nchw dtype=bf16",
    "n=17 c=256 h=27 w=29 k=256 kernel=3 stride=2 pad=1 groups=32 direction=wgrad dtype=bf16",
    "n=2 c=40 d=9 h=21 w=23 k=24 kernel=3 pad=1 direction=wgrad layout=nchw",
]


@pytest.fixture(scope="module")
def platform():
    if (found := live_platform(0)).device.architecture < 80:
        pytest.skip("the halo kernels need compute capability 8.0")
    return found


@pytest.fixture(scope="module")
def drawn(platform):
    """For each seed, a problem, its formulation and a kernel that is being compiled for it."""
    # Planned for two multiprocessors, so that a block takes several tiles.
    device = replace(platform.device, multiprocessors=2)
    provider, cases = HaloProvider(replace(platform, device=device)), {}
    with ThreadPoolExecutor() as pool:
        for seed in SEEDS:
            layer = random_problem(rng := Random(seed))
            formulation = next(halo(layer))
            stage = formulation.stages[-1]
            config = rng.choice(list(divisions(stage.problem, device)))
            cases[seed] = layer, formulation, pool.submit(provider.compile, stage, config)
        yield cases


@pytest.mark.parametrize("seed", SEEDS)
def test_any_config_of_any_problem_matches_the_oracle(drawn, seed):
    import cupy

    layer, formulation, compiling = drawn[seed]
    *packing, stage = formulation.stages
    before = random_buffers(layer, formulation)
    expected = expected_output(layer, before)
    for gather in packing:
        run_gather(gather, before)
    kernels = load_cubin(compiling.result(), len(stage.refs), 0)
    buffers = [cupy.asarray(buffer) for buffer in before]
    workspace = cupy.asarray(np.full(kernels.workspace_bytes + 1, 255, np.uint8))
    cupy.cuda.Device().synchronize()

    kernels.launch([buffers[ref.buffer].data.ptr for ref in stage.refs], workspace.data.ptr, 0)

    cupy.cuda.Device().synchronize()
    assert_output(layer, [buffer.get() for buffer in buffers], expected)


@pytest.mark.parametrize("words", LAYERS)
def test_the_first_guesses_pass_the_finals(platform, words):
    with shared_runner(0) as runner:
        offered = runner.open(problem(f"conv {words}"), Limits(deterministic=True))
        *_, name = (each.name for each in offered if each.name.startswith("halo"))
        *packing, own = runner.spaces(name)
        firsts = [space.heuristics[0] for space in packing]
        candidates = [Candidate(name, (*firsts, config)) for config in own.heuristics[:4]]
        runner.ready(candidates)
        trials = runner.finals(candidates, 0)
        runner.close()
    assert len(trials) == 4
    assert [trial for trial in trials if trial.outcome is not Outcome.TIMED or not trial.hard_checked] == []
