"""The max pooling kernel's code and launch."""

from math import gcd, prod

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.tensor import Shape, Tensor
from tuner.providers.kernels.compiler import KernelSource, read_code
from tuner.providers.kernels.indexing import VECTOR_BYTES

_THREADS = 128
_MOST_UNROLLED = 9

_AS_FLOAT = """typedef float Held;
#define LOWEST __uint_as_float(0xff800000u)
#define HOLD to_float
#define STORE from_float<Element>"""
# Converting each tap to a float would take longer than reading it.
_AS_INTEGER = """typedef decltype(+Element()) Held;
#define LOWEST Held(1ull << (8 * sizeof(Held) - 1))
#define HOLD Held
#define STORE Element"""


def max_pool_source(pooling: MaxPooling) -> KernelSource:
    window, missing = pooling.window, 5 - pooling.source.rank
    source, target = (
        tensor.merged([0], [1], *[[]] * missing, *([axis] for axis in range(2, tensor.rank)))
        for tensor in (pooling.source, pooling.target)
    )
    assert source and target
    vector = gcd(_vector(source), _vector(target))
    sizes = [size // vector if axis == 1 else size for axis, size in enumerate(target.shape)]
    constants = {
        "THREADS": _THREADS,
        "VECTOR": vector,
        "COUNT": prod(sizes),
        "UNROLL": min(prod(window.size), _MOST_UNROLLED),
        **_by_axis("SOURCE", source.strides),
        **_by_axis("TARGET", target.strides),
        **_by_axis("SIZE", source.shape[2:]),
        **_by_axis("TAPS", (1,) * missing + window.size),
        **_by_axis("STRIDE", (1,) * missing + window.stride),
        **_by_axis("DILATION", (1,) * missing + window.dilation),
        **_by_axis("PADDING", (0,) * missing + window.padding),
    }
    steps = {
        axis: prod(sizes[a] for a in target.order[place + 1 :]) for place, axis in enumerate(target.order)
    }
    digits = ", ".join(f"Offset(index / {steps[axis]} % {sizes[axis]})" for axis in range(5))
    wide = max(source.span_bytes, target.span_bytes, *constants.values()) >= 2**30
    prelude = [
        f"typedef {source.dtype} Element;",
        _AS_INTEGER if DTYPES[source.dtype].is_integer else _AS_FLOAT,
        f"#define IN_WORDS {int(DTYPES[source.dtype].is_signed_byte and vector % 4 == 0)}",
        f"typedef {'i64' if wide else 'int'} Offset;",
        *(f"constexpr Offset {name} = {value};" for name, value in constants.items()),
        "struct Index { Offset n, c, d, h, w; };",
        f"DEVICE Index locate({'u64' if wide else 'u32'} index) {{ return {{{digits}}}; }}",
    ]
    code = "\n".join([read_code("common.cuh"), *prelude, read_code("pool.cu")])
    return KernelSource(code, "max_pool", (-(-prod(sizes) // _THREADS), 1, 1), (_THREADS, 1, 1), waits=True)


def _vector(tensor: Tensor) -> int:
    """How many channels one aligned access can move."""
    if tensor.strides[1] != 1:
        return 1
    others = (tensor.strides[axis] for axis in (0, 2, 3, 4) if tensor.shape[axis] > 1)
    return gcd(VECTOR_BYTES // tensor.item_bytes, tensor.shape[1], *others)


def _by_axis(name: str, values: Shape) -> dict[str, int]:
    return {f"{name}_{axis}": value for axis, value in zip("NCDHW"[-len(values) :], values, strict=True)}
