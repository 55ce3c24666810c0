"""How the depthwise kernels divide a problem among threads, and the prelude that tells them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import gcd

from msgspec import Struct
from msgspec.structs import asdict

from tuner.graphs.formulations.sketch import ceil_div
from tuner.graphs.problem import Problem
from tuner.graphs.stages import Depthwise, Ref
from tuner.graphs.tensor import Tensor
from tuner.providers.kernels.compiler import read_code
from tuner.providers.kernels.indexing import FIRST_OPERAND, VECTOR_BYTES
from tuner.providers.kernels.prelude import epilogue_expression

MULTIPROCESSORS = 132  # only ranks the first guesses, so it need not be this GPU's count
SHARED_BYTES = 48 * 1024  # more would have to be asked for at launch
WARP = 32
LOAD_CYCLES = 400
MOST_PRODUCTS = 2000  # in straight code; more would compile slowly and outgrow the instruction cache
AXES = DEPTH, HEIGHT, WIDTH = -3, -2, -1


class Tiling(Struct, frozen=True):
    """One spatial axis, cut into `tiles` tiles of `tile` outputs, each reading a window of `window` inputs.

    Output `j` of a tile meets place `i` of its window at tap `t` if `i * up == j * down + t * step + shift`.
    Neighbours in a tile or a window are `gap` apart in the tensor. The first tile's window starts at `first`.
    """

    inputs: int
    outputs: int
    taps: int
    tile: int
    tiles: int
    window: int
    up: int
    down: int
    step: int
    shift: int
    gap: int
    first: int
    last_output: int  # where the last tile starts
    last_start: int  # where its window does

    @property
    def meetings(self) -> list[int]:
        """The place in the window of each product that a tile computes."""
        scaled = (
            j * self.down + t * self.step + self.shift for j in range(self.tile) for t in range(self.taps)
        )
        places = (value // self.up for value in scaled if value % self.up == 0)
        return [i for i in places if -self.last_start <= i * self.gap < self.inputs - self.first]


@lru_cache(maxsize=256)
def with_depth(tensor: Tensor) -> Tensor:
    """The tensor with five axes. An image has one plane."""
    if tensor.rank == 5:
        return tensor
    shape, strides = tensor.shape, tensor.strides
    return Tensor((*shape[:2], 1, *shape[2:]), (*strides[:2], 0, *strides[2:]), tensor.dtype)


def tiling(problem: Problem, axis: int, tile: int, taps: int | None = None) -> Tiling:
    """One of `AXES`, with all taps or the first few. A data gradient needs whole strides in `tile`."""
    conv = problem.conv
    assert conv
    stride, dilation = (1, *conv.stride)[axis], (1, *conv.dilation)[axis]
    padding = (0, *conv.pre_padding)[axis]
    inputs, outputs = with_depth(problem.x).shape[axis], with_depth(problem.y).shape[axis]
    taps = taps or with_depth(problem.w).shape[axis]
    up, down, step, offset = 1, stride, dilation, -padding
    if problem.op == "conv_dgrad":
        inputs, outputs, up, down, step, offset = outputs, inputs, stride, 1, -dilation, padding
    # Outputs that are a dilation apart share their inputs as neighbours do without one.
    gap = dilation if stride == 1 else 1
    first = ceil_div(offset + min(0, (taps - 1) * step), up)
    last = (offset + max(0, (taps - 1) * step) + (tile - 1) * gap * down) // up
    runs = ceil_div(outputs, tile * gap)
    last_output = (runs - 1) * tile * gap + gap - 1
    return Tiling(
        inputs=inputs,
        outputs=outputs,
        taps=taps,
        tile=tile,
        tiles=runs * gap,
        window=max(1, (last - first) // gap + 1),
        up=up,
        down=down,
        step=step // gap,
        shift=(offset - first * up) // gap,
        gap=gap,
        first=first,
        last_output=last_output,
        last_start=last_output // up * down + first,
    )


def even_tiles(outputs: int, limits: Sequence[int], multiple: int = 1) -> tuple[int, ...]:
    """For each limit, the smallest tile that covers `outputs` in as few tiles as the limit would."""
    units = ceil_div(outputs, multiple)
    counts = (ceil_div(units, max(1, limit // multiple)) for limit in limits)
    return tuple(sorted({ceil_div(units, count) * multiple for count in counts}))


def tile_choices(problem: Problem, axis: int, limits: Sequence[int]) -> tuple[int, ...]:
    single = tiling(problem, axis, 1)
    return even_tiles(ceil_div(single.outputs, single.gap), limits, single.up)


def depth_knob(problem: Problem, limits: Sequence[int]) -> dict[str, tuple[int, ...]]:
    return {"TILE_D": tile_choices(problem, DEPTH, limits)} if problem.out.rank == 5 else {}


def access_width(tensor: Tensor, ref: Ref, along: int = 1) -> int:
    """The most neighbours along an axis that one aligned access can take."""
    if tensor.strides[along] != 1:
        return 1
    axes = enumerate(zip(tensor.shape, tensor.strides, strict=True))
    strides = (stride for axis, (size, stride) in axes if axis != along % tensor.rank and size > 1)
    most = gcd(VECTOR_BYTES, ref.offset_bytes) // tensor.item_bytes
    return gcd(most, tensor.shape[along], *strides)


def lane_count(channels: int, vector: int) -> int:
    """The threads across channels: about a cache line's worth, with few left idle in the last group."""
    if channels <= 64:
        return channels // vector
    return min((64, 32, 48, 40, 24, 16), key=lambda size: ceil_div(channels, size) * (size + 3)) // vector


def volume_block(channels: int, vector: int, sizes: range) -> tuple[int, int]:
    """The lanes and slots of a block in 3-D, whose threads fill their warps as well as `sizes` allows.

    Pixels there are seldom whole sectors, so the lanes take as much of a pixel as a warp can.
    """
    (lanes,) = even_tiles(channels // vector, [WARP])
    return lanes, max(sizes, key=lambda size: round(size // lanes * lanes / size, 1)) // lanes


def resident_blocks(registers: int, threads: int) -> int:
    """How many blocks a multiprocessor's registers hold at once."""
    return max(1, 2**16 // (registers * ceil_div(threads, WARP) * WARP))


def depthwise_code(
    files: Sequence[str],
    stage: Depthwise,
    axes: Sequence[Tiling],
    constants: Mapping[str, int],
    vector_axis: int = 1,
    structs: Sequence[str] = (),
) -> str:
    """The whole code of a kernel. `depthwise_axes.cuh` and `files` describe what the prelude defines."""
    problem, vector = stage.problem, constants["VECTOR"]
    operands = problem.inputs[2:]
    listed = (
        f"F({FIRST_OPERAND + n}, {tensor.dtype}, {min(vector, access_width(tensor, ref, vector_axis))})"
        for n, (tensor, ref) in enumerate(zip(operands, stage.refs[2:-1], strict=True))
    )
    offsets = ["0", *(_offset(tensor) for tensor in (problem.out, *operands))]
    # Half the range leaves room for tiles that overhang their tensor.
    is_large = any(
        max(t.span_bytes // t.item_bytes, t.elements, *t.strides) >= 2**30 for t in problem.tensors
    )
    sizes = {"BATCH": problem.a.shape[0], "CHANNELS": problem.a.shape[1]}
    prelude = [
        "typedef u64 Index; typedef i64 Offset;" if is_large else "typedef u32 Index; typedef int Offset;",
        f"typedef {problem.dtype} Source; typedef {problem.out.dtype} Target;",
        "constexpr bool MOVES_BITS = false;",
        *(
            f"constexpr {'int' if value < 2**31 else 'i64'} {name} = {value};"
            for name, value in {**sizes, **strides_of("SOURCE", problem.a), **constants}.items()
        ),
        *(_struct(name, axis) for name, axis in zip("DHW", axes, strict=True)),
        *structs,
        f"struct Place {{ Index at[{len(offsets)}]; }};",
        "DEVICE Place place(Index n, Index c, Index d, Index h, Index w)",
        f"{{ return {{{{{', '.join(offsets)}}}}}; }}",
        f"#define FOR_OPERANDS(F) {' '.join(listed)}",
        f"#define EPILOGUE(x, OPERAND) {epilogue_expression(problem.epilogue, FIRST_OPERAND)}",
    ]
    kernel = read_code("place.cuh", "depthwise_axes.cuh", *files)
    return "\n".join([read_code("common.cuh", "activations.cuh"), *prelude, kernel])


def strides_of(name: str, tensor: Tensor, axes: str = "NCDHW") -> dict[str, int]:
    return {f"{name}_{axis}": stride for axis, stride in zip(axes, with_depth(tensor).strides, strict=True)}


def filter_strides(problem: Problem) -> dict[str, int]:
    """A filter has the channels on its first axis."""
    return strides_of("FILTER", problem.w, "CIDHW")


def _offset(tensor: Tensor) -> str:
    axes = zip("ncdhw", with_depth(tensor).shape, with_depth(tensor).strides, strict=True)
    return " + ".join(f"{name} * Index({stride})" for name, size, stride in axes if size > 1) or "0"


def _struct(name: str, axis: Tiling) -> str:
    fields = ", ".join(f"{field.upper()} = {value}" for field, value in asdict(axis).items())
    return f"struct {name} {{ static constexpr int {fields}; }};"
