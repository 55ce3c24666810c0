"""Random 8-bit convolutions and matmuls through the public functions, against PyTorch in float64."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import torch
from msgspec import Struct

import tuner
from bench.drills.cases import Case, random_convolution, random_matmul
from tuner.graphs.dtypes import DTYPES, rounded

_OPERANDS = [("int8", "int8")] * 3 + [("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e4m3fn")]
_RESULT = 60.0  # a standard deviation at which int8 both rounds and saturates
# What a result may be off by before it is rounded, as a share of the largest.
_EXACT_SUMS, _FLOAT8_SUMS = 2e-6, 2e-3


class QuantisedCase(Struct, frozen=True):
    """`layer` has the shapes and the options; `scale` is the shape of that array, if there is one."""

    layer: Case
    dtypes: tuple[str, str]
    out_dtype: str
    scale: tuple[int, ...] | None

    def make_arrays(self, seed: int) -> dict[str, torch.Tensor]:
        arrays, spread = self.layer.make_arrays(seed), 1.0
        for name, dtype in zip(list(arrays), self.dtypes, strict=False):
            size = 70 if DTYPES[dtype].is_integer else 4
            values = arrays[name] * (size * (self._root if name in "wb" else 1))
            values = values.round().clamp(-128, 127) if DTYPES[dtype].is_integer else values
            arrays[name], spread = values.to(getattr(torch, dtype)), spread * size
        if self.scale is not None:
            factors = torch.rand(self.scale, generator=torch.Generator().manual_seed(seed)) + 0.5
            arrays["scale"] = factors * (_RESULT / (spread * self._root))
            arrays["bias"] *= _RESULT / 2
        return arrays

    @property
    def _root(self) -> float:
        """Of the length of the sum."""
        shapes = {name: shape for name, (shape, _) in self.layer.arrays.items()}
        return sqrt(prod(shapes["w"][1:]) if "w" in shapes else shapes["b"][-2])

    def call(self, arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        return getattr(tuner, self.layer.function)(**arrays, **self.layer.options, out_dtype=self.out_dtype)

    def expected(self, arrays: dict[str, torch.Tensor]) -> torch.Tensor:
        """Before it is rounded."""
        options = {name: value for name, value in self.layer.options.items() if name != "activation"}
        plain = Case(self.layer.function, "float32", {}, options)
        result = plain.expected(dict(list(arrays.items())[:2]))
        if self.scale is None:
            return result
        after = [1] * (result.ndim - 2) if self.layer.function == "conv" else []
        scale, bias = (arrays[name].double() for name in ("scale", "bias"))
        result = result * (scale.view(-1, *after) if scale.ndim == 1 else scale) + bias.view(-1, *after)
        return result.relu() if self.layer.options["activation"] else result

    def fault(self, arrays: dict[str, torch.Tensor], result: torch.Tensor) -> str:
        expected, found = self.expected(arrays).numpy(), result.cpu().double().numpy()
        share = _FLOAT8_SUMS if DTYPES[self.dtypes[0]].is_float8 else _EXACT_SUMS * (self.scale is not None)
        slack = share * max(abs(expected).max(), _RESULT)
        low, high = (rounded(expected + by, self.out_dtype).astype(float) for by in (-slack, slack))
        wrong = int((~((low <= found) & (found <= high))).sum())
        return f"{wrong} of {found.size} elements are wrong" if wrong else ""


def quantised_case(number: int, seed: int = 0) -> QuantisedCase:
    draw = random.Random(f"quantised {seed} {number}")
    function, dtypes = draw.choice(["conv", "conv", "matmul"]), draw.choice(_OPERANDS)
    arrays, options, (shape, _) = (
        random_matmul(draw) if function == "matmul" else random_convolution(draw, function)
    )
    scale, out_dtype = None, DTYPES[dtypes[0]].sum_dtype
    if draw.random() < 0.7:
        channels = (shape[-1 if function == "matmul" else 1],)
        scale = draw.choice([(), channels, (shape[-2], 1) if function == "matmul" else channels])
        out_dtype = draw.choice([dtypes[1], dtypes[1], "float16", "bfloat16", "float32"])
        arrays["bias"], options["activation"] = (channels, -1), draw.choice([None, "relu"])
    return QuantisedCase(Case(function, "float32", arrays, options), dtypes, out_dtype, scale)


def quantised_problems(
    numbers: Sequence[int], seed: int, limit_s: float, architecture: int
) -> dict[str, Any]:
    """Each result must be the rounding of a value that is as near as the sums' precision allows."""
    tuner.configure(budget=0.4)
    until_s, failures, ran, not_reached = time.perf_counter() + limit_s, [], Counter[str](), []
    for number in numbers:
        case = quantised_case(number, seed)
        if architecture < DTYPES[case.dtypes[0]].tensor_cores_since:
            continue
        if time.perf_counter() > until_s:
            not_reached.append(number)
            continue
        ran[f"{case.layer.function} {case.dtypes[0]}"] += 1
        try:
            arrays = case.make_arrays(number)
            fault = case.fault(arrays, case.call({name: array.cuda() for name, array in arrays.items()}))
        except Exception as raised:
            fault = repr(raised)[:400]
        if fault:
            failures.append({"number": number, "case": repr(case), "fault": fault})
            print(failures[-1], flush=True)
    return {
        "passed": not failures and not not_reached,
        "ran": dict(ran),
        "failures": failures,
        "not_reached": not_reached,
    }
