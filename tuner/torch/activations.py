"""Activations by the names that ops give them: as steps, and as PyTorch computes them and their gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from tuner.graphs.operations import activation_step
from tuner.graphs.problem import Step

ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "clamp": torch.clamp,
}


def step_of(activation: str, slope: float) -> Step:
    return Step(activation, value=slope) if activation == "leaky_relu" else activation_step(activation)


def activated(y: torch.Tensor, activation: str | None, slope: float) -> torch.Tensor:
    if activation is None:
        return y
    if activation in ACTIVATIONS and activation != "leaky_relu":  # making a step takes as long as the call
        return ACTIVATIONS[activation](y)
    step = step_of(activation, slope)
    return ACTIVATIONS[step.kind](y, *(step.bounds or step.numbers))


def through_activation(dy: torch.Tensor, z: torch.Tensor, activation: str, slope: float) -> torch.Tensor:
    aten = torch.ops.aten
    if activation == "relu":
        return aten.threshold_backward(dy, z, 0)
    if activation == "leaky_relu":
        return aten.leaky_relu_backward(dy, z, slope, False)
    if activation == "tanh":
        return aten.tanh_backward(dy, z.tanh())
    if activation == "sigmoid":
        return aten.sigmoid_backward(dy, z.sigmoid())
    if activation == "relu6":
        return aten.hardtanh_backward(dy, z, 0, 6)
    if activation in ("hardswish", "hardsigmoid"):
        return getattr(aten, f"{activation}_backward")(dy, z)
    if activation.startswith("clamp"):
        return torch.where(activated(z, activation, slope) == z, dy, 0)
    if activation == "silu":
        gate = z.sigmoid()
        return dy * gate * (1 + z * (1 - gate))
    return aten.gelu_backward(dy, z, approximate="tanh" if activation == "gelu_tanh" else "none")
