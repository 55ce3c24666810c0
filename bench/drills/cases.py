"""Seeded random calls of the public functions, and what PyTorch gives for them in float64."""

import random
from collections.abc import Sequence
from functools import partial
from math import prod, sqrt
from typing import Any

import torch
from msgspec import Struct
from torch.nn import functional

import tuner
from tuner.graphs import operations
from tuner.graphs.problem import Problem
from tuner.graphs.tensor import Tensor

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.2e-2, "float32": 1e-4}  # of the relative L2 error
HARD_DATA = ("positive", "large mean", "cancelling", "cancelling", "top", "bottom")

# The largest result, at the top and at the bottom: for the wide dtypes, and for float16.
_RANGE_ENDS = ((2.0**120, 2.0**-100), (2.0**14, 2.0**-11))
_FUNCTIONS = ("conv",) * 3 + ("conv_dgrad", "conv_wgrad", "matmul") * 2 + ("conv_transpose",)
_CHANNELS = (1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 64)
_SIDES = (1, 3, 7, 8, 16, 31, 33, 64, 100, 129, 256)
_LONGEST_AXIS = {1: 200, 2: 33, 3: 9}
_FUSED_SHARE = 0.2  # of the calls that can fuse; cuDNN compiles most fusions, which takes seconds
_ACTIVATIONS = {
    None: lambda x: x,
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "clamp:-0.5:1": lambda x: x.clamp(-0.5, 1),
}


class Case(Struct, frozen=True):
    """`tuner.<function>(**arrays, **options)`. Each array has a shape, and its axis that is innermost."""

    function: str
    dtype: str
    arrays: dict[str, tuple[tuple[int, ...], int]]
    options: dict[str, Any] = {}

    def make_arrays(self, seed: int, device: str = "cpu") -> dict[str, torch.Tensor]:
        generator, arrays = torch.Generator(device).manual_seed(seed), {}
        for name, (shape, innermost) in self.arrays.items():
            sizes = list(shape)
            sizes.append(sizes.pop(innermost))
            values = torch.randn(sizes, generator=generator, device=device, dtype=getattr(torch, self.dtype))
            # Sums of about one keep an activation off its flat parts.
            scale = prod(shape[1:]) ** -0.5 if name == "w" else shape[-2] ** -0.5 if name == "b" else 1
            arrays[name] = values.mul_(scale).movedim(-1, innermost)
        return arrays

    def hard_arrays(self, seed: int, kind: str) -> dict[str, torch.Tensor]:
        """Arrays with one of HARD_DATA, laid out as `make_arrays` does it."""
        arrays = self.make_arrays(seed)
        (_, first), (name, second), *_ = arrays.items()
        if kind == "positive":
            first.relu_()
        elif kind in ("large mean", "cancelling"):
            first.div_(2).add_(30)
        if kind == "cancelling":
            summed = {"conv": range(1, second.ndim), "matmul": [-2]}.get(self.function)
            mean = second.double().mean(list(summed or [0, *range(2, second.ndim)]), keepdim=True)
            second -= mean * (mean.numel() < second.numel())
        elif kind == "large mean" and name == "b" and "bias" in arrays:
            arrays["bias"] -= 30 * second.double().sum(-2).reshape(-1, second.shape[-1])[0]
        elif kind in ("top", "bottom"):
            size = _RANGE_ENDS[self.dtype == "float16"][kind == "bottom"]
            options = {name: value for name, value in self.options.items() if name != "activation"}
            linear = Case(self.function, self.dtype, self.arrays, options)
            root = sqrt(size / float(linear.expected(arrays).abs().max().clamp(min=1)))
            for place, array in enumerate(arrays.values()):
                array.mul_(root if place < 2 else root**2)
        return arrays

    def call(self, arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        return getattr(tuner, self.function)(**arrays, **self.options)

    def expected(self, arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.in_pytorch({name: array.double() for name, array in arrays.items()})

    def in_pytorch(self, t: dict[str, torch.Tensor]) -> torch.Tensor:
        options = dict(self.options)
        activation = _ACTIVATIONS[options.pop("activation", None)]
        axes = next(iter(t.values())).ndim - 2
        if self.function == "matmul":
            result = _matmul_in_pytorch(t["a"], t["b"], t.get("bias"))
        elif self.function == "conv_dgrad":
            gradient = getattr(torch.nn.grad, f"conv{axes}d_input")
            result = gradient(options.pop("input_shape"), t["w"], t["dy"], **options)
        elif self.function == "conv_wgrad":
            gradient = getattr(torch.nn.grad, f"conv{axes}d_weight")
            result = gradient(t["x"], options.pop("weight_shape"), t["dy"], **options)
        else:
            result = getattr(functional, f"{self.function}{axes}d")(t["x"], t["w"], t.get("bias"), **options)
        return activation(result + t.get("residual", 0))

    def problem(self, arrays: dict[str, torch.Tensor]) -> Problem:
        t = {name: Tensor(tuple(a.shape), a.stride(), self.dtype) for name, a in arrays.items()}
        options = dict(self.options)
        steps = (t.pop("bias", None), t.pop("residual", None), options.pop("activation", None))
        return operations.with_epilogue(
            getattr(operations, f"{self.function}_problem")(**t, **options), *steps
        )


def _matmul_in_pytorch(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """With the bias added before the result is rounded, which is the most accurate that PyTorch offers."""
    if bias is None:
        return a @ b
    left, right = (each.expand(*a.shape[:-2], -1, -1).reshape(-1, *each.shape[-2:]) for each in (a, b))
    return torch.baddbmm(bias, left, right).reshape(*a.shape[:-1], -1)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """NaN if the result holds one, which no comparison with a tolerance lets through."""
    if result.shape != expected.shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, not {tuple(expected.shape)}")
    return float((result.to(expected) - expected).norm() / expected.norm().clamp(min=1e-300))


def random_case(number: int, seed: int = 0) -> Case:
    draw = random.Random(f"{seed} {number}")
    function, dtype = draw.choice(_FUNCTIONS), draw.choice(list(TOLERANCES))
    arrays, options, result = (
        random_matmul(draw) if function == "matmul" else random_convolution(draw, function)
    )
    if function in ("conv", "conv_transpose", "matmul") and draw.random() < _FUSED_SHARE:
        arrays["bias"] = ((result[0][-1 if function == "matmul" else 1],), -1)
        if function != "conv_transpose":
            options["activation"] = draw.choice(list(_ACTIVATIONS))
            arrays |= {"residual": result} if draw.random() < 0.4 else {}
    return Case(function, dtype, arrays, options)


def random_matmul(draw: random.Random) -> tuple[dict[str, Any], dict[str, Any], Any]:
    m, n, k = (draw.choice(_SIDES) for _ in range(3))
    batch = draw.choice([(), (), (3,), (2, 5)])
    shared = draw.choice([batch, ()])
    arrays = {"a": ((*batch, m, k), draw.choice([-1, -2])), "b": ((*shared, k, n), draw.choice([-1, -2]))}
    return arrays, {}, ((*batch, m, n), -1)


def random_convolution(draw: random.Random, function: str) -> tuple[dict[str, Any], dict[str, Any], Any]:
    axes, batch = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 2, 3, 8])
    groups, c, k = draw.choice([1, 1, 1, 2, 3]), draw.choice(_CHANNELS), draw.choice(_CHANNELS)
    if draw.random() < 0.15:
        groups, c, k = c, 1, draw.choice([1, 1, 2])  # depthwise

    def each(values: Sequence[int]) -> tuple[int, ...]:
        return (draw.choice(values),) * axes if draw.random() < 0.7 else tuple(draw.choices(values, k=axes))

    taps = each([1, 2, 3, 3] if axes == 3 else [1, 1, 2, 3, 3, 4, 5, 7])
    stride, dilation = each([1, 1, 1, 2, 2, 3]), each([1, 1, 1, 1, 2])
    spans = [(tap - 1) * step + 1 for tap, step in zip(taps, dilation, strict=True)]
    padding = tuple(draw.choice([0, span // 2]) for span in spans)
    sizes = [draw.randint(span, max(span, _LONGEST_AXIS[axes])) for span in spans]
    outputs, extras = zip(
        *(
            divmod(size + 2 * pad - span, s)
            for size, pad, span, s in zip(sizes, padding, spans, stride, strict=True)
        ),
        strict=True,
    )
    innermost = draw.choice([1, -1])
    x = ((batch, groups * c, *sizes), innermost)
    y = ((batch, groups * k, *(last + 1 for last in outputs)), innermost)
    w = ((groups * k, c, *taps), innermost if draw.random() < 0.8 else -innermost)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return {
        "conv": ({"x": x, "w": w}, options, y),
        "conv_dgrad": ({"dy": y, "w": w}, options | {"input_shape": x[0]}, x),
        "conv_wgrad": ({"x": x, "dy": y}, options | {"weight_shape": w[0]}, w),
        "conv_transpose": ({"x": y, "w": w}, options | {"output_padding": extras}, x),
    }[function]


# The first has its input past 2^31 bytes, and the second its result.
LARGE_CASES = (
    Case("conv", "float16", {"x": ((66, 64, 512, 512), 1), "w": ((8, 64, 1, 1), 1)}),
    Case("matmul", "bfloat16", {"a": ((1_050_001, 8), -1), "b": ((8, 1032), -1)}),
)
