"""The sizes in one of benchdnn's descriptors, less its name."""

import re
from functools import lru_cache

from tuner.graphs.errors import InputError
from tuner.graphs.problem import Conv, Problem, matmul_shape
from tuner.graphs.readers import shapes
from tuner.graphs.readers.reading import check_axes
from tuner.graphs.readers.spellings import whole_number
from tuner.graphs.tensor import Shape

_PAIR = re.compile(r"_*(g|mb|[io]c|[iokspd][dhw])(-?[0-9]+)_*")
_LEAST = {"p": -(2**31), "d": 0}
# An axis that has only these values is as good as absent.
_UNSAID = {("s", 1), ("p", 0), ("d", 0)}


@lru_cache(maxsize=4096)
def conv_descriptor(
    text: str, batch: int | None, default_batch: int, dtype: str, layouts: shapes.Layouts, transposed: bool
) -> Problem:
    """`batch` overrides the descriptor's own mb, and `default_batch` stands in for it."""
    values = _values(text)
    if missing := [key for key in ("ic", "oc") if key not in values]:
        raise InputError(f"a convolution needs ic and oc; give {', '.join(missing)}")
    channels, out_channels, stated_batch = values.pop("ic"), values.pop("oc"), values.pop("mb", default_batch)
    sizes, taps, conv = _geometry(tuple(values.items()), transposed)
    batch = batch or stated_batch
    if not transposed:
        return shapes.convolution((batch, channels, *sizes), out_channels, taps, conv, dtype, layouts)
    back = shapes.convolution((batch, out_channels, *sizes), channels, taps, conv, dtype, layouts[::-1])
    return Problem("conv_dgrad", back.y, back.w, back.x, conv)


@lru_cache(maxsize=4096)
def _geometry(given: tuple[tuple[str, int], ...], transposed: bool) -> tuple[Shape, Shape, Conv]:
    """The input's spatial sizes, the filter's, and the rest; if `transposed`, of the convolution back."""
    values = dict(given)
    sizes, taps, before, after, stride, dilation = zip(
        *(_axis(values, axis, transposed) for axis in _axes(values)), strict=True
    )
    return sizes, taps, Conv(before, after, stride, dilation, values.get("g", 1))


def _values(text: str) -> dict[str, int]:
    values: dict[str, int] = {}
    place = 0
    while place < len(text):
        pair = _PAIR.match(text, place)
        if not pair:
            raise InputError(
                f"{text[place : place + 20]!r} does not start with a key and a number; "
                "a descriptor is like mb8ic64ih56oc64kh3ph1"
            )
        key, digits = pair.groups()
        if key in values:
            raise InputError(f"{key} is given twice; keep one")
        values[key], place = whole_number(key, digits, _LEAST.get(key[0], 1)), pair.end()
    return values


def _axes(values: dict[str, int]) -> str:
    """Whose keys give each axis: h alone is a square, and d alone a cube."""
    given = {key[-1] for key, value in values.items() if (key[0], value) not in _UNSAID}
    stated = "".join(axis for axis in "dhw" if axis in given)
    if stated in ("", "dh", "dw"):
        raise InputError("give the sizes of w (1-D), of h or h and w (2-D), or of d or d, h and w (3-D)")
    return {"h": "hh", "d": "ddd"}.get(stated, stated)


def _axis(values: dict[str, int], axis: str, transposed: bool) -> Shape:
    """The input's size, the filter's, the padding before and after, the stride and the dilation."""
    size, taps, out, before = (values.get(key + axis) for key in "ikop")
    if size is None or taps is None:
        raise InputError(f"the {axis} axis needs both i{axis} and k{axis}")
    stride, dilation = values.get(f"s{axis}", 1), values.get(f"d{axis}", 0) + 1
    reach = (taps - 1) * dilation + 1
    if out is None:
        pad = before or 0
        if transposed:
            size = whole_number(f"o{axis}", str((size - 1) * stride + reach - 2 * pad), 1)
        return size, taps, pad, pad, stride, dilation
    back = _padding(out, size, reach, stride, before)
    if back and not transposed and stride > 1 and out > size and max(back) < reach:
        raise InputError(
            f"i{axis}{size}, o{axis}{out} and s{axis}{stride} look like a transposed convolution; "
            "put --deconv before it"
        )
    if sides := back if transposed else _padding(size, out, reach, stride, before):
        return out if transposed else size, taps, *sides, stride, dilation
    raise InputError(
        f"o{axis}{out} does not follow from i{axis}{size}, k{axis}{taps}, s{axis}{stride}, "
        f"p{axis}{before or 0} and d{axis}{dilation - 1}; correct it or leave it out"
    )


def _padding(size: int, out: int, reach: int, stride: int, before: int | None) -> tuple[int, int] | None:
    """What gives `out` outputs, the same on both sides if that does."""
    total = (out - 1) * stride + reach - size
    before = max(total, 0) // 2 if before is None else before
    for after in (before, max(total - before, 0)):
        # Outputs may hang over the end and see only padding, but more of that than of the input is a slip.
        if (size + before + after - reach) // stride + 1 == out and after <= max(before, reach - 1 + size):
            return before, after
    return None


@lru_cache(maxsize=4096)
def matmul_descriptor(text: str, dtype: str, transposed: tuple[bool, bool]) -> Problem:
    parts = [part.split("x") for part in text.rstrip("_").split(":")]
    if len(parts) not in (2, 3):
        raise InputError("a matmul's descriptor is like 12x384x64:12x64x384")
    check_axes(max(map(len, parts)))
    a, b, *stated = (tuple([whole_number("a size", size, 1) for size in part]) for part in parts)
    out = matmul_shape(a, b)
    if stated not in ([], [out]):
        raise InputError(f"the result is given as {stated[0]}, but the operands give {out}")
    return shapes.product(a, b, dtype, transposed)
