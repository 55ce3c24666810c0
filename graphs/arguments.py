"""Users' spellings of sizes, dtypes and layouts, checked and turned into the values that graphs hold."""

import operator
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from numbers import Real
from typing import Any

import numpy as np

from tuner.graphs.dtypes import DTYPES, dtype_choices
from tuner.graphs.errors import InputError
from tuner.graphs.tensor import Shape, channels_first, channels_last, packed_strides

# cuDNN holds sizes and strides as signed 64-bit integers.
MAX_INTEGER = 2**63 - 1

_LAYOUTS = {
    **dict.fromkeys(("nhwc", "nwc", "ndhwc", "channels_last"), "channels_last"),
    **dict.fromkeys(("nchw", "ncw", "ncdhw", "channels_first", "row_major"), "channels_first"),
    "column_major": "column_major",
}


def suggestion(word: str, known: Collection[str]) -> str:
    """The way out of an unknown word, to end an error message with."""
    close = get_close_matches(word.lower(), known, n=1, cutoff=0.7)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"


def choice(name: str, value: object, known: Collection[str]) -> str:
    """`value` as it is spelt in `known`."""
    word = str(value).strip().lower().replace("-", "_")
    if word not in known:
        raise InputError(f"{name} {value!r} is not known; {suggestion(word, known)}")
    return word


def dtype_name(dtype: Any, among: Collection[str] = DTYPES) -> str:
    """The name of a dtype given by an alias or as a NumPy, CuPy or PyTorch object."""
    # NumPy reads the builtin `float` as float64, which must not pass for the alias "float".
    text = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    word = text.strip().lower().rpartition(".")[2]
    for name in among:
        if word == name or word in DTYPES[name].spellings:
            return name
    raise InputError(f"dtype {text!r} is not supported; use {dtype_choices(among)}")


def layout_name(layout: object) -> str:
    """One of channels_first, channels_last and column_major."""
    return _LAYOUTS[choice("layout", layout, _LAYOUTS)]


def layout_order(layout: object, rank: int) -> Shape:
    """The axes of a tensor in that layout, from the outermost in memory to the innermost."""
    name = layout_name(layout)
    if name == "channels_first":
        return channels_first(rank)
    least = 3 if name == "channels_last" else 2
    if rank < least:
        raise InputError(f"layout {layout!r} needs at least {least} axes, not {rank}; leave it out")
    return channels_last(rank) if name == "channels_last" else (*range(rank - 2), rank - 1, rank - 2)


def strides_for(shape: Shape, layout: object, strides: Sequence[int] | None) -> Shape | None:
    """The strides that a `layout` or `strides` argument asks for; None where neither is given."""
    if layout is not None and strides is not None:
        raise InputError("give layout or strides, not both")
    if strides is not None:
        return integers("strides", strides, least=0)
    return None if layout is None else packed_strides(shape, layout_order(layout, len(shape)))


def is_sequence(value: object) -> bool:
    return np.ndim(value) > 0 if isinstance(value, np.ndarray) else isinstance(value, list | tuple | range)


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or is_sequence(value) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {number}")
    if number > MAX_INTEGER:
        raise InputError(f"{name} must be below 2**63")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integers(name: str, values: Any, least: int) -> Shape:
    if not is_sequence(values):
        raise InputError(f"{name} must be a sequence of integers, not {values!r}")
    return tuple(integer(f"each entry of {name}", value, least) for value in values)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)


def axis_of(name: str, value: object, rank: int) -> int:
    """An axis counted from the front. A negative `value` counts from the back."""
    axis = integer(name, value, least=-MAX_INTEGER)
    if not -rank <= axis < rank:
        raise InputError(f"{name} {axis} is not one of {rank} axes")
    return axis % rank


def axes_of(name: str, value: Any, rank: int) -> Shape:
    """One axis or several, in the order given."""
    axes = tuple(axis_of(name, each, rank) for each in (value if is_sequence(value) else [value]))
    if len(set(axes)) < len(axes):
        raise InputError(f"{name} {value!r} names an axis twice")
    return axes


def per_axis(name: str, value: Any, axes: int) -> list[Any]:
    """One entry for each spatial axis; as in PyTorch, a single one stands for all."""
    entries = list(value) if is_sequence(value) else [value]
    if len(entries) not in (1, axes):
        raise InputError(
            f"{name} {value!r} has {len(entries)} entries; give one, or one for each of {axes} spatial axes"
        )
    return entries * (axes // len(entries))


def integer_per_axis(name: str, value: Any, axes: int, least: int) -> Shape:
    return tuple(integer(name, entry, least) for entry in per_axis(name, value, axes))
