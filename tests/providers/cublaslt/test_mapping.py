"""Launches against a NumPy model of cublasLtMatmul, which reads the real library's descriptors back."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from hypothesis import given, settings

from tests.graphs.formulations.strategies import matmuls
from tests.interpreter import run_stage, view
from tests.oracle import evaluate
from tests.problems import problem
from tests.quantised import E4M3, E5M2, assert_rounded, filled_buffers, scaled
from tuner.graphs.dtypes import numpy_dtype, rounded
from tuner.graphs.formulations import formulations
from tuner.graphs.gemm import as_gemm
from tuner.graphs.problem import Problem, Step
from tuner.graphs.stages import CublasLtStage, Ref
from tuner.graphs.tensor import packed
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.descriptors import Matmul
from tuner.providers.cublaslt.provider import CublasLtPlan
from tuner.providers.cudnn.library import cublaslt

# The numbers here are written out from cuBLASLt's manual, so that they check those of the provider.
TYPES = {0: "float32", 2: "float16", 14: "bfloat16", 3: "int8", 10: "int32", 28: E4M3, 29: E5M2}


def read(owner, descriptor, number, kind):
    value, get = kind(), getattr(cublaslt(), f"cublasLt{owner}GetAttribute")
    assert not get(
        c_void_p(descriptor), number, byref(value), c_size_t(ctypes.sizeof(kind)), byref(c_size_t())
    )
    return value.value


def at(pointer, dtype, shape, strides):
    item_bytes = np.dtype(dtype).itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * item_bytes)).from_address(pointer)
    return np.ndarray(shape, dtype, memory, 0, [stride * item_bytes for stride in strides])


def matrices(pointer, layout):
    kinds = (c_int32, c_int32, c_int64, c_int64, c_int64, c_int32, c_int64)
    dtype, order, rows, columns, leading, batch, step = (
        read("MatrixLayout", layout, number, kind) for number, kind in enumerate(kinds)
    )
    assert order == 0 and leading >= rows
    return at(pointer, numpy_dtype(TYPES[dtype]), (batch, rows, columns), (step, 1, leading))


def modelled_matmul(_, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
    is_in_place, has_c = c == d, c is not None
    a, b, c, d = map(matrices, (a, b, c or d, d), (a_layout, b_layout, c_layout, d_layout))
    assert c.dtype == d.dtype or not is_in_place  # cuBLASLt refuses that at the launch, and not in its check
    compute, scale, turn_a, turn_b, epilogue = (
        read("MatmulDesc", operation, n, c_int32) for n in (0, 1, 3, 4, 7)
    )
    alpha, beta = ((c_int32 if scale == 10 else c_float).from_address(each).value for each in (alpha, beta))
    assert has_c or beta == 0
    scale_a, scale_b, scale_d = (read("MatmulDesc", operation, n, c_void_p) for n in (17, 18, 20))
    modes, bias_dtype = [read("MatmulDesc", operation, n, c_int32) for n in (31, 32)], d.dtype
    if a.dtype.name in (E4M3, E5M2):
        bias_dtype = check_fp8(a, b, c, d, (turn_a, turn_b), modes, scale_d)
        assert not epilogue & 4 or TYPES[read("MatmulDesc", operation, 26, c_int32)] == bias_dtype
    else:
        assert c.dtype == d.dtype and not any([scale_a, scale_b, scale_d, *modes])
    if a.dtype == np.int8:
        assert (compute, scale, epilogue, d.dtype) == (72, 10, 1, np.int32)
    else:
        assert (compute, scale) == (68, 0) and epilogue in (1, 2, 4, 6, 32, 36)
    for pointer, shape in ((scale_a, (d.shape[1], 1)), (scale_b, (1, d.shape[2]))):
        assert pointer or not modes[0]
        alpha = alpha * (at(pointer, np.float32, shape if modes[0] else (1, 1), (1, 1)) if pointer else 1)
    a, b = (x.astype(np.float64).swapaxes(1, 1 + turned) for x, turned in ((a, turn_a), (b, turn_b)))
    assert len(a) == len(b) and c.shape == d.shape == (a @ b).shape
    x = alpha * (a @ b) + (beta * c.astype(np.float64) if beta else 0)
    if epilogue & 4:
        pointer, step = read("MatmulDesc", operation, 8, c_void_p), read("MatmulDesc", operation, 10, c_int64)
        x = x + at(pointer, bias_dtype, (*d.shape[:2], 1), (step, 1, 0)).astype(np.float64)
    if epilogue & 2:
        x = np.maximum(x, 0)
    if epilogue & 32:
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    d[...] = rounded(x * (c_float.from_address(scale_d).value if scale_d else 1), d.dtype.name)
    return 0


def check_fp8(a, b, c, d, turned, modes, scale_d):
    """The manual's rules for FP8 kernels. Gives the dtype that a bias must have."""
    operands, is_narrow = {a.dtype.name, b.dtype.name}, d.itemsize == 1
    assert turned == (1, 0) and E4M3 in operands and (d.dtype.name != E5M2 or E5M2 in operands)
    assert all(size % 16 == 0 for x in (a, b, c, d) for size in (x.shape[1] * x.itemsize, *x.strides[::2]))
    assert c.itemsize == 2 if is_narrow else c.dtype == d.dtype and not scale_d
    assert modes == [0, 0] or (modes == [3, 3] and not is_narrow and len(d) == 1)
    return "bfloat16" if c.itemsize == 4 else c.dtype.name


def run(formulation, buffers, plans):
    for stage in formulation.stages:
        if not isinstance(stage, CublasLtStage):
            run_stage(stage, buffers)
            continue
        if stage not in plans:
            plans[stage] = CublasLtPlan(0, Matmul(as_gemm(stage.problem), False), api.Algo(), 0)
            plans[stage]._call = lambda *given: modelled_matmul(*(getattr(x, "value", x) for x in given))
        plans[stage].launch([buffers[r.buffer].ctypes.data + r.offset_bytes for r in stage.refs], 0, 0)


def check(layer):
    """Runs each formulation twice on the same plans, with other buffers. Gives how many use cuBLASLt."""
    generator, plans = np.random.default_rng(0), {}
    offered = [each for each in formulations(layer) if CublasLtStage in map(type, each.stages)]
    for formulation in offered * 2:
        sizes = (*(tensor.span_bytes for tensor in layer.tensors), *formulation.scratch_bytes)
        buffers = [np.full(size, 0xFF, np.uint8) for size in sizes]
        values = [generator.integers(-1, 2, tensor.shape) for tensor in layer.inputs]
        for number, value in enumerate(values):
            view(buffers, Ref(number), layer.tensors[number])[...] = value
        run(formulation, buffers, plans)
        got = view(buffers, Ref(len(values)), layer.out).astype(np.float64)
        np.testing.assert_allclose(got, evaluate(layer, values), 2**-7, 1e-6, err_msg=formulation.name)
    return len(offered)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(matmuls() | matmuls("float32"))
def test_random_matmuls(layer):
    check(layer)


@pytest.mark.parametrize(
    "words",
    [
        "matmul m=1 n=16 k=24 trans_b=1 bias=1 residual=1 dtype=bf16",
        "matmul m=5 n=1 k=24 trans_a=1 bias=1 activation=gelu_tanh",
        "matmul m=5 n=7 k=9 batch=3 bias=1 activation=silu",
        "conv n=2 c=8 h=5 w=3 k=16 r=1 s=1 bias=1 residual=1 activation=relu",
        "conv n=2 c=8 h=5 w=3 k=16 r=1 s=1 layout=nchw",
        "conv n=2 c=8 h=5 w=3 k=16 r=1 s=1 layout=nchw direction=dgrad",
        "conv n=2 c=8 h=5 w=3 k=16 r=1 s=1 direction=wgrad",
        "conv n=2 c=3 h=8 w=8 k=16 r=4 s=4 stride=4",
    ],
)
def test_layers(words):
    assert check(problem(words))


OUT = packed((2, 4, 8), "float16")
BIAS, RESIDUAL, HALF = Step("add", packed((1, 1, 8), "float16")), Step("add", OUT), Step("scale", value=0.5)


@pytest.mark.parametrize(
    ("steps", "fused", "product_dtype"),
    [
        ((HALF, RESIDUAL, HALF, BIAS, Step("relu")), 5, "float16"),
        ((Step("add", packed((2, 1, 8), "float16")), RESIDUAL), 2, "float16"),
        ((BIAS, Step("gelu")), 1, "float16"),
        ((Step("relu"), BIAS), 1, "float16"),
        ((BIAS, HALF), 0, "float32"),
        ((Step("scale", value=0.0),), 0, "float32"),
        ((Step("add", packed((1, 4, 1), "float16")),), 0, "float32"),
        ((Step("add", packed((1, 1, 8), "float32")),), 0, "float32"),
    ],
)
def test_what_is_fused_and_what_is_left_unrounded(steps, fused, product_dtype):
    layer = Problem("matmul", packed((2, 4, 16), "float16"), packed((2, 16, 8), "float16"), OUT, None, steps)
    (product,) = (each.stages[0].problem for each in formulations(layer) if each.name == "cublaslt")
    assert (len(product.epilogue), product.out.dtype) == (fused, product_dtype)
    assert check(layer)


def test_a_linear_layer_is_the_call_that_pytorch_makes():
    (layer,) = formulations(problem("matmul m=3 n=32 k=16 trans_b=1"))[0].stages
    gemm = as_gemm(layer.problem)
    assert [(m.position, m.transposed, m.rows, m.columns, m.column_stride) for m in gemm[:3]] == [
        (1, True, 16, 32, 16),
        (0, False, 16, 3, 16),
        (2, False, 32, 3, 32),
    ]


@pytest.mark.parametrize(("dtype", "fused"), [("float16", 2), ("float32", 1)])
def test_its_approximate_gelu_is_kept_from_float32(dtype, fused):
    layer = problem(f"matmul m=8 n=16 k=24 bias=1 activation=gelu_tanh dtype={dtype}")
    (product,) = (each.stages[0].problem for each in formulations(layer) if each.name == "cublaslt")
    assert len(product.epilogue) == fused


LINEAR = "matmul m=7 n=32 k=48 trans_b=1"
ONE, ROW, COLUMN = (f"mul:{axes}:float32" for axes in ("one", "row", "channel"))
BF16_BIAS, TO_BF16 = "add:channel:bfloat16", (E4M3, E4M3, "bfloat16")


@pytest.mark.parametrize(
    ("words", "dtypes", "steps", "kernels"),
    [
        # The calls of torch._scaled_mm and torch._int_mm, each as one kernel.
        (LINEAR, TO_BF16, (ONE, ONE, BF16_BIAS), "L"),
        (LINEAR, TO_BF16, (ROW, COLUMN, BF16_BIAS), "L"),
        (LINEAR.replace("m=7", "m=1"), TO_BF16, (ROW, COLUMN), "L"),
        (LINEAR, (E5M2, E4M3, "float32"), (ONE, ONE), "L"),
        (LINEAR, (E4M3,) * 3, (ONE, ONE, "add:channel:float16", "relu", ONE), "L"),
        (LINEAR, ("int8", "int8", "int32"), (), "L"),
        ("matmul m=7 n=32 k=48", ("int8", "int8", "int32"), (), "L"),
        (LINEAR, (E4M3, E5M2, E5M2), (ONE, "add_scaled:all:bfloat16"), "L"),
        (LINEAR, (E4M3, E4M3, "float32"), (COLUMN, ROW, HALF, BF16_BIAS, "add:all:float32"), "L"),
        (f"{LINEAR} batch=3", TO_BF16, (ONE,), "L"),
        # A vector of scales needs the other.
        (LINEAR, TO_BF16, (ONE, COLUMN), "gL"),
        (LINEAR, TO_BF16, (COLUMN, BF16_BIAS), "gL"),
        (LINEAR, TO_BF16, (ROW, ONE), "ggL"),
        (LINEAR, TO_BF16, ("mul:row:bfloat16", COLUMN), "gL"),
        # What it cannot fuse is done on the unrounded sums.
        (LINEAR, TO_BF16, (ONE, "add:channel:float32"), "Lg"),
        (LINEAR, TO_BF16, (ONE, BF16_BIAS, "silu"), "Lg"),
        (LINEAR, TO_BF16, (ONE, BF16_BIAS, ONE), "Lg"),
        (LINEAR, TO_BF16, ("mul:all:float32",), "Lg"),
        (f"{LINEAR} batch=3", TO_BF16, (ROW, COLUMN), "Lg"),
        (LINEAR, (E4M3,) * 3, (ROW, COLUMN), "Lg"),
        (LINEAR, (E4M3, E4M3, E5M2), (ONE,), "Lg"),
        (LINEAR, ("int8",) * 3, (COLUMN, "relu"), "Lg"),
        (LINEAR, ("float16", "float16", "int8"), (ONE,), "Lg"),
        (LINEAR, (E5M2, E5M2, "float32"), (), ""),
        ("matmul m=7 n=32 k=48", TO_BF16, (), ""),
        ("matmul m=7 n=32 k=40 trans_b=1", TO_BF16, (), ""),
        ("matmul m=7 n=33 k=48 trans_b=1", TO_BF16, (), ""),
        ("conv n=2 c=32 h=3 w=3 k=16 kernel=1", TO_BF16, (ONE, ONE), ""),
    ],
)
def test_8_bits(words, dtypes, steps, kernels):
    """`kernels` has an L for cuBLASLt and a g for the copy kernel, where no operand is copied."""
    layer, plans = scaled(words, dtypes, *steps), {}
    offered = {each.name: each for each in formulations(layer) if CublasLtStage in map(type, each.stages)}
    stages = offered["cublaslt"].stages if "cublaslt" in offered else ()
    assert "".join("L" if isinstance(stage, CublasLtStage) else "g" for stage in stages) == kernels
    for seed, formulation in enumerate([*offered.values()] * 2):
        run(formulation, buffers := filled_buffers(layer, formulation.scratch_bytes, seed), plans)
        assert_rounded(layer, buffers, buffers)
