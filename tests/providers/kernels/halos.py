"""Problems for the halo kernels, and how to run their stages on the CPU."""

import numpy as np
from msgspec.structs import replace

from tests.cards import CARDS
from tests.emulator import emulate
from tests.interpreter import run_gather
from tests.problems import problem
from tuner.graphs.formulations.halo import halo
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.stages import Gather, Ref
from tuner.graphs.tensor import Tensor, channels_first, channels_last, packed_strides
from tuner.program import WORKSPACE
from tuner.providers.kernels.halo import divisions, kernel_arguments

# With so few multiprocessors, a block of a small problem takes several tiles.
SMALL_CARD = replace(CARDS["h100"], multiprocessors=2)

_WORDS = {
    "groups_of_4": "n=3 c=32 h=9 w=13 k=32 kernel=3 pad=1 groups=8 dtype=bf16 bias=1 activation=relu",
    "dilated_row": "n=1 c=32 w=600 k=32 kernel=7 pad=15 dilation=5 layout=nchw bias=1 residual=1",
    "few_outputs": "n=1 c=80 d=3 h=7 w=10 k=3 kernel=3 layout=nchw dtype=bf16",
    "dgrad_strided_groups": "n=2 c=32 h=11 w=14 k=32 kernel=3 stride=2 pad=1 groups=2 direction=dgrad",
    "dgrad_strided_volume": "n=1 c=20 d=5 h=6 w=16 k=12 kernel=3 stride=2 pad=1 layout=nchw direction=dgrad",
    "pointwise": "n=2 c=24 d=3 h=5 w=7 k=54 kernel=1 layout=nchw bias=1",
    "wgrad_groups_of_8": "n=3 c=32 h=9 w=11 k=32 kernel=3 stride=2 pad=1 groups=4 direction=wgrad dtype=bf16",
    "wgrad_many_taps": "n=1 c=10 w=90 k=9 kernel=37 layout=nchw direction=wgrad",
    "wgrad_long_filter": "n=2 c=24 w=99 k=40 kernel=23 pad=11 layout=nchw direction=wgrad",
}
CASES = {name: simplified(problem(f"conv {words}")) for name, words in _WORDS.items()}


def random_problem(rng):
    """Any rank, geometry, layout and epilogue that the rule takes, from a `random.Random`."""
    while True:
        if list(halo(drawn := simplified(_random_convolution(rng)))):
            return drawn


def _random_convolution(rng):
    axes, dtype = rng.choice([1, 2, 2, 3]), rng.choice(["float16", "bfloat16"])
    groups = rng.choice([1, 1, 2, 3, 4])
    c, k = (rng.choice([3, 4, 8, 8, 13, 16, 24, 32] + [40, 64, 72] * (groups == 1)) for _ in range(2))
    usual_order = rng.choice([channels_first, channels_last])

    def each(*values):
        return tuple(rng.choice(values) for _ in range(axes))

    def tensor(shape, dtype=dtype):
        order = usual_order if rng.random() < 0.8 else rng.choice([channels_first, channels_last])
        roomy = [size + rng.choice([0] * 20 + [1, 8]) for size in shape]
        return Tensor(tuple(shape), packed_strides(roomy, order(axes + 2)), dtype)

    taps = each(1, 2, 3, 3, *[5, 11][: 3 - axes])
    conv = Conv(each(0, 1, 1, 4), each(0, 1, 1, 3), each(1, 1, 1, 2, 2, 3), each(1, 1, 1, 2, 3), groups)
    sizes = [rng.randint(1, 5), rng.randint(1, 14), rng.choice([3, 7, 8, 14, 16, 20, 40])][-axes:]
    sizes[-1] *= rng.choice([1, 9]) if axes == 1 else 1
    spans = zip(sizes, taps, conv.dilation, conv.pre_padding, conv.post_padding, strict=True)
    x = (rng.randint(1, 3), c * groups, *(max(n, (t - 1) * d + 1 - a - b) for n, t, d, a, b in spans))
    w = (k * groups, c, *taps)
    x, w, y = (tensor(shape) for shape in (x, w, conv.output_shape(x, w)))
    op, a, b, out = rng.choice([("conv_fprop", x, w, y), ("conv_dgrad", y, w, x), ("conv_wgrad", x, y, w)])
    out = replace(out, dtype=rng.choice([dtype] * 4 + ["float32"]))

    def operand():
        shape = [size if rng.random() < 0.7 else 1 for size in out.shape]
        return tensor(shape, rng.choice([dtype, out.dtype]))

    steps = [
        Step("add", operand()),
        Step("mul", operand()),
        Step("scale", value=0.5),
        Step("gelu"),
        Step("relu"),
    ]
    return Problem(op, a, b, out, conv, tuple(rng.sample(steps, rng.randint(0, 3))), rng.choice([(), (1,)]))


def halo_stage(problem):
    return next(halo(problem)).stages[-1]


def ranked_divisions(problem, device=SMALL_CARD):
    return list(divisions(halo_stage(problem).problem, device).values())


def run_on_the_cpu(formulation, division, buffers, edit=lambda code: code):
    for stage in formulation.stages:
        if isinstance(stage, Gather):
            run_gather(stage, buffers)
            continue
        memory = [*buffers, np.full(division.workspace_bytes, 255, np.uint8)]
        for source, arguments in zip(division.sources(), kernel_arguments(stage), strict=True):
            refs = [
                Ref(len(buffers)) if each.base == WORKSPACE else stage.refs[each.base] for each in arguments
            ]
            emulate(replace(source, code=edit(source.code)), memory, refs)
