"""The graph that a file's nodes are first written into, in the file's own dtypes, and their operands."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from tuner.graphs import nodes
from tuner.graphs.batches import Batch, resized
from tuner.graphs.builder import Graph
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES, dtype_choices
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Node, Source
from tuner.graphs.tensor import Shape, Tensor

_T = TypeVar("_T")
Ints = list[int]
ONNX_DTYPES = {row.onnx_code: name for name, row in DTYPES.items() if row.onnx_code}
_BY_PLACE = "it computes with numbers that depend on the batch's size or an item's place"


@dataclass(frozen=True, eq=False)
class Varying:
    """A constant that depends on the batch's size, as a shape does: an array for each of `Draft.probes`."""

    arrays: tuple[np.ndarray, ...]

    @property
    def shape(self) -> Shape:
        return self.arrays[-1].shape

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[-1].dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnIndices(Value):
    """Indices that take each item to its own rows, as in `x[arange(batch), at]`. No node makes them.

    They are `at` plus `rows` times the item's place or, without `rows`, that place as a column before `at`.
    """

    at: Value
    rows: int | None = None


Constant = np.ndarray | Varying
Operand = Value | Constant
# Gives a better way to compute the value that was just made, if it knows one.
Rule = Callable[["Draft", Value], Value | None]


def type_name(code: int) -> str:
    """An ONNX type's name, as NumPy has it where they differ."""
    name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)
    return ONNX_DTYPES.get(code) or {"double": "float64"}.get(name, name)


def varying(arrays: Sequence[np.ndarray]) -> Constant:
    first = arrays[0]
    same = all(each.shape == first.shape and each.tobytes() == first.tobytes() for each in arrays[1:])
    return first if same else Varying(tuple(arrays))


class Draft(Graph):
    """Equal nodes are one, and `rules` replace what they recognise. That leaves dead nodes behind.

    `probes` are the batch sizes that it must be right for, the largest last; one, where shapes are fixed.
    """

    def __init__(self, probes: Shape, rules: Sequence[Rule]) -> None:
        super().__init__()
        self.probes, self._rules = probes, rules
        self.opset = 0  # of the node that is being written
        self.arrays: dict[Source, np.ndarray] = {}  # of the constant inputs
        self.labels: dict[int, tuple[str, np.ndarray]] = {}  # by an array's id: its name in the file
        self.curves: dict[Source, dict[Source, np.ndarray]] = {}  # see activations.py
        self.stand_ins: set[str] = set()  # inputs in the place of what could not be made
        self.notes: dict[str, None] = {}
        self._made: dict[Node, Value] = {}
        self._constants: dict[int, tuple[Value, np.ndarray]] = {}

    def node(self, value: Value) -> Node | None:
        return self._nodes[value.source] if isinstance(value.source, int) else None

    def operands(self, value: Value) -> list[Value]:
        node = self.node(value)
        return [self._values[source] for source in node.operands] if node else []

    def function(self, value: Value) -> str:
        """What makes a value, in one word for all the nodes that can say it: "mul", "sqrt", "mean"."""
        node = self.node(value)
        return getattr(node, "function", node.op) if node else ""

    def array_of(self, value: Value) -> np.ndarray | None:
        node = self.node(value)
        return node.array if isinstance(node, nodes.Literal) else self.arrays.get(value.source)

    def number(self, value: Value) -> float | None:
        array = self.array_of(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def dtype(self, name: str) -> str:
        """What holds a type's values here."""
        if name == np.dtype(float).name:
            self.notes["The file's float64 arithmetic runs in float32."] = None
            return "float32"
        if name not in DTYPES:
            raise InputError(f"{name} values are not supported, only {dtype_choices()}")
        return name

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            self._tensor("operand", operand)
            return operand
        if isinstance(operand, Varying):
            return self._repeated(operand)
        if not operand.size:
            raise InputError(f"it takes an empty tensor, of shape {operand.shape}")
        one = operand[tuple(slice(None if step else 1) for step in operand.strides)]
        if one.size == 1:
            return self.expand(self.literal(np.array(one), self.dtype(one.dtype.name)), operand.shape)
        return self.weight(operand)

    def weight(self, array: np.ndarray, like: np.ndarray | None = None) -> Value:
        """A constant input. It takes the name of `like`, if it is another form of that."""
        if id(like) in self.labels:
            self.labels[id(array)] = self.labels[id(like)][0], array
        if id(array) not in self._constants:
            is_turned = array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous
            name, layout = f"\0{len(self.arrays)}", "column_major" if is_turned else None
            value = self.input(name, array.shape, self.dtype(array.dtype.name), layout, constant=True)
            self.arrays[name], self._constants[id(array)] = array, (value, array)
        return self._constants[id(array)][0]

    def constant(self, operand: Operand) -> np.ndarray:
        if isinstance(operand, Varying):
            raise InputError("it has a parameter that depends on the batch's size")
        return self.arrays_by_batch(operand)[0]

    def ints(self, operand: Operand) -> Ints:
        return [int(each) for each in self.constant(operand).flat]

    def arrays_by_batch(self, operand: Operand | Ints) -> Sequence[np.ndarray]:
        if isinstance(operand, Value):
            raise InputError(
                "a size or parameter of it is computed from an input's data, and must be constant"
            )
        return operand.arrays if isinstance(operand, Varying) else [np.asarray(operand)] * len(self.probes)

    def shapes_by_batch(self, operand: Operand) -> list[Shape]:
        if not isinstance(operand, Value):
            return [each.shape for each in self.arrays_by_batch(operand)]
        batch, largest = operand.batch, self.probes[-1]
        return [
            resized(operand.shape, n, largest, batch.axis) if batch else operand.shape for n in self.probes
        ]

    def same(self, describe: Callable[..., _T], *columns: Sequence[Any]) -> _T:
        """What `describe` makes of each batch's entries of `columns`, which must not depend on the batch."""
        first, *others = map(describe, *columns)
        if any(other != first for other in others):
            raise InputError("what it does depends on the batch's size")
        return first

    def places(self, operand: Operand, at: Operand) -> int:
        """n, if `operand` is n times each item's place along the first axis of the indices `at`; else 0."""
        if not (isinstance(operand, Varying) and operand.dtype.kind == "i" and isinstance(at, Value)):
            return 0
        if at.batch != Batch(0, 1) or {at.shape[:1], operand.shape[:1]} != {self.probes[-1:]}:
            return 0
        step = int(operand.arrays[-1][1].flat[0])
        pairs = zip(self.probes, operand.arrays, strict=True)
        counts = all(
            len(each) == n and (np.transpose(each) == step * np.arange(n)).all() for n, each in pairs
        )
        return step if counts and len(operand.shape) == len(at.shape) else 0

    def shaped(self, result: Value, shapes: Sequence[Shape]) -> Value:
        """`result`, if for each batch it has the shape that the file gives it."""
        for batch, ours, theirs in zip(self.probes, self.shapes_by_batch(result), shapes, strict=True):
            if ours != theirs:
                raise InputError(f"at batch {batch} the file gives its result the shape {theirs}, not {ours}")
        return result

    def broadcast(self, x: Value, shapes: Sequence[Shape]) -> Value:
        """`x` expanded to each batch's shape."""
        axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
        return self.shaped(self.expand(x, shapes[-1], axes[0] if axes else None), shapes)

    def tiled(self, x: Value, axis: int, counts: Sequence[int], each_element: bool = False) -> Value:
        """`x`, or else each element of it, repeated along an axis as often as each batch has it."""
        apart = self.unsqueeze(x, at := axis + each_element)
        shapes = [
            (*own[:at], n, *own[at + 1 :]) for own, n in zip(self.shapes_by_batch(apart), counts, strict=True)
        ]
        return self.reshape(self.broadcast(apart, shapes), (*x.shape[:axis], -1, *x.shape[axis + 1 :]))

    def _repeated(self, constant: Varying) -> Value:
        """One item's values, which all items must share, for every item."""
        shapes = self.shapes_by_batch(constant)
        first = tuple(slice(None if len(set(sizes)) == 1 else 1) for sizes in zip(*shapes, strict=True))
        item = constant.arrays[-1][first]
        if all((each == item).all() for each in constant.arrays):
            return self.broadcast(self.value(item), shapes)
        # The batch may share its axis, as with the heads of an attention.
        for axis in (axis for axis, part in enumerate(first) if part.stop):
            largest, size = self.probes[-1], constant.shape[axis]
            for each_element, own in ((False, range(size // largest)), (True, range(0, size, largest))):
                item = constant.arrays[-1].take(own, axis)
                wholes = (
                    item.repeat(n, axis) if each_element else np.concatenate([item] * n, axis)
                    for n in self.probes
                )
                if all(map(np.array_equal, wholes, constant.arrays)):
                    return self.tiled(self.value(item), axis, self.probes, each_element)
        raise InputError(_BY_PLACE)

    def _tensor(self, argument: str, value: object) -> Tensor:
        if isinstance(value, OwnIndices):
            raise InputError(_BY_PLACE)
        return super()._tensor(argument, value)

    def _append(self, node: Node) -> Value:
        if node not in self._made:
            self._made[node] = value = super()._append(node)
            for rule in self._rules:
                with suppress(InputError):  # the better way has limits of its own
                    better = rule(self, value)
                    if better and _outline(better) == _outline(value):
                        self._made[node] = better
                        break
        return self._made[node]


def _outline(value: Value) -> object:
    return value.shape, value.dtype, value.batch
