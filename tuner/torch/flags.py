"""PyTorch's global switches. They are read on every call, so through the C functions behind them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch.utils._device import DeviceContext

from tuner.knob_spaces.limits import Limits

_C = torch._C
_lock = threading.RLock()


class Flags(NamedTuple):
    enabled: bool
    deterministic: bool
    tf32: bool | None  # None where the dtype is not float32

    def applied(self, limits: Limits) -> Limits:
        """PyTorch alone decides about TF32. Determinism holds if either side asks for it."""
        tf32 = limits.allow_tf32 if self.tf32 is None else self.tf32
        return replace(limits, deterministic=limits.deterministic or self.deterministic, allow_tf32=tf32)


def read_flags(is_conv: bool, dtype: torch.dtype) -> tuple[bool, bool, bool | None]:
    """The fields of Flags, as a plain tuple is quicker to make."""
    tf32 = None
    if dtype is torch.float32:
        tf32 = _C._get_fp32_precision_getter("cuda", "conv" if is_conv else "matmul") == "tf32"
    return _C._get_cudnn_enabled(), _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms(), tf32


def intercepted() -> bool:
    """Whether a tracer, a transform or a mode must see the operators that run."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
        or (_C._len_torch_function_stack() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """Other than the default device, which concerns only new tensors."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def has_saved_tensor_hooks() -> bool:
    """True in both runs of a non-reentrant checkpoint, which must save the same tensors."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def makes_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@contextmanager
def cudnn_benchmark(value: bool) -> Iterator[None]:
    with _lock:
        before = _C._get_cudnn_benchmark()
        _C._set_cudnn_benchmark(value)
        try:
            yield
        finally:
            _C._set_cudnn_benchmark(before)
