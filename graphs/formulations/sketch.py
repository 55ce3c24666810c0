"""The tools that rules write formulations with."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.rounding import unrounded_steps
from tuner.graphs.formulations.views import viewed_epilogue
from tuner.graphs.problem import Conv, Op, Problem, Step
from tuner.graphs.stages import ALIGNMENT_BYTES, Axis, Coordinate, CudnnStage, Formulation, Gather, Ref, Stage
from tuner.graphs.tensor import Tensor, packed, packed_strides


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def aligned(size: int, dtype: str) -> int:
    """`size` rounded up to a whole number of the 16-byte vectors that tensor cores are fed with."""
    vector = ALIGNMENT_BYTES // DTYPES[dtype].item_bytes
    return ceil_div(size, vector) * vector


class Affine:
    """A sum of a gather's variables, each times an integer, plus an integer."""

    def __init__(self, terms: dict[int, int], offset: int = 0) -> None:
        self.terms, self.offset = terms, offset

    def __add__(self, other: "Affine | int") -> "Affine":
        if isinstance(other, int):
            return Affine(self.terms, self.offset + other)
        terms = {n: self.terms.get(n, 0) + other.terms.get(n, 0) for n in self.terms | other.terms}
        return Affine(terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> "Affine":
        return Affine({n: value * factor for n, value in self.terms.items()}, self.offset * factor)

    def __sub__(self, other: "Affine | int") -> "Affine":
        return self + other * -1


class Indices:
    """The variables of one gather. Declare the target's axes in order, and then the sums."""

    def __init__(self) -> None:
        self.axes: list[Axis] = []
        self.sums: list[int] = []
        self._count = 0

    def axis(self, size: int, shift: int = 0) -> Affine:
        return self.split(size, shift=shift)[0]

    def split(self, *sizes: int, shift: int = 0) -> list[Affine]:
        self.axes.append(Axis(sizes, shift))
        return [self._variable() for _ in sizes]

    def sum(self, size: int) -> Affine:
        self.sums.append(size)
        return self._variable()

    def stage(
        self, target: Tensor, source: Tensor, at: Sequence[Affine | int], steps: Iterable[Step], *refs: Ref
    ) -> Gather:
        """`target[self] = steps(sum(source[at]))`."""
        sums = (Affine({}) + coordinate for coordinate in at)
        written = tuple(Coordinate(tuple(sorted(each.terms.items())), each.offset) for each in sums)
        return Gather(source, target, tuple(self.axes), written, refs, tuple(self.sums), tuple(steps))

    def _variable(self) -> Affine:
        self._count += 1
        return Affine({self._count - 1: 1})


class Place(NamedTuple):
    """A tensor in a buffer."""

    tensor: Tensor
    ref: Ref

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def permuted(self, *axes: int) -> "Place":
        return Place(self.tensor.permuted(axes), self.ref)

    def merged(self, *groups: Sequence[int]) -> "Place | None":
        tensor = self.tensor.merged(*groups)
        return Place(tensor, self.ref) if tensor else None

    def view(self, *groups: Sequence[int]) -> "Place":
        """`merged`, for a layout that is known to allow it."""
        place = self.merged(*groups)
        assert place, f"{self.tensor} cannot be viewed as {groups}"
        return place

    def sliced(self, axis: int, start: int, size: int) -> "Place":
        shape, strides = list(self.shape), list(self.tensor.strides)
        offset = self.ref.offset_bytes + start * strides[axis] * self.tensor.item_bytes
        shape[axis] = size
        return Place(Tensor(tuple(shape), tuple(strides), self.tensor.dtype), Ref(self.ref.buffer, offset))

    def divided(self, axis: int, *sizes: int) -> "Place":
        """View one axis as several, outermost first."""
        shape, strides = list(self.shape), list(self.tensor.strides)
        shape[axis : axis + 1] = sizes
        strides[axis : axis + 1] = [strides[axis] * step for step in packed_strides(sizes, range(len(sizes)))]
        return Place(Tensor(tuple(shape), tuple(strides), self.tensor.dtype), self.ref)

    def unfolded(self, axis: int, *sizes: int) -> "Place":
        """`divided`, leaving out the padding at the end of the axis."""
        return self.sliced(axis, 0, prod(sizes)).divided(axis, *sizes)


class Epilogue(NamedTuple):
    """Steps, with the refs of their operands."""

    steps: tuple[Step, ...] = ()
    refs: tuple[Ref, ...] = ()

    def viewed(self, view: Callable[[Tensor], Tensor | None]) -> "Epilogue | None":
        steps = viewed_epilogue(self.steps, view)
        return None if steps is None else Epilogue(steps, self.refs)

    @property
    def places(self) -> list[Place]:
        operands = [step.operand for step in self.steps if step.operand]
        return [Place(*pair) for pair in zip(operands, self.refs, strict=True)]

    def on(self, places: Sequence[Place]) -> "Epilogue":
        """The same steps with other operands."""
        tensors = (place.tensor for place in places)
        steps = [replace(step, operand=next(tensors)) if step.operand else step for step in self.steps]
        return Epilogue(tuple(steps), tuple(place.ref for place in places))

    def cut(self, count: int) -> "tuple[Epilogue, Epilogue]":
        """The first `count` steps, and the rest."""
        used = sum(step.operand is not None for step in self.steps[:count])
        return Epilogue(self.steps[:count], self.refs[:used]), Epilogue(self.steps[count:], self.refs[used:])


NO_EPILOGUE = Epilogue()


class Sketch:
    """A formulation of `problem` in the making. `fused` says that its contraction runs the epilogue."""

    def __init__(self, problem: Problem, scratch_bytes: Sequence[int] = (), fused: bool = False) -> None:
        self.problem = problem
        self.fused = fused
        self.may_round = fused or not unrounded_steps(problem)
        self.a, self.b, *operands, self.out = (Place(t, Ref(n)) for n, t in enumerate(problem.tensors))
        self.epilogue = Epilogue(problem.epilogue, tuple(place.ref for place in operands))
        self._stages: list[Stage] = []
        self._scratch_bytes = list(scratch_bytes)

    def scratch(self, shape: Sequence[int], order: Sequence[int] | None = None, dtype: str = "") -> Place:
        tensor = packed(shape, dtype or self.problem.dtype, order)
        return Place(tensor, self._buffer(tensor.size_bytes))

    def packed(
        self,
        place: Place,
        order: Sequence[int],
        shape: Sequence[int] = (),
        shifts: Sequence[int] = (),
        dtype: str = "",
    ) -> Place:
        """`place` itself if it has this order, shape and dtype, else a zero-padded copy that does."""
        shape, dtype = tuple(shape or place.shape), dtype or place.tensor.dtype
        if (shape, dtype) == (place.shape, place.tensor.dtype) and place.tensor.is_packed(order):
            return place
        return self.copy(self.scratch(shape, order, dtype), place, shifts=shifts)

    def result(self, shape: Sequence[int], order: Sequence[int], summed: bool = False) -> Place:
        """Scratch for a contraction's result: its 32-bit sums, unless rounding them now loses nothing."""
        rounds = self.may_round and not summed and DTYPES[self.problem.dtype].rounds_sums
        return self.scratch(shape, order, self.out.tensor.dtype) if rounds else self.sums(shape, order)

    def sums(self, shape: Sequence[int], order: Sequence[int]) -> Place:
        """Scratch for sums that go on to an epilogue or a rounding, which take them as float32.

        Of int8 products, cuDNN's best convolutions write only that, and cuBLASLt only int32.
        """
        return self.scratch(
            shape, order, "float32" if self.problem.conv else DTYPES[self.problem.dtype].sum_dtype
        )

    def target(self, order: Sequence[int], shape: Sequence[int] = ()) -> Place:
        """The output itself if it is packed in `order` and has `shape`, else scratch for `finish` to crop."""
        shape = tuple(shape or self.out.shape)
        in_place = self.may_round and shape == self.out.shape and self.out.tensor.is_packed(order)
        return self.out if in_place else self.result(shape, order)

    def epilogue_for(self, target: Place, order: Sequence[int], shifts: Sequence[int] = ()) -> Epilogue:
        """What a contraction into `target` runs: if fused, the steps with their operands laid out like it."""
        if not self.fused:
            return NO_EPILOGUE
        places = []
        for place in self.epilogue.places:
            whole = [own == full for own, full in zip(place.shape, self.out.shape, strict=True)]
            shape = [size if kept else 1 for size, kept in zip(target.shape, whole, strict=True)]
            moved = [-by * kept for by, kept in zip(shifts, whole, strict=False)]
            places.append(self.packed(place, order, shape, moved))
        return self.epilogue.on(places)

    def contract(
        self,
        op: Op,
        a: Place,
        b: Place,
        out: Place,
        conv: Conv | None = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        problem = Problem(op, a.tensor, b.tensor, out.tensor, conv, epilogue.steps)
        self.add(CudnnStage(problem, (a.ref, b.ref, *epilogue.refs, out.ref)))

    def gather(
        self,
        target: Place,
        indices: Indices,
        source: Place,
        coordinates: Sequence[Affine | int],
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> Place:
        """`target[indices] = epilogue(sum(source[coordinates]))`."""
        refs = (source.ref, *epilogue.refs, target.ref)
        self.add(indices.stage(target.tensor, source.tensor, coordinates, epilogue.steps, *refs))
        return target

    def copy(
        self, target: Place, source: Place, epilogue: Epilogue = NO_EPILOGUE, shifts: Sequence[int] = ()
    ) -> Place:
        """`target[i] = epilogue(source[i + shifts])`, cropping or padding with zeros where sizes differ."""
        indices = Indices()
        moved = zip(target.shape, shifts or [0] * target.tensor.rank, strict=True)
        return self.gather(target, indices, source, [indices.axis(n) + by for n, by in moved], epilogue)

    def finish(self, result: Place, shifts: Sequence[int] = ()) -> None:
        """Take `result` to the output through what is left of the epilogue, if there is anything to do."""
        left = NO_EPILOGUE if self.fused else self.epilogue
        if result != self.out or left.steps:
            self.copy(self.out, result, left, shifts)

    def add(self, stage: Stage) -> None:
        self._stages.append(stage)

    def include(self, inner: Formulation, refs: Sequence[Ref]) -> None:
        """Add the stages of another problem's formulation, whose tensors lie at `refs`."""
        bases = [*refs, *(self._buffer(size) for size in inner.scratch_bytes)]
        for stage in inner.stages:
            moved = ((bases[ref.buffer], ref.offset_bytes) for ref in stage.refs)
            self.add(replace(stage, refs=tuple(Ref(at.buffer, at.offset_bytes + by) for at, by in moved)))

    def formulation(self, name: str) -> Formulation:
        return Formulation(name + "_fused" * self.fused, tuple(self._stages), tuple(self._scratch_bytes))

    def _buffer(self, size_bytes: int) -> Ref:
        self._scratch_bytes.append(size_bytes)
        return Ref(len(self.problem.tensors) + len(self._scratch_bytes) - 1)


def sketches(problem: Problem) -> list[Sketch]:
    """Where a separate epilogue needs a float32 result, fusing it is worth a formulation too."""
    return [Sketch(problem), *([Sketch(problem, fused=True)] if unrounded_steps(problem) else [])]
