"""A plan's times beside PyTorch's, what follows from them, and their files in the cache folder."""

import hashlib
from contextlib import suppress

import msgspec
import torch
from msgspec import Struct

from tuner.cache import Cache, Entry
from tuner.cache.files import publish, warn
from tuner.cache.store import COMPARISONS
from tuner.torch.tasks import Task

# A plan must beat this share of PyTorch's GPU time, so that noise alone replaces nothing.
_MARGIN = 0.98
# Where Inductor adds a residual inside a kernel that runs anyway, the product is not written and read
# again, so only part of a separate kernel's traffic is extra.
_ABSORBED_SHARE = 0.5


class Cost(Struct, frozen=True):
    gpu_us: float
    host_us: float


class Comparison(Struct, frozen=True):
    plan: Cost
    pytorch: Cost  # the whole task, as eager PyTorch runs it
    product: Cost  # without the steps that PyTorch runs as kernels of their own
    compiled: Cost  # the product and one pointwise kernel, as Inductor runs it
    python_us: float  # what an autograd rule written in Python adds to a layer's forward and backward

    def eager_gain_us(self, host_counts: bool) -> float:
        return self._gain_us(self.pytorch, host_counts)

    def compiled_rival(self, absorbed: bool) -> Cost:
        """`absorbed` says that Inductor would fuse the epilogue into what follows."""
        if not absorbed:
            return self.compiled
        extra_us = max(0.0, self.compiled.gpu_us - self.product.gpu_us)
        return Cost(self.product.gpu_us + _ABSORBED_SHARE * extra_us, self.product.host_us)

    def compiled_gain_us(self, absorbed: bool, host_counts: bool) -> float:
        # A call of our operator enters Python twice, as an autograd rule's forward and backward do.
        return self._gain_us(self.compiled_rival(absorbed), host_counts, self.python_us)

    def _gain_us(self, rival: Cost, host_counts: bool, overhead_us: float = 0.0) -> float:
        gain_us = _MARGIN * rival.gpu_us - self.plan.gpu_us
        if host_counts and gain_us > 0:
            gain_us -= self.plan.host_us + overhead_us - rival.host_us
        return gain_us


def file_name(entry: Entry, task: Task, benchmark: bool) -> str:
    """It changes with the winner, so tuning a problem again has it compared again."""
    rival = (str(torch.__version__), task.direction, task.geometry.transposed, benchmark)
    digest = hashlib.sha256(msgspec.json.encode((entry.winner.candidate, rival))).hexdigest()
    return f"{COMPARISONS}/{entry.key.digest}-{digest[:16]}.json"


def read_comparison(cache: Cache, name: str) -> Comparison | None:
    for layer in cache.layers:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((layer / name).read_bytes(), type=Comparison)
    return None


def write_comparison(cache: Cache, name: str, comparison: Comparison) -> None:
    try:
        publish(cache.folder / name, msgspec.json.encode(comparison), cache.shared)
    except OSError as error:
        warn(
            f"a comparison with PyTorch was not stored in {cache.folder}: {error.strerror or error}; "
            "every process will measure it again until the folder is writable"
        )
