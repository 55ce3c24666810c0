"""How the depthwise kernels divide a problem among threads, and the prelude that tells them."""

from collections.abc import Mapping, Sequence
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


def tiling(problem: Problem, axis: int, tile: int, taps: int | None = None) -> Tiling:
    """Spatial axis 0 or 1, with all taps or the first few. A data gradient needs whole strides in `tile`."""
    conv = problem.conv
    assert conv
    stride, dilation, padding = conv.stride[axis], conv.dilation[axis], conv.pre_padding[axis]
    inputs, outputs = problem.x.shape[2 + axis], problem.y.shape[2 + axis]
    taps = taps or problem.w.shape[2 + axis]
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


def access_width(tensor: Tensor, ref: Ref, channel_axis: int = 1) -> int:
    """The most neighbouring channels that one aligned access can take."""
    if tensor.strides[channel_axis] != 1:
        return 1
    axes = enumerate(zip(tensor.shape, tensor.strides, strict=True))
    strides = (stride for axis, (size, stride) in axes if axis != channel_axis and size > 1)
    most = gcd(VECTOR_BYTES, ref.offset_bytes) // tensor.item_bytes
    return gcd(most, tensor.shape[channel_axis], *strides)


def lane_count(channels: int, vector: int) -> int:
    """The threads across channels: about a cache line's worth, with few left idle in the last group."""
    if channels <= 64:
        return channels // vector
    return min((64, 32, 48, 40, 24, 16), key=lambda size: ceil_div(channels, size) * (size + 3)) // vector


def resident_blocks(registers: int, threads: int) -> int:
    """How many blocks a multiprocessor's registers hold at once."""
    return max(1, 2**16 // (registers * ceil_div(threads, WARP) * WARP))


def depthwise_code(
    template: str, stage: Depthwise, h: Tiling, w: Tiling, vector: int, constants: Mapping[str, int]
) -> str:
    """The whole code of a kernel. `depthwise.cuh` describes what the prelude defines."""
    problem = stage.problem
    operands = problem.inputs[2:]
    listed = (
        f"F({FIRST_OPERAND + n}, {tensor.dtype}, {min(vector, access_width(tensor, ref))})"
        for n, (tensor, ref) in enumerate(zip(operands, stage.refs[2:-1], strict=True))
    )
    offsets = ["0", *(_offset(tensor) for tensor in (problem.out, *operands))]
    # Half the range leaves room for tiles that overhang their tensor.
    is_large = any(
        max(t.span_bytes // t.item_bytes, t.elements, *t.strides) >= 2**30 for t in problem.tensors
    )
    sizes = {"BATCH": problem.a.shape[0], "CHANNELS": problem.a.shape[1], "VECTOR": vector}
    prelude = [
        "typedef u64 Index; typedef i64 Offset;" if is_large else "typedef u32 Index; typedef int Offset;",
        f"typedef {problem.dtype} Source; typedef {problem.out.dtype} Target;",
        "constexpr bool MOVES_BITS = false;",
        *(
            f"constexpr {'int' if value < 2**31 else 'i64'} {name} = {value};"
            for name, value in {**sizes, **strides_of("SOURCE", problem.a), **constants}.items()
        ),
        _struct("H", h),
        _struct("W", w),
        f"struct Place {{ Index at[{len(offsets)}]; }};",
        f"DEVICE Place place(Index n, Index c, Index h, Index w) {{ return {{{{{', '.join(offsets)}}}}}; }}",
        f"#define FOR_OPERANDS(F) {' '.join(listed)}",
        f"#define EPILOGUE(x, OPERAND) {epilogue_expression(problem.epilogue, FIRST_OPERAND)}",
    ]
    kernel = read_code("place.cuh", "depthwise.cuh", template)
    return "\n".join([read_code("common.cuh", "activations.cuh"), *prelude, kernel])


def strides_of(name: str, tensor: Tensor) -> dict[str, int]:
    return {f"{name}_{axis}": stride for axis, stride in zip("NCHW", tensor.strides, strict=True)}


def _offset(tensor: Tensor) -> str:
    axes = zip("nchw", tensor.shape, tensor.strides, strict=True)
    return " + ".join(f"{name} * Index({stride})" for name, size, stride in axes if size > 1) or "0"


def _struct(name: str, axis: Tiling) -> str:
    fields = ", ".join(f"{field.upper()} = {value}" for field, value in asdict(axis).items())
    return f"struct {name} {{ static constexpr int {fields}; }};"
