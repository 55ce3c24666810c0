"""An 8-bit matmul with its scales, as a problem and as PyTorch runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tuner import torch_compat as compat
from tuner.graphs.dtypes import RESULT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import broadcast_operand, matmul_problem
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Shape, Tensor, packed
from tuner.torch.activations import activated, step_of
from tuner.torch.ops import LINEAR, Geometry

WITH_OPERAND = ("mul", "add")

_DTYPES = {getattr(torch, name): name for name in RESULT_DTYPES}


class ScaledOp(NamedTuple):
    """`x @ w`, and then the steps. For FP8 they are those of `_scaled_mm`: two scales, and perhaps a bias.

    The inputs are x, w and the steps' operands. All are row-major, but w may lie by columns.
    """

    shapes: tuple[Shape, ...]  # of the inputs
    dtypes: tuple[torch.dtype, ...]
    by_columns: bool
    y_dtype: torch.dtype
    steps: tuple[str, ...] = ()  # "mul", "add", "scale" or an activation
    numbers: tuple[float, ...] = ()  # for each step, its factor or its slope
    fast_accumulation: bool = False
    direction: str = "fprop"
    geometry: Geometry = LINEAR
    constants: tuple[int, ...] = ()
    results: int = 1
    swapped: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    @property
    def x_shape(self) -> Shape:
        return self.shapes[0]

    def bare(self, direction: str) -> "ScaledOp":
        """It has no gradients, so only itself."""
        return self

    def tensors(self) -> list[Tensor]:
        """The inputs and then the output, as PyTorch sees them."""
        shapes, dtypes = (*self.shapes, (self.shapes[0][0], self.shapes[1][1])), (*self.dtypes, self.y_dtype)
        if any(0 in shape for shape in shapes):
            raise InputError("a tensor is empty")
        if unknown := set(dtypes) - _DTYPES.keys():
            raise InputError(f"its dtype is {unknown.pop()}, not one of {', '.join(_DTYPES.values())}")
        return [
            packed(shape, _DTYPES[dtype], (1, 0) if place == 1 and self.by_columns else None)
            for place, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
        ]

    def problem(self) -> Problem:
        """Raises InputError where there is none."""
        x, w, *operands, y = self.tensors()
        steps = []
        for kind, number in zip(self.steps, self.numbers, strict=True):
            if kind in WITH_OPERAND:
                steps.append(Step(kind, broadcast_operand("an operand", operands.pop(0), y.shape)))
            else:
                steps.append(Step(kind, value=number) if kind == "scale" else step_of(kind, number))
        return replace(matmul_problem(x, w), out=y, epilogue=tuple(steps))

    def problems(self) -> list[Problem]:
        """Its problem, if it has one."""
        try:
            return [self.problem()]
        except InputError:
            return []

    def empty_inputs(self, device: torch.device) -> list[torch.Tensor]:
        pairs = zip(self.tensors(), self.dtypes, strict=False)
        return [torch.empty_strided(t.shape, t.strides, dtype=dtype, device=device) for t, dtype in pairs]

    def in_pytorch(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        x, w, *operands = inputs
        if self.dtype.is_floating_point:
            return compat.scaled_mm(*inputs, out_dtype=self.y_dtype, use_fast_accum=self.fast_accumulation)
        y = compat.int_mm(x, w)
        y = y.float() if self.steps else y
        for kind, number in zip(self.steps, self.numbers, strict=True):
            if kind in WITH_OPERAND:
                y = getattr(y, f"{kind}_")(operands.pop(0))
            else:
                y = y.mul_(number) if kind == "scale" else activated(y, kind, number)
        return y.to(self.y_dtype)

    def rivals(self, inputs: Sequence[torch.Tensor]) -> dict[str, Callable[[], object]]:
        """By the names of Comparison's fields. Inductor runs an int8 product's steps as one kernel."""
        whole = partial(self.in_pytorch, inputs)
        if self.dtype.is_floating_point or not self.steps:
            return {"pytorch": whole}

        def product() -> torch.Tensor:
            return compat.int_mm(*inputs[:2])

        return {"pytorch": whole, "product": product, "compiled": lambda: product().to(self.y_dtype)}
