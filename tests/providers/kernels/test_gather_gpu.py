"""The gather kernel on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.interpreter import view
from tests.providers.kernels import gathers
from tests.providers.kernels.gathers import (
    ACTIVATION_CASES,
    CASES,
    assert_gathered,
    configs_of,
    random_buffers,
)
from tests.providers.kernels.launching import launch
from tuner.knob_spaces.engines import EngineConfig
from tuner.providers.kernels import compile_kernel, kernel_source, kernel_space
from tuner.providers.kernels.gather import DIRECT

pytestmark = pytest.mark.gpu

EVERY_CASE = CASES | ACTIVATION_CASES


@pytest.fixture(scope="module")
def cupy():
    import cupy

    return cupy


@pytest.fixture(scope="module")
def architecture(cupy):
    return int(cupy.cuda.Device().compute_capability)


@pytest.fixture(scope="module")
def kernels(architecture):
    """For each case, its configs with the kernels that are being compiled for them."""
    # The spaces of tensors this small offer no unrolling.
    unrolled = EngineConfig.of(DIRECT, {"UNROLL_LOG2": 2})
    with ThreadPoolExecutor() as pool:
        yield {
            name: {
                config: pool.submit(compile_kernel, kernel_source(stage, config), architecture)
                for config in (*configs_of(kernel_space(stage)), unrolled)
            }
            for name, stage in EVERY_CASE.items()
        }


@pytest.mark.parametrize("name", EVERY_CASE)
def test_every_config_matches_the_interpreter(cupy, kernels, name):
    stage = EVERY_CASE[name]
    before = random_buffers(stage)
    if name in ACTIVATION_CASES:
        view(before, stage.refs[0], stage.source)[:7] = [np.nan, np.inf, -np.inf, 1e30, -1e30, 40, -40]
    for config, kernel in kernels[name].items():
        print(config)
        buffers = [cupy.asarray(buffer) for buffer in before]
        launch(cupy, kernel.result(), buffers, stage.refs)
        assert_gathered(stage, before, [buffer.get() for buffer in buffers])


def test_a_tensor_past_32_bits(cupy, architecture):
    rows, columns, kept = 43001, 50264, 50257
    stage = gathers.resize(rows, columns, kept)
    assert stage.target.elements > 2**31
    if cupy.cuda.runtime.memGetInfo()[0] < 2.2 * stage.source.size_bytes:
        pytest.skip("needs 10 GB of free device memory")
    source, target = (cupy.empty(tensor.shape, np.uint16) for tensor in (stage.source, stage.target))
    rng = np.random.default_rng(0)
    past = 2**31 // kept
    samples = {row: rng.integers(1, 2**16, columns, np.uint16) for row in (0, past - 6, past, rows - 1)}
    target.data.memset(0, target.nbytes)
    for row, values in samples.items():
        source[row].set(values)

    kernel = compile_kernel(kernel_source(stage, kernel_space(stage).heuristics[0]), architecture)
    launch(cupy, kernel, [source, target], stage.refs)

    for row, values in samples.items():
        np.testing.assert_array_equal(target[row].get(), values[:kept])
    del source, target
    cupy.get_default_memory_pool().free_all_blocks()
