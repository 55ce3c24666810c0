"""The code and launches of a `Fused`: a line for each operation, in the terms of `fused.cuh`."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.work import REDUCTIONS, Fused, Operand
from tuner.graphs.problem import ACTIVATIONS
from tuner.graphs.tensor import block_bytes
from tuner.knob_spaces.platform import Device
from tuner.program import WORKSPACE, Argument, KernelSequence, Launch
from tuner.providers.kernels.compiler import KernelSource, compile_kernel, read_code
from tuner.providers.kernels.fused_loops import Field, Loop, nest_loops, tile_elements, tile_rows
from tuner.providers.kernels.fused_values import PLACE_IN_ROW, field_of, lower

_OPERATORS = {
    **{"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">"},
    **{"greater_equal": ">=", "logical_and": "&", "logical_or": "|", "logical_xor": "^"},
}
_FROM_LIBRARY = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "erf", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
_PARTIAL_BYTES = {"float": 4, "int": 4, "i64": 8}
_FOUND_BYTES = 16
_EAGER_ELEMENTS = 8  # a thread that holds no more loads everything at once, and waits for memory once


class FusedSources(NamedTuple):
    """Kernels to run in turn. Each takes the work's pointers and then the workspace."""

    kernels: Sequence[KernelSource]
    workspace_bytes: int


def fused_sources(work: Fused, multiprocessors: int) -> FusedSources:
    return _Writer(work, multiprocessors).sources()


def compile_fused(work: Fused, device: Device) -> KernelSequence:
    kernels, workspace_bytes = fused_sources(work, device.multiprocessors)
    arguments = tuple(map(Argument, [*range(len(work.inputs) + len(work.outputs)), WORKSPACE]))
    launches = (Launch(compile_kernel(each, device.architecture), arguments) for each in kernels)
    return KernelSequence(tuple(launches), workspace_bytes)


class _Writer:
    """A pass over the row totals the reductions that need only earlier ones, and the last pass stores.

    Where a row is one chunk its values stay in registers; else each pass computes those that it needs again.
    """

    def __init__(self, work: Fused, multiprocessors: int) -> None:
        self._work = work
        self._values, read = lower(work)
        kinds = {value.op.kind for value in self._values.values()}
        self._whole = [each.tensor.shape == work.shape for each in work.outputs]
        by_rows = not all(self._whole) or not kinds.isdisjoint((*REDUCTIONS, "cumsum"))
        written: dict[Hashable, Field] = {("output", n): field_of(x) for n, x in enumerate(work.outputs)}
        # Scattered reads cost less than scattered writes, but a reduction reads more than it writes.
        fields = {**read, **written} if by_rows else {**written, **read}
        self._nest = nest = nest_loops(work.shape, work.axes if by_rows else None, fields, "cumsum" in kinds)
        self._passes = self._group_reductions()
        if by_rows:
            count = len(self._passes) + any(self._whole)
            self._tiling = tile_rows(nest, multiprocessors, count, may_split="cumsum" not in kinds)
        else:
            self._tiling = tile_elements(nest, multiprocessors)
        self._by_column: dict[int, bool] = {}
        self._by_lane: dict[int, bool] = {}
        for position in self._values:
            self._by_column[position], self._by_lane[position] = self._varies(position)
        self._totals = nest.lanes.size if nest.across else 1
        self._places: dict[int, int] = {}  # of the partial totals in the workspace
        self._workspace_bytes = 0
        for position in (each for group in self._passes for each in group if self._tiling.splits > 1):
            self._places[position] = self._workspace_bytes
            partials = nest.counts[0] * self._tiling.splits * self._totals
            self._workspace_bytes += block_bytes(partials * self._partial_bytes(position))
        self._lines: list[str] = []
        self._declared: set[int] = set()

    def sources(self) -> FusedSources:
        splits, kernels = self._tiling.splits, []
        for reductions in self._passes:
            self._total(reductions)
            if splits > 1:
                kernels.append(self._finish(splits))
        self._store()
        kernels.append(self._finish(splits if any(self._whole) else 1))
        return FusedSources(kernels, self._workspace_bytes)

    def _group_reductions(self) -> list[list[int]]:
        depths: dict[int, int] = {}
        passes: list[list[int]] = []
        for position, (op, *_) in self._values.items():
            depth = depths[position] = max((depths[each] for each in op.arguments), default=0)
            if op.kind in REDUCTIONS:
                if depth == len(passes):
                    passes.append([])
                passes[depth].append(position)
                depths[position] += 1
        return passes

    def _varies(self, position: int) -> tuple[bool, bool]:
        """Whether a value differs from column to column, and from lane to lane."""
        op, nest = self._values[position].op, self._nest
        if op.kind in (*REDUCTIONS, "cumsum"):
            return op.kind == "cumsum", op.kind == "cumsum" or nest.across
        by_column, by_lane = (any(map(by.get, op.arguments)) for by in (self._by_column, self._by_lane))
        if position in nest.fields:
            by_column |= any(loop.strides[position] for loop in nest.columns)
            by_lane |= bool(nest.lanes.strides[position])
        return by_column, by_lane

    def _total(self, reductions: Sequence[int]) -> None:
        body = []
        for position in reductions:
            self._lines.append(f"Totals<{self._reduction(position)}> t{position};")
            (x,) = self._values[position].op.arguments
            if self._values[position].op.kind.startswith("arg"):
                body.append(f"MAP(i{position}, i64, SLOTS, LANES, {self._offset(PLACE_IN_ROW, True)});")
            else:
                body.append(f"MAP(i{position}, int, 1, 1, 0);")
            body.append(f"accumulate(t{position}, v{x}, i{position}, chunk);")
        self._sweep([self._values[each].op.arguments[0] for each in reductions], body)
        for position in reductions:
            self._conclude(position)
            if position in self._places:
                self._lines.append(f"leave(t{position}, workspace + {self._places[position]});")

    def _conclude(self, position: int) -> None:
        result = f"{self._reduction(position)}::result(t{position}.at[lane])"
        self._lines += [f"share(t{position});", self._map(position, result)]
        self._declared.add(position)

    def _store(self) -> None:
        work, body, rows = self._work, [], []
        for number, (result, whole) in enumerate(zip(work.results, self._whole, strict=True)):
            key, nest = ("output", number), self._nest
            width, at = nest.width(key), f"p{len(work.inputs) + number} + {self._offset(key)}"
            call = f"store<{width}, {'LANES' if whole else 'TOTALS'}>(v{result}, slot, {at}, "
            call += f"{nest.lanes.strides[key]});"
            if whole:
                body.append(f"EACH(slot, SLOTS) if (has_row() && has_column(chunk, slot)) {call}")
            else:
                rows.append(f"EACH(slot, 1) if (leads_row() && split() == 0) {call}")
        self._sweep(work.results, body)
        self._lines += rows

    def _sweep(self, wanted: Sequence[int], body: Sequence[str]) -> None:
        """Compute the values that are wanted, and run `body` for each of the block's chunks."""
        tiling = self._tiling
        if tiling.chunks == 1 and tiling.slots * self._nest.lanes.size <= _EAGER_ELEMENTS:
            wanted = [*wanted, *(n for n, value in self._values.items() if value.op.kind == "load")]
        needed = self._missing(wanted)
        inside = [each for each in needed if self._by_column[each]]
        for position in needed:
            if position in self._places:
                parts = f"collect<{tiling.splits}>(t{position}, workspace + {self._places[position]});"
                self._lines += [f"Totals<{self._reduction(position)}> t{position};", parts]
                self._conclude(position)
            elif not self._by_column[position]:
                self._lines.append(self._statement(position))
        carried = [each for each in inside if self._values[each].op.kind == "cumsum"]
        inner = [*map(self._statement, inside), *body]
        if tiling.chunks > tiling.splits:
            loop = f"for (Index chunk = split(); chunk < {tiling.chunks}; chunk += SPLITS) {{"
            inner = ["{", *self._carries(carried), loop, *(f"    {line}" for line in inner), "}}"]
            self._declared.update(set(needed) - set(inside))
        else:
            inner = [*self._carries(carried), *inner]
            self._declared.update(needed)
        self._lines += inner

    def _carries(self, sums: Iterable[int]) -> list[str]:
        return [f"Totals<reduce_sum<{self._values[each].c_type}>> t{each};" for each in sums]

    def _missing(self, wanted: Sequence[int]) -> list[int]:
        """What these need and is not declared, in order. Loads come first, to be in flight together."""
        found = set(wanted) - self._declared
        for position, (op, *_) in reversed(self._values.items()):
            if position in found and op.kind not in REDUCTIONS:
                found.update(each for each in op.arguments if each not in self._declared)
        return sorted(found, key=lambda position: (self._values[position].op.kind != "load", position))

    def _statement(self, position: int) -> str:
        op, c_type, table_axes = self._values[position]
        if op.kind == "cumsum":
            sums = f"cumulate(v{position}, t{position}, v{op.arguments[0]}, chunk);"
            return f"Values<{c_type}, SLOTS, LANES> v{position}; {sums}"
        if op.kind not in ("load", "gather"):
            return self._map(position, self._expression(position))
        table, tests, terms = self._work.inputs[int(op.detail)].tensor, ["true"], ["0"]
        by_lane = any(self._by_lane[each] for each in op.arguments)
        for each, axis in zip(op.arguments, table_axes, strict=True):
            at = f"v{each}(slot, {'lane' if by_lane else 0})"
            tests.append(f"(u64({at}) < {table.shape[axis]}ull)")
            terms.append(f"Index({at}) * Index({table.strides[axis]})")
        at, looked_up = f"p{op.detail} + {self._offset(position, by_lane)}", ""
        if op.arguments:
            looked_up = f", {' & '.join(tests)}, {' + '.join(terms)}"
        if by_lane:
            return self._map(position, f"gather<{c_type}>({at}{looked_up})")
        (slots, lanes), stride = self._sizes(position), self._nest.lanes.strides[position]
        function = f"{'gather' if op.arguments else 'load'}<{self._nest.width(position)}>"
        call = f"{function}(v{position}.at[slot], {at}, {stride}{looked_up});"
        return f"Values<{c_type}, {slots}, {lanes}> v{position}; EACH(slot, {slots}) {call}"

    def _expression(self, position: int) -> str:
        op, c_type, _ = self._values[position]
        given = [self._values[each].c_type for each in op.arguments]
        integer = "i64" if "i64" in (c_type, *given) else "int"
        types = [integer if each in ("int", "i64") else each for each in given]
        arguments = [f"{t}(v{each}(slot, lane))" for t, each in zip(types, op.arguments, strict=True)]
        if op.kind == "constant":
            return _literal(str(op.detail), c_type)
        if op.kind == "index":
            return self._offset(position, True)
        if op.kind == "cast":
            return f"held(stored<{op.detail}>({arguments[0]}))"
        if op.kind in _OPERATORS:
            return f" {_OPERATORS[op.kind]} ".join(arguments)
        name = f"step_{op.kind}" if op.kind in ACTIVATIONS and op.kind != "relu" else f"op_{op.kind}"
        return f"{f'{op.kind}f' if op.kind in _FROM_LIBRARY else name}({', '.join(arguments)})"

    def _sizes(self, position: int) -> tuple[str, str]:
        return "SLOTS" if self._by_column[position] else "1", "LANES" if self._by_lane[position] else "1"

    def _map(self, position: int, expression: str) -> str:
        slots, lanes = self._sizes(position)
        return f"MAP(v{position}, {self._values[position].c_type}, {slots}, {lanes}, {expression});"

    def _reduction(self, position: int) -> str:
        op, c_type, _ = self._values[position]
        taken = self._values[op.arguments[0]].c_type if op.kind.startswith("arg") else c_type
        return f"reduce_{op.kind}<{taken}>"

    def _partial_bytes(self, position: int) -> int:
        op, c_type, _ = self._values[position]
        return _FOUND_BYTES if op.kind.startswith("arg") else _PARTIAL_BYTES[c_type]

    def _offset(self, key: Hashable, with_lane: bool = False) -> str:
        nest = self._nest
        terms = [*_terms("row()", nest.rows, key), *_terms("column(chunk, slot)", nest.columns, key)]
        if with_lane:
            terms.append(f"lane * Index({nest.lanes.strides[key]})")
        return f"({' + '.join(terms) or 0})"

    def _finish(self, splits: int) -> KernelSource:
        """The kernel of the lines so far. The next one starts afresh."""
        work, nest, tiling = self._work, self._nest, self._tiling
        rows, columns = nest.counts
        operands = work.inputs + work.outputs
        spans = (each.tensor.span_bytes // each.tensor.item_bytes for each in operands)
        wide = max(rows * columns * nest.lanes.size, *spans) >= 2**31
        totalled = [n for n, value in self._values.items() if value.op.kind in (*REDUCTIONS, "cumsum")]
        exchanged = max(map(self._partial_bytes, totalled), default=0) * tiling.threads * self._totals
        sizes = {"THREADS": tiling.threads, "TEAM": tiling.team, "SLOTS": tiling.slots}
        sizes |= {"LANES": nest.lanes.size, "ACROSS": int(nest.across)}
        pointers = [
            f"{'const ' * (n < len(work.inputs))}{_element(each, n < len(work.inputs))}* p{n}"
            for n, each in enumerate(operands)
        ]
        code = [
            read_code("common.cuh", "activations.cuh", "functions.cuh"),
            f"typedef {'u64' if wide else 'u32'} Index;",
            *(f"constexpr int {name} = {size};" for name, size in sizes.items()),
            f"constexpr Index ROWS = {rows}, COLUMNS = {columns}, SPLITS = {splits};",
            f"#define EXCHANGE_BYTES {exchanged}",
            read_code("fused.cuh"),
            'extern "C" __global__ void __launch_bounds__(THREADS) fused(',
            f"    {', '.join(pointers)}, char* workspace) {{",
            "    wait_for_previous_kernel();",
            "    let_next_kernel_start();",
            "    const Index chunk = split();",
            *(f"    {line}" for line in self._lines),
            "}",
        ]
        self._lines, self._declared = [], set()
        blocks = -(-rows * tiling.team // tiling.threads) * splits
        return KernelSource("\n".join(code), "fused", (blocks, 1, 1), (tiling.threads, 1, 1), waits=True)


def _element(operand: Operand, is_read: bool) -> str:
    """A truth value is read as a byte, since any but 0 counts as true."""
    dtype = operand.tensor.dtype
    return "uint8" if is_read and DTYPES[dtype].kind == "bool" else dtype


def _terms(count: str, loops: Sequence[Loop], key: Hashable) -> list[str]:
    """What the loops add to a field at a flat index. Those that it walks straight through need one term."""
    runs: list[tuple[int, int, int]] = []  # the divisor, the size and the stride, from the innermost
    divisor = 1
    for size, strides in reversed(loops):
        if runs and strides[key] == runs[-1][1] * runs[-1][2]:
            runs[-1] = (runs[-1][0], runs[-1][1] * size, runs[-1][2])
        else:
            runs.append((divisor, size, strides[key]))
        divisor *= size
    return [
        f"{count} / {by}u{f' % {size}u' * (by * size < divisor)} * Index({stride})"
        for by, size, stride in runs
        if stride
    ]


def _literal(number: str, c_type: str) -> str:
    if c_type != "float":
        return f"i64({int(number) % 2**64}ull)"
    with np.errstate(over="ignore"):
        return f"__uint_as_float({np.float32(number).view(np.uint32):#x}u) /* {number} */"
