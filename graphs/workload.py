"""A workload is a list of items: distinct problems, each with a name and a number of repeats."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tuner.graphs.arguments import choice, dtype_name, integer, layout_name, layout_order
from tuner.graphs.dtypes import OPERAND_DTYPES, RESULT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.precisions import scale_kinds
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.tensor import Tensor, packed

DIRECTIONS = ("fprop", "dgrad", "wgrad")
FORMATS = (
    "csv",
    "tsv",
    "json",
    "toml",
    "words",
    "miopen",
    "benchdnn",
    "tunableop",
    "onnx",
    "trace",
    "frontend",
    "cublaslt",
)


class Item(Struct, frozen=True):
    name: str
    problem: AnyProblem
    count: int = 1


class Defaults(Struct, frozen=True):
    """What fills in whatever a workload leaves unsaid. With no `batch`, a network uses its own.

    With no `format`, a file's content tells it. `dims` sets a model's symbolic sizes, each as "NAME=VALUE".
    `scale` is only for problems with 8-bit operands, and `out_dtype` for those and for any that take `dtype`.
    `model_dtype` is what a whole ONNX model computes in, as `build --dtype` has it. With `by_layer` one is
    read layer by layer even so.
    """

    dtype: str = "float16"
    layout: str = "nhwc"
    batch: int | None = None
    direction: str = "fprop"
    format: str | None = None
    dims: tuple[str, ...] = ()
    out_dtype: str | None = None
    scale: str | None = None
    model_dtype: str | None = None
    by_layer: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", dtype_name(self.dtype, OPERAND_DTYPES))
        if self.out_dtype is not None:
            force_setattr(self, "out_dtype", dtype_name(self.out_dtype, RESULT_DTYPES))
        if self.model_dtype is not None:
            force_setattr(self, "model_dtype", dtype_name(self.model_dtype, OPERAND_DTYPES))
        scale_kinds("scale", self.scale or "")
        force_setattr(self, "direction", choice("direction", self.direction, (*DIRECTIONS, "all")))
        if layout_name(self.layout) == "column_major":
            raise InputError("layout 'column_major' is not one of a convolution; use nhwc or nchw")
        if self.batch is not None:
            integer("batch", self.batch, least=1)
        if self.format is not None:
            force_setattr(self, "format", choice("format", self.format, FORMATS))
        # The command line gives a list, or None for an option that was left out.
        force_setattr(self, "dims", tuple(self.dims or ()))
        _dim_sizes(self.dims)

    @property
    def dim_sizes(self) -> dict[str, int]:
        return _dim_sizes(self.dims)


def _dim_sizes(dims: Iterable[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in dims:
        name, _, digits = (part.strip() for part in text.rpartition("="))
        if not name or not re.fullmatch(r"-?[0-9]{1,30}", digits):
            raise InputError(f"--dim {text!r} must be a name and a whole number, as in --dim sequence=128")
        size = integer(f"--dim {name}", int(digits), least=1)
        if sizes.setdefault(name, size) != size:
            raise InputError(f"--dim gives {name} both {sizes[name]} and {size}; keep one")
    return sizes


def merged(items: Iterable[Item]) -> list[Item]:
    """One item for each distinct problem, under its first name and with the counts added up."""
    distinct: dict[AnyProblem, Item] = {}
    for item in items:
        first = distinct.get(item.problem)
        distinct[item.problem] = replace(first, count=first.count + item.count) if first else item
    return list(distinct.values())


def in_direction(layer: Item, direction: str) -> list[Item]:
    """A layer's forward problem, one of its gradients, or all three. Gradients have no epilogue."""
    if not isinstance(layer.problem, Problem):
        backward = Item(f"{layer.name}/bprop", layer.problem.backward(), layer.count)
        return {"fprop": [layer], "all": [layer, backward]}.get(direction, [backward])
    return [
        layer if each == "fprop" else Item(f"{layer.name}/{each}", gradient(layer.problem, each), layer.count)
        for each in (DIRECTIONS if direction == "all" else (direction,))
    ]


def gradient(forward: Problem, direction: str) -> Problem:
    if forward.op == "matmul":
        a, b, out = forward.a, forward.b, forward.out
        if direction == "dgrad":
            return _product(out, _transposed(b), _for_each_product(a, out))
        return _product(_transposed(a), out, _for_each_product(b, out))
    x, w, y = forward.x, forward.w, forward.y
    if direction == "wgrad":
        return Problem("conv_wgrad", x, y, w, forward.conv)
    if forward.op == "conv_dgrad":
        # The data gradient of a transposed convolution is a forward one.
        return Problem("conv_fprop", x, w, y, forward.conv)
    return Problem("conv_dgrad", y, w, x, forward.conv)


def _for_each_product(operand: Tensor, out: Tensor) -> Tensor:
    """A broadcast operand gets a gradient from each product, and a framework adds them up afterwards."""
    if operand.shape[:-2] == out.shape[:-2]:
        return operand
    is_transposed = not operand.is_ordered((operand.rank - 2, operand.rank - 1))
    order = layout_order("column_major" if is_transposed else "row_major", operand.rank)
    return packed((*out.shape[:-2], *operand.shape[-2:]), operand.dtype, order)


def _product(a: Tensor, b: Tensor, out: Tensor) -> Problem:
    """`out = a @ b`, turned over where `out` is stored transposed, as frameworks run it."""
    if out.is_ordered(range(out.rank)):
        return Problem("matmul", a, b, out)
    return Problem("matmul", _transposed(b), _transposed(a), _transposed(out))


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.permuted((*range(tensor.rank - 2), tensor.rank - 1, tensor.rank - 2))
