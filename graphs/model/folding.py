"""Values that depend on constants alone, as weights that the host computes when those are set."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES, rounded
from tuner.graphs.errors import InputError
from tuner.graphs.meaning import MEANINGS, converted, evaluate, widened
from tuner.graphs.model import windows
from tuner.graphs.model.flow import Apply, Checked, Flow, Given, NormScale
from tuner.graphs.model.fused_builder import _LOWEST_MASK
from tuner.graphs.model.tasks import Stored
from tuner.graphs.model.weights import Constants
from tuner.graphs.nodes import Operation
from tuner.graphs.tensor import Shape, Tensor, channels_first, packed

# These need no conversion, which for a large matrix would take longer than they do.
_MOVES = (nodes.Literal, nodes.Reshape, nodes.Transpose, nodes.Slice, nodes.Expand, nodes.Concat)


@dataclass(frozen=True)
class Expression:
    """Its digest stands for all of it, so that deep ones compare at once, also between schedules."""

    digest: bytes
    node: Operation = field(compare=False, repr=False)
    dtype: str = field(compare=False)
    operands: tuple["Expression", ...] = field(compare=False, repr=False)

    @classmethod
    def of(cls, node: Operation, dtype: str, operands: tuple["Expression", ...] = ()) -> "Expression":
        record = msgspec.msgpack.encode(
            (replace(node, operands=(0,) * len(operands)), [x.digest for x in operands])
        )
        return cls(hashlib.sha256(record).digest(), node, dtype, operands)

    def parts(self) -> list["Expression"]:
        """All that it is made of, each once and after its operands."""
        done: dict[Expression, None] = {}
        pending = [self]
        while pending:
            if missing := [each for each in pending[-1].operands if each not in done]:
                pending += reversed(missing)
            else:
                done[pending.pop()] = None
        return list(done)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(part.node.name for part in self.parts() if isinstance(part.node, Given))


@dataclass(frozen=True)
class Computed:
    """A weight that is computed in float64 and rounded once."""

    tensor: Tensor
    expression: Expression

    @property
    def names(self) -> tuple[str, ...]:
        return self.expression.names

    @property
    def digest(self) -> str:
        """The same in every process, for the same arithmetic into the same layout."""
        return hashlib.sha256(msgspec.msgpack.encode((self.tensor, self.expression.digest))).hexdigest()[:32]

    @property
    def needs_arithmetic(self) -> bool:
        return not all(isinstance(part.node, (Given, *_MOVES)) for part in self.expression.parts())

    def values(self, constants: Constants) -> np.ndarray:
        parts, arrays = self.expression.parts(), dict[Expression, np.ndarray]()
        uses = Counter(operand for part in parts for operand in part.operands)
        with np.errstate(all="ignore"):
            for part in parts:
                arrays[part] = np.asarray(_evaluate(part, [arrays[x] for x in part.operands], constants))
                for operand in part.operands:
                    uses[operand] -= 1
                    if not uses[operand]:
                        del arrays[operand]
        array = arrays[self.expression]
        return array if array.dtype.name == self.tensor.dtype else converted(array, self.tensor.dtype)


class Weights:
    """The constant values of a flow."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._expressions: dict[int, Expression] = {}
        for value, node in enumerate(flow.nodes):
            if flow.constant[value]:
                operands = tuple(self._expressions[each] for each in flow.operands(value))
                self._expressions[value] = Expression.of(node, flow.dtype(value), operands)

    def stored(self, value: int, order: Shape | None = None) -> Stored:
        """Packed in this order of axes."""
        flow, node = self._flow, self._flow.nodes[value]
        order = order or channels_first(len(flow.shape(value)))
        if isinstance(node, nodes.Transpose):  # so a table that is also a matmul's matrix is kept once
            whole = self.stored(flow.operands(value)[0], tuple(node.axes[axis] for axis in order))
            return whole.seen_as(whole.tensor.permuted(node.axes))
        tensor = packed(flow.shape(value), flow.dtype(value), order)
        return Stored(
            tensor, Computed(tensor.canonical(channels_first(tensor.rank)), self._expressions[value])
        )


def table(array: np.ndarray) -> Stored:
    node = nodes.Literal((), array.shape, array.dtype.name, array.tobytes())
    tensor = node.infer([])
    return Stored(tensor, Computed(tensor, Expression.of(node, node.dtype)))


def _evaluate(part: Expression, operands: list[np.ndarray], constants: Constants) -> np.ndarray:
    node = part.node
    if isinstance(node, Given):
        return constants[node.name]
    if isinstance(node, _MOVES):
        return MEANINGS[type(node)](node, *operands)
    if isinstance(node, Checked):
        return _checked(part, node, widened(operands[0]))
    if isinstance(node, NormScale):
        variance, *weight = map(widened, operands)
        if (variance + node.eps <= 0).any():
            name = part.operands[0].names[0]
            raise InputError(f"{name} is a variance, so with eps={node.eps} it must be above 0")
        return (weight[0] if weight else 1) / np.sqrt(variance + node.eps)
    if isinstance(node, Apply):
        return _applied(node, *map(widened, operands))
    if type(node) in windows.MEANINGS:
        return windows.MEANINGS[type(node)](node, *map(widened, operands))
    return evaluate(node, operands, part.dtype)  # type: ignore[arg-type]


def _applied(node: Apply, x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    if node.step:
        return evaluate(nodes.Unary((0,), node.function, node.step.value, node.step.bounds), [x], node.dtype)
    if node.function == "quantize":
        return rounded(x / others[0], node.dtype)
    if node.function == "dequantize":
        return x * others[0]
    if node.function == "additive_mask":
        lowest = max(DTYPES[node.dtype].least, _LOWEST_MASK)
        return (
            np.where(x, 0, -np.inf) if x.dtype == bool else np.where(x == -np.inf, x, np.maximum(x, lowest))
        )
    return evaluate(nodes.Elementwise(node.operands, node.function, node.dtype), [x, *others], node.dtype)


def _checked(part: Expression, node: Checked, x: np.ndarray) -> np.ndarray:
    names = ", ".join(part.names) or "literals"
    if node.rule == "fits":
        extremes = np.array([np.min(x), np.max(x)])
        if (np.isfinite(extremes) & np.isinf(converted(extremes, node.dtype))).any():
            raise InputError(f"folding {names} gives values too large for {node.dtype}; use a wider dtype")
    elif not 0 < x < np.inf:
        raise InputError(
            f"{names} is the scale of a quantised value, so it must be finite and above 0, not {x}"
        )
    return x
