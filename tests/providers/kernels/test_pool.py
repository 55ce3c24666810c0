import numpy as np
import pytest

from tests.emulator import emulate
from tests.interpreter import view
from tests.providers.kernels.launching import launch
from tuner.errors import UnavailableError
from tuner.graphs.arguments import layout_order
from tuner.graphs.pooling import MaxPooling, window_for
from tuner.graphs.stages import Ref
from tuner.graphs.tensor import packed
from tuner.providers.kernels import compile_kernel
from tuner.providers.kernels.pool import max_pool_source

pytest.importorskip("torch")
from tests.model.twin import max_pool


def pooling(shape, dtype, layouts, *arguments):
    window = window_for(shape, *arguments)
    source, target = (layout_order(layout, len(shape)) for layout in layouts.split())
    return MaxPooling(packed(shape, dtype, source), packed(window.output_shape(shape), dtype, target), window)


CASES = [
    (pooling((2, 16, 9, 8), "float16", "nhwc nhwc", 3, 2, 1, 1, False), 8),
    (pooling((1, 12, 7, 6), "bfloat16", "nhwc nhwc", (2, 3), 2, (0, 1), (2, 1), True), 4),
    (pooling((2, 3, 4, 5, 6), "float32", "nchw nchw", (2, 3, 4), (1, 2, 3), 1, 1, True), 1),
    (pooling((3, 8, 11), "float32", "nhwc nchw", 4, None, 2, 1, False), 1),
    (pooling((2, 8, 5, 5), "float32", "nhwc nhwc", 5, None, 0, 1, False), 4),
    (pooling((2, 32, 9, 8), "int8", "nhwc nhwc", 3, 2, 1, 1, False), 16),
    (pooling((1, 6, 5, 5), "float8_e4m3fn", "nhwc nhwc", 3, 2, 1, 1, True), 2),
]


@pytest.mark.parametrize(("work", "vector"), CASES)
def test_max_pooling_matches_pytorch_with_the_widest_accesses(work, vector):
    buffers = [np.zeros(tensor.size_bytes, np.uint8) for tensor in (work.source, work.target)]
    source = view(buffers, Ref(0), work.source)
    source[...] = np.random.default_rng(0).normal(-2, 1, source.shape)  # below the zeros of padding
    source.flat[::97] = -128 if work.source.dtype == "int8" else np.nan
    kernel = max_pool_source(work)
    assert f"VECTOR = {vector};" in kernel.code
    emulate(kernel, buffers, [Ref(0), Ref(1)])
    np.testing.assert_array_equal(
        view(buffers, Ref(1), work.target).astype(np.float64), max_pool(work, source)
    )


@pytest.mark.parametrize(
    "on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["emulated", "gpu"]
)
@pytest.mark.parametrize(("channels", "size"), [(32, 3), (12, 2), (6, 2)])
def test_int8_channels_do_not_disturb_their_neighbours(channels, size, on_gpu):
    work = pooling((2, channels, 17, 16), "int8", "nhwc nhwc", size, 2, 1, 1, False)
    buffers = [np.zeros(tensor.size_bytes, np.uint8) for tensor in (work.source, work.target)]
    source, rng = view(buffers, Ref(0), work.source), np.random.default_rng(0)
    source[0] = rng.integers(-128, 128, source.shape[1:])
    source[1] = rng.choice([-128, -128, -128, -127, -1, 0, 127], source.shape[1:])
    kernel, refs = max_pool_source(work), [Ref(0), Ref(1)]
    if on_gpu:
        import cupy

        arrays = [cupy.asarray(each) for each in buffers]
        launch(cupy, compile_kernel(kernel, int(cupy.cuda.Device().compute_capability)), arrays, refs)
        buffers[1] = arrays[1].get()
    else:
        emulate(kernel, buffers, refs)
    np.testing.assert_array_equal(view(buffers, Ref(1), work.target), max_pool(work, source))


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("batch", [2, 2**22])
def test_nvrtc_compiles_it_with_either_size_of_index(batch, dtype):
    source = max_pool_source(pooling((batch, 16, 9, 8), dtype, "nhwc nhwc", 3, 2, 1, 1, False))
    try:
        assert compile_kernel(source, 90).code.startswith(b"\x7fELF")
    except UnavailableError as error:
        pytest.skip(str(error))
