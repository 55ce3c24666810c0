"""From named fields to problems: the one path that every text form of a workload takes."""

import re
from collections.abc import Collection, Iterable, Mapping

from graphs.arguments import choice, dtype_name, integer, per_axis, suggestion
from graphs.describe import describe
from graphs.errors import InputError
from graphs.layers import conv_layer, matmul_layer
from graphs.operations import Padding, bias_axis, with_epilogue
from graphs.problem import Problem
from graphs.tensor import packed
from graphs.workload import DIRECTIONS, Defaults, Item, in_direction

# The direction that each operation's name settles, if any.
OPS = {
    "conv": None,
    "conv_transpose": None,
    "matmul": None,
    "gemm": None,
    "conv_fprop": "fprop",
    "conv_dgrad": "dgrad",
    "conv_wgrad": "wgrad",
}
# Each spatial axis, and the field for the filter's size along it.
_TAPS = {"d": "t", "h": "r", "w": "s"}
_PER_AXIS = ("pad", "stride", "dilation", "output_padding")
_COMMON = ("op", "name", "count", "dtype", "direction", "bias", "residual", "activation")
_CONV = ("n", "c", *_TAPS, "k", *_TAPS.values(), *_PER_AXIS, "groups", "transposed", "layout", *_COMMON)
_CONV += tuple(f"{name}_{axis}" for name in _PER_AXIS for axis in _TAPS)
_MATMUL = ("m", "n", "k", "batch", "trans_a", "trans_b", *_COMMON)
FIELDS = tuple(dict.fromkeys(_CONV + _MATMUL))
_ALIASES = {"g": "groups", "padding": "pad", **{f"padding_{axis}": f"pad_{axis}" for axis in _TAPS}}
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
# Spreadsheets write 64 as 64.0 or 64.00. Three zeros may be a thousands separator, so they do not pass.
_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(\.00?)?")


def field_names(words: Iterable[str], what: str) -> list[str]:
    """The fields that these keys or column headings name. An unknown one may matter, so it is an error."""
    names: list[str] = []
    for word in words:
        name = re.sub(r"[\s-]+", "_", word.strip().lower())
        name = _ALIASES.get(name, name)
        if name not in FIELDS:
            raise InputError(f"unknown {what} {word.strip()[:40]!r}; {suggestion(name, FIELDS)}")
        if name in names:
            raise InputError(f"the {what} {name!r} is given twice; keep one")
        names.append(name)
    return names


def items_from_fields(given: Mapping[str, str], defaults: Defaults, name: str | None = None) -> list[Item]:
    """One item for each direction of the layer that `given` describes.

    An empty field is left unsaid, unless it is part of this convolution's shape.
    """
    fields = _Fields(given)
    is_matmul = "m" in fields or ("m" in fields.empty and "c" not in fields)
    op = choice("op", fields.get("op", "matmul" if is_matmul else "conv"), OPS)
    dtype = dtype_name(fields.get("dtype", defaults.dtype))
    plain = _matmul(fields, dtype) if op in ("matmul", "gemm") else _conv(fields, op, dtype, defaults)
    forward = _with_epilogue(fields, plain)
    direction = _stated_direction(fields, op)
    if forward.epilogue and direction in ("dgrad", "wgrad"):
        raise InputError(f"bias, residual and activation belong to the forward pass, not to {direction}")
    layer = Item(fields.get("name") or name or describe(forward), forward, fields.number("count", 1))
    return in_direction(layer, direction or defaults.direction)


class _Fields(dict[str, str]):
    def __init__(self, given: Mapping[str, str]) -> None:
        super().__init__({name: text.strip() for name, text in given.items() if text.strip()})
        self.empty = given.keys() - self.keys()

    def keep_to(self, known: Collection[str], what: str) -> None:
        if extra := [name for name in self if name not in known]:
            way_out = "its batch size is n" if extra[0] == "batch" else "leave it out"
            raise InputError(f"{extra[0]} does not apply to {what}; {way_out}")

    def require(self, names: Collection[str], what: str) -> None:
        if missing := [name for name in names if name not in self]:
            raise InputError(f"{what} needs {', '.join(names)}; give {', '.join(missing)}")

    def number(self, name: str, default: int = 1) -> int:
        return _integer(name, self[name], least=1) if name in self else default

    def flag(self, name: str) -> bool:
        text = self.get(name, "0")
        word = match[1] if (match := _INTEGER.fullmatch(text)) else text.lower()
        if word not in _FLAGS:
            raise InputError(f"{name} must be 0 or 1 (or false or true), not {text!r}")
        return _FLAGS[word]

    def each_axis(self, name: str, axes: str, default: str) -> list[tuple[str, str]]:
        """The field that speaks for each axis, and its text: `pad_h` wins over `pad=1` or `pad=1x2`."""
        shared = per_axis(name, self.get(name, default).lower().split("x"), len(axes))
        own = (f"{name}_{axis}" for axis in axes)
        return [
            (key, self[key]) if key in self else (name, text) for key, text in zip(own, shared, strict=True)
        ]

    def numbers(self, name: str, axes: str, least: int) -> list[int]:
        return [_integer(key, text, least) for key, text in self.each_axis(name, axes, str(least))]


def _integer(name: str, text: str, least: int) -> int:
    match = _INTEGER.fullmatch(text.strip())
    if not match:
        hint = f", or one for each axis as in {name}=2x1" if name in _PER_AXIS else ""
        raise InputError(f"{name} is {text[:40]!r}; write a whole number in digits alone{hint}")
    return integer(name, int(match[1]), least)


def _stated_direction(fields: _Fields, op: str) -> str | None:
    if "direction" not in fields:
        return OPS[op]
    direction = choice("direction", fields["direction"], (*DIRECTIONS, "all"))
    if OPS[op] not in (None, direction):
        raise InputError(f"{op} contradicts direction={direction}; leave one out")
    return direction


def _matmul(fields: _Fields, dtype: str) -> Problem:
    fields.keep_to(_MATMUL, "a matmul")
    fields.require("mnk", "a matmul")
    m, n, k, batch = map(fields.number, ("m", "n", "k", "batch"))
    return matmul_layer(
        m, n, k, dtype, batch=batch, trans_a=fields.flag("trans_a"), trans_b=fields.flag("trans_b")
    )


def _conv(fields: _Fields, op: str, dtype: str, defaults: Defaults) -> Problem:
    axes = "dhw" if {"d", "t"} & set(fields) else "hw" if {"h", "r"} & set(fields) else "w"
    what, taps = f"a {len(axes)}-D convolution", [_TAPS[axis] for axis in axes]
    absent = {f"{name}_{axis}" for name in _PER_AXIS for axis in _TAPS if axis not in axes}
    fields.keep_to(set(_CONV) - absent, what)
    fields.require(["c", *axes, "k", *taps], what)
    for name in ("n", *(f"{name}_{axis}" for name in ("pad", "stride") for axis in axes)):
        if name in fields.empty and name.partition("_")[0] not in fields:
            raise InputError(f"{name} is empty; fill it in, or take the column out to use the default")
    transposed = fields.flag("transposed") or op == "conv_transpose"
    output_padding = fields.numbers("output_padding", axes, least=0)
    if any(output_padding) and not transposed:
        raise InputError("output_padding applies only to a transposed convolution; add transposed=1")
    return conv_layer(
        (fields.number("n", defaults.batch or 1), *map(fields.number, ("c", *axes))),
        fields.number("k"),
        [fields.number(name) for name in taps],
        dtype,
        Defaults(layout=fields.get("layout", defaults.layout)).layout,
        stride=fields.numbers("stride", axes, least=1),
        padding=_padding(fields, axes),
        dilation=fields.numbers("dilation", axes, least=1),
        groups=fields.number("groups"),
        transposed=transposed,
        output_padding=output_padding,
    )


def _padding(fields: _Fields, axes: str) -> Padding:
    entries = fields.each_axis("pad", axes, "0")
    if {text.lower() for _, text in entries} in ({"same"}, {"valid"}):
        return entries[0][1]
    sides = [[_integer(name, side, least=0) for side in text.split(":")] for name, text in entries]
    return [both[0] if len(both) == 1 else both for both in sides]


def _with_epilogue(fields: _Fields, problem: Problem) -> Problem:
    out, activation = problem.out, fields.get("activation", "none")
    bias = packed((out.shape[bias_axis(problem)],), out.dtype) if fields.flag("bias") else None
    residual = out if fields.flag("residual") else None
    return with_epilogue(problem, bias, residual, None if activation.lower() == "none" else activation)
