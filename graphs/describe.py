"""Short labels for problems, for tables and messages."""

from collections.abc import Callable, Iterable
from typing import Any

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.norm import NORM_OPS, Norm
from tuner.graphs.operations import bias_axis
from tuner.graphs.problem import CONV_OPS, AnyProblem, ByOp, Problem, Step
from tuner.graphs.tensor import Tensor, channels_first

_OPS = {"conv_fprop": "conv", "conv_dgrad": "dgrad", "conv_wgrad": "wgrad"}
_SPATIAL_AXES = {3: "w", 4: "hw", 5: "dhw"}


def describe(problem: AnyProblem) -> str:
    """Such as "conv 32x64x56x56 k64 3x3 p1 fp16 nhwc +bias +relu", or "matmul m64 n32 k16 nt bf16"."""
    return " ".join(DESCRIPTIONS[problem.op](problem))


def _conv_words(problem: Problem) -> list[str]:
    x, w, conv = problem.x, problem.w, problem.conv
    assert conv is not None
    words = [_OPS[problem.op], _joined(x.shape), f"k{w.shape[0]}", _joined(w.shape[2:])]
    padding = [a if a == b else f"{a}:{b}" for a, b in zip(conv.pre_padding, conv.post_padding, strict=True)]
    for letter, values, usual in (
        ("s", conv.stride, 1),
        ("p", padding, 0),
        ("d", conv.dilation, 1),
        ("g", [conv.groups], 1),
    ):
        if set(values) != {usual}:
            words.append(letter + _joined(values if len(set(values)) > 1 else values[:1]))
    spatial, order = _SPATIAL_AXES[x.rank], problem.layout
    if all(tensor.is_packed(order) for tensor in (x, w, problem.y)):
        layout = f"nc{spatial}" if order == channels_first(x.rank) else f"n{spatial}c"
    else:
        layout = "mixed" if all(tensor.is_dense for tensor in (x, w, problem.y)) else "strided"
    return [*words, _dtype_word(problem), layout, *_step_words(problem)]


def _matmul_words(problem: Problem) -> list[str]:
    *batch, m, n = problem.out.shape
    words = ["matmul", *([f"b{_joined(batch)}"] if batch else []), f"m{m}", f"n{n}", f"k{problem.sum_length}"]
    words += [_transpose_letter(problem.a) + _transpose_letter(problem.b), _dtype_word(problem)]
    if problem.a.shape[:-2] != problem.b.shape[:-2]:
        words.append("broadcast")
    if not all(tensor.is_dense for tensor in (problem.a, problem.b, problem.out)):
        words.append("strided")
    return words + _step_words(problem)


def _norm_words(problem: Norm) -> list[str]:
    x, per_channel = problem.x, problem.groups == problem.x.shape[1]
    kind = "batch_norm" if problem.over_batch else "instance_norm" if per_channel else "group_norm"
    words = [kind, *["backward"] * (problem.op == "norm_bprop"), _joined(x.shape)]
    words += [f"g{problem.groups}"] * (not per_channel) + [DTYPES[x.dtype].spellings[0]]
    spatial = _SPATIAL_AXES.get(x.rank, "")
    words.append(
        "strided" if not problem.is_packed else f"n{spatial}c" if problem.is_channels_last else f"nc{spatial}"
    )
    fused = [name for name in ("weight", "bias", "residual", "statistics") if getattr(problem, name)]
    return words + [
        f"+{name}" for name in (*fused, *([problem.activation.kind] if problem.activation else []))
    ]


DESCRIPTIONS = ByOp[Callable[[Any], list[str]]](
    "description",
    {**dict.fromkeys(CONV_OPS, _conv_words), "matmul": _matmul_words, **dict.fromkeys(NORM_OPS, _norm_words)},
)


def _dtype_word(problem: Problem) -> str:
    a, b, out = (DTYPES[tensor.dtype].spellings[0] for tensor in (problem.a, problem.b, problem.out))
    operands = a if a == b else f"{a}*{b}"
    return operands if operands == out else f"{operands}>{out}"


def _transpose_letter(tensor: Tensor) -> str:
    return "n" if tensor.is_ordered((tensor.rank - 2, tensor.rank - 1)) else "t"


def _step_words(problem: Problem) -> list[str]:
    return [f"+{_step_word(problem, step)}" for step in problem.epilogue]


def _step_word(problem: Problem, step: Step) -> str:
    if step.kind == "add" and step.operand:
        if step.operand.elements == step.operand.shape[bias_axis(problem)]:
            return "bias"
        if step.operand.shape == problem.out.shape:
            return "residual"
    if step.kind == "add_scaled":
        return "scaled_residual"
    if step.kind == "mul" and step.operand and DTYPES[problem.dtype].is_8_bit:
        varying = [axis for axis, size in enumerate(step.operand.shape) if size > 1]
        if not varying:
            return "tensor_scale"
        if varying == [bias_axis(problem)]:
            return "channel_scale" if problem.conv else "column_scale"
        if not problem.conv and step.operand.shape[-1] == 1:
            return "row_scale"
    return step.kind


def _joined(values: Iterable[object]) -> str:
    return "x".join(map(str, values))
