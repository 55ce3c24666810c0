"""A norm in words: "group_norm n=1 c=128 h=512 w=512 groups=32 activation=silu"."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs.arguments import layout_order, suggestion
from tuner.graphs.describe import describe
from tuner.graphs.errors import InputError
from tuner.graphs.norm import DEFAULT_EPS, Statistics, norm_problem
from tuner.graphs.readers import spellings
from tuner.graphs.readers.fields import Fields, activation_of
from tuner.graphs.readers.quantised import float_dtype
from tuner.graphs.readers.reading import Reading
from tuner.graphs.tensor import packed
from tuner.graphs.workload import Defaults, Item, in_direction

NORMS = ("group_norm", "instance_norm", "batch_norm")

_OWN_KEYS = ("eps", "weight", "statistics", "parameter_dtype")
_KEYS = ("n", "c", "d", "h", "w", "groups", "bias", "residual", "activation", "slope", *_OWN_KEYS)
_KEYS += ("dtype", "out_dtype", "layout", "direction", "name", "count")  # type: ignore[assignment]


def norm_items(
    kind: str, keys: Sequence[str], values: Sequence[str], reading: Reading, name: str | None
) -> list[Item]:
    fields, defaults = _fields(keys, values), reading.defaults
    fields.keep_to(frozenset(_KEYS) - ({"groups"} if kind != "group_norm" else set()), kind)
    fields.require(["c", "groups"] if kind == "group_norm" else ["c"], kind)
    spatial = [fields.number(axis) for axis in "dhw" if axis in fields]
    shape = (fields.number("n", defaults.batch or 1), fields.number("c"), *spatial)
    layout = Defaults(layout=fields.get("layout", defaults.layout)).layout
    order = layout_order(layout, len(shape)) if spatial else None
    dtype = fields.get("dtype", defaults.dtype)
    x, y, vector = (
        packed(sizes, float_dtype(fields.get(field, dtype)), axes)
        for field, sizes, axes in (
            ("dtype", shape, order),
            ("out_dtype", shape, order),
            ("parameter_dtype", shape[1:2], None),
        )
    )
    weight, bias = (
        vector if each not in fields or fields.flag(each) else None for each in ("weight", "bias")
    )
    word = fields.get("direction", defaults.direction)
    direction = "dgrad" if word in ("bprop", "backward") else spellings.direction_name(word)
    over_batch = kind == "batch_norm"
    # Training needs them: mean and rstd for the backward pass, and the variance for running averages.
    is_training = fields.flag("statistics") if "statistics" in fields else over_batch or direction == "all"
    statistics: Statistics = 0 if not is_training else 3 if over_batch else 2
    forward = norm_problem(
        x,
        fields.number("groups", shape[1]),
        weight,
        bias,
        _eps(fields),
        activation_of(fields),
        x if fields.flag("residual") else None,
        over_batch=over_batch,
        statistics=statistics,
        out=y,
    )
    name = fields.get("name", name)
    items = in_direction(Item(name or "", forward, fields.number("count")), direction)
    return items if name else [replace(item, name=describe(item.problem)) for item in items]


def _fields(keys: Sequence[str], values: Sequence[str]) -> Fields:
    given: dict[str, str] = {}
    for key, value in zip(keys, values, strict=True):
        field = key if key in _KEYS else spellings.field_name(key)
        if field is None:
            raise InputError(f"unknown key {key[:40]!r}; {suggestion(key[:40], _KEYS)}")
        if field in given:
            raise InputError(f"the key {field!r} is given twice; keep one")
        given[field] = value
    return Fields(tuple(given.items()))


def _eps(fields: Fields) -> float:
    try:
        return float(fields.get("eps", DEFAULT_EPS))
    except ValueError:
        raise InputError(f"eps is {fields['eps'][:40]!r}; write a number such as 1e-6") from None
