"""What every node has, and the checks that many share."""

from collections.abc import Sequence

from msgspec import Struct

from tuner.graphs.errors import InputError
from tuner.graphs.functions import kind_of
from tuner.graphs.tensor import Shape, Tensor, packed

# An input's name, or the position of a node.
Source = str | int


class Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Operation(Record, frozen=True, tag_field="op"):
    operands: tuple[Source, ...]

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        """Check the operands, and give the result: packed, in the layout that an output has by default."""
        raise NotImplementedError


def like(tensor: Tensor, shape: Sequence[int] | None = None, dtype: str | None = None) -> Tensor:
    """A packed tensor whose axes have the same order in memory."""
    return packed(
        tensor.shape if shape is None else shape, tensor.dtype if dtype is None else dtype, tensor.order
    )


def check_axes(axes: Shape, tensor: Tensor) -> None:
    for axis in axes:
        if not 0 <= axis < tensor.rank:
            raise InputError(f"axis {axis} is not one of the {tensor.rank} axes of {tensor.shape}")
    if len(set(axes)) < len(axes):
        raise InputError(f"axes {axes} name an axis twice")


def check_floats(operation: str, *tensors: Tensor) -> None:
    for tensor in tensors:
        if kind_of(tensor.dtype) != "float":
            raise InputError(
                f"{operation} takes float16, bfloat16 or float32, not {tensor.dtype}; "
                "use cast or dequantize first"
            )


def broadcast_shape(*shapes: Shape) -> Shape:
    """By NumPy's rule."""
    rank = max(map(len, shapes))
    columns = list(zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    if any(len({1, *sizes}) > 2 for sizes in columns):
        raise InputError(f"shapes {' and '.join(map(str, shapes))} do not broadcast to one shape")
    return tuple(map(max, columns))
