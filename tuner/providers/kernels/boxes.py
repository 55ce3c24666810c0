"""How a box of a tensor with contiguous rows lies in shared memory. `boxes.cuh` copies it."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from msgspec import Struct

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.tensor import Shape, Tensor
from tuner.providers.kernels.indexing import VECTOR_BYTES

_BANKS = 32
_BANK_BYTES = 4


class Box(Struct, frozen=True):
    """`extents` elements along each axis. Those from `run_axis` on are one contiguous run of the tensor.

    `pitches` are the strides in shared memory. They equal the tensor's, but for whole vectors.
    """

    tensor: Tensor
    extents: Shape
    pitches: Shape
    run_axis: int
    vectors: int  # that it takes in shared memory

    @property
    def run(self) -> int:
        return self.extents[self.run_axis] * self.pitches[self.run_axis]

    @property
    def runs(self) -> int:
        return prod(self.extents[: self.run_axis])

    @property
    def size_bytes(self) -> int:
        return self.vectors * VECTOR_BYTES

    def struct(self, name: str) -> str:
        tensor = self.tensor
        strides = [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
        lists = (("int", "sizes", tensor.shape), ("i64", "strides", strides))
        functions = (
            f"DEVICE {kind} {field}(int axis) {{ return "
            + "".join(f"axis == {axis} ? {value} : " for axis, value in enumerate(values))
            + "0; }"
            for kind, field, values in (
                *lists,
                ("int", "extents", self.extents),
                ("int", "pitches", self.pitches),
            )
        )
        return "\n    ".join(
            [
                f"struct {name} {{",
                f"static constexpr int RUN_AXIS = {self.run_axis}, RUN = {self.run}, RUNS = {self.runs};",
                f"static constexpr int VECTORS = {self.vectors};",
                f"static constexpr Index SPAN = {tensor.span_bytes // tensor.item_bytes};",
                *functions,
                "};",
            ]
        )


def box_of(tensor: Tensor, extents: Sequence[int]) -> Box:
    per_vector = VECTOR_BYTES // tensor.item_bytes
    run_axis, span = tensor.rank - 1, extents[-1]
    pitches = [1] * tensor.rank
    for axis in reversed(range(tensor.rank - 1)):
        follows = run_axis == axis + 1 and extents[run_axis] == tensor.shape[run_axis]
        if follows and (tensor.shape[axis] == 1 or tensor.strides[axis] == span):
            run_axis, pitches[axis] = axis, span
        else:
            # Two runs must not share a vector, since each is copied with its neighbours in the tensor.
            least = span + per_vector - 1
            pitches[axis] = least + (tensor.strides[axis] - least) % per_vector
        span += (extents[axis] - 1) * pitches[axis]
    return Box(tensor, tuple(extents), tuple(pitches), run_axis, ceil_div(span + per_vector - 1, per_vector))


def bank_cycles(offsets_bytes: Sequence[int], access_bytes: int) -> int:
    """The cycles that shared memory takes for one access by each thread of a warp."""
    width_bytes = max(access_bytes, _BANK_BYTES)
    together = _BANKS * _BANK_BYTES // width_bytes
    groups = (offsets_bytes[first : first + together] for first in range(0, len(offsets_bytes), together))
    units = ({offset // width_bytes for offset in group} for group in groups)
    return sum(max(Counter(unit % together for unit in each).values()) for each in units)
