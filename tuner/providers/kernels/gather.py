"""The gather kernel's two engines: how each divides the work, its knobs, and their defaults."""

from collections.abc import Mapping
from math import gcd

from msgspec import Struct

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.stages import Gather
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.kernels.compiler import KernelSource
from tuner.providers.kernels.indexing import (
    FIRST_OPERAND,
    SOURCE,
    TARGET,
    VECTOR_BYTES,
    Loop,
    Nest,
    count,
    simplify,
)
from tuner.providers.kernels.prelude import gather_code, place_function

DIRECT, TILED = 0, 1

# What each engine accepts. A stage's knob space offers only the part that suits its size.
KNOB_RANGES = {
    DIRECT: {
        "UNROLL_LOG2": range(4),  # the vectors that a thread writes
        "NARROW": range(2),  # whether stores are only as wide as loads, so that a warp's loads lie closer
        "LANES_LOG2": range(6),  # the threads that share a sum
    },
    TILED: {"TILE_BYTES_LOG2": range(11, 15)},
}

_THREADS = 256
_BUSY_THREADS = 2**17  # about half of what a large GPU holds at once
_LOADS_IN_FLIGHT = 32  # for each thread, and twice as many registers
_SHARED_BYTES = 48 * 1024  # more would have to be asked for at launch


def gather_space(stage: Gather) -> KnobSpace:
    nest = simplify(stage)
    direct = _direct_defaults(nest)
    knobs = _direct_knobs(nest, direct)
    engines = [Engine(DIRECT, knobs)]
    default = {knob.name: direct[knob.name] for knob in knobs}
    configs = [EngineConfig.of(DIRECT, default)]
    for knob in knobs:
        value = default[knob.name]
        configs.append(
            EngineConfig.of(DIRECT, default | {knob.name: value + (1 if value < knob.maximum else -1)})
        )
    if _transposed_loop(nest) is not None:
        tiled = _tiled_defaults(nest)
        size = tiled["TILE_BYTES_LOG2"]
        engines.append(Engine(TILED, (_knob(TILED, "TILE_BYTES_LOG2", size - 1, size + 1),)))
        # Where a row of the target is one vector or less, the direct form's loads are already coalesced.
        long_rows = nest.loops[0].size * stage.target.item_bytes > VECTOR_BYTES
        configs.insert(
            0 if long_rows and stage.target.elements >= 2**16 else 1, EngineConfig.of(TILED, tiled)
        )
    return KnobSpace(len(KNOB_RANGES), tuple(engines), tuple(configs[:3]))


def gather_source(stage: Gather, config: EngineConfig) -> KernelSource | None:
    ranges, knobs = KNOB_RANGES.get(config.engine), dict(config.knobs)
    if ranges is None or any(value not in ranges.get(name, ()) for name, value in knobs.items()):
        return None
    nest = simplify(stage)
    if config.engine == TILED:
        return _tiled_source(stage, nest, _tiled_defaults(nest) | knobs)
    return _direct_source(stage, nest, _direct_defaults(nest) | knobs)


def _knob(engine: int, name: str, least: int, most: int) -> Knob:
    values = tuple(value for value in KNOB_RANGES[engine][name] if least <= value <= most)
    return Knob(name, values[0], values[-1], 1, values)


def _log2(value: int) -> int:
    """Rounded down, and 0 for 0."""
    return max(value, 1).bit_length() - 1


class _Rows(Struct, frozen=True):
    """The target as rows (`outer`) of whole vectors (`inner`), or if `flat` as one row with a tail."""

    inner: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    vector: int
    flat: bool = False

    def width(self, nest: Nest, field: int) -> int:
        return nest.width(field, self.inner, self.outer + nest.sums, self.vector)


def _rows(nest: Nest, narrow: int) -> _Rows:
    """The widest stores that the target allows, in the shortest rows that hold them."""
    vector = VECTOR_BYTES // nest.tensors[TARGET].item_bytes
    if narrow:
        vector = _rows(nest, 0).width(nest, SOURCE)
    while vector > 1:
        inner: list[Loop] = []
        outer = list(nest.loops)
        while outer and (missing := vector // gcd(vector, count(inner))) > 1:
            loop = outer.pop(0)
            if not loop.digits and loop.size % missing == 0 and loop.size > missing:
                loop, rest = loop.split(missing)
                outer.insert(0, rest)
            inner.append(loop)
        rows = _Rows(tuple(inner), tuple(outer), vector, flat=count(inner) % vector > 0)
        if count(inner) >= vector and rows.width(nest, TARGET) == vector:
            return _widen(nest, rows)
        vector //= 2
    return _widen(nest, _Rows((), nest.loops, 1))


def _widen(nest: Nest, rows: _Rows) -> _Rows:
    """Move short loops into the row: a thread works out its place in a row only once."""
    inner, outer = rows.inner, rows.outer
    while len(outer) > 1 and count(outer[1:]) >= 64:
        inner, outer = (*inner, outer[0]), outer[1:]
    wider = _Rows(inner, outer, rows.vector, rows.flat)
    fields = range(len(nest.tensors))
    return wider if all(wider.width(nest, field) >= rows.width(nest, field) for field in fields) else rows


def _direct_defaults(nest: Nest) -> dict[str, int]:
    terms = count(nest.sums)
    # A sum reads much more than it writes, so its loads matter more than its stores.
    narrow = int(terms > 2)
    rows = _rows(nest, narrow)
    vectors = count(nest.loops) // rows.vector
    lanes = min(_log2(_BUSY_THREADS // vectors), _log2(terms // 4), KNOB_RANGES[DIRECT]["LANES_LOG2"][-1])
    loads = terms * rows.vector // rows.width(nest, SOURCE)
    loaded_bytes = terms * rows.vector * nest.tensors[SOURCE].item_bytes
    unroll = min(_log2(vectors // _BUSY_THREADS), _log2(_LOADS_IN_FLIGHT // loads), _log2(64 // loaded_bytes))
    return {"UNROLL_LOG2": min(unroll, 3), "NARROW": narrow, "LANES_LOG2": lanes}


def _direct_knobs(nest: Nest, defaults: Mapping[str, int]) -> tuple[Knob, ...]:
    wide, narrow = _rows(nest, 0), _rows(nest, 1)
    terms, lanes = count(nest.sums), defaults["LANES_LOG2"]
    vectors = count(nest.loops) // (narrow if defaults["NARROW"] else wide).vector
    unroll = min(_log2(8 * vectors // _BUSY_THREADS), defaults["UNROLL_LOG2"] + (1 if nest.sums else 2))
    shares = terms >= 8 and vectors < 2 * _BUSY_THREADS
    knobs = (
        _knob(DIRECT, "LANES_LOG2", lanes - 1, lanes + 1 if shares else 0),
        _knob(DIRECT, "UNROLL_LOG2", 0, 0 if lanes else unroll),
        _knob(DIRECT, "NARROW", 0, int(narrow.vector < wide.vector)),
    )
    return tuple(knob for knob in knobs if len(knob.values) > 1)


def _direct_source(stage: Gather, nest: Nest, knobs: Mapping[str, int]) -> KernelSource | None:
    rows = _rows(nest, knobs["NARROW"])
    unroll, lanes, terms = 2 ** knobs["UNROLL_LOG2"], 2 ** knobs["LANES_LOG2"], count(nest.sums)
    vectors, tail = divmod(count(rows.inner), rows.vector)
    row_count, columns = (vectors, 1) if rows.flat else (count(rows.outer), vectors)
    slots = ceil_div(row_count, unroll)
    # Smaller blocks spread a small tensor over more multiprocessors.
    threads = _THREADS if lanes > 1 or slots * columns >= _BUSY_THREADS // 2 else _THREADS // 2
    shared_bytes = 4 * threads * unroll * rows.vector if lanes > 1 else 0
    if lanes > terms or shared_bytes > _SHARED_BYTES:
        return None

    width = rows.width(nest, SOURCE)
    registers = max(1, width * stage.source.item_bytes // 4)
    most = max(1, _LOADS_IN_FLIGHT * 2 // max(2, registers) // (unroll * rows.vector // width))
    share = ceil_div(terms, lanes)
    constants = {
        "THREADS": threads,
        "VECTOR": rows.vector,
        "WIDTH": width,
        "ROWS": row_count,
        "COLUMNS": columns,
        "UNROLL": unroll,
        "SLOTS": slots,
        "FLAT": int(rows.flat),
        "TAIL": tail,
        "TERMS": terms,
        "LANES": lanes,
        "BATCH": ceil_div(share, ceil_div(share, most)),
    }
    functions = (
        place_function("inner", nest, rows.inner, rows.vector),
        place_function("outer", nest, rows.outer),
        place_function("term", nest, nest.sums),
    )
    widths = [rows.width(nest, field) for field in range(FIRST_OPERAND, len(nest.tensors))]
    code = gather_code("gather_direct.cu", nest, stage.epilogue, constants, widths, functions)
    blocks = ceil_div(slots * columns, threads // lanes) + (tail > 0)
    return KernelSource(code, "gather_direct", (blocks, 1, 1), (threads, 1, 1), shared_bytes, waits=True)


def _transposed_loop(nest: Nest) -> int | None:
    """The position of the loop along which the source is contiguous, if the target is so along another."""
    if nest.sums or not nest.loops or nest.loops[0].factors[TARGET] != 1:
        return None
    x = nest.loops[0]
    if abs((x.digits[0] if x.digits else x).factors[SOURCE]) <= 1:
        return None
    found = [n for n, loop in enumerate(nest.loops) if not loop.digits and loop.factors[SOURCE] == 1]
    return max(found, key=lambda n: nest.loops[n].size, default=None)


def _tiled_defaults(nest: Nest) -> dict[str, int]:
    """Tiles of 4096 elements, or smaller ones where there would be fewer than 256."""
    elements = min(4096, count(nest.loops) // 256)
    least = KNOB_RANGES[TILED]["TILE_BYTES_LOG2"][0]
    return {"TILE_BYTES_LOG2": max(least, _log2(elements * nest.tensors[SOURCE].item_bytes))}


def _tiled_source(stage: Gather, nest: Nest, knobs: Mapping[str, int]) -> KernelSource | None:
    position = _transposed_loop(nest)
    if position is None:
        return None
    x, y = nest.loops[0], nest.loops[position]
    batch = nest.loops[1:position] + nest.loops[position + 1 :]
    width = nest.width(SOURCE, [y], [x, *batch], y.size)
    vector = nest.width(TARGET, [x], [y, *batch], x.size)
    widths = [
        nest.width(field, [x], [y, *batch], vector) for field in range(FIRST_OPERAND, len(nest.tensors))
    ]

    # As square as the tensor allows.
    item_bytes = stage.source.item_bytes
    tile_x, tile_y = vector, width
    while tile_x * tile_y * item_bytes < 2 ** knobs["TILE_BYTES_LOG2"] and (
        tile_x < x.size or tile_y < y.size
    ):
        if tile_x < x.size and (tile_x <= tile_y or tile_y >= y.size):
            tile_x *= 2
        else:
            tile_y *= 2
    threads = min(_THREADS, tile_x * tile_y // max(vector, width))
    padding = max(width, 4 // item_bytes)
    constants = {
        "THREADS": threads,
        "VECTOR": vector,
        "WIDTH": width,
        "SIZE_X": x.size,
        "SIZE_Y": y.size,
        "TILE_X": tile_x,
        "TILE_Y": tile_y,
        "PADDING": padding,
    }
    functions = (
        place_function("along_x", nest, [x]),
        place_function("along_y", nest, [y]),
        place_function("batch", nest, batch),
    )
    code = gather_code("gather_tiled.cu", nest, stage.epilogue, constants, widths, functions)
    blocks = ceil_div(x.size, tile_x) * ceil_div(y.size, tile_y) * count(batch)
    shared_bytes = (tile_x * tile_y + tile_x // vector * padding) * item_bytes
    return KernelSource(code, "gather_tiled", (blocks, 1, 1), (threads, 1, 1), shared_bytes, waits=True)
