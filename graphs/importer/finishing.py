"""Copies what a draft's outputs need into a graph, and gives each value its dtype.

With a `dtype` of 16 bits, products take and give that, and so does what follows from them. Other values stay
in float32: those that come from the inputs alone, as masks and timesteps do, and those that 16 bits may not
hold, until a norm, a softmax or a product takes them.
"""

from collections.abc import Collection, Mapping
from itertools import count

import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.builder import Graph
from tuner.graphs.core import Value
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, numpy_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import Draft
from tuner.graphs.nodes import Node, Source

_SINGLE = "float32"
# Functions that take moderate numbers beyond float16, or whose result has more digits than it holds.
_GROWING = {"pow", "exp", "expm1", "sinh", "cosh", "reciprocal", "sum", "prod", "cumsum", "round"}
_BOUNDED = {"sigmoid", "tanh", "erf", "sin", "cos", "relu6", "hardsigmoid"}
_NORMS = nodes.LayerNorm | nodes.GroupNorm | nodes.BatchNorm | nodes.Softmax


class Finisher:
    def __init__(self, draft: Draft, outputs: Mapping[str, Value], dtype: str | None) -> None:
        self.graph, self._draft, self._dtype = Graph(), draft, dtype
        self.constants: dict[str, np.ndarray] = {}
        self._copies: dict[Source, Value] = {}
        self._converted: dict[tuple[Source, str], Value] = {}
        self._wide: set[Source] = set()  # what must stay in float32
        inputs = [x for x in draft._inputs.values() if not x.constant and x.name not in draft.stand_ins]
        self._names = {each.name for each in inputs} | set(outputs)
        for each in inputs:
            self._copies[each.name] = self.graph.input(
                each.name, each.shape, each.dtype, min_batch=each.min_batch
            )
        for position in _needed(draft, outputs.values()):
            self._copies[position] = self._copy(draft._values[position], draft._nodes[position])
        for name, value in outputs.items():
            if name in draft._inputs:
                name, taken = self._new_name(f"{name}_out"), name
                note = f"The output {taken!r} has the name of an input, so it is called {name!r}."
                draft.notes[note] = None
            copy = self._as(value, self._copies.get(value.source, value).dtype)
            is_input = isinstance(copy.source, str)
            copy = self.graph.cast(copy, copy.dtype) if is_input else copy
            self.graph.output(name, copy, "row_major", dtype=value.dtype)

    def _copy(self, value: Value, node: Node) -> Value:
        operands = self._draft.operands(value)
        if self._dtype is None or isinstance(node, nodes.Literal):
            return self._append(node, [self._as(each, each.dtype) for each in operands])
        dtype, floats = self._dtype, [each for each in operands if each.dtype in FLOAT_DTYPES]
        if isinstance(node, nodes.Product):
            return self._append(
                node, [self._as(each, dtype) if each in floats else self._kept(each) for each in operands]
            )
        if isinstance(node, nodes.Attention):
            return self._append(
                node, [*(self._as(each, dtype) for each in operands[:3]), *map(self._kept, operands[3:])]
            )
        if isinstance(node, nodes.Dequantize):
            return self._append(replace(node, dtype=dtype), list(map(self._kept, operands)))
        if isinstance(node, _NORMS | nodes.Quantize):
            result = self._append(node, list(map(self._kept, operands)))
            narrows = (
                result.dtype in FLOAT_DTYPES and operands[0].source in self._wide and result.dtype != dtype
            )
            return self.graph.cast(result, dtype) if narrows else result
        own = self._own_dtype(value, node, floats)
        if isinstance(node, nodes.Elementwise):
            node = replace(node, dtype=own) if value.dtype in FLOAT_DTYPES else node
        # Arithmetic is in float32 anyway, so only what gives the result its dtype is converted.
        first = isinstance(node, nodes.Binary)
        leading = () if isinstance(node, nodes.Elementwise) else floats[:1] if first else floats

        def operand(each: Value) -> Value:
            is_weight = each.source in self._draft.arrays and each in floats and not self._is_tiny(each)
            return self._as(each, own) if each in leading or is_weight else self._kept(each)

        return self._append(node, list(map(operand, operands)))

    def _own_dtype(self, value: Value, node: Node, floats: list[Value]) -> str:
        """The dtype that a node works in, if it is no product or norm."""
        dtype, function = self._dtype or _SINGLE, self._draft.function(value)
        is_square = function == "mul" and len(set(node.operands)) == 1
        fills = [getattr(node, "value", None)] if isinstance(node, nodes.Pad | nodes.Unary) else []
        widens = function == "cast" and bool(floats) and value.tensor.item_bytes > floats[0].tensor.item_bytes
        narrows = function == "cast" and value.dtype in FLOAT_DTYPES and DTYPES[value.dtype].rounds_sums
        is_table = isinstance(node, nodes.Take) and node.operands[0] in self._draft.arrays
        wide = function in _GROWING or is_square or widens or any(map(self._is_wide, floats))
        wide = wide or not all(self._holds(np.array(each)) for each in fills if isinstance(each, int | float))
        # A floor such as 1e-10 is there to keep a logarithm or a division finite.
        floors = fills if isinstance(node, nodes.Pad) else getattr(node, "bounds", None) or ()
        wide = wide or any(self._underflows(abs(each)) for each in floors if isinstance(each, float))
        wide = wide and function not in _BOUNDED and not (narrows and value.dtype == dtype)
        if wide:
            self._wide.add(value.source)
            return _SINGLE
        computed = (self._copies[each.source] for each in floats if self._draft.array_of(each) is None)
        is_narrow = any(each.dtype == dtype for each in computed) or any(
            v.source in self._wide for v in floats
        )
        return (
            dtype if is_narrow or narrows or (is_table and floats and len(floats[0].shape) > 1) else _SINGLE
        )

    def _is_wide(self, value: Value) -> bool:
        """Whether it is too large, as a mask's -3.4e38 is, or a number too small, as an epsilon is."""
        array = self._draft.array_of(value)
        if array is None:
            return value.source in self._wide
        return not self._holds(array) or (array.size == 1 and self._is_tiny(value))

    def _holds(self, array: np.ndarray) -> bool:
        return _magnitude(array) <= DTYPES[self._dtype or _SINGLE].largest

    def _is_tiny(self, value: Value) -> bool:
        array = self._draft.array_of(value)
        return array is not None and self._underflows(_magnitude(array))

    def _underflows(self, size: float) -> bool:
        row = DTYPES[self._dtype or _SINGLE]
        return row.has_narrow_range and 0 < size < row.smallest / row.roundoff

    def _kept(self, value: Value) -> Value:
        """In the dtype that it was made in. A constant loses nothing."""
        is_float = value.source in self._draft.arrays and value.dtype in FLOAT_DTYPES
        return self._as(value, _SINGLE if is_float else self._copies.get(value.source, value).dtype)

    def _as(self, value: Value, dtype: str) -> Value:
        key, copy = (value.source, dtype), self._copies.get(value.source)
        if key not in self._converted:
            if copy is None:
                self._converted[key] = self._constant(value, dtype)
            else:
                self._converted[key] = copy if copy.dtype == dtype else self.graph.cast(copy, dtype)
        return self._converted[key]

    def _constant(self, value: Value, dtype: str) -> Value:
        array = self._draft.arrays[value.source]
        name = self._new_name(self._draft.labels.get(id(array), ("constant",))[0])
        if dtype != value.dtype and _magnitude(array) > DTYPES[dtype].largest:
            raise InputError(
                f"the weight {name!r} reaches {_magnitude(array):.3g}, which {dtype} does not hold; "
                "use bfloat16, or the file's own dtype"
            )
        with np.errstate(over="ignore"):
            self.constants[name] = array.astype(numpy_dtype(dtype), copy=False)
        return self.graph.input(name, value.shape, dtype, strides=value.tensor.strides, constant=True)

    def _append(self, node: Node, operands: list[Value]) -> Value:
        return self.graph._append(replace(node, operands=tuple(each.source for each in operands)))

    def _new_name(self, wanted: str) -> str:
        names = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
        name = next(each for each in names if each and each not in self._names)
        self._names.add(name)
        return name


def _needed(draft: Draft, outputs: Collection[Value]) -> list[int]:
    needed = {each.source for each in outputs}
    for position in reversed(range(len(draft._nodes))):
        if position in needed:
            needed.update(draft._nodes[position].operands)
    return sorted(each for each in needed if isinstance(each, int))


def _magnitude(array: np.ndarray) -> float:
    """Of the largest finite element."""
    stored = array[tuple(slice(None if step else 1) for step in array.strides)]
    sizes = np.abs(np.asarray(stored, np.float64 if stored.itemsize > 4 else np.float32))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))
