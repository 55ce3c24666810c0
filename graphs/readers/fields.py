"""From named fields to problems: the path that words, tables, TOML and hand-written JSON share."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from math import prod

from msgspec.structs import replace

from tuner.graphs.arguments import choice, per_axis
from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.operations import DEFAULT_SLOPE, activation_step, bias_axis, same_padding
from tuner.graphs.precisions import ONLY_MATMULS_HAVE_ROWS, scale_kinds
from tuner.graphs.problem import Conv, Problem, Step
from tuner.graphs.readers import shapes, spellings
from tuner.graphs.readers.quantised import built_as, check_operands, forward_only, in_dtypes
from tuner.graphs.readers.reading import MAX_AXES, Reading, check_axes
from tuner.graphs.readers.spellings import (
    CONV_FIELDS,
    MATMUL_FIELDS,
    OPS,
    PER_AXIS,
    TAPS,
    entries,
    whole_number,
)
from tuner.graphs.tensor import Shape
from tuner.graphs.workload import Defaults, Item, in_direction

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
_ACTIVATIONS |= {"hard_swish": "hardswish", "hswish": "hardswish", "hardtanh": "clamp:-1:1"}
_ACTIVATIONS |= {"hard_sigmoid": "hardsigmoid", "hsigmoid": "hardsigmoid"}
# What differs from line to line of a long list. All the other fields make up a layer's form.
_SIZES = frozenset(("m", "n", "k", "c", *TAPS, "lda", "ldb", "ldc", *(f"out_{axis}" for axis in TAPS)))

_Given = tuple[tuple[str, str], ...]
_FromSizes = Callable[[dict[str, int]], Problem]


def items_from_fields(given: Mapping[str, str], reading: Reading, name: str | None = None) -> list[Item]:
    """One item for each direction of the layer that `given` describes.

    An empty field is left unsaid, unless it is part of this convolution's shape.
    """
    fields = dict(given)
    name, count = fields.pop("name", "").strip() or name, fields.pop("count", "").strip()
    out_dtype = fields.pop("out_dtype", "").strip()
    scale, out_scale = fields.pop("scale", "").strip(), fields.pop("out_scale", "").strip()
    defaults = reading.defaults
    forward, direction, operands = _layer(tuple(fields.items()), defaults)
    if "tf32" in fields.get("dtype", "").lower():
        reading.remark(spellings.TF32_REMARK)
    layer = Item(name or "", forward, whole_number("count", count, 1) if count else 1)
    [wanted] = forward_only(operands[0], [direction or defaults.direction], reading)
    items = in_direction(layer, wanted)
    if in_8_bits := operands[0] != forward.dtype:
        out_dtype, scale = out_dtype or defaults.out_dtype or "", scale or defaults.scale or ""
    elif not fields.get("dtype", "").strip():
        out_dtype = out_dtype or defaults.out_dtype or ""
    if in_8_bits or out_dtype or scale or out_scale:
        scales = scale_kinds("scale", scale), scale_kinds("out_scale", out_scale)
        if any(scales) and direction in ("dgrad", "wgrad"):
            raise InputError(f"scales belong to the forward pass, not to {direction}")
        if forward.conv and "row" in scales[0] + scales[1]:
            raise InputError(ONLY_MATMULS_HAVE_ROWS)
        dtype = spellings.listed_dtype(out_dtype, of_result=True) if out_dtype else None
        for place, item in enumerate(items):
            problem = in_dtypes(item.problem, operands, dtype, *(scales if item is layer else ()))
            items[place] = replace(item, problem=problem)
    if not name:
        return [replace(item, name=describe(item.problem)) for item in items]
    # A name that was given to a gradient needs no suffix to tell it from the forward problem.
    return [replace(items[0], name=name)] if direction in ("dgrad", "wgrad") else items


class Fields(dict[str, str]):
    def __init__(self, given: _Given) -> None:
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

    def each_axis(self, name: str, axes: str, default: str) -> list[tuple[str, str]]:
        """The field that speaks for each axis, and its text: `pad_h` wins over `pad=1` or `pad=1x2`."""
        shared = per_axis(name, entries(self.get(name, default)), len(axes))
        texts = zip(_OWN_FIELDS[name, axes], shared, strict=True)
        return [(own, self[own]) if own in self else (name, text) for own, text in texts]

    def numbers(self, name: str, axes: str, least: int) -> Shape:
        return tuple([whole_number(key, text, least) for key, text in self.each_axis(name, axes, str(least))])


# A log or a profile repeats the same few layers many times over.
@lru_cache(maxsize=4096)
def _layer(given: _Given, defaults: Defaults) -> tuple[Problem, str | None, tuple[str, ...]]:
    """The forward problem, the direction if the fields state one, and the operands' own dtypes."""
    sizes = {name: text for name, text in given if name in _SIZES and text.strip()}
    form = tuple([pair for pair in given if pair[0] not in sizes])
    build, direction, operands = _form(form, tuple(sizes), defaults)
    return build({name: whole_number(name, text, 1) for name, text in sizes.items()}), direction, operands


@lru_cache(maxsize=4096)
def _form(
    given: _Given, sizes: tuple[str, ...], defaults: Defaults
) -> tuple[_FromSizes, str | None, tuple[str, ...]]:
    """Read all but the values of the `sizes`, once for all the layers that differ in those alone."""
    fields = Fields(given)
    fields.update(dict.fromkeys(sizes, ""))
    is_matmul = "m" in fields or ("m" in fields.empty and "c" not in fields)
    op = spellings.op_name(fields.get("op", "matmul" if is_matmul else "conv"))
    check_operands(operands := spellings.operand_dtypes(fields.get("dtype", defaults.dtype)))
    dtype = built_as(operands[0])
    plain = _matmul(fields, dtype) if op == "matmul" else _conv(fields, op, dtype, defaults)
    if op == "matmul" and _is_column_major(fields):
        operands = operands[::-1]
    has_bias, bias_length = _bias(fields)
    has_residual, activation = fields.flag("residual"), activation_of(fields)
    direction = _stated_direction(fields, op)
    if not (has_bias or has_residual or activation):
        return plain, direction, operands
    if direction in ("dgrad", "wgrad"):
        raise InputError(f"bias, residual and activation belong to the forward pass, not to {direction}")

    def fused(sizes: dict[str, int]) -> Problem:
        problem = plain(sizes)
        if bias_length not in (None, length := problem.out.shape[bias_axis(problem)]):
            raise InputError(f"bias must be 0 or 1, or its length ({length}), not {bias_length}")
        steps = (has_bias and shapes.bias(problem), has_residual and Step("add", problem.out), activation)
        return replace(problem, epilogue=tuple([step for step in steps if isinstance(step, Step)]))

    return fused, direction, operands


def _bias(fields: Fields) -> tuple[bool, int | None]:
    """Whether there is one, and its length where the field gives that, or its shape."""
    text = fields.get("bias", "0")
    if text[0].isalpha():
        return fields.flag("bias"), None
    length = prod(whole_number("bias", size, 0) for size in entries(text)[:MAX_AXES])
    return length > 0, length if length > 1 else None


def _stated_direction(fields: Fields, op: str) -> str | None:
    if "direction" not in fields:
        return OPS[op]
    direction = spellings.direction_name(fields["direction"])
    if OPS[op] not in (None, direction):
        raise InputError(f"{op} contradicts direction={direction}; leave one out")
    return direction


def _matmul(fields: Fields, dtype: str) -> _FromSizes:
    fields.keep_to(_MATMUL, "a matmul")
    fields.require("mnk", "a matmul")
    shared = _batch(fields, "batch")
    a, b = (_batch(fields, name) or (() if shared == (1,) else shared) for name in ("batch_a", "batch_b"))
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if shared and prod(shared) != (products := prod(map(max, a, b))):
        raise InputError(
            f"batch is {fields['batch']}, but batch_a and batch_b make {products} products; leave it out"
        )
    transposed = fields.flag("trans_a"), fields.flag("trans_b")
    is_turned = _is_column_major(fields)

    def build(sizes: dict[str, int]) -> Problem:
        m, n, k = sizes["m"], sizes["n"], sizes["k"]
        lda, ldb, ldc = sizes.get("lda"), sizes.get("ldb"), sizes.get("ldc")
        if is_turned:
            return shapes.product((*b, n, k), (*a, k, m), dtype, transposed[::-1], (ldb, lda, ldc))
        return shapes.product((*a, m, k), (*b, k, n), dtype, transposed, (lda, ldb, ldc))

    return build


def _is_column_major(fields: Fields) -> bool:
    layout = choice("a matmul's layout", fields.get("layout", "row_major"), ("row_major", "column_major"))
    return layout == "column_major"


def _batch(fields: Fields, name: str) -> Shape:
    if name not in fields:
        return ()
    sizes = entries(fields[name])
    check_axes(len(sizes) + 2)
    return tuple(whole_number(name, size, 1) for size in sizes)


def _conv(fields: Fields, op: str, dtype: str, defaults: Defaults) -> _FromSizes:
    axes = "dhw" if "d" in fields or "t" in fields else "hw" if "h" in fields or "r" in fields else "w"
    what = f"a {len(axes)}-D convolution"
    fields.keep_to(_CONV[axes], what)
    fields.require(["c", *axes, "k", *(() if "kernel" in fields else _OWN_FIELDS["kernel", axes])], what)
    if "kernel" in fields and (own := [name for name in TAPS.values() if name in fields]):
        raise InputError(f"kernel and {own[0]} both give the filter's size; keep one (a stride is stride)")
    _check_empty(fields, axes)
    transposed = fields.flag("transposed") or op == "conv_transpose"
    output_padding = fields.numbers("output_padding", axes, least=0)
    if any(output_padding) and not transposed:
        raise InputError("output_padding applies only to a transposed convolution; add transposed=1")
    batch, taps = fields.number("batch", defaults.batch or 1), fields.numbers("kernel", axes, least=1)
    geometry, layouts = (
        _geometry(fields, axes, taps, transposed),
        _layouts(fields.get("layout", defaults.layout)),
    )
    extra = output_padding if transposed else None
    stated = [(axis, name) for axis, name in enumerate(_OWN_FIELDS["out", axes], start=2) if name in fields]

    def build(sizes: dict[str, int]) -> Problem:
        x_shape = (sizes.get("n", batch), sizes["c"], *[sizes[axis] for axis in axes])
        if "batch" in fields and x_shape[0] != batch:
            raise InputError("n and batch both give a convolution's batch size, and they differ; keep one")
        problem = shapes.convolution(x_shape, sizes["k"], taps, geometry(x_shape[2:]), dtype, layouts, extra)
        for axis, name in stated:
            if sizes[name] != (size := problem.out.shape[axis]):
                raise InputError(f"{name} is {sizes[name]}, but the rest gives {size}; check pad and stride")
        return problem

    return build


def _check_empty(fields: Fields, axes: str) -> None:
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


def _geometry(fields: Fields, axes: str, taps: Shape, transposed: bool) -> Callable[[Shape], Conv]:
    """From the input's spatial sizes, which only the padding "same" depends on."""
    stride, dilation = fields.numbers("stride", axes, least=1), fields.numbers("dilation", axes, least=1)
    pads, groups = fields.each_axis("pad", axes, "0"), fields.number("groups")
    words = {text.lower() for _, text in pads}
    if words != {"same"}:
        sides = [_sides(name, "0" if words == {"valid"} else text) for name, text in pads]
        before, after = zip(*sides, strict=True)
        conv = Conv(before, after, stride, dilation, groups)
        return lambda _: conv
    if transposed:
        raise InputError("padding 'same' is not defined for a transposed convolution; give numbers")

    def same(sizes: Shape) -> Conv:
        totals = list(map(same_padding, sizes, taps, stride, dilation))
        return Conv(
            tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals), stride, dilation, groups
        )

    return same


def _sides(name: str, text: str) -> tuple[int, int]:
    before, colon, after = text.partition(":")
    return whole_number(name, before, 0), whole_number(name, after if colon else before, 0)


def activation_of(fields: Fields) -> Step | None:
    word = fields.get("activation", "none")[:60].lower()
    named = _ACTIVATIONS.get(word, word)
    step = activation_step(named) if named else None
    if step is None or step.kind != "leaky_relu":
        if "slope" in fields:
            raise InputError("slope applies only to activation=leaky_relu; leave it out")
        return step
    try:
        slope = float(fields["slope"].replace(",", ".")) if "slope" in fields else DEFAULT_SLOPE
    except ValueError:
        raise InputError(f"slope is {fields['slope'][:40]!r}; write a number such as 0.1") from None
    return replace(step, value=slope)
