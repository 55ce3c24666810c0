"""PyTorch's global switches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tuner import settings
from tuner import torch_compat as compat
from tuner.knob_spaces.limits import Limits

_lock = threading.RLock()


class Flags(NamedTuple):
    enabled: bool
    deterministic: bool
    tf32: bool | None  # None where the dtype is not float32

    def applied(self, limits: Limits, op: object = None) -> Limits:
        """PyTorch alone decides about TF32, and an op's own call about fast accumulation.

        Determinism holds if either side asks for it.
        """
        limits = replace(limits, fast_accumulation=getattr(op, "fast_accumulation", limits.fast_accumulation))
        tf32 = limits.allow_tf32 if self.tf32 is None else self.tf32
        return replace(limits, deterministic=limits.deterministic or self.deterministic, allow_tf32=tf32)


def read_flags(is_conv: bool, dtype: torch.dtype) -> tuple[bool, bool, bool | None]:
    """The fields of Flags, as a plain tuple is quicker to make."""
    tf32 = None
    if dtype is torch.float32:
        tf32 = compat.fp32_precision("cuda", "conv" if is_conv else "matmul") == "tf32"
    return compat.cudnn_enabled(), compat.cudnn_deterministic() or compat.all_deterministic(), tf32


def is_deterministic() -> bool:
    in_pytorch = compat.cudnn_deterministic() or compat.all_deterministic()
    return in_pytorch or settings.current().limits.deterministic


def makes_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def benchmarking(value: bool) -> Iterator[None]:
    with _lock:
        before = compat.cudnn_benchmark()
        compat.set_cudnn_benchmark(value)
        try:
            yield
        finally:
            compat.set_cudnn_benchmark(before)
