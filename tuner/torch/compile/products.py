"""Reading a convolution or a matmul from a node, in any of PyTorch's spellings."""

from typing import Any, NamedTuple

from torch.fx import Node

from tuner.errors import InputError
from tuner.torch.compile.nodes import (
    arguments,
    hints,
    is_identity,
    name_of,
    permutation_of,
    same_shape,
    stays_same,
    value_of,
)
from tuner.torch.ops import LINEAR, Geometry, conv_geometry

_CONV = "input weight bias stride padding"
_CONVS = {
    **{f"conv{axes}d": f"{_CONV} dilation groups" for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": f"{_CONV} output_padding groups dilation" for axes in (1, 2, 3)},
    "convolution": f"{_CONV} dilation transposed output_padding groups",
}
# The names of the left operand, the right one and what is added, with the order of all three.
_MATMULS = {
    "linear": ("input weight bias", "input weight bias"),
    "matmul": ("input other", "input other"),
    "mm": ("input mat2", "input mat2"),
    "bmm": ("input mat2", "input mat2"),
    "addmm": ("mat1 mat2 input", "input mat1 mat2"),
    "baddbmm": ("batch1 batch2 input", "input batch1 batch2"),
}
# What may stand between a softmax and the products on either side of it.
_ROUND_SOFTMAX = {"mul", "imul", "div", "truediv", "itruediv", "add", "iadd", "masked_fill", "masked_fill_"}
_ROUND_SOFTMAX |= {"where", "to", "float", "type", "type_as", "dropout", "view", "reshape", "permute"}


class Product(NamedTuple):
    geometry: Geometry
    x: Node
    w: Node
    bias: Node | None = None
    residual: Node | None = None


def is_conv(node: Node) -> bool:
    return name_of(node) in _CONVS


def is_matmul(node: Node) -> bool:
    return name_of(node) in _MATMULS


def is_product(node: Node) -> bool:
    return is_conv(node) or is_matmul(node) or name_of(node) == "einsum"


def read_product(node: Node) -> Product:
    """Raises InputError with the reason why it is not one that a plan could run."""
    if name_of(node) == "einsum":
        raise InputError("it is not one product of two tensors, with no diagonal, broadcast or other sum")
    if "out" in node.kwargs:
        raise InputError("it writes to `out`")
    return _conv(node) if is_conv(node) else _matmul(node)


def matmul_operands(node: Node) -> tuple[Any, Any, Any]:
    """The left one, the right one and what is added, as they are given."""
    roles, order = _MATMULS[name_of(node)]
    given = arguments(node, order)
    left, right, *added = (given[name] for name in roles.split())
    return left, right, added[0] if added else None


def is_by_columns(matrix: Any) -> bool:
    """Whether the elements of a fake tensor's columns are neighbours, and not those of its rows."""
    strides, shape = hints(matrix.stride()), hints(matrix.shape)
    return len(shape) >= 2 and strides[-2] == 1 and strides[-1] != 1 and 1 not in shape[-2:]


def turns(node: Node) -> bool:
    """Whether it swaps the last two axes of its input, and no others."""
    axes = permutation_of(node) or []
    return axes == [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]


def fixed_kernel(w: Any) -> tuple[int, ...]:
    """For working out a padding, which all calls of a graph share. Raises InputError if it may change."""
    if not same_shape(w.shape[2:], kernel := hints(w.shape[2:])):
        raise InputError("the convolution's filter size is not fixed")
    return kernel


def _values(*nodes: Any) -> list[Any]:
    values = list(map(value_of, nodes))
    if any(value is None for value in values):
        raise InputError("a tensor is not a plain dense one")
    return values


def _conv(node: Node) -> Product:
    name = name_of(node)
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1, "groups": 1}
    given = arguments(node, _CONVS[name], transposed="transpose" in name, **defaults)
    source, transposed, padding = given["input"], given["transposed"], given["padding"]
    x, w, _ = _values(source, given["weight"], node)
    if not isinstance(given["groups"], int):
        raise InputError("its number of groups is not fixed")
    kernel, is_same = hints(w.shape[2:]), padding == "same"
    steps = (given["stride"], 0 if is_same else padding, given["dilation"], given["groups"])
    geometry = conv_geometry(kernel, *steps, transposed, given["output_padding"] if transposed else 0)
    if is_same:
        kernel = fixed_kernel(w)
        totals = [step * (taps - 1) for step, taps in zip(geometry.dilation, kernel, strict=True)]
        geometry = geometry.padded([total // 2 for total in totals], [-(-total // 2) for total in totals])
    sides = None if transposed else _zero_padding(source, len(kernel))
    if sides and stays_same([source, source.args[0]], source, node):
        geometry, source = geometry.padded(*sides), source.args[0]
    # Inductor too runs 2-D convolutions channels-last, whatever the model's layout.
    geometry = geometry._replace(channels_last=True) if w.dim() == 4 else geometry.laid_out_for(x, w)
    return Product(geometry, source, given["weight"], given["bias"])


def _zero_padding(node: Node, axes: int) -> tuple[list[int], list[int]] | None:
    """The zeros that a node puts before and after each spatial axis, if that is all it does."""
    if name_of(node) not in ("pad", "constant_pad_nd") or not node.args or value_of(node.args[0]) is None:
        return None
    names = "input pad mode value" if name_of(node) == "pad" else "input pad value"
    given = arguments(node, names, mode="constant")
    amounts = given["pad"]
    if (
        given["mode"] != "constant"
        or given["value"] not in (None, 0)
        or not isinstance(amounts, list | tuple)
    ):
        return None
    if not all(type(amount) is int and amount >= 0 for amount in amounts) or any(amounts[2 * axes :]):
        return None
    amounts = [*amounts, *[0] * (2 * axes)][: 2 * axes]  # the last axis comes first
    return amounts[-2::-2], amounts[::-2]


def _matmul(node: Node) -> Product:
    left, right, added = matmul_operands(node)
    x, w, y = _values(left, right, node)
    is_linear = name_of(node) == "linear"
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("beta", 1) not in (0, 1):
        raise InputError("it has an alpha or a beta that scales")
    if "out_dtype" in node.kwargs or len(node.args) > len(_MATMULS[name_of(node)][1].split()):
        raise InputError("it has an out_dtype, or scales that are given by position")
    if w.dim() < 2:
        raise InputError("its right operand is a vector")
    if w.dim() > 2:
        if x.dim() != w.dim() or not same_shape(x.shape[:-2], w.shape[:-2]):
            raise InputError("the batch axes of its operands differ")
        if _reaches_softmax(node, forward=True) or _reaches_softmax(left, forward=False):
            raise InputError("it is part of an attention, which Inductor may run as one kernel")
    if not is_linear and is_by_columns(x):
        raise InputError("its left operand is stored by columns, so a plan would need a copy")
    geometry = LINEAR._replace(transposed=not is_linear)
    if is_by_columns(w) and turns(right):
        geometry, right = geometry._replace(transposed=is_linear), right.args[0]
    if added is None or node.kwargs.get("beta") == 0:
        return Product(geometry, left, right)
    if not is_linear and y.dim() > 1 and same_shape(_values(added)[0].shape, y.shape):
        return Product(geometry, left, right, residual=added)
    return Product(geometry, left, right, added)


def _reaches_softmax(node: Node, forward: bool) -> bool:
    seen, front = {node}, [node]
    while front:
        each = front.pop()
        if name_of(each) == "softmax":
            return True
        if (forward and each is node) or name_of(each) in _ROUND_SOFTMAX or is_identity(each):
            # Forward, only the scores' own line is followed: a residual stream reaches a softmax in the end.
            nearby = list(each.users) if forward else each.all_input_nodes[:1]
            front += [other for other in nearby if other not in seen and (len(nearby) == 1 or each is node)]
            seen.update(nearby)
    return False
