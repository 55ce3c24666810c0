"""Depthwise problems of each kind, and how to check a run of their formulation."""

from functools import partial

import numpy as np

from tests.interpreter import view
from tests.oracle import evaluate
from tests.providers.kernels.gathers import HALF, configs_of
from tuner.graphs.formulations.depthwise import depthwise
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.stages import Depthwise, Ref
from tuner.graphs.tensor import channels_first, channels_last, packed
from tuner.providers.kernels import kernel_source, kernel_space


def convolution(
    op,
    x,
    taps,
    stride=1,
    dilation=1,
    padding=None,
    dtype=HALF,
    activation=None,
    constants=(),
    layout=channels_last,
):
    """The padding keeps the size unless it is given, as (before, after)."""
    taps, stride, dilation = (
        v if isinstance(v, tuple) else (v,) * (len(x) - 2) for v in (taps, stride, dilation)
    )
    same, order = tuple(size // 2 * step for size, step in zip(taps, dilation, strict=True)), layout(len(x))
    conv, w = Conv(*(padding or (same, same)), stride, dilation, x[1]), (x[1], 1, *taps)
    x, w, y = (packed(shape, dtype, order) for shape in (x, w, conv.output_shape(x, w)))
    a, b, out = {"fprop": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}[op]
    epilogue = ()
    if activation:
        bias = packed((1, out.shape[1], *[1] * len(taps)), dtype)
        epilogue = (Step("add", bias), Step("add", out), Step(activation))
    return simplified(Problem(f"conv_{op}", a, b, out, conv, epilogue, constants))


planes = partial(convolution, layout=channels_first)
CAUSAL = ((3,), (3,))

CASES = {
    "7x7": convolution("fprop", (2, 88, 9, 17), 7, activation="gelu"),
    "3x3_stride_2": convolution("fprop", (3, 24, 11, 13), 3, 2, dtype="bfloat16", constants=(1,)),
    "31x31": convolution("fprop", (1, 6, 19, 13), 31),
    "dilated_odd_channels": convolution("fprop", (2, 67, 10, 15), (3, 5), 1, (3, 2), dtype="float32"),
    "dgrad_5x5_stride_2": convolution("dgrad", (2, 16, 13, 10), 5, 2, activation="relu"),
    "dgrad_uneven": convolution("dgrad", (1, 12, 14, 23), (2, 7), (3, 1), (2, 2), ((0, 5), (3, 1))),
    "wgrad_7x7": convolution("wgrad", (5, 40, 11, 15), 7),
    "wgrad_3x3_stride_2": convolution("wgrad", (7, 12, 21, 19), 3, 2, dtype="bfloat16", activation="relu"),
    "wgrad_13x31": convolution("wgrad", (2, 5, 9, 14), (13, 31), 1, (2, 1), dtype="float32"),
    "3d": convolution("fprop", (2, 54, 5, 7, 9), 3, activation="silu"),
    "3d_dgrad": convolution("dgrad", (1, 108, 4, 9, 7), 3, (1, 2, 2), dtype="bfloat16"),
    "3d_wgrad": convolution("wgrad", (3, 54, 5, 14, 13), 3, (1, 2, 2)),
    "planes_3x3": planes("fprop", (2, 5, 19, 24), 3, activation="gelu"),
    "planes_causal": planes("fprop", (2, 3, 2048), 4, padding=CAUSAL, dtype="bfloat16", activation="silu"),
    "planes_3d": planes("fprop", (2, 7, 5, 14, 14), 3, (1, 2, 2)),
    "planes_dgrad_odd": planes("dgrad", (1, 3, 113, 113), 3, 2, dtype="float32", activation="relu"),
    "planes_3d_dgrad": planes("dgrad", (1, 3, 9, 28, 28), 3, (1, 2, 2)),
    "planes_wgrad_31": planes("wgrad", (5, 6, 401), 31, dtype="bfloat16"),
    "planes_3d_wgrad": planes("wgrad", (3, 2, 7, 57, 56), 3, (1, 2, 2)),
}


def kernel_stage(formulation):
    (stage,) = (stage for stage in formulation.stages if isinstance(stage, Depthwise))
    return stage


def stage_of(problem):
    (formulation,) = depthwise(problem)
    return kernel_stage(formulation)


def valid_configs(stage):
    return [config for config in configs_of(kernel_space(stage)) if kernel_source(stage, config)]


def random_buffers(problem, formulation):
    """Buffers with no room to spare, and with NaN wherever there is no input."""
    rng = np.random.default_rng(0)
    sizes = (*(tensor.span_bytes for tensor in problem.tensors), *formulation.scratch_bytes)
    buffers = [np.full(size, 255, np.uint8) for size in sizes]
    for number, tensor in enumerate(problem.inputs):
        view(buffers, Ref(number), tensor)[...] = rng.standard_normal(tensor.shape, np.float32)
    return buffers


def expected_output(problem, buffers):
    return evaluate(problem, [view(buffers, Ref(n), tensor) for n, tensor in enumerate(problem.inputs)])


def assert_output(problem, buffers, expected):
    """The output is right to its last place, and the gaps between its elements are untouched."""
    number = len(problem.inputs)
    output = buffers[number].copy()
    got = view([output], Ref(0), problem.out)
    last_place = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5}[problem.out.dtype]
    slack = 2e-6 * problem.sum_length * (1 + len(problem.epilogue))
    np.testing.assert_allclose(got.astype(np.float64), expected, last_place, slack)
    got.view(f"i{problem.out.item_bytes}")[...] = -1
    assert (output == 255).all()
