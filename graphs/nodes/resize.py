"""Resizing, with the conventions of PyTorch and ONNX reduced to tables of indices and weights."""

from collections.abc import Sequence
from math import ceil, inf, isfinite
from typing import Literal

import numpy as np

from tuner.graphs.errors import InputError
from tuner.graphs.nodes.base import Operation, Source, check_axes, check_floats, like
from tuner.graphs.tensor import Shape, Tensor

Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


# msgspec omits a default only if it is the very object, so equal nodes could get different keys.
class Resize(Operation, frozen=True, omit_defaults=False, tag="resize"):
    """Each of `axes` gets its entry of `sizes`. Its entry of `scales` maps positions back to the operand."""

    operands: tuple[Source]
    axes: Shape
    sizes: Shape
    scales: tuple[float, ...]
    mode: Mode = "nearest"
    coordinates: Coordinates = "asymmetric"
    rounding: Rounding = "floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def __post_init__(self) -> None:
        if not 1 <= len(self.axes) <= 3 or {len(self.sizes), len(self.scales)} != {len(self.axes)}:
            raise InputError(f"resize takes 1 to 3 axes, each with a size and a scale, not axes {self.axes}")
        if not all(0 < scale < inf for scale in self.scales) or not isfinite(self.cubic_a):
            raise InputError(f"scales {self.scales} must be above 0, and they and cubic_a finite")
        if self.antialias and self.mode == "nearest":
            raise InputError("antialias needs mode 'linear' or 'cubic'")

    def infer(self, operands: Sequence[Tensor]) -> Tensor:
        (x,) = operands
        check_axes(self.axes, x)
        if self.mode != "nearest":
            check_floats(f"{self.mode} resize", x)
        sizes = dict(zip(self.axes, self.sizes, strict=True))
        return like(x, [sizes.get(axis, size) for axis, size in enumerate(x.shape)])

    def taps(self, shape: Shape) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of `axes`: indices into an operand of `shape` and their weights, both [size, taps]."""
        return [
            self._taps(shape[axis], size, scale)
            for axis, size, scale in zip(self.axes, self.sizes, self.scales, strict=True)
        ]

    def _taps(self, old: int, new: int, scale: float) -> tuple[np.ndarray, np.ndarray]:
        # A position that is a whole or a half in exact arithmetic must not be rounded as its neighbour.
        at = np.round(self._positions(old, new, scale).astype(np.float64), 9)[:, None]
        if self.mode == "nearest":
            whole = np.ceil if self.rounding in ("ceil", "round_prefer_floor") else np.floor
            indices = whole(at + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0))
            weights = np.ones_like(at)
        else:
            stretch = max(1, 1 / scale) if self.antialias else 1
            reach = ceil(stretch * (1 if self.mode == "linear" else 2))
            indices = np.floor(at) + np.arange(1 - reach, reach + 1)
            weights = self._filter(np.abs(indices - at) / stretch)
            if self.exclude_outside:
                inside = weights * ((indices >= 0) & (indices < old))
                weights = np.where(inside.sum(1, keepdims=True) != 0, inside, weights)
            weights = weights / weights.sum(1, keepdims=True)
        return np.clip(indices, 0, old - 1).astype(np.int32), weights

    def _positions(self, old: int, new: int, scale: float) -> np.ndarray:
        # A file's 0.33333334 means a third, and float32 arithmetic picks the pixels that a third does.
        is_single = self.mode == "nearest" and float(np.float32(scale)) == scale
        dtype = np.float32 if is_single and max(old, new) < 2**23 else np.float64
        index: np.ndarray = np.arange(new, dtype=dtype)
        if new == 1 and self.coordinates in ("align_corners", "pytorch_half_pixel"):
            return index
        if self.coordinates == "align_corners":
            return index.astype(np.float64) * (old - 1) / (new - 1)
        if self.coordinates == "asymmetric":
            return index / scale
        shifts = {"tf_half_pixel_for_nn": 0.5, "half_pixel_symmetric": (old - new / scale) / 2}
        return (index + 0.5) / scale - 0.5 + shifts.get(self.coordinates, 0)

    def _filter(self, distance: np.ndarray) -> np.ndarray:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        d, a = distance, self.cubic_a
        return np.select(
            [d <= 1, d < 2], [((a + 2) * d - a - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a]
        )
