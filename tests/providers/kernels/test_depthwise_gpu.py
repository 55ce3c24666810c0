"""The depthwise kernels on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.oracle import evaluate
from tests.problems import problem as problem_from
from tests.providers.kernels.depthwises import (
    CASES,
    assert_output,
    convolution,
    expected_output,
    random_buffers,
    stage_of,
)
from tests.providers.kernels.launching import launch
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.stages import Depthwise
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.trials import Candidate, Outcome
from tuner.measure.gpu_runner import shared_runner
from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space

pytestmark = pytest.mark.gpu


def compiled(stage, rank=0):
    import cupy

    guesses = kernel_space(stage).heuristics
    source = kernel_source(stage, guesses[rank % len(guesses) if isinstance(stage, Depthwise) else 0])
    return compile_kernel(source, int(cupy.cuda.Device(0).compute_capability))


@pytest.fixture(scope="module")
def kernels():
    """For each case and some of its guesses, the kernels that are being compiled for its stages."""
    with ThreadPoolExecutor() as pool:
        yield {
            name: [
                [pool.submit(compiled, stage, rank) for stage in next(depthwise(problem)).stages]
                for rank in (0, 2, 7)
            ]
            for name, problem in CASES.items()
        }


@pytest.mark.parametrize("name", CASES)
def test_the_guesses_match_the_oracle(kernels, name):
    import cupy

    problem = CASES[name]
    (formulation,) = depthwise(problem)
    before = random_buffers(problem, formulation)
    expected = expected_output(problem, before)
    for program in kernels[name]:
        buffers = [cupy.asarray(buffer) for buffer in before]
        for stage, kernel in zip(formulation.stages, program, strict=True):
            launch(cupy, kernel.result(), buffers, stage.refs)
        assert_output(problem, [buffer.get() for buffer in buffers], expected)


@pytest.mark.parametrize(
    "words",
    [
        "n=3 c=54 k=54 groups=54 d=5 h=29 w=27 kernel=3 pad=1 stride=2 layout=nchw bias=1 activation=silu",
        "n=3 c=54 k=54 groups=54 d=5 h=29 w=27 kernel=3 pad=1 stride=1x2x2 layout=nchw direction=wgrad",
        "n=2 c=108 k=108 groups=108 d=7 h=7 w=7 kernel=3 pad=1 layout=nhwc direction=dgrad dtype=bfloat16",
        "n=2 c=54 k=54 groups=54 d=7 h=15 w=14 kernel=3 pad=1 stride=1x2x2 layout=nhwc direction=wgrad",
        "n=3 c=37 k=37 groups=37 w=2048 kernel=4 pad=3 layout=nchw direction=dgrad dtype=bfloat16",
        "n=5 c=130 k=130 groups=130 h=7 w=7 kernel=5 pad=2 layout=nchw direction=wgrad dtype=float32",
    ],
)
def test_the_runner_passes_the_guesses_on_hard_data_and_they_repeat(words):
    with shared_runner(0) as runner:
        runner.open(problem_from(f"conv {words}"), Limits(deterministic=True))
        first, *others = runner.spaces("depthwise")
        rest = tuple(space.heuristics[0] for space in others)
        candidates = [Candidate("depthwise", (config, *rest)) for config in first.heuristics[:3]]
        runner.ready(candidates)
        trials = [runner.run(candidate) for candidate in candidates]
        assert all(trial.outcome is Outcome.TIMED for trial in trials), trials
        finals = runner.finals(candidates, 0)
        runner.close()
    assert all(trial.outcome is Outcome.TIMED and trial.hard_checked for trial in finals), finals


def test_a_tensor_past_32_bits():
    import cupy

    image = (64, 16, 16)
    batch = 2**31 // np.prod(image).item() + 3
    stage, single = stage_of(convolution("fprop", (batch, *image), 3)), convolution("fprop", (1, *image), 3)
    if cupy.cuda.runtime.memGetInfo()[0] < 2.2 * stage.problem.a.size_bytes:
        pytest.skip("needs 10 GB of free device memory")
    rng = np.random.default_rng(0)
    pixels, taps = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16, 64), (64, 1, 3, 3)))
    x, y = (cupy.empty((batch, *pixels.shape), np.float16) for _ in range(2))
    x[batch - 1].set(pixels)

    launch(cupy, compiled(stage), [x, cupy.asarray(taps), y], stage.refs)

    expected = evaluate(single, [pixels.transpose(2, 0, 1)[None], taps])
    np.testing.assert_allclose(y[batch - 1].get().transpose(2, 0, 1), expected[0], 2**-10, 1e-4)
    del x, y
    cupy.get_default_memory_pool().free_all_blocks()
