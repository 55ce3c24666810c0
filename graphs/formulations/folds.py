"""Rules that fold a convolution, and the choice among the many ways to do so."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tuner.graphs.formulations.folding import Fold, Folding
from tuner.graphs.formulations.sketch import aligned, ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.stages import CudnnStage, Formulation, Gather

_FEW_CHANNELS = 32
_GROUPS = (1, 2, 4, 8, 16)
_MOST_GROUP_CHANNELS = 256
_OFFERED = 4
_WORTH_TRYING = 1.25  # times the estimate for the graph as given


class _Axis(NamedTuple):
    """One spatial axis of a convolution, and the ways to fold it."""

    size: int
    taps: int
    outputs: int
    before: int
    after: int
    stride: int
    dilation: int

    def keep(self) -> Fold:
        return Fold(
            self.size, self.taps, self.outputs, geometry=(self.before, self.after, self.stride, self.dilation)
        )

    def patch(self, group: int = 1) -> Fold | None:
        """Each position holds all the inputs of its outputs, which leaves one tap."""
        if self.dilation > 1 and group > 1:
            return None
        outputs, window = ceil_div(self.outputs, group), self.taps + self.stride * (group - 1)
        return Fold(
            outputs, 1, outputs, self.stride * group, window, group, self.stride, self.dilation, self.before
        )

    def depth(self, group: int = 1, in_place: bool = False) -> Fold | None:
        """Each position holds a block of inputs, none twice, which leaves a stride of 1.

        In place, blocks start at the image's first element and the filter takes up the padding's remainder.
        """
        block = self.stride * group
        if block == 1:
            return self.keep()
        if self.dilation > 1 or (in_place and self.size % block):
            return None
        before = ceil_div(self.before, block) if in_place else 0
        shift, offset = (0, before * block - self.before) if in_place else (self.before, 0)
        taps = ceil_div(offset + self.taps + self.stride * (group - 1), block)
        outputs = ceil_div(self.outputs, group)
        size = self.size // block if in_place else outputs + taps - 1
        after = outputs + taps - 1 - size - before
        if after < 0:
            return None
        return Fold(
            size, taps, outputs, block, block, group, self.stride, 1, shift, offset, (before, after, 1, 1)
        )


def _axes(problem: Problem) -> list[_Axis]:
    conv = problem.conv
    if conv is None or conv.groups > 1:
        return []
    sizes = (tensor.shape[2:] for tensor in (problem.x, problem.w, problem.y))
    rows = zip(*sizes, conv.pre_padding, conv.post_padding, conv.stride, conv.dilation, strict=True)
    # A dilation means nothing to a single tap.
    return [axis._replace(dilation=1) if axis.taps == 1 else axis for axis in (_Axis(*row) for row in rows)]


def _folded(problem: Problem, name: str, folds: list[Fold | None]) -> Iterator[Formulation]:
    usable = [fold for fold in folds if fold]
    # Undoing windows that are both strided and dilated is no affine map.
    tangled = problem.op == "conv_dgrad" and any(fold.step > 1 < fold.block for fold in usable)
    if folds and len(usable) == len(folds) and not tangled:
        yield Folding(problem, usable).formulation(name)


def padded_channels(problem: Problem) -> Iterator[Formulation]:
    """Channels padded with zeros to multiples of 16 bytes, without which the fast engines do not apply."""
    if problem.conv and any(aligned(size, problem.dtype) != size for size in problem.w.shape[:2]):
        yield from _folded(problem, "padded", [axis.keep() for axis in _axes(problem)])


def patches(problem: Problem) -> Iterator[Formulation]:
    """Each output's inputs laid out as one row, where that is cheap: few channels, or little overlap."""
    axes = _axes(problem)
    if axes and (problem.x.shape[1] <= _FEW_CHANNELS or all(axis.taps <= axis.stride for axis in axes)):
        yield from _folded(problem, "patches", [axis.patch() for axis in axes])


def phases(problem: Problem) -> Iterator[Formulation]:
    """A strided data gradient as one dense convolution that gives all its phases, then depth to space."""
    axes = _axes(problem)
    if problem.op == "conv_dgrad" and any(1 < axis.stride < axis.taps for axis in axes):
        yield from _folded(problem, "phases", [axis.depth() for axis in axes])


def folded(problem: Problem) -> list[Formulation]:
    """The most promising mixtures, for a layer too thin or too strided to fill the tensor cores' tiles."""
    if not problem.conv or (min(problem.w.shape[:2]) > 2 * _FEW_CHANNELS and max(problem.conv.stride) == 1):
        return []
    ceiling_us = _WORTH_TRYING * _contraction_us(problem)
    ranked = sorted(mixtures(problem), key=_estimate_us)[:_OFFERED]
    return [each for each in ranked if _estimate_us(each) < ceiling_us]


def mixtures(problem: Problem) -> Iterator[Formulation]:
    """Named by how the outer axes are folded, then the last one, and how many outputs share a position."""
    if not (axes := _axes(problem)):
        return
    *outer, last = axes
    outers: dict[str, list[Fold | None]] = {
        "keep": [axis.keep() for axis in outer],
        "depth": [axis.depth() for axis in outer],
        "patch": [axis.patch() for axis in outer],
    }
    # These two are the graph as given and `patches`.
    seen = {(*outers["keep"], last.keep()), (*outers["patch"], last.patch())}
    for group in _GROUPS:
        if group > 1 and (group * problem.y.shape[1] > _MOST_GROUP_CHANNELS or group > last.outputs):
            break
        for name, folds in outers.items():
            lasts = {"patch": last.patch(group), "depth": last.depth(group)}
            if name == "keep":
                lasts["view"] = last.depth(group, in_place=True)
            for way, fold in lasts.items():
                if (*folds, fold) not in seen:
                    seen.add((*folds, fold))
                    yield from _folded(problem, f"folded_{name}_{way}{group}", [*folds, fold])


# A rough model of a recent data-centre GPU. It only ranks the offers; measurement picks the winner.
_FLOPS_PER_US = 6e8
_MEMORY_BYTES_PER_US = 3e6
_L2_BYTES_PER_US = 5e6
_LAUNCH_US = 1.5
_TILE = 128


def _estimate_us(formulation: Formulation) -> float:
    total_us = 0.0
    for stage in formulation.stages:
        if isinstance(stage, Gather):
            total_us += (
                _LAUNCH_US + (stage.source.size_bytes + stage.target.size_bytes) / _MEMORY_BYTES_PER_US
            )
        elif isinstance(stage, CudnnStage):
            total_us += _contraction_us(stage.problem)
    return total_us


def _contraction_us(problem: Problem) -> float:
    k, c, *taps = problem.w.shape
    summed, made = (k, c) if problem.op == "conv_dgrad" else (c, k)
    # Tiles are padded, and each tap reads the image from L2 once more for each tile of the result's channels.
    summed, made = ceil_div(summed, 32) * 32, ceil_div(made, 64) * 64
    steps = problem.y.elements // k * prod(taps)
    reread_bytes = steps * summed * problem.a.item_bytes * ceil_div(made, _TILE)
    slowest_us = max(
        2 * steps * summed * made / _FLOPS_PER_US,
        reread_bytes / _L2_BYTES_PER_US,
        problem.traffic_bytes / _MEMORY_BYTES_PER_US,
    )
    return 2 * _LAUNCH_US + slowest_us
