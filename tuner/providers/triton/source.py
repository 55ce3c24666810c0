"""The Triton source of a tiling: the product, and the kernel that adds up the parts of a split sum."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.sketch import Affine, ceil_div
from tuner.graphs.problem import Step
from tuner.providers.triton.arrangement import vector_width
from tuner.providers.triton.contraction import Access, Digits, Dimension, Table
from tuner.providers.triton.indexing import Axis, addressed, scalars, unravel
from tuner.providers.triton.steps import forms, widened
from tuner.providers.triton.tiling import (
    FLOAT32_ENGINE,
    SHORTEST_DOT,
    Tiling,
    has_warpgroups,
    power_of_two_above,
)

_WAIT = "tl.extra.cuda.gdc_wait()"
_RELEASE = "tl.extra.cuda.gdc_launch_dependents()"
_ADDED_AT_ONCE = 1024  # elements, by one program of the second kernel
_MOST_PARTS_AT_ONCE = 32
_ENOUGH_PROGRAMS = 256
_MOST_TURNS = 8  # of its loads, which are all in flight together

_OTHER_NAMES = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
# Rounds four numbers to nearest even, saturates them and makes NaN 0. From Hopper on it is two instructions.
TO_INT8 = (
    "{ .reg .s32 whole<4>; .reg .b32 high; "
    + "".join(f"cvt.rni.s32.f32 whole{n}, ${n + 1}; " for n in range(4))
    + "cvt.pack.sat.s8.s32.b32 high, whole3, whole2, 0; cvt.pack.sat.s8.s32.b32 $0, whole1, whole0, high; }"
)


class Source(NamedTuple):
    """A function that needs `tl` in its globals. It takes the problem's tensors and then the workspace."""

    name: str
    code: str
    dtypes: dict[str, str]  # of each argument, by their names in `tl`
    programs: int
    warps: int
    stages: int
    waits: bool  # for the kernel before it
    may_be_squeezed: bool = False  # into fewer registers than the assembler would choose


def sources(tiling: Tiling, epilogue: Sequence[Step], dependent_launch: bool) -> list[Source]:
    """The kernels to launch, in order."""
    kernels = [_product(_Kernel(tiling, epilogue, dependent_launch))]
    if tiling.parts > 1:
        kernels.append(_sum_of_parts(_Kernel(tiling, epilogue, dependent_launch)))
    return kernels


class _Kernel:
    """One kernel in the making."""

    def __init__(self, tiling: Tiling, epilogue: Sequence[Step], dependent_launch: bool) -> None:
        self.tiling, self.product, self.epilogue = tiling, tiling.product, epilogue
        self.wait, self.release = [_WAIT] * dependent_launch, [_RELEASE] * dependent_launch
        self.operands = [f"operand{n}" for n in range(len(self.product.accesses) - 3)]
        self.lines: list[str] = []
        self.early_line: int | None = None  # where one operand of the epilogue can be loaded before the sum

    def axis(self, dimension: Dimension) -> Axis:
        digits, size = self.product.digits[dimension], self.tiling.tile[dimension]
        return Axis(dimension, digits, size, f"{dimension}_tile", self.lines)

    def unravel(self, number: str, digits: Digits) -> None:
        self.lines += unravel(number, scalars(digits), [self.product.extents[each] for each in digits])

    def load(self, pointer: str, access: Access, axes: Sequence[Axis], whole: bool = True) -> str:
        pointers, mask = addressed(self.product, pointer, access, axes, whole)
        return f"tl.load({pointers}, mask={mask}, other=0.0)" if mask else f"tl.load({pointers})"

    def store(self, pointer: str, access: Access, axes: Sequence[Axis]) -> None:
        pointers, mask = addressed(self.product, pointer, access, axes)
        self.lines.append(f"tl.store({pointers}, {_stored_as(access.dtype)}, mask={mask or None})")

    def finish(self, axes: Sequence[Axis]) -> None:
        """Take the sums in x through the epilogue to the output."""
        operands = zip(self.operands, self.product.accesses[2:-1], strict=True)
        if (
            DTYPES[self.tiling.sum_dtype].is_integer
            and self.product.accesses[-1].dtype != self.tiling.sum_dtype
        ):
            self.lines.append("x = x.to(tl.float32)")
        for step, form in zip(self.epilogue, forms(self.epilogue, self.tiling.requantises), strict=True):
            arguments = [f"tl.full((), float('{number!r}'), tl.float32)" for number in step.numbers]
            if step.operand:
                arguments.insert(0, self.operand(*next(operands), axes))
            self.lines.append(form.format(*arguments))
        self.store("out", self.product.accesses[-1], axes)

    def operand(self, pointer: str, access: Access, axes: Sequence[Axis]) -> str:
        """A step's operand, in float32."""
        start = len(self.lines)
        value = self.load(pointer, access, axes, whole=False)
        if not (self.tiling.requantises and DTYPES[access.dtype].is_signed_byte):
            return f"{value}.to(tl.float32)"
        # Four of its elements share a register, so it can be on its way from memory while the sum is made.
        if self.early_line is not None and vector_width(self.product, access, axes[-1].digits) >= 4:
            early = [*self.lines[start:], f"{pointer}_tile = {value}"]
            self.lines[self.early_line :] = early + self.lines[self.early_line : start]
            value, self.early_line = f"{pointer}_tile", None
        return widened(value)

    def results(self) -> Digits:
        """All digits of the result, in the order in which a part of a split sum holds them."""
        digits = self.product.digits
        outer, inner = _sides(self.tiling.arrangement.out.along, "m", "n")
        return digits["batch"] + digits["phase"] + digits[outer] + digits[inner]

    def parts(self, part: int) -> Access:
        """The workspace, given the variable that numbers the parts."""
        terms, stride = {}, 1
        for digit in reversed(self.results()):
            terms[digit], stride = stride, stride * self.product.extents[digit]
        is_long = stride * self.tiling.parts >= 2**31
        return Access(self.tiling.sum_dtype, Affine(terms | {part: stride}), (), is_long)

    def source(self, name: str, programs: int, warps: int, stages: int) -> Source:
        names = ("a", "b", *self.operands, "out")
        dtypes = {
            each: _tl_name(access.dtype) for each, access in zip(names, self.product.accesses, strict=True)
        }
        dtypes["parts"] = self.tiling.sum_dtype
        code = "\n    ".join([f"def {name}({', '.join(dtypes)}):", *self.lines]) + "\n"
        return Source(name, code, dtypes, programs, warps, stages, bool(self.wait))


def _product(kernel: _Kernel) -> Source:
    tiling, product, lines = kernel.tiling, kernel.product, kernel.lines
    # Programs that run together share a tile of the larger operand, which is then read from memory once.
    outer, inner = _sides("n" if product.length("n") <= product.length("m") else "m", "m", "n")
    order: tuple[Dimension, ...] = ("batch", outer, "phase", inner)
    names, counts = [f"{each}_tile" for each in order], [tiling.counts[each] for each in order]
    lines += unravel("tl.program_id(0)", ["part", *names], [tiling.parts, *counts])
    kernel.unravel("phase_tile", product.digits["phase"])
    lines += [f"v{variable} = {_looked_up(table)}" for variable, table in product.lookups.items()]
    is_batched = tiling.tile["batch"] > 1
    if not is_batched:
        kernel.unravel("batch_tile", product.digits["batch"])
    batch = [kernel.axis("batch")] * is_batched

    _accumulate(kernel, batch)
    lines += kernel.release

    along, count = tiling.arrangement.out.along, tiling.arrangement.interleaved
    sides = _sides(along, "m", "n")
    if (along == "m") != tiling.swapped:
        lines.append(f"x = {_transposed('x', is_batched)}")
    axes = [*batch, *(kernel.axis(each) for each in sides)]
    if tiling.parts > 1:
        part = len(product.extents)
        lines.append(f"v{part} = part")
        kernel.store("parts", kernel.parts(part), axes)
    else:
        if count > 1:
            _interleave(lines, axes, count)
        kernel.finish(axes)
    source = kernel.source("triton_product", tiling.programs, tiling.warps, tiling.stages)
    return source._replace(may_be_squeezed=tiling.requantises)


def _accumulate(kernel: _Kernel, batch: list[Axis]) -> None:
    """Leave this program's sums in x, with the tensor cores' rows first."""
    tiling, product, lines = kernel.tiling, kernel.product, kernel.lines
    steps, body = _sum_indices(kernel)
    axes = {"m": kernel.axis("m"), "n": kernel.axis("n")}
    axes["k"] = Axis("k", tiling.tiled, tiling.tile["k"], "k_tile", body)
    factors = [("a", "m", tiling.arrangement.a, 0), ("b", "n", tiling.arrangement.b, 1)]
    for name, (pointer, own, walk, number), last in zip(
        ("left", "right"), factors[::-1] if tiling.swapped else factors, (True, False), strict=True
    ):
        sides = [axes[own], axes["k"]] if walk.along == "k" else [axes["k"], axes[own]]
        value = kernel.load(pointer, product.accesses[number], [*batch, *sides])
        body.append(f"{name} = {value if (walk.along == 'k') == last else _transposed(value, bool(batch))}")
    if tiling.tile["k"] >= SHORTEST_DOT:
        body.append(_dot(tiling))
    else:
        widened = f".to(tl.{tiling.sum_dtype})"
        terms = f"tl.expand_dims(left, -1){widened} * tl.expand_dims(right, -3){widened}"
        body.append(f"x += tl.sum({terms}, {len(batch) + 1})")

    shape = (*(axis.size for axis in batch), tiling.rows, tiling.columns)
    lines += [f"x = tl.full({shape}, 0, tl.{tiling.sum_dtype})", *kernel.wait]
    if tiling.has_spare_registers:
        kernel.early_line = len(lines)
    lines += _loop(tiling, steps, body)


def _dot(tiling: Tiling) -> str:
    """Adds the product of `left` and `right` to x."""
    if DTYPES[tiling.sum_dtype].is_integer:
        return f"x = tl.dot(left, right, x, out_dtype=tl.{tiling.sum_dtype})"
    if not tiling.promotes:
        precision = "ieee" if tiling.engine == FLOAT32_ENGINE else "tf32"
        return f"x = tl.dot(left, right, x, input_precision={precision!r})"
    # Triton folds the addition back into a product that it takes to be precise, as it does all but Hopper's.
    limit = "" if has_warpgroups(tiling.architecture) else f", max_num_imprecise_acc={tiling.tile['k']}"
    return f"x += tl.dot(left, right{limit})"


def _loop(tiling: Tiling, steps: str, body: list[str]) -> list[str]:
    """Runs `body` for each `step` of this program's part of the sum."""
    if tiling.has_constant_digits:
        head, loop = ["first = 0"], f"for turn in tl.static_range({tiling.steps}):"
    elif not tiling.product.tap_counts and tiling.steps % tiling.parts == 0:
        turns = tiling.steps // tiling.parts
        # LLVM unrolls a loop of known length. The grid's second index is 0, which it cannot know.
        head = [f"first = part * {turns}" if tiling.parts > 1 else "first = 0"]
        loop = f"for turn in range({turns}{'' if tiling.is_short else ' + tl.program_id(1)'}):"
    else:
        # Unless it sees that the loop is never empty, ptxas makes each wgmma wait for the one before.
        head = [
            f"first = part * {steps} // {tiling.parts}",
            f"turns = (part + 1) * {steps} // {tiling.parts} - first",
        ]
        loop = "for turn in range(tl.maximum(turns, 1)):"
    lines = [loop, *_indented(["step = tl.cast(first + turn, tl.int32)", *body])]
    fewest = tiling.steps // tiling.product.size(tiling.product.tap_counts)
    fewest *= prod(min(table.values) for table in tiling.product.tap_counts.values())
    return head + (lines if fewest >= tiling.parts else ["if turns > 0:", *_indented(lines)])


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _sum_indices(kernel: _Kernel) -> tuple[str, list[str]]:
    """The number of steps in the whole sum, and the lines that find the digits of one."""
    tiling, product = kernel.tiling, kernel.product
    kernel.lines += [f"taps{digit} = {_looked_up(table)}" for digit, table in product.tap_counts.items()]
    # The compiler may move a division out of the test that skips a phase with no taps.
    extents: list[int | str] = [
        f"tl.maximum(taps{digit}, 1)" if digit in product.tap_counts else product.extents[digit]
        for digit in tiling.stepped
    ]
    fixed = tiling.steps // product.size(product.tap_counts)
    steps = " * ".join([str(fixed), *(f"taps{digit}" for digit in product.tap_counts)])
    names = [*scalars(tiling.stepped), "k_tile"]
    return steps, unravel("step", names, [*extents, tiling.inner_steps])


def _interleave(lines: list[str], axes: list[Axis], count: int) -> None:
    """Make the innermost digit of the columns that of the rows, in x and in its axes."""
    *batch, columns, rows = axes
    lead = tuple(axis.size for axis in batch)
    order = (*range(len(lead) + 1), len(lead) + 2, len(lead) + 1)
    columns.size //= count
    lines.append(f"x = tl.permute(tl.reshape(x, {(*lead, columns.size, count, rows.size)}), {order})")
    rows.size *= count
    rows.digits, columns.digits = rows.digits + columns.digits[-1:], columns.digits[:-1]
    lines.append(f"x = tl.reshape(x, {(*lead, columns.size, rows.size)})")


def _sum_of_parts(kernel: _Kernel) -> Source:
    """The parts are added in a fixed order, so the result is the same in every run."""
    parts, lines = kernel.tiling.parts, kernel.lines
    count = kernel.product.size(kernel.results())
    # Threads that share an element must join their sums in shared memory, so no more do than fill the GPU.
    needed = max(ceil_div(_ENOUGH_PROGRAMS * _ADDED_AT_ONCE, count), ceil_div(parts, _MOST_TURNS))
    at_once = min(power_of_two_above(min(parts, needed)), _MOST_PARTS_AT_ONCE)
    results = Axis("result", kernel.results(), _ADDED_AT_ONCE // at_once, "tl.program_id(0)", lines)
    stride = f"tl.full((), {count}, tl.{'int64' if count * (parts + at_once) >= 2**31 else 'int32'})"
    width = next(each for each in (4, 2, 1) if count % each == 0)
    lines += [
        f"at = tl.program_id(0) * {results.size} + tl.arange(0, {results.size})",
        f"inside = (at // {width} < {count // width})[None, :]",
        f"x = tl.full(({at_once}, {results.size}), 0, tl.{kernel.tiling.sum_dtype})",
        *kernel.wait,
        *kernel.release,
        f"for first in tl.static_range(0, {parts}, {at_once}):",
        f"    part = (first + tl.arange(0, {at_once}))[:, None]",
        f"    x += tl.load(parts + part * {stride} + at[None, :], mask=inside & (part < {parts}), other=0.0)",
        "x = tl.sum(x, 0)",
    ]
    kernel.finish([results])
    return kernel.source("triton_sum_of_parts", ceil_div(count, results.size), warps=4, stages=1)


def _tl_name(dtype: str) -> str:
    return _OTHER_NAMES.get(dtype, dtype)


def _stored_as(dtype: str) -> str:
    """x in that dtype. Triton's conversions to FP8 round and saturate as they should; to int8 they do not."""
    if DTYPES[dtype].is_integer and DTYPES[dtype].is_8_bit:
        return f"tl.inline_asm_elementwise({TO_INT8!r}, '=r,f,f,f,f', [x], tl.{dtype}, True, 4)"
    return f"x.to(tl.{_tl_name(dtype)})"


def _sides(last: Dimension, one: Dimension, other: Dimension) -> tuple[Dimension, Dimension]:
    return (other, one) if last == one else (one, other)


def _transposed(value: str, is_batched: bool) -> str:
    return f"tl.permute({value}, {(0, 2, 1) if is_batched else (1, 0)})"


def _looked_up(table: Table) -> str:
    terms = [
        f"tl.where(v{table.phase} == {at}, {value}, 0)" for at, value in enumerate(table.values) if value
    ]
    return " + ".join(terms) or "tl.full((), 0, tl.int32)"
