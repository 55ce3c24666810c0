"""A plan's times beside PyTorch's, what follows from them, and their files in the cache folder."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
import torch
from msgspec import Struct

from tuner.cache import Cache, Entry, Key
from tuner.cache.files import publish, warn
from tuner.cache.store import COMPARISONS
from tuner.torch.norms import AnyOp
from tuner.torch.ops import Signature

# GPU times within this share of each other are a tie.
_MARGIN = 0.98
# Saved host time is worth nothing while the GPU is the bottleneck, so it buys only this much GPU time.
_HOST_WORTH = 0.1
# Where Inductor adds a residual inside a kernel that runs anyway, the product is not written and read
# again, so only part of a separate kernel's traffic is extra.
_ABSORBED_SHARE = 0.5


class Cost(Struct, frozen=True):
    gpu_us: float
    host_us: float


class Comparison(Struct, frozen=True):
    plan: Cost
    pytorch: Cost  # the whole op, as eager PyTorch runs it
    product: Cost  # without the steps that PyTorch runs as kernels of their own
    compiled: Cost  # the product and one pointwise kernel, as Inductor runs it

    def plan_wins(self) -> bool:
        return self.gain_us(self.pytorch) > 0

    def ties(self, rival: Cost) -> bool:
        """On the GPU."""
        return self.gain_us(rival) <= 0 and _MARGIN * self.plan.gpu_us <= rival.gpu_us

    def may_serve(self, host_counts: bool) -> bool:
        """In an eager layer a tie goes to the plan, which shares its launch with the rest of its pass."""
        slack_us = _HOST_WORTH * self.pytorch.host_us if host_counts else 0.0
        return _MARGIN * self.plan.gpu_us <= self.pytorch.gpu_us + slack_us

    def compiled_rival(self, absorbed: bool) -> Cost:
        """`absorbed` says that Inductor would fuse the epilogue into what follows."""
        if not absorbed:
            return self.compiled
        extra_us = max(0.0, self.compiled.gpu_us - self.product.gpu_us)
        return Cost(self.product.gpu_us + _ABSORBED_SHARE * extra_us, self.product.host_us)

    def gain_us(self, rival: Cost) -> float:
        """On the GPU, beyond a tie."""
        return _MARGIN * rival.gpu_us - self.plan.gpu_us


class LayerComparison(Struct, frozen=True):
    """An eager layer's forward and backward passes together, with autocast's conversions and autograd."""

    plan: Cost  # launched directly. It comes first, since `cache prune` knows our files by it
    pytorch: Cost
    replayed: Cost | None = None  # None where the program gets no replays

    def wins_replayed(self) -> bool:
        if self.replayed is None:
            return False
        gpu_gain_us = self.pytorch.gpu_us - self.replayed.gpu_us
        host_gain_us = self.pytorch.host_us - self.replayed.host_us
        if gpu_gain_us < 0:
            return gpu_gain_us + _HOST_WORTH * host_gain_us > 0
        return gpu_gain_us + host_gain_us > 0

    def wins_directly(self) -> bool:
        """Between a model's other layers, direct launches cost more host time than they do in a loop.

        So they serve only a layer that waits for the GPU, and get no credit for host time.
        """
        gpu_gain_us = self.pytorch.gpu_us - self.plan.gpu_us
        added_host_us = max(0.0, self.plan.host_us - self.pytorch.host_us)
        return self.pytorch.gpu_us > self.plan.host_us and gpu_gain_us > added_host_us


Kind = TypeVar("Kind", bound=Struct)


def file_name(entry: Entry, op: AnyOp, benchmark: bool) -> str:
    """It changes with the winner, so tuning a problem again has it compared again."""
    rival = (str(torch.__version__), op.direction, op.geometry.transposed, benchmark)
    return _name(entry.key, (entry.winner.candidate, rival))


def layer_file_name(key: Key, names: Sequence[str], signature: Signature, replays: bool) -> str:
    """`names` are the files of the directions that take a plan, and `key` is the first one's."""
    averaged = [True] * (signature.share is not None)  # other layers keep the names that they had
    return _name(key, (names, bool(signature.op.bias), signature.wide, signature.needs, replays, *averaged))


def _name(key: Key, rest: object) -> str:
    digest = hashlib.sha256(msgspec.json.encode(rest)).hexdigest()
    return f"{COMPARISONS}/{key.digest}-{digest[:16]}.json"


def file_of(digest: str) -> str:
    """For what belongs to no entry, a name of the same form."""
    return f"{COMPARISONS}/{digest[:32]}-{digest[32:48]}.json"


def read_comparison(cache: Cache, name: str, kind: type[Kind]) -> Kind | None:
    for layer in cache.layers:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((layer / name).read_bytes(), type=kind)
    return None


def write_comparison(cache: Cache, name: str, comparison: Struct) -> None:
    try:
        publish(cache.folder / name, msgspec.json.encode(comparison), cache.shared)
    except OSError as error:
        warn(
            f"a comparison with PyTorch was not stored in {cache.folder}: {error.strerror or error}; "
            "every process will measure it again until the folder is writable"
        )
