"""Finding convolutions and matmuls in a graph, each with the steps after it that a plan can fuse."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from tuner.errors import InputError
from tuner.torch.compile.activations import ACTIVATION_NAMES, read_activation
from tuner.torch.compile.nodes import (
    fixed_float,
    fixed_inputs,
    hints,
    is_identity,
    is_inference_norm,
    is_measuring_norm,
    name_of,
    norm_arguments,
    permutation_of,
    same_shape,
    stays_same,
    value_of,
)
from tuner.torch.compile.products import is_product, read_product
from tuner.torch.ops import Geometry, LayerOp

# Inductor generates these itself, and would fuse a pointwise step before them into their kernels.
_ABSORBERS = {"layer_norm", "rms_norm", "batch_norm", "adaptive_avg_pool2d", "mean", "softmax"}
_ABSORBERS |= {"add", "iadd", "sub", "mul", "imul", *ACTIVATION_NAMES}
_ADDS = ("add", "iadd")
_VIEWS = {"permute", "transpose", "view", "reshape", "flatten", "contiguous", "getitem"}


@dataclass(eq=False)
class Pattern:
    """`activation((norm(product + bias)) * scale + residual)`. Every step is optional."""

    nodes: list[Node]
    geometry: Geometry
    x: Node
    w: Node
    bias: Node | None
    axes: tuple[int, ...]  # for each axis of the last node, the product's axis that it is
    norm: Node | None = None
    scale: Node | None = None
    residual: Node | None = None
    residual_axes: tuple[int, ...] = ()
    activation: str | None = None
    slope: float = 0.0
    absorbed: bool = False  # Inductor would fuse the steps into what follows
    bias_apart: bool = False  # the bias is left to Inductor, which adds it for nothing
    shortcut_of: "Pattern | None" = None  # that one fuses the add, which would have absorbed these steps

    def drop_steps(self) -> None:
        del self.nodes[1:]
        self.bias = read_product(self.nodes[0]).bias
        self.axes = tuple(sorted(self.axes))
        self.scale = self.activation = None
        self.slope = 0.0
        self.bias_apart = bool(self.bias and self.geometry.stride)

    @property
    def kind(self) -> str:
        """Layers of one kind tend to win or lose together."""
        return f"{len(self.geometry.stride)} axes"

    @property
    def channel_axis(self) -> int:
        """Of the last node."""
        return self.axes.index(1 if self.geometry.stride else len(self.axes) - 1)

    @property
    def trains(self) -> bool:
        return value_of(self.nodes[0]).requires_grad

    @property
    def feeds_a_running_sum(self) -> bool:
        node = self.nodes[-1]
        while len(node.users) == 1 and not is_running_sum(node):
            (node,) = node.users
            if not (_passes_on(node) or name_of(node).removesuffix("_") in (*_ADDS, "mul", "imul")):
                return False
        return not self.geometry.stride and is_running_sum(node)

    @property
    def op(self) -> LayerOp:
        shapes = (hints(value_of(node).shape) for node in (self.x, self.w))
        has_bias = bool(self.norm or (self.bias and not self.bias_apart))
        steps = (has_bias, bool(self.scale), bool(self.residual), self.activation, self.slope)
        return LayerOp(
            "fprop", self.geometry, next(shapes), next(shapes), value_of(self.nodes[0]).dtype, *steps
        )

    @property
    def gradients(self) -> list[LayerOp]:
        needed = (("dgrad", self.x), ("wgrad", self.w))
        return [self.op.bare(name) for name, of in needed if self.trains and value_of(of).requires_grad]


def find_patterns(graph: Graph) -> list[Pattern]:
    fixed = fixed_inputs(graph)
    patterns: list[Pattern] = []
    claimed: set[Node] = set()
    # From the end, so that of two products that are added the later one, whose residual is ready, fuses it.
    for node in filter(is_product, reversed(graph.nodes)):
        with suppress(InputError):
            pattern = bare_pattern(node)
            _extend(pattern, fixed, claimed)
            claimed.update(pattern.nodes)
            patterns.append(pattern)
    takers = {pattern.residual: pattern for pattern in patterns}
    for pattern in patterns:
        if pattern.absorbed and not pattern.residual:
            pattern.shortcut_of = takers.get(pattern.nodes[-1])
            # A norm that is folded costs nothing, where each kernel that absorbed it would compute it again.
            if pattern.shortcut_of is None and not pattern.norm:
                pattern.drop_steps()
    return patterns[::-1]


def bare_pattern(node: Node) -> Pattern:
    """A product with no step after it. Raises InputError with the reason why no plan could run it."""
    geometry, x, w, bias, residual = read_product(node)
    axes = tuple(range(value_of(node).dim()))
    pattern = Pattern([node], geometry, x, w, bias, axes, residual=residual, residual_axes=axes)
    pattern.op.problem()
    channels = value_of(node).shape[pattern.channel_axis]
    if bias and (value_of(bias) is None or not same_shape(value_of(bias).shape, [channels])):
        raise InputError("its bias does not have one element for each channel")
    return pattern


def _extend(pattern: Pattern, fixed: set[Node], claimed: set[Node]) -> None:
    """Take steps while each value has one user. The operator will run where the last of them stood."""
    kept, axes = 1, pattern.axes
    while len(pattern.nodes[-1].users) == 1:
        last = pattern.nodes[-1]
        (node,) = last.users
        value = value_of(node)
        if node in claimed or value is None or value.dtype != value_of(last).dtype or "out" in node.kwargs:
            break
        if not stays_same([pattern.x, pattern.w, pattern.bias, pattern.scale, pattern.residual], last, node):
            break
        if permutation := permutation_of(node):
            pattern.axes = tuple(pattern.axes[axis] for axis in permutation)
        elif not is_identity(node):
            if not same_shape(value.shape, value_of(last).shape) or not _take(pattern, node, last, fixed):
                break
            kept, axes = len(pattern.nodes) + 1, pattern.axes
        pattern.nodes.append(node)
    del pattern.nodes[kept:]
    pattern.axes = axes
    pattern.absorbed = _is_absorbed(pattern.nodes[-1])


def _take(pattern: Pattern, node: Node, last: Node, fixed: set[Node]) -> bool:
    """Add a step to the pattern, if it is one that may come next."""
    name = name_of(node).removesuffix("_")
    if pattern.activation or not node.args:
        return False
    if is_inference_norm(node):
        return _take_norm(pattern, node, fixed)
    if activation := read_activation(node, last):
        # In training, other activations would need the product to be computed again.
        if activation[0] != "relu" and value_of(node).requires_grad:
            return False
        pattern.activation, pattern.slope = activation
        return True
    if name not in ("add", "iadd", "mul", "imul") or len(node.args) != 2 or node.kwargs or pattern.residual:
        return False
    other: Any = node.args[node.args[0] is last]
    operand, y = value_of(other), value_of(last)
    changes_other = node.args[0] is not last and name_of(node) not in ("add", "mul")
    if (
        operand is None
        or other is last
        or changes_other
        or (operand.dtype, operand.device) != (y.dtype, y.device)
    ):
        return False
    if name.endswith("add"):
        is_bare = not (pattern.bias or pattern.norm or pattern.scale)
        if is_bare and pattern.channel_axis == y.dim() - 1 > 0 and same_shape(operand.shape, y.shape[-1:]):
            pattern.bias = other
            return True
        if not same_shape(operand.shape, y.shape) or (not pattern.geometry.stride and is_running_sum(node)):
            return False
        pattern.residual, pattern.residual_axes = other, pattern.axes
        return True
    per_channel = [size if axis == pattern.channel_axis else 1 for axis, size in enumerate(y.shape)]
    padded = [1] * (y.dim() - operand.dim()) + list(operand.shape)
    if pattern.scale or value_of(node).requires_grad or not same_shape(padded, per_channel):
        return False
    pattern.scale = other
    return True


def _take_norm(pattern: Pattern, node: Node, fixed: set[Node]) -> bool:
    """A norm is folded into the weights at the start of the graph, so those must be inputs that stay put."""
    given = norm_arguments(node)
    read = [
        pattern.w,
        pattern.bias,
        *(given[name] for name in ("running_mean", "running_var", "weight", "bias")),
    ]
    if (
        any((pattern.norm, pattern.scale, pattern.residual))
        or value_of(node).requires_grad
        or pattern.channel_axis != 1
        or (not pattern.geometry.stride and value_of(pattern.w).dim() > 2)
        or (pattern.geometry.transposed and pattern.geometry.groups > 1)
        or fixed_float(given["eps"]) is None
        or not all(each is None or each in fixed for each in read)
    ):
        return False
    pattern.norm = node
    return True


def is_running_sum(node: Node) -> bool:
    """A transformer's residual stream, which Inductor carries in float32 from one sum to the next.

    A plan would round it to 16 bits at every layer, which nearly doubles a deep model's error.
    """
    if name_of(node) not in _ADDS or value_of(node) is None or value_of(node).itemsize != 2:
        return False
    goes_on = (
        each for each in (node, *node.all_input_nodes) if name_of(each) in _ADDS and len(each.users) > 1
    )
    return not _is_stored(node) and any(_is_added_to(each) and not _is_stored(each) for each in goes_on)


def _is_stored(node: Node) -> bool:
    """Whether it is rounded anyway: for a layer, as a result, or for code that Inductor does not generate."""
    return any(not name_of(each) or is_product(each) or is_measuring_norm(each) for each in _readers(node))


def _is_added_to(node: Node) -> bool:
    return any(name_of(each) in _ADDS for each in _readers(node))


def _readers(node: Node) -> list[Node]:
    """Its users, and in the place of a view or an identity, those of that."""
    return [each for user in node.users for each in (_readers(user) if _passes_on(user) else [user])]


def _passes_on(node: Node) -> bool:
    return name_of(node) in _VIEWS or is_identity(node)


def _is_absorbed(node: Node) -> bool:
    def absorbs(user: Node) -> bool:
        if _passes_on(user):
            return _is_absorbed(user)
        return name_of(user).removesuffix("_") in _ABSORBERS and not is_measuring_norm(user)

    return bool(node.users) and all(map(absorbs, node.users))
