"""A convolution with part of its spatial axes moved into the channels.

Tensor cores want many channels, in multiples of 16 bytes, and a stride of 1. Along each axis, a window of
inputs becomes extra input channels, and a group of neighbouring outputs becomes extra output channels.
Patches, space to depth, the phases of a strided data gradient and plain channel padding are all cases of
this, and all three directions share one mapping: each tensor is packed on the way in or unpacked on the
way out, and is used in place wherever its folded form is only another view of it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from tuner.graphs.formulations.sketch import NO_EPILOGUE, Epilogue, Indices, Place, Sketch, aligned, ceil_div
from tuner.graphs.problem import Conv, Problem
from tuner.graphs.stages import Formulation
from tuner.graphs.tensor import Shape, channels_last


class Fold(NamedTuple):
    """One axis of the folded convolution.

    Position `i` of its image holds inputs `i * block + u * step - shift` for `u < window`, and position
    `j` of its result holds outputs `j * group + e` for `e < group`. Its tap `t` holds, for each `u` and
    `e`, the filter's tap `t * block + u - e * stride - offset`.
    """

    size: int  # of the folded image
    taps: int
    outputs: int
    block: int = 1
    window: int = 1
    group: int = 1
    stride: int = 1
    step: int = 1
    shift: int = 0
    offset: int = 0
    geometry: tuple[int, int, int, int] = (0, 0, 1, 1)  # its own padding on each side, stride and dilation


class Folding:
    """`problem`, which has one group, folded along each spatial axis."""

    def __init__(self, problem: Problem, folds: Sequence[Fold]) -> None:
        self.problem, self.folds = problem, folds
        self._windows = [fold.window for fold in folds]
        self._groups = [fold.group for fold in folds]
        (self._n, self._c), self._k = problem.x.shape[:2], problem.y.shape[1]
        self._order = channels_last(problem.x.rank)
        c = aligned(self._c * prod(self._windows), problem.dtype)
        k = aligned(self._k * prod(self._groups), problem.dtype)
        self.x_shape: Shape = (self._n, c, *(fold.size for fold in folds))
        self.w_shape: Shape = (k, c, *(fold.taps for fold in folds))
        self.y_shape: Shape = (self._n, k, *(fold.outputs for fold in folds))

    def formulation(self, name: str) -> Formulation:
        sketch = Sketch(self.problem)
        x = _Role(self.x_shape, self._view_x, self._pack_x, self._unpack_x)
        w = _Role(self.w_shape, self._view_w, self._pack_w, self._unpack_w)
        y = _Role(self.y_shape, self._view_y, self._pack_y, self._unpack_y)
        *inputs, result = {"conv_fprop": (x, w, y), "conv_dgrad": (y, w, x)}.get(self.problem.op, (x, y, w))
        a, b = (
            role.view(place)
            or role.pack(sketch, place, sketch.scratch(role.shape, self._order, place.tensor.dtype))
            for role, place in zip(inputs, (sketch.a, sketch.b), strict=True)
        )
        conv = Conv(*zip(*(fold.geometry for fold in self.folds), strict=True))  # type: ignore[arg-type]
        out = result.view(sketch.out)
        fused = self._fused(sketch) if out and result is y else None
        if out and (fused is not None or sketch.may_round):
            sketch.contract(self.problem.op, a, b, out, conv, fused or NO_EPILOGUE)
            if fused is None:
                sketch.finish(sketch.out)
        else:
            out = sketch.result(result.shape, self._order, summed=self._unpacking_sums())
            sketch.contract(self.problem.op, a, b, out, conv)
            result.unpack(sketch, out)
        return sketch.formulation(name)

    def _unpacking_sums(self) -> bool:
        if self.problem.op == "conv_dgrad":
            return any(fold.window > fold.block for fold in self.folds)
        return self.problem.op == "conv_wgrad" and prod(self._groups) > 1

    def _view_x(self, x: Place) -> Place | None:
        *outer, last = self.folds
        plain = all(fold.shift == 0 and fold.window == fold.block for fold in self.folds)
        if not plain or any(fold.block > 1 for fold in outer) or (last.step > 1 and last.window > 1):
            return None
        return self._regrouped(x, last.block, self.x_shape)

    def _view_y(self, y: Place) -> Place | None:
        *outer, last = self.folds
        return None if any(fold.group > 1 for fold in outer) else self._regrouped(y, last.group, self.y_shape)

    def _regrouped(self, place: Place, count: int, shape: Shape) -> Place | None:
        """In channels-last order, `count` neighbours on the last axis already lie like more channels."""
        last = len(shape) - 1
        whole = place.shape == (shape[0], shape[1] / count, *shape[2:-1], shape[-1] * count)
        if not whole or not place.tensor.is_packed(self._order):
            return None
        return place.divided(last, shape[-1], count).view(
            [0], [last + 1, 1], *([a] for a in range(2, last + 1))
        )

    def _view_w(self, w: Place) -> Place | None:
        if any(fold.group > 1 or fold.offset or fold.window > 1 < fold.taps for fold in self.folds):
            return None
        inside = [axis for axis, fold in enumerate(self.folds, 2) if fold.window > 1]
        view = w.merged([0], [*inside, 1], *([] if a in inside else [a] for a in range(2, len(w.shape))))
        exact = w.shape[2:] == tuple(fold.window * fold.taps for fold in self.folds)
        fits = view and view.shape == self.w_shape and view.tensor.is_packed(self._order)
        return view if exact and fits else None

    def _pack_x(self, sketch: Sketch, x: Place, target: Place) -> Place:
        at = Indices()
        n, (*us, c) = at.axis(self._n), at.split(*self._windows, self._c)
        spatial = [
            at.axis(f.size) * f.block + u * f.step - f.shift for f, u in zip(self.folds, us, strict=True)
        ]
        return sketch.gather(target, at, x, [n, c, *spatial])

    def _pack_y(self, sketch: Sketch, y: Place, target: Place) -> Place:
        at = Indices()
        n, (*es, k) = at.axis(self._n), at.split(*self._groups, self._k)
        spatial = [at.axis(f.outputs) * f.group + e for f, e in zip(self.folds, es, strict=True)]
        return sketch.gather(target, at, y, [n, k, *spatial])

    def _pack_w(self, sketch: Sketch, w: Place, target: Place) -> Place:
        at = Indices()
        (*es, k), (*us, c) = at.split(*self._groups, self._k), at.split(*self._windows, self._c)
        axes = zip(self.folds, us, es, strict=True)
        taps = [at.axis(f.taps) * f.block + u - e * f.stride - f.offset for f, u, e in axes]
        return sketch.gather(target, at, w, [k, c, *taps])

    def _unpack_x(self, sketch: Sketch, folded: Place) -> None:
        """Each input gets the sum over the windows that hold it."""
        at = Indices()
        n, c = at.axis(self._n), at.axis(self._c)
        digits = [
            at.split(ceil_div(size + f.shift, f.block), f.block, shift=f.shift)
            for f, size in zip(self.folds, sketch.out.shape[2:], strict=True)
        ]
        within, positions = [], []
        for fold, (i, phase) in zip(self.folds, digits, strict=True):
            earlier = at.sum(ceil_div(fold.window, fold.block))
            within.append(phase + earlier * fold.block)
            positions.append(i - earlier * fold.step)
        source = folded.unfolded(1, *self._windows, self._c)
        sketch.gather(sketch.out, at, source, [n, *within, c, *positions], sketch.epilogue)

    def _unpack_y(self, sketch: Sketch, folded: Place) -> None:
        at = Indices()
        n, k = at.axis(self._n), at.axis(self._k)
        js, es = zip(*(at.split(fold.outputs, fold.group) for fold in self.folds), strict=True)
        sketch.gather(
            sketch.out, at, folded.unfolded(1, *self._groups, self._k), [n, *es, k, *js], sketch.epilogue
        )

    def _unpack_w(self, sketch: Sketch, folded: Place) -> None:
        """Each tap gets the sum over its copies, one for each output of a group."""
        at = Indices()
        k, c = at.axis(self._k), at.axis(self._c)
        digits = [at.split(f.taps, f.window, shift=f.offset) for f in self.folds]
        es, us, ts = [], [], []
        for fold, (t, u) in zip(self.folds, digits, strict=True):
            # A copy lies in the same folded tap or in the next. The bounds drop whichever it is not.
            e, carry = at.sum(fold.group), at.sum(2 if fold.group > 1 < fold.taps else 1)
            es.append(e)
            us.append(u + e * fold.stride - carry * fold.window)
            ts.append(t + carry)
        source = folded.unfolded(1, *self._windows, self._c).unfolded(0, *self._groups, self._k)
        sketch.gather(sketch.out, at, source, [*es, k, *us, c, *ts], sketch.epilogue)

    def _fused(self, sketch: Sketch) -> Epilogue | None:
        """The epilogue on the folded result, unless an operand has no folded form."""
        if prod(self._groups) == 1:
            return sketch.epilogue
        places = sketch.epilogue.places
        per_channel = (1, self._k, *[1] * len(self.folds))

        def viewed(place: Place) -> Place | None:
            return place if self.problem.is_quantised and place.tensor.elements == 1 else self._view_y(place)

        if not all(place.shape == per_channel or viewed(place) for place in places):
            return None
        folded = []
        for place in places:
            if not (view := viewed(place)):
                at = Indices()
                n, (_, k) = at.axis(1), at.split(prod(self._groups), self._k)
                shape = (1, self.y_shape[1], *per_channel[2:])
                repeated = sketch.scratch(shape, self._order, place.tensor.dtype)
                view = sketch.gather(repeated, at, place, [n, k, *(at.axis(1) for _ in self.folds)])
            folded.append(view)
        return sketch.epilogue.on(folded)


class _Role(NamedTuple):
    shape: Shape
    view: Callable[[Place], Place | None]
    pack: Callable[[Sketch, Place, Place], Place]
    unpack: Callable[[Sketch, Place], None]
