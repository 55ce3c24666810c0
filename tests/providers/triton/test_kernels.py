"""The generated kernels, interpreted, against the oracle. The interpreter cannot multiply bfloat16."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.graphs.formulations.strategies import convolutions, matmuls
from tests.interpreter import apply_epilogue, view
from tests.problems import problem, step_named
from tests.providers.kernels.depthwises import assert_output, expected_output, random_buffers
from tests.providers.triton.cases import CASES, H100, large_config, random_configs
from tests.providers.triton.interpreting import interpret, interpreter_process
from tuner.graphs.problem import ACTIVATIONS, Step
from tuner.graphs.stages import Formulation, Ref
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.triton.shortlist import tiling_for, triton_space
from tuner.providers.triton.source import sources

pytest.importorskip("triton")

NO_SCRATCH = Formulation("", ())


@pytest.fixture(scope="module")
def run():
    def run(given, config, buffers):
        tiling = tiling_for(given, H100, config)
        workspace = np.full(max(1, tiling.workspace_bytes), 255, np.uint8)
        kernels = sources(tiling, given.epilogue, dependent_launch=False)
        return process.submit(interpret, kernels, [*buffers, workspace]).result()

    with interpreter_process() as process:
        yield run


def check(run, given, count, seed=0):
    """Of some random configs, those with fewest steps: the interpreter takes milliseconds for each."""

    def steps(config):
        tiling = tiling_for(given, H100, config)
        return tiling.tiles * tiling.steps + tiling.workspace_bytes / 2048

    configs = sorted(random_configs(given, 5 * count, seed), key=steps)[:count]
    before = random_buffers(given, NO_SCRATCH)
    expected = expected_output(given, before)
    for config in configs:
        assert_output(given, run(given, config, before), expected)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_problem(run, name):
    check(run, CASES[name], 2)


def test_a_stem_whose_steps_are_written_out(run):
    given, config = CASES["stem"], large_config(CASES["stem"])
    assert tiling_for(given, H100, config).has_constant_digits
    before = random_buffers(given, NO_SCRATCH)
    assert_output(given, run(given, config, before), expected_output(given, before))


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(convolutions() | convolutions("float32") | matmuls(), st.integers(0, 99))
def test_random_problems(run, given, seed):
    check(run, given, 1, seed)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_from_tiny_to_huge_and_on_nan(run, kind):
    sizes = np.geomspace(1e-20, 1e30, 151)
    values = np.array([*sizes, *-sizes, *np.linspace(-6, 6, 97), np.nan], np.float32)
    step = Step(kind, bounds=(None, 1.5)) if kind == "clamp" else step_named(kind)
    given = replace(problem(f"matmul m={len(values)} n=1 k=1 dtype=float32"), epilogue=(step,))
    buffers = random_buffers(given, NO_SCRATCH)
    view(buffers, Ref(0), given.a).flat, view(buffers, Ref(1), given.b).flat = values, 1

    got = view(run(given, EngineConfig(1), buffers), Ref(2), given.out).ravel()

    slack = 3e-7 if "gelu" in kind else 1e-30  # 1 + erf(x) cancels, in PyTorch too
    np.testing.assert_allclose(got, apply_epilogue(values, [step], []), 1e-5, slack)


def test_the_harness_sees_an_access_outside_a_buffer(run):
    given = CASES["odd_matmul"]
    buffers = random_buffers(given, NO_SCRATCH)
    buffers[0] = buffers[0][:-2]
    with pytest.raises(Exception, match="leaves its buffer"):
        run(given, triton_space(given, H100).heuristics[0], buffers)
