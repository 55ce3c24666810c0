"""The graph builder: named inputs, operations checked as they are added, and named outputs."""

from collections.abc import Sequence
from math import prod
from numbers import Real

from tuner.graphs import nodes, operations
from tuner.graphs.arguments import choice, flag, integer, integers, is_sequence
from tuner.graphs.core import GraphCore, Value
from tuner.graphs.errors import InputError
from tuner.graphs.norm import Norm
from tuner.graphs.operations import Padding, PerAxis
from tuner.graphs.pooling import window_for
from tuner.graphs.problem import AnyProblem, Bounds, Problem


class Graph(GraphCore):
    """Operations on named inputs. Shapes are in logical N, C, (D,) (H,) W order; strides give the layout."""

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

    def relu6(self, x: Value) -> Value:
        return self._unary("relu6", x)

    def hardswish(self, x: Value) -> Value:
        return self._unary("hardswish", x)

    def hardsigmoid(self, x: Value) -> Value:
        return self._unary("hardsigmoid", x)

    def clamp(self, x: Value, min: float | None = None, max: float | None = None) -> Value:
        """Keep `x` between two numbers, of which one may be left out."""
        low, high = (v if v is None else _number(name, v) for name, v in (("min", min), ("max", max)))
        return self._unary("clamp", x, bounds=(low, high))

    def max_pool(
        self,
        x: Value,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Value:
        """The largest element of each window, as in PyTorch. `stride` is `kernel_size` by default."""
        window = window_for(self._tensor("x", x).shape, kernel_size, stride, padding, dilation, ceil_mode)
        return self._append(nodes.MaxPool((x.source,), window))

    def avg_pool(
        self,
        x: Value,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Value:
        """The mean of each window, as in PyTorch. `stride` is `kernel_size` by default."""
        window = window_for(self._tensor("x", x).shape, kernel_size, stride, padding, 1, ceil_mode)
        return self._append(nodes.AvgPool((x.source,), window, flag("count_include_pad", count_include_pad)))

    def global_max_pool(self, x: Value) -> Value:
        """The largest element over all spatial axes, which stay with size 1."""
        return self.max_pool(x, self._tensor("x", x).shape[2:])

    def global_avg_pool(self, x: Value) -> Value:
        """The mean over all spatial axes, which stay with size 1."""
        return self.avg_pool(x, self._tensor("x", x).shape[2:])

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """The same elements in the same logical order, whatever the layout. One size may be -1."""
        elements, sizes = self._tensor("x", x).elements, integers("shape", shape, least=-1)
        if sizes.count(-1) == 1 and 0 not in sizes and elements % prod(sizes) == 0:
            sizes = tuple(elements // -prod(sizes) if size == -1 else size for size in sizes)
        return self._append(nodes.Reshape((x.source,), sizes))

    def flatten(self, x: Value, start_axis: int = 1, end_axis: int = -1) -> Value:
        """Merge the axes from `start_axis` to `end_axis`, both included."""
        shape = self._tensor("x", x).shape
        start, end = _axis("start_axis", start_axis, len(shape)), _axis("end_axis", end_axis, len(shape))
        if start > end:
            raise InputError(f"start_axis {start_axis} must not come after end_axis {end_axis}")
        return self.reshape(x, (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]))

    def concat(self, values: Sequence[Value], axis: int = 1) -> Value:
        """Join values of one dtype whose shapes differ only on `axis`."""
        if not is_sequence(values) or not len(values):
            raise InputError(f"values must be a list of one or more values, not {values!r}")
        first, *_ = (self._tensor("each of values", value) for value in values)
        return self._append(nodes.Concat(tuple(v.source for v in values), _axis("axis", axis, first.rank)))

    def batch_norm(
        self,
        x: Value,
        mean: Value,
        variance: Value,
        weight: Value | None = None,
        bias: Value | None = None,
        eps: float = 1e-5,
    ) -> Value:
        """`(x - mean) / sqrt(variance + eps) * weight + bias` along axis 1, from constant inputs."""
        given = {"x": x, "mean": mean, "variance": variance}
        given |= {name: value for name, value in (("weight", weight), ("bias", bias)) if value is not None}
        for name, value in given.items():
            self._tensor(name, value)
        sources = tuple(value.source for value in given.values())
        return self._append(nodes.BatchNorm(sources, _number("eps", eps), "weight" in given, "bias" in given))

    def group_norm(
        self, x: Value, groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
    ) -> Value:
        """Normalise each item of `x` [N, C, ...] within `groups` groups of channels, as in PyTorch.

        `weight` and `bias` are [C]. With as many groups as channels this is instance norm.
        """
        given = {"x": x} | {name: v for name, v in (("weight", weight), ("bias", bias)) if v is not None}
        for name, value in given.items():
            self._tensor(name, value)
        sources, count = tuple(value.source for value in given.values()), integer("groups", groups, least=1)
        return self._append(
            nodes.GroupNorm(sources, count, _number("eps", eps), "weight" in given, "bias" in given)
        )

    @classmethod
    def from_problem(cls, problem: AnyProblem) -> "Graph":
        """The graph of a problem. The epilogue's operands are named operand0, operand1 and so on."""
        graph = cls()
        if isinstance(problem, Norm) and (problem.over_batch or len(problem.outputs) > 1 or problem.dy):
            raise InputError("a graph has no norm over the batch, statistics or gradients; save a workload")
        first, (result,) = problem.names
        names = [*first, *(f"operand{number}" for number in range(len(problem.inputs) - len(first)))]
        rest = [
            graph.input(name, t.shape, t.dtype, strides=t.strides, constant=position in problem.constants)
            for position, (name, t) in enumerate(zip(names, problem.inputs, strict=True))
        ]
        if isinstance(problem, Norm):
            x, weight, bias = (rest.pop(0) if each else None for each in (True, problem.weight, problem.bias))
            value = graph.group_norm(x, problem.groups, weight, bias, problem.eps)  # type: ignore[arg-type]
        else:
            value = graph._product(problem, rest.pop(0), rest.pop(0))
        for step in problem.epilogue:
            if step.operand:
                value = (graph.add if step.kind == "add" else graph.mul)(value, rest.pop(0))
            else:
                value = graph._unary(step.kind, value, step.value, step.bounds)
        graph.output(result, value, strides=problem.out.strides, dtype=problem.out.dtype)
        return graph

    def _product(self, problem: Problem, a: Value, b: Value) -> Value:
        return self._append(nodes.product_node(problem, (a.source, b.source)))

    def _unary(
        self, function: str, x: Value, value: float | None = None, bounds: Bounds | None = None
    ) -> Value:
        self._tensor("x", x)
        return self._append(nodes.Unary((x.source,), function, value, bounds))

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


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)


def _axis(name: str, value: int, rank: int) -> int:
    axis = integer(name, value, least=-rank)
    if axis >= rank:
        raise InputError(f"{name} {axis} is not one of {rank} axes")
    return axis % rank
