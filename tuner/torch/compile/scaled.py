"""Finding PyTorch's FP8 and int8 matmuls in a graph, and calling our operator for them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from tuner import torch_compat as compat
from tuner.errors import InputError
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.torch.compile.activations import read_activation
from tuner.torch.compile.matching import Pattern
from tuner.torch.compile.nodes import arguments, hints, name_of, same_shape, stays_same, value_of
from tuner.torch.compile.scaled_operator import scaled_mm
from tuner.torch.ops import DTYPES, LINEAR
from tuner.torch.scaled import WITH_OPERAND, ScaledOp

_RECIPES = ([0], [1], None)  # tensor-wise, row-wise, or told by the scale's shape
_CONVERSIONS = ("to", "float", "half", "type", "type_as", *FLOAT_DTYPES)  # methods of a tensor


@dataclass(eq=False, kw_only=True)
class ScaledPattern(Pattern):
    """Its fields are those of a ScaledOp."""

    operands: list[Node] = field(default_factory=list)
    steps: list[tuple[str, float]] = field(default_factory=list)
    fast_accumulation: bool = False

    @property
    def kind(self) -> str:
        return _name(self.nodes[0])

    @property
    def op(self) -> Any:
        values = [value_of(each) for each in (self.x, self.w, *self.operands)]
        return ScaledOp(
            tuple(hints(each.shape) for each in values),
            tuple(each.dtype for each in values),
            hints(values[1].stride())[0] == 1,
            value_of(self.nodes[-1]).dtype,
            tuple(kind for kind, _ in self.steps),
            tuple(number for _, number in self.steps),
            self.fast_accumulation,
        )

    def call(self, op: ScaledOp, add: Callable[..., Node], operand: Callable[..., Node]) -> Node:
        """`operand` gives a node's value in a dtype, and row-major."""
        inputs = [
            node if place == 1 and op.by_columns else operand(node, dtype)
            for place, (node, dtype) in enumerate(
                zip((self.x, self.w, *self.operands), op.dtypes, strict=True)
            )
        ]
        steps = " ".join(op.steps), list(op.numbers)
        return add(scaled_mm, inputs, op.by_columns, op.y_dtype, *steps, op.fast_accumulation)


def is_scaled(node: Node) -> bool:
    return _name(node) in compat.SCALED_ARGUMENTS


def find_scaled(graph: Graph, others: Sequence[Pattern]) -> list[ScaledPattern]:
    """With the steps after them that the other patterns have not taken."""
    claimed, patterns = {node for pattern in others for node in pattern.nodes}, []
    for node in filter(is_scaled, reversed(graph.nodes)):
        with suppress(InputError):
            pattern = bare_scaled(node)
            # cuBLASLt, which mostly wins in FP8, fuses no more than PyTorch's call has.
            while not value_of(pattern.x).is_floating_point() and _extend(pattern, claimed):
                pass
            claimed.update(pattern.nodes)
            patterns.append(pattern)
    return patterns[::-1]


def bare_scaled(node: Node) -> ScaledPattern:
    """Raises InputError with the reason why no plan could run it."""
    if not compat.CAN_SCALE:
        raise InputError("this release of PyTorch has other names for its 8-bit matmuls")
    given = arguments(node, compat.SCALED_ARGUMENTS[_name(node)])
    if given.get("out") is not None or given.get("scale_result") is not None or given.get("contraction_dim"):
        raise InputError("it has out, scale_result or contraction_dim")
    scales = [_only(given[name]) for name in ("scale_a", "scale_b") if name in given]
    operands = scales + list(filter(None, [given.get("bias")]))
    values = [value_of(each) for each in (node, given["input"], given["mat2"], *operands)]
    if any(value is None or value.device != values[0].device for value in values):
        raise InputError("a tensor is not a plain dense one on the result's device")
    if values[0].requires_grad:
        raise InputError("its result needs a gradient")
    if scales and not _are_plain_scales(given, values[3], values[4], values[0]):
        raise InputError("its scales are not float32 numbers, or one for each row and one for each column")
    # PyTorch's CUDA kernels take any bias of that many elements along the columns, and do not broadcast it.
    if len(operands) > len(scales) and not same_shape(values[-1].shape[-1:], values[0].shape[-1:]):
        raise InputError("its bias does not lie along the columns")
    steps = [(kind, 0.0) for kind in ("mul", "mul", "add")[: len(operands)]]
    fast = bool(given.get("use_fast_accum"))
    pattern = ScaledPattern(
        [node], LINEAR, given["input"], given["mat2"], None, (0, 1),
        operands=operands, steps=steps, fast_accumulation=fast,
    )  # fmt: skip
    pattern.op.problem()
    return pattern


def _name(node: Node) -> str:
    """Also where it is called as one of `torch.ops.aten`."""
    if node.op == "call_function" and str(node.target).startswith("aten."):
        return str(node.target).removeprefix("aten.").removesuffix(".default")
    return name_of(node)


def _only(argument: Any) -> Any:
    return argument[0] if isinstance(argument, list | tuple) and len(argument) == 1 else argument


def _are_plain_scales(given: dict[str, Any], of_a: Any, of_b: Any, y: Any) -> bool:
    if any(given.get(name) not in _RECIPES for name in ("recipe_a", "recipe_b")):
        return False
    are_numbers = all(same_shape(each.shape, [1] * each.dim()) for each in (of_a, of_b))
    are_vectors = same_shape(of_a.shape, (y.shape[0], 1)) and same_shape(of_b.shape, (1, y.shape[1]))
    return (are_numbers or are_vectors) and of_a.dtype is of_b.dtype is torch.float32


def _extend(pattern: ScaledPattern, claimed: set[Node]) -> bool:
    """Take the next step, if there is one. The operator will run where the last of them stood."""
    last = pattern.nodes[-1]
    if len(last.users) != 1:
        return False
    (node,) = last.users
    y, value = value_of(last), value_of(node)
    if node in claimed or value is None or value.dtype not in DTYPES or value.requires_grad:
        return False
    if "out" in node.kwargs or value.device != y.device or not same_shape(value.shape, y.shape):
        return False
    if not stays_same([pattern.x, pattern.w, *pattern.operands], last, node):
        return False
    if activation := read_activation(node, last):
        pattern.steps.append(activation)
    elif not (name_of(node) in _CONVERSIONS and node.all_input_nodes == [last]) and not _take_arithmetic(
        pattern, node
    ):
        return False
    pattern.nodes.append(node)
    return True


def _take_arithmetic(pattern: ScaledPattern, node: Node) -> bool:
    name, last = name_of(node), pattern.nodes[-1]
    kind = name.removeprefix("i").removesuffix("_")
    if kind not in WITH_OPERAND or len(node.args) != 2 or node.kwargs:
        return False
    other: Any = node.args[node.args[0] is last]
    if other is last or (name != kind and node.args[0] is not last):
        return False
    if kind == "mul" and isinstance(other, int | float) and abs(other) < torch.finfo(torch.float32).max:
        pattern.steps.append(("scale", float(other)))
        return True
    value = value_of(other)
    if value is None or value.dtype not in DTYPES or value.device != value_of(last).device:
        return False
    pattern.steps.append((kind, 0.0))
    pattern.operands.append(other)
    return True
