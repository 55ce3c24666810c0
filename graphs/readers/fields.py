"""From named fields to problems: the path that words, tables, TOML and hand-written JSON share."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from msgspec.structs import replace

from graphs.arguments import per_axis
from graphs.describe import describe
from graphs.errors import InputError
from graphs.operations import with_epilogue
from graphs.problem import Conv, Problem, Step
from graphs.readers import shapes, spellings
from graphs.readers.reading import Reading, check_axes
from graphs.readers.spellings import CONV_FIELDS, MATMUL_FIELDS, OPS, PER_AXIS, TAPS, entries, whole_number
from graphs.tensor import Shape
from graphs.workload import Defaults, Item, in_direction

_MATMUL = frozenset(MATMUL_FIELDS)
_CONV = {
    axes: frozenset(CONV_FIELDS)
    - {f"{name}_{axis}" for name in (*PER_AXIS, "out") for axis in TAPS if axis not in axes}
    for axes in ("w", "hw", "dhw")
}
_OWN_FIELDS = {
    (name, axes): [TAPS[axis] if name == "kernel" else f"{name}_{axis}" for axis in axes]
    for name in (*PER_AXIS, "kernel", "out")
    for axes in _CONV
}
_ACTIVATIONS = {"swish": "silu", "leakyrelu": "leaky_relu", "none": None, "identity": None, "linear": None}


def items_from_fields(given: Mapping[str, str], reading: Reading, name: str | None = None) -> list[Item]:
    """One item for each direction of the layer that `given` describes.

    An empty field is left unsaid, unless it is part of this convolution's shape.
    """
    fields = dict(given)
    name, count = fields.pop("name", "").strip() or name, fields.pop("count", "").strip()
    forward, direction = _layer(tuple(fields.items()), reading.defaults)
    if "tf32" in fields.get("dtype", "").lower():
        reading.remark(spellings.TF32_REMARK)
    layer = Item(name or describe(forward), forward, whole_number("count", count, 1) if count else 1)
    items = in_direction(layer, direction or reading.defaults.direction)
    # A name that was given to a gradient needs no suffix to tell it from the forward problem.
    return [replace(items[0], name=layer.name)] if name and direction in ("dgrad", "wgrad") else items


class _Fields(dict[str, str]):
    def __init__(self, given: tuple[tuple[str, str], ...]) -> None:
        super().__init__({name: word for name, text in given if (word := text.strip())})
        self.empty = [name for name, _ in given if name not in self] if len(self) < len(given) else []

    def keep_to(self, known: frozenset[str], what: str) -> None:
        if not known.issuperset(self):
            extra = next(name for name in self if name not in known)
            raise InputError(f"{extra} does not apply to {what}; leave it out")

    def require(self, names: Collection[str], what: str) -> None:
        if missing := [name for name in names if name not in self]:
            raise InputError(f"{what} needs {', '.join(names)}; give {', '.join(missing)}")

    def number(self, name: str, default: int = 1) -> int:
        return whole_number(name, self[name], 1) if name in self else default

    def flag(self, name: str) -> bool:
        return name in self and spellings.flag(name, self[name])

    def each_axis(self, name: str, axes: str, default: str) -> tuple[tuple[str, str], ...]:
        """The field that speaks for each axis, and its text: `pad_h` wins over `pad=1` or `pad=1x2`."""
        return _each_axis(name, axes, self.get(name, default), *map(self.get, _OWN_FIELDS[name, axes]))

    def numbers(self, name: str, axes: str, least: int) -> Shape:
        return _numbers(self.each_axis(name, axes, str(least)), least)


@lru_cache(maxsize=1024)
def _each_axis(name: str, axes: str, shared: str, *own: str | None) -> tuple[tuple[str, str], ...]:
    texts = zip(_OWN_FIELDS[name, axes], own, per_axis(name, entries(shared), len(axes)), strict=True)
    return tuple((key, text) if text else (name, other) for key, text, other in texts)


@lru_cache(maxsize=1024)
def _numbers(texts: tuple[tuple[str, str], ...], least: int) -> Shape:
    return tuple(whole_number(name, text, least) for name, text in texts)


# A log or a profile repeats the same few layers many times over.
@lru_cache(maxsize=4096)
def _layer(given: tuple[tuple[str, str], ...], defaults: Defaults) -> tuple[Problem, str | None]:
    """The forward problem, and the direction if the fields state one."""
    fields = _Fields(given)
    is_matmul = "m" in fields or ("m" in fields.empty and "c" not in fields)
    op = spellings.op_name(fields.get("op", "matmul" if is_matmul else "conv"))
    dtype = spellings.listed_dtype(fields.get("dtype", defaults.dtype))
    plain = _matmul(fields, dtype) if op == "matmul" else _conv(fields, op, dtype, defaults)
    forward = _with_epilogue(fields, plain)
    direction = _stated_direction(fields, op)
    if forward.epilogue and direction in ("dgrad", "wgrad"):
        raise InputError(f"bias, residual and activation belong to the forward pass, not to {direction}")
    return forward, direction


def _stated_direction(fields: _Fields, op: str) -> str | None:
    if "direction" not in fields:
        return OPS[op]
    direction = spellings.direction_name(fields["direction"])
    if OPS[op] not in (None, direction):
        raise InputError(f"{op} contradicts direction={direction}; leave one out")
    return direction


def _matmul(fields: _Fields, dtype: str) -> Problem:
    fields.keep_to(_MATMUL, "a matmul")
    fields.require("mnk", "a matmul")
    m, n, k = map(fields.number, "mnk")
    shared = _batch(fields, "batch")
    a, b = (_batch(fields, name) or (() if shared == (1,) else shared) for name in ("batch_a", "batch_b"))
    return shapes.product(
        (*(1,) * (len(b) - len(a)), *a, m, k),
        (*(1,) * (len(a) - len(b)), *b, k, n),
        dtype,
        (fields.flag("trans_a"), fields.flag("trans_b")),
        [fields.number(name) if name in fields else None for name in ("lda", "ldb", "ldc")],
    )


def _batch(fields: _Fields, name: str) -> Shape:
    if name not in fields:
        return ()
    sizes = entries(fields[name])
    check_axes(len(sizes) + 2)
    return tuple(whole_number(name, size, 1) for size in sizes)


def _conv(fields: _Fields, op: str, dtype: str, defaults: Defaults) -> Problem:
    axes = "dhw" if "d" in fields or "t" in fields else "hw" if "h" in fields or "r" in fields else "w"
    what = f"a {len(axes)}-D convolution"
    fields.keep_to(_CONV[axes], what)
    fields.require(["c", *axes, "k", *(() if "kernel" in fields else _OWN_FIELDS["kernel", axes])], what)
    if "n" in fields and "batch" in fields and fields.number("n") != fields.number("batch"):
        raise InputError("n and batch both give a convolution's batch size, and they differ; keep one")
    if "kernel" in fields and (own := [name for name in TAPS.values() if name in fields]):
        raise InputError(f"kernel and {own[0]} both give the filter's size; keep one (a stride is stride)")
    _check_empty(fields, axes)
    transposed = fields.flag("transposed") or op == "conv_transpose"
    output_padding = fields.numbers("output_padding", axes, least=0)
    if any(output_padding) and not transposed:
        raise InputError("output_padding applies only to a transposed convolution; add transposed=1")
    batch = fields.number("n" if "n" in fields else "batch", defaults.batch or 1)
    x_shape, taps = (batch, *map(fields.number, ("c", *axes))), fields.numbers("kernel", axes, least=1)
    conv = _geometry(fields, axes, x_shape[2:], taps, transposed)
    layouts = _layouts(fields.get("layout", defaults.layout))
    extra = output_padding if transposed else None
    problem = shapes.convolution(x_shape, fields.number("k"), taps, conv, dtype, layouts, extra)
    for name, size in zip(_OWN_FIELDS["out", axes], problem.out.shape[2:], strict=True):
        if name in fields and fields.number(name) != size:
            raise InputError(f"{name} is {fields[name]}, but the rest gives {size}; check pad and stride")
    return problem


def _check_empty(fields: _Fields, axes: str) -> None:
    for name in fields.empty:
        whole, _, axis = name.partition("_")
        if name in ("n", "batch"):
            is_needed = "n" not in fields and "batch" not in fields
        else:
            is_needed = whole in ("pad", "stride") and axis != "" and axis in axes and whole not in fields
        if is_needed:
            raise InputError(f"{name} is empty; fill it in, or take the column out to use the default")


@lru_cache(maxsize=64)
def _layouts(text: str) -> shapes.Layouts:
    names = [Defaults(layout=word.rpartition(".")[2]).layout for word in text.split(":", 3)]
    if len(names) not in (1, 3):
        raise InputError(f"layout {text[:40]!r} must be one layout, or those of input:filter:output")
    x, w, y = names * (3 // len(names))
    return x, w, y


def _geometry(fields: _Fields, axes: str, sizes: Shape, taps: Shape, transposed: bool) -> Conv:
    stride, dilation = fields.numbers("stride", axes, least=1), fields.numbers("dilation", axes, least=1)
    pads = fields.each_axis("pad", axes, "0")
    words = {text.lower() for _, text in pads}
    if words == {"same"}:
        if transposed:
            raise InputError("padding 'same' is not defined for a transposed convolution; give numbers")
        totals = map(shapes.same_padding, sizes, taps, stride, dilation)
        sides = [(total // 2, total - total // 2) for total in totals]
    else:
        sides = [_sides(name, "0" if words == {"valid"} else text) for name, text in pads]
    before, after = zip(*sides, strict=True)
    return Conv(before, after, stride, dilation, fields.number("groups"))


@lru_cache(maxsize=256)
def _sides(name: str, text: str) -> tuple[int, int]:
    before, colon, after = text.partition(":")
    return whole_number(name, before, 0), whole_number(name, after if colon else before, 0)


def _with_epilogue(fields: _Fields, problem: Problem) -> Problem:
    if fields.flag("bias"):
        problem = shapes.with_bias(problem)
    if fields.flag("residual"):
        problem = with_epilogue(problem, residual=problem.out)
    word = fields.get("activation", "none")[:40].lower()
    if activation := _ACTIVATIONS.get(word, word):
        problem = with_epilogue(problem, activation=activation)
    if "slope" not in fields:
        return problem
    if not activation or problem.epilogue[-1].kind != "leaky_relu":
        raise InputError("slope applies only to activation=leaky_relu; leave it out")
    try:
        slope = float(fields["slope"].replace(",", "."))
    except ValueError:
        raise InputError(f"slope is {fields['slope'][:40]!r}; write a number such as 0.1") from None
    return replace(problem, epilogue=(*problem.epilogue[:-1], Step("leaky_relu", value=slope)))
