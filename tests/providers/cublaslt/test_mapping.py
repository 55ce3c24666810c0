"""Launches against a NumPy model of cublasLtMatmul, which reads the real library's descriptors back."""

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from hypothesis import given, settings

from tests.graphs.formulations.strategies import matmuls
from tests.interpreter import DTYPES, run_stage, view
from tests.oracle import evaluate
from tests.problems import problem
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
TYPES = {0: "float32", 2: "float16", 14: "bfloat16"}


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
    return at(pointer, DTYPES[TYPES[dtype]], (batch, rows, columns), (step, 1, leading))


def modelled_matmul(_, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
    a, b, c, d = map(matrices, (a, b, c, d), (a_layout, b_layout, c_layout, d_layout))
    compute, scale, turn_a, turn_b, epilogue = (
        read("MatmulDesc", operation, n, c_int32) for n in (0, 1, 3, 4, 7)
    )
    alpha, beta = (c_float.from_address(each).value for each in (alpha, beta))
    a, b = (x.astype(np.float64).swapaxes(1, 1 + turned) for x, turned in ((a, turn_a), (b, turn_b)))
    assert (compute, scale) == (68, 0) and epilogue in (1, 2, 4, 6, 32, 36)
    assert len(a) == len(b) and (c.shape, c.dtype) == (d.shape, d.dtype) and (a @ b).shape == d.shape
    x = alpha * (a @ b) + (beta * c.astype(np.float64) if beta else 0)
    if epilogue & 4:
        pointer, step = read("MatmulDesc", operation, 8, c_void_p), read("MatmulDesc", operation, 10, c_int64)
        x = x + at(pointer, d.dtype, (*d.shape[:2], 1), (step, 1, 0)).astype(np.float64)
    if epilogue & 2:
        x = np.maximum(x, 0)
    if epilogue & 32:
        x = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    d[...] = x
    return 0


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
        for stage in formulation.stages:
            if not isinstance(stage, CublasLtStage):
                run_stage(stage, buffers)
                continue
            if stage not in plans:
                plans[stage] = CublasLtPlan(0, Matmul(as_gemm(stage.problem), False), api.Algo(), 0)
                plans[stage]._call = lambda *given: modelled_matmul(*(getattr(x, "value", x) for x in given))
            plans[stage].launch([buffers[r.buffer].ctypes.data + r.offset_bytes for r in stage.refs], 0, 0)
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
