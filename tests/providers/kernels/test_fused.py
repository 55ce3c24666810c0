import numpy as np
import pytest

from tests.model.meanings import array_at, run_fused
from tests.providers.kernels.fusions import CASES, Case, average, gated, residual_norm, run_emulated
from tuner.cuda.driver import on_device
from tuner.cuda.launch import load_cubin
from tuner.graphs.dtypes import DTYPES, rounded
from tuner.graphs.model.fused_builder import COMPARISONS, LOGICAL, OF_FLOATS, OF_NUMBERS
from tuner.providers.kernels import compile_cubin
from tuner.providers.kernels.fused import compile_fused, fused_sources
from tuner.providers.platform import live_platform

SPECIAL = [0.0, -0.0, 0.5, 1.5, -2.5, 1, -1, 3, 2**-10, 127.5, -128.5, 255.5, 448, 465, -7e4, 3e9, 1e19]
SPECIAL += [np.inf, -np.inf, np.nan]
WHOLE = [0, 1, -1, 2, -3, 7, 127, -128, 256, 2**31 - 1, -(2**31), 2**40 + 1, 2**63 - 1]
BINARY = {"div", "elu", "leaky_relu", *OF_NUMBERS[4:], *COMPARISONS, *LOGICAL[:3]}


def memory_for(work, arrays=()):
    """Random inputs where none are given. Integers are small, with ties, and with indices out of range."""
    random, arrays = np.random.default_rng(0), list(arrays)
    memory = [np.full(each.tensor.span_bytes, 0xFF, np.uint8) for each in work.inputs + work.outputs]
    for at, each in zip(memory, work.inputs, strict=False):
        tensor = each.tensor
        spread = {"float": 1.0, "integer": 4.0, "bool": 0.0}[DTYPES[tensor.dtype].kind]
        values = random.normal(0, spread, tensor.shape) if spread else random.random(tensor.shape) < 0.7
        array_at(at, tensor)[...] = arrays.pop(0) if arrays else rounded(values, tensor.dtype)
    return memory


def outputs(run, work, arrays=()):
    memory = memory_for(work, arrays)
    run(work, memory)
    return [
        array_at(at, each.tensor) for at, each in zip(memory[len(work.inputs) :], work.outputs, strict=True)
    ]


def check(run, work, arrays=(), atol=2e-5):
    results = zip(outputs(run, work, arrays), outputs(run_fused, work, arrays), work.results, strict=True)
    for found, expected, position in results:
        row, what = DTYPES[found.dtype.name], str(work.ops[position])
        if row.is_integer:
            np.testing.assert_array_equal(found, expected, what)
        else:
            found, expected = found.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(found, expected, 2 * row.roundoff + 1e-5, atol, err_msg=what)


def run_on_gpu(work, memory):
    import cupy

    with on_device(0):
        kernels = load_cubin(compile_fused(work, live_platform(0).device), len(memory), 0)
        shifts = [each.alignment_bytes % 16 for each in work.inputs + work.outputs]
        buffers = [cupy.asarray(np.pad(at, (by, 0)))[by:] for at, by in zip(memory, shifts, strict=True)]
        workspace = cupy.full(kernels.workspace_bytes + 1, 0xFF, np.uint8)
        kernels.launch([each.data.ptr for each in buffers], workspace.data.ptr, 0)
        for at, buffer in zip(memory, buffers, strict=True):
            at[:] = buffer.get()


@pytest.fixture(params=[run_emulated, pytest.param(run_on_gpu, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def run(request):
    return request.param


@pytest.mark.parametrize("name", CASES)
def test_kernels_compute_what_the_work_means(run, name):
    check(run, CASES[name], atol=2e-4 if name.startswith("cumsum") else 2e-5)


def test_the_cases_take_each_path():
    codes = {name: [k.code for k in fused_sources(work, 2).kernels] for name, work in CASES.items()}
    assert {name: len(each) for name, each in codes.items() if len(each) > 1} == {
        "norm_split": 3,
        "average_split": 2,
        "reductions_split": 2,
    }
    for name, (*_, code) in codes.items():
        assert "ACROSS = 1" in code or "across" not in name
        assert "for (Index chunk" in code or "streamed" not in name


@pytest.mark.parametrize(("dtype", "values"), [("float32", SPECIAL), ("int64", WHOLE), ("int8", WHOLE[:8])])
def test_every_function_on_special_values(run, dtype, values):
    b, values = Case((len(values),) * 2), np.array(values, dtype)
    x, y = b.read(dtype, (len(values), 1)), b.read(dtype, (len(values),))
    for kind in (*OF_NUMBERS, *COMPARISONS, *LOGICAL, *(OF_FLOATS if dtype == "float32" else ())):
        z = b.apply(kind, *[x, y][: 1 + (kind in BINARY)])
        b.write(z, {"float": "float32", "int": "int64", "bool": "bool"}[b.holds(z)])
    check(run, b.work, [values[:, None], values], atol=1e-7)


@pytest.mark.parametrize(("dtype", "values"), [("float32", SPECIAL), ("int64", WHOLE)])
def test_casts_and_stores_round_to_even_and_saturate(run, dtype, values):
    b, values = Case((len(values),)), np.array(values, dtype)
    x = b.read(dtype)
    for name in DTYPES:
        b.write(x, name).write(b.cast(x, name, truncate=True), "int64" if "int" in name else "float32")
    for found, expected in zip(
        outputs(run, b.work, [values]), outputs(run_fused, b.work, [values]), strict=True
    ):
        np.testing.assert_array_equal(*(each.astype(np.float64) for each in (found, expected)))
    if dtype == "float32":
        stored = dict(zip(DTYPES, outputs(run, b.work, [values])[::2], strict=True))
        assert stored["int8"].tolist()[2:11] == [0, 2, -2, 1, -1, 3, 0, 127, -128]
        assert stored["float8_e4m3fn"].astype(float).tolist()[-8:-1] == [448, 448, -448, 448, 448, 448, -448]


def test_indices_outside_a_table_give_zeros(run):
    b = Case((6, 8))
    table = b.tensor("float16", (3, 8))
    b.write(b.gather(*table, [b.wrapped(b.read("int64", (6, 1)), 3), b.index(1)]), "float16")
    indices, rows = np.array([[2], [-3], [3], [-4], [2**32], [-(2**63)]]), np.arange(1, 25).reshape(3, 8)
    (found,) = outputs(run, b.work, [indices, rows])
    np.testing.assert_array_equal(found, np.pad(rows[[2, 0]], [(0, 4), (0, 0)]))


@pytest.mark.parametrize("columns", [768, 20_001])
def test_a_norm_is_accurate_on_a_large_mean(run, columns):
    b = Case((2, columns), (1,))
    b.write(b.normalize(b.read("float32"), 1e-5), "float32")
    x = np.stack([np.random.default_rng(0).normal(1e5, 1, columns), np.full(columns, 12345.678)])
    x = x.astype(np.float32).astype(np.float64)
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(outputs(run, b.work, [x])[0], expected, atol=1e-4)


def test_nan_comes_through_a_row_and_wins_an_argmax(run):
    x = np.random.default_rng(0).normal(size=(5, 3, 100))
    x[[1, 3], 1, [70, 2]], x[:, 2] = np.nan, -np.inf
    check(run, CASES["reductions"], [x], atol=1e-4)


def test_nvrtc_compiles_every_function_and_indices_of_64_bits():
    b = Case((3, 2**16 + 1, 2**15 + 1), (0,))
    for dtype in ("float16", "int64"):
        x = b.read(dtype)
        for kind in (*OF_NUMBERS, *(OF_FLOATS if dtype == "float16" else ())):
            x = b.apply(kind, *[x, b.read(dtype)][: 1 + (kind in BINARY)])
        b.write(b.apply("cumsum", x), "float8_e5m2")
    (kernel,) = fused_sources(b.work, 132).kernels
    assert "typedef u64 Index" in kernel.code and compile_cubin(kernel.code, 90).startswith(b"\x7fELF")


def test_layers_of_real_models_use_the_widest_accesses_and_fill_the_device():
    for work in (gated((1, 96, 56, 56)), residual_norm((197, 768)), average((1, 96, 56, 56))):
        first = fused_sources(work, 132).kernels[0]
        assert "load<8>" in first.code and "load<1>" not in first.code and first.grid[0] >= 32
