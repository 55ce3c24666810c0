"""The graph builder: named inputs, operations checked as they are added, and named outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import msgspec
from msgspec.structs import replace

from graphs import nodes, operations
from graphs.arguments import choice, dtype_name, integer, integers, strides_for
from graphs.canonical import as_problem, canonical_key
from graphs.errors import InputError
from graphs.nodes import Node, Source
from graphs.operations import Padding, PerAxis
from graphs.problem import Problem
from graphs.tensor import Shape, Tensor, packed


@dataclass(frozen=True, eq=False)
class Value:
    """An input of a graph, or the result of one of its operations."""

    graph: "Graph" = field(repr=False)
    source: Source
    tensor: Tensor
    # Where a 1-D bias goes; None until a convolution or matmul has settled it.
    bias_axis: int | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


class Graph:
    """Operations on named inputs. Shapes are in logical N, C, (D,) (H,) W order; strides give the layout."""

    def __init__(self) -> None:
        self._values: dict[Source, Value] = {}
        self._inputs: dict[str, nodes.Input] = {}
        self._nodes: list[Node] = []
        self._outputs: dict[str, tuple[Value, Tensor]] = {}

    def __repr__(self) -> str:
        return f"<Graph {list(self._inputs)} -> {list(self._outputs)}, {len(self._nodes)} operations>"

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        layout: str | None = None,
        strides: Sequence[int] | None = None,
        constant: bool = False,
    ) -> Value:
        """Declare an input: row-major, unless `layout` or `strides` (in elements) is given.

        `constant` promises that its contents stay the same between runs.
        """
        self._check_name(name)
        with _about(f"input {name!r}"):
            sizes = integers("shape", shape, least=1)
            tensor = _with_layout(packed(sizes, dtype_name(dtype)), layout, strides)
        self._inputs[name] = nodes.Input(name, sizes, tensor.dtype, tensor.strides, bool(constant))
        self._values[name] = Value(self, name, tensor)
        return self._values[name]

    def output(
        self,
        name: str,
        value: Value,
        layout: str | None = None,
        strides: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> None:
        """Name a result. Unless they are given, its layout and dtype follow the inputs'."""
        self._check_name(name)
        with _about(f"output {name!r}"):
            tensor = _with_layout(self._tensor("value", value), layout, strides)
            if isinstance(value.source, str):
                raise InputError(f"value must be the result of an operation, not the input {value.source!r}")
            if tensor.overlaps:
                raise InputError(f"strides {tensor.strides} make its elements overlap")
            self._outputs[name] = value, tensor if dtype is None else replace(tensor, dtype=dtype_name(dtype))

    def conv(
        self,
        x: Value,
        w: Value,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """Convolve `x` [N, C, ...] with `w` [K, C / groups, ...].

        `padding` is an integer, an integer or a (before, after) pair for each axis, "same" or "valid".
        """
        operands = self._tensor("x", x), self._tensor("w", w)
        return self._product(operations.conv_problem(*operands, stride, padding, dilation, groups), x, w)

    def conv_dgrad(
        self,
        dy: Value,
        w: Value,
        input_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """The gradient of a convolution's input. The geometry is that of the forward convolution."""
        operands = self._tensor("dy", dy), self._tensor("w", w)
        problem = operations.conv_dgrad_problem(*operands, input_shape, stride, padding, dilation, groups)
        return self._product(problem, dy, w)

    def conv_wgrad(
        self,
        x: Value,
        dy: Value,
        weight_shape: Sequence[int],
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """The gradient of a convolution's filter. The geometry is that of the forward convolution."""
        operands = self._tensor("x", x), self._tensor("dy", dy)
        problem = operations.conv_wgrad_problem(*operands, weight_shape, stride, padding, dilation, groups)
        return self._product(problem, x, dy)

    def conv_transpose(
        self,
        x: Value,
        w: Value,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """A transposed convolution as in PyTorch: `w` is [C, K / groups, ...]."""
        operands = self._tensor("x", x), self._tensor("w", w)
        problem = operations.conv_transpose_problem(
            *operands, stride, padding, output_padding, dilation, groups
        )
        return self._product(problem, x, w)

    def matmul(self, a: Value, b: Value) -> Value:
        """[..., m, k] times [..., k, n], with the batch axes broadcast."""
        return self._product(operations.matmul_problem(self._tensor("a", a), self._tensor("b", b)), a, b)

    def bias(self, x: Value, bias: Value, axis: int | None = None) -> Value:
        """Add `bias`. A 1-D one goes along `axis`: by default channels, or a matmul's columns."""
        return self._per_channel(nodes.Add, x, "bias", bias, axis)

    def scale(self, x: Value, factor: Value | float, axis: int | None = None) -> Value:
        """Multiply by a number, or by a tensor that is placed as a bias is."""
        if isinstance(factor, Value):
            return self._per_channel(nodes.Mul, x, "factor", factor, axis)
        return self._unary("scale", x, _number("factor", factor))

    def add(self, a: Value, b: Value) -> Value:
        """`a + b`, where one broadcasts to the other by NumPy's rule."""
        return self._commutative(nodes.Add, a, b)

    def mul(self, a: Value, b: Value) -> Value:
        """`a * b`, where one broadcasts to the other by NumPy's rule."""
        return self._commutative(nodes.Mul, a, b)

    def relu(self, x: Value) -> Value:
        return self._unary("relu", x)

    def leaky_relu(self, x: Value, negative_slope: float = operations.DEFAULT_SLOPE) -> Value:
        return self._unary("leaky_relu", x, _number("negative_slope", negative_slope))

    def gelu(self, x: Value, approximate: str = "none") -> Value:
        """The exact GELU, or with `approximate="tanh"` its tanh form."""
        exact = choice("approximate", approximate, ("none", "tanh")) == "none"
        return self._unary("gelu" if exact else "gelu_tanh", x)

    def gelu_tanh(self, x: Value) -> Value:
        return self._unary("gelu_tanh", x)

    def silu(self, x: Value) -> Value:
        return self._unary("silu", x)

    def sigmoid(self, x: Value) -> Value:
        return self._unary("sigmoid", x)

    def tanh(self, x: Value) -> Value:
        return self._unary("tanh", x)

    @property
    def input_tensors(self) -> dict[str, Tensor]:
        """The inputs as they were declared."""
        return {name: self._values[name].tensor for name in self._inputs}

    @property
    def output_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, (_, tensor) in self._outputs.items()}

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each of `problem().inputs`; an input that is used twice comes twice."""
        return as_problem(self._document(), self._tensors())[1]

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self._outputs)

    def problem(self) -> Problem:
        """This graph as one convolution or matmul followed by pointwise steps, or an error if it is not."""
        return as_problem(self._document(), self._tensors())[0]

    @property
    def key(self) -> str:
        """A digest of what is computed. Names, order of building and size-1 axes' strides do not count."""
        return canonical_key(self._document(), self._tensors())

    def to_json(self) -> str:
        return msgspec.json.encode(self._document()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Graph":
        """The graph that `to_json` wrote, checked as if it were built again."""
        if not isinstance(text, str | bytes):
            raise InputError(f"text must be the JSON itself, as str or bytes, not a {type(text).__name__}")
        document, graph = nodes.decode_document(text), cls()
        for each in document.inputs:
            graph.input(each.name, each.shape, each.dtype, strides=each.strides, constant=each.constant)
        for position, node in enumerate(document.nodes):
            with _about(f"node {position}"):
                graph._append(node)
        for out in document.outputs:
            graph.output(out.name, graph._value(out.source), strides=out.strides, dtype=out.dtype)
        return graph

    @classmethod
    def from_problem(cls, problem: Problem) -> "Graph":
        """The graph of a problem. The epilogue's operands are named operand0, operand1 and so on."""
        graph = cls()
        *names, result = _NAMES[problem.op]
        names += [f"operand{number}" for number in range(len(problem.inputs) - 2)]
        a, b, *rest = (
            graph.input(name, t.shape, t.dtype, strides=t.strides, constant=position in problem.constants)
            for position, (name, t) in enumerate(zip(names, problem.inputs, strict=True))
        )
        value = graph._product(problem, a, b)
        for step in problem.epilogue:
            if step.operand:
                value = (graph.add if step.kind == "add" else graph.mul)(value, rest.pop(0))
            else:
                value = graph._unary(step.kind, value, step.value)
        graph.output(result, value, strides=problem.out.strides, dtype=problem.out.dtype)
        return graph

    def _document(self) -> nodes.Document:
        outputs = (nodes.Output(name, v.source, t.strides, t.dtype) for name, (v, t) in self._outputs.items())
        inputs = tuple(self._inputs.values())
        return nodes.Document(nodes.FORMAT, nodes.VERSION, inputs, tuple(self._nodes), tuple(outputs))

    def _tensors(self) -> dict[Source, Tensor]:
        return {source: value.tensor for source, value in self._values.items()}

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"name must be a string that is not empty, not {name!r}")
        if name in self._inputs or name in self._outputs:
            raise InputError(f"name {name!r} is already taken in this graph; choose another")

    def _tensor(self, argument: str, value: object) -> Tensor:
        if not isinstance(value, Value):
            kind = type(value).__name__
            raise InputError(f"{argument} must come from this graph's input() or operations, not be a {kind}")
        if value.graph is not self:
            raise InputError(f"{argument} belongs to another graph; declare it in this one")
        return value.tensor

    def _value(self, source: Source) -> Value:
        if source not in self._values:
            raise InputError(
                f"{source!r} is neither the name of an input nor the position of an earlier node"
            )
        return self._values[source]

    def _append(self, node: Node) -> Value:
        operands = [self._value(source) for source in node.operands]
        tensor = node.infer([operand.tensor for operand in operands])
        if isinstance(node, nodes.Product):
            axis: int | None = tensor.rank - 1 if isinstance(node, nodes.Matmul) else 1
        else:
            axis = operands[0].bias_axis
        value = self._values[len(self._nodes)] = Value(self, len(self._nodes), tensor, axis)
        self._nodes.append(node)
        return value

    def _product(self, problem: Problem, a: Value, b: Value) -> Value:
        return self._append(nodes.product_node(problem, (a.source, b.source)))

    def _unary(self, function: str, x: Value, value: float | None = None) -> Value:
        self._tensor("x", x)
        return self._append(nodes.Unary((x.source,), function, value))

    def _commutative(self, kind: type[nodes.Add | nodes.Mul], a: Value, b: Value) -> Value:
        # The larger, or else the computed one, goes first: the result takes its layout and dtype.
        def weight(name: str, value: Value) -> tuple[int, int, bool]:
            tensor = self._tensor(name, value)
            return tensor.elements, tensor.rank, isinstance(value.source, int)

        value, name, other = (b, "a", a) if weight("b", b) > weight("a", a) else (a, "b", b)
        operations.broadcast_operand(name, other.tensor, value.shape)
        return self._append(kind((value.source, other.source)))

    def _per_channel(
        self, kind: type[nodes.Add | nodes.Mul], x: Value, name: str, other: Value, axis: int | None
    ) -> Value:
        operands = self._tensor("x", x), self._tensor(name, other)
        rank = len(x.shape)
        if axis is not None:
            axis = integer("axis", axis, least=-rank)
            axis += rank if axis < 0 else 0
        elif len(other.shape) == 1:
            axis = x.bias_axis
            if axis is None and rank > 2:
                raise InputError(f"x is not from a convolution or matmul, so a 1-D {name} needs an axis")
        node = kind((x.source, other.source), axis)
        node.step(operands, name)
        return self._append(node)


_NAMES = {
    "conv_fprop": ("x", "w", "y"),
    "conv_dgrad": ("dy", "w", "dx"),
    "conv_wgrad": ("x", "dy", "dw"),
    "matmul": ("a", "b", "c"),
}


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def _with_layout(tensor: Tensor, layout: str | None, strides: Sequence[int] | None) -> Tensor:
    chosen = strides_for(tensor.shape, layout, strides)
    return tensor if chosen is None else Tensor(tensor.shape, chosen, tensor.dtype)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)
