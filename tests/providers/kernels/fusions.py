"""Fused work of every kind, and running its kernels in the emulator."""

import numpy as np

from tests.emulator import emulate
from tuner.graphs.model.fused_builder import FusedBuilder
from tuner.graphs.model.work import Fused
from tuner.graphs.stages import Ref
from tuner.graphs.tensor import Tensor, packed
from tuner.providers.kernels.fused import fused_sources

NHWC = (0, 2, 3, 1)


def run_emulated(work: Fused, memory, multiprocessors=2):
    """As `run_fused`. Each buffer is cut to its tensor, and lies as badly aligned as the work allows."""
    operands = work.inputs + work.outputs
    shifts = [each.alignment_bytes % 16 for each in operands]
    buffers = [
        np.concatenate([np.zeros(shift, np.uint8), at[: each.tensor.span_bytes]])
        for at, each, shift in zip(memory, operands, shifts, strict=True)
    ]
    kernels, workspace_bytes = fused_sources(work, multiprocessors)
    buffers.append(np.full(workspace_bytes, 0xFF, np.uint8))
    for kernel in kernels:
        emulate(kernel, buffers, [Ref(number, shift) for number, shift in enumerate([*shifts, 0])])
    for number in range(len(work.inputs), len(operands)):
        written = buffers[number][shifts[number] :]
        _elements(memory[number], operands[number].tensor)[...] = _elements(written, operands[number].tensor)


def _elements(memory, tensor):
    strides = [stride * tensor.item_bytes for stride in tensor.strides]
    return np.ndarray(tensor.shape, f"u{tensor.item_bytes}", memory, 0, strides)


class Case(FusedBuilder):
    """Makes its own tensors."""

    def __init__(self, shape, axes=(), order=None):
        super().__init__(shape, axes)
        self._order, self._count = order, 0

    def tensor(self, dtype, shape=None, order=None):
        self._count += 1
        return packed(shape or self.shape, dtype, order or (None if shape else self._order)), self._count

    def read(self, dtype, shape=None, order=None, offset_bytes=0):
        return self.load(*self.tensor(dtype, shape, order), offset_bytes)

    def write(self, x, dtype, order=None):
        self.store(x, *self.tensor(dtype, None, order))
        return self

    def write_rows(self, x, dtype):
        shape = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        self.store(x, *self.tensor(dtype, shape, self._order))
        return self

    @property
    def work(self):
        return self.finish()[0]


def residual_norm(shape, dtype="float16", axes=(1,), order=None, centre=True):
    b = Case(shape, axes, order)
    along = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    total = b.apply("add", b.read(dtype), b.read(dtype))
    scaled = b.apply("mul", b.normalize(total, 1e-5, centre), b.read(dtype, along))
    return b.write(b.apply("add", scaled, b.read("float32", along)), dtype).write(total, dtype).work


def causal_softmax(shape, dtype="float16"):
    b = Case(shape, [len(shape) - 1])
    keep = b.apply("logical_and", b.read("bool", shape[-1:]), b.apply("less_equal", b.index(-1), b.index(-2)))
    scores = b.apply("where", keep, b.apply("mul", b.read("float32"), b.constant(0.3)), b.constant(-np.inf))
    return b.write(b.softmax(scores, masked_rows_zero=True), dtype).work


def log_softmax(shape, axes, order=None):
    b = Case(shape, axes, order)
    x = b.read("float32")
    return b.write(b.softmax(x, log=True), "float32").write_rows(b.apply("argmax", x), "int64").work


def average(shape, order=NHWC, dtype="float16"):
    b = Case(shape, (2, 3), order)
    return b.write_rows(b.apply("sigmoid", b.mean(b.read(dtype))), dtype).work


def every_reduction(shape, axes, dtype, order=None):
    b = Case(shape, axes, order)
    x, wide = b.read(dtype), "int64" if "int" in dtype else "float32"
    for kind in ("sum", "max", "min", "argmax", "argmin"):
        b.write_rows(b.apply(kind, x), "int64" if kind.startswith("arg") else wide)
    b.write_rows(b.apply("prod", b.apply("sign", b.apply("add", x, b.constant(0.5)))), "float32")
    return b.write_rows(b.apply("max", b.apply("greater", x, b.constant(2))), "bool").work


def cumulative(shape, axes, dtype, order=None):
    b = Case(shape, axes, order)
    sums = b.apply("cumsum", b.read(dtype))
    return b.write(b.apply("sub", sums, b.apply("max", sums)), "int64" if "int" in dtype else "float32").work


def embedding(shape, rows=5, norm=True):
    b = Case(shape, (2,))
    ids = b.wrapped(b.read("int64", (*shape[:2], 1)), rows)
    x = b.apply("add", b.gather(*b.tensor("float16", (rows, shape[2])), [ids, b.index(2)]), b.read("float16"))
    return b.write(b.normalize(x, 1e-12) if norm else x, "float16").work


def padding(shape, order, dtype="bfloat16"):
    """Reflected along the height, and wrapped and doubled along the width."""
    b = Case(shape, order=order)
    y = b.padded(b.apply("sub", b.index(2), b.constant(4)), 3, "reflect")
    x = b.padded(b.apply("floor_div", b.apply("sub", b.index(3), b.constant(3)), b.constant(2)), 4, "wrap")
    table = b.tensor(dtype, (shape[0], shape[1] - 1 if order is None else shape[1], 3, 4), order)
    return b.write(b.gather(*table, [b.index(0), b.index(1), y, x]), dtype).work


def gated(shape, source=NHWC, target=NHWC, dtype="float16", out="float16"):
    b = Case(shape)
    gate = b.read("float16", (*shape[:2], 1, 1))
    return b.write(b.apply("mul", b.apply("silu", b.read(dtype, order=source)), gate), out, target).work


def sliced():
    """A part of a wider tensor at an odd offset, into a part of a concatenation."""
    b = Case((3, 5, 8))
    b.store(
        b.load(Tensor(b.shape, (200, 20, 1), "float16"), 0, 4), Tensor(b.shape, (90, 18, 1), "int8"), 1, 3
    )
    return b.work


def scalar():
    b = Case(())
    return b.write(b.apply("add", b.read("int32"), b.constant(2**40)), "int64").work


CASES = {
    "gated": gated((2, 24, 5, 7)),
    "gated_odd": gated((3, 5, 31, 37), None, None, "float32", "bfloat16"),
    "to_channels_last": gated((2, 48, 5, 7), None, NHWC, "uint8", "float8_e4m3fn"),
    "to_channels_first": gated((2, 3, 9, 4), NHWC, None, "int8", "float32"),
    "sliced": sliced(),
    "scalar": scalar(),
    "padding_channels_last": padding((2, 8, 11, 13), NHWC),
    "padding_channels_first": padding((1, 3, 11, 12), None),
    "embedding": embedding((2, 7, 24), norm=False),
    "embedding_and_norm": embedding((1, 5, 384)),
    "norm_short_rows": residual_norm((301, 24)),
    "norm_one_vector": residual_norm((5, 8), "bfloat16", centre=False),
    "norm_odd_rows": residual_norm((3, 1001), "float32"),
    "norm_over_channels": residual_norm((2, 37, 4, 6)),
    "norm_split": residual_norm((1, 40_008)),
    "softmax": causal_softmax((2, 19, 19)),
    "softmax_streamed": log_softmax((3, 8_209), (1,)),
    "softmax_apart": log_softmax((3, 5, 7, 4), (0, 2), NHWC),
    "average": average((3, 40, 7, 7)),
    "average_split": average((1, 24, 41, 43)),
    "average_channels_first": average((2, 70, 3, 3), None, "float32"),
    "reductions": every_reduction((5, 3, 100), (0, 2), "float16"),
    "reductions_across": every_reduction((2, 70, 48), (1,), "int8"),
    "reductions_split": every_reduction((30_001,), (0,), "int32"),
    "cumsum": cumulative((3, 200), (1,), "int32"),
    "cumsum_streamed": cumulative((1, 3, 9_000), (1, 2), "float32", (0, 2, 1)),
    "cumsum_across": cumulative((2, 77, 12), (1,), "float32"),
}
