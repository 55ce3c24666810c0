"""A group as the expression that its kernel evaluates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import product
from math import inf

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.functions import kind_of
from tuner.graphs.model.convolutions import repeats
from tuner.graphs.model.flow import Apply, AttentionWeights, Flow
from tuner.graphs.model.folding import table
from tuner.graphs.model.fused_builder import FusedBuilder
from tuner.graphs.model.groups import Group
from tuner.graphs.model.tasks import Location, Stored, Task
from tuner.graphs.operations import with_rank
from tuner.graphs.tensor import Shape


def task_of(flow: Flow, group: Group, stored: Callable[[int], Stored], targets: Mapping[int, Stored]) -> Task:
    """`stored` says where each operand lies."""
    writer = _Writer(flow, group, stored)
    for member in reversed(group.members):
        writer.compute(member)
        if member in targets:
            writer.store(writer.value(member), *targets[member])
    return Task(*writer.finish())


def copy_task(source: Stored, target: Stored) -> Task:
    builder = FusedBuilder[Location](target.tensor.shape)
    builder.store(builder.load(*source), *target)
    return Task(*builder.finish())


class _Writer(FusedBuilder[Location]):
    """A member's shape broadcasts to the group's. Floats stay in float32 from one member to the next."""

    def __init__(self, flow: Flow, group: Group, stored: Callable[[int], Stored]) -> None:
        super().__init__(group.shape, group.axes)
        self._flow, self._stored = flow, stored
        self._values: dict[int, int] = {}

    def value(self, value: int) -> int:
        if value in self._values:
            return self._values[value]
        number = self._flow.number(value)
        return self.load(*self._stored(value)) if number is None else self.constant(number)

    def compute(self, member: int) -> None:
        result, dtype = self._result(member), self._flow.dtype(member)
        self._values[member] = self.cast(result, dtype) if kind_of(dtype) == "int" else result

    def _result(self, member: int) -> int:
        node, operands = self._flow.nodes[member], self._flow.operands(member)
        values = map(self.value, operands)
        match node:
            case Apply():
                return self._applied(node, *values)
            case nodes.Reduce(function="mean"):
                return self.mean(*values)
            case nodes.Reduce():
                return self.apply(node.function, *values)
            case nodes.CumSum():
                return self.apply("cumsum", *values)
            case nodes.Softmax():
                return self.softmax(next(values), node.log)
            case nodes.LayerNorm():
                y = self.normalize(next(values), node.eps, centre=not node.rms)
                for kind in ["mul"] * node.has_weight + ["add"] * node.has_bias:
                    y = self.apply(kind, y, next(values))
                return y
            case AttentionWeights():
                return self._attention_weights(node, self._index(self._flow.shape(member)), *values)
        return self._gathered(node, self._flow.shape(member), *map(self._stored, operands))

    def _applied(self, node: Apply, x: int, *others: int) -> int:
        if node.step:
            return self.step(node.step, x)
        match node.function:
            case "cast":
                return self.cast(x, node.dtype, truncate=True)
            case "quantize":
                return self.cast(self.apply("div", x, *others), node.dtype)
            case "dequantize":
                return self.apply("mul", x, *others)
            case "additive_mask":
                return self.additive_mask(x, node.dtype)
        return self.apply(node.function, x, *others)

    def _attention_weights(self, node: AttentionWeights, at: Sequence[int], scores: int, *masks: int) -> int:
        scores, never = self.apply("mul", scores, self.constant(float(node.scale))), self.constant(-inf)
        for mask in (*masks, *[self.apply("less_equal", at[3], at[2])] * node.causal):
            keeps = self.holds(mask) == "bool"
            scores = self.apply("where", mask, scores, never) if keeps else self.apply("add", scores, mask)
        return self.softmax(scores, masked_rows_zero=True)

    def _index(self, shape: Shape) -> list[int]:
        """Into a value of this shape."""
        axes = enumerate(shape, -len(shape))
        return [self.index(axis) if size > 1 else self.constant(0) for axis, size in axes]

    def _read(self, x: Stored, at: Sequence[int]) -> int:
        return self.gather(x.tensor, x.location, at, x.offset_bytes)

    def _along(self, x: Stored, axis: int, shape: Shape) -> int:
        """An operand whose axes are those of `shape` from `axis` on."""
        return self.load(*x.seen_as(with_rank(x.tensor, len(shape), axis)))

    def _moved(self, index: int, step: int, start: int) -> int:
        index = index if step == 1 else self.apply("mul", index, self.constant(step))
        return self.apply("add", index, self.constant(start)) if start else index

    def _gathered(self, node: nodes.Operation, shape: Shape, x: Stored, *others: Stored) -> int:
        at = self._index(shape)
        match node:
            case nodes.Slice():
                return self._read(x, list(map(self._moved, at, node.steps, node.starts)))
            case nodes.Indexing():
                (indices,), axis = others, node.axis
                first, count = (axis, indices.tensor.rank) if isinstance(node, nodes.Take) else (0, 1)
                at[axis : axis + count] = [
                    self.wrapped(self._along(indices, first, shape), x.tensor.shape[axis])
                ]
                return self._read(x, at)
            case nodes.Pad():
                return self._padded(node, x, at)
            case nodes.Resize():
                return self._resized(node, x, at, shape)
        assert isinstance(node, nodes.Concat), node
        index, result, start = at[node.axis], self._read(x, at), x.tensor.shape[node.axis]
        for part in others:
            at[node.axis] = self._moved(index, 1, -start)
            result = self.apply(
                "where", self.apply("less", index, self.constant(start)), result, self._read(part, at)
            )
            start += part.tensor.shape[node.axis]
        return result

    def _padded(self, node: nodes.Pad, x: Stored, at: list[int]) -> int:
        sizes = {
            axis: size for axis, size in enumerate(x.tensor.shape) if node.before[axis] + node.after[axis]
        }
        for axis, size in sizes.items():
            at[axis] = self._moved(at[axis], 1, -node.before[axis])
            at[axis] = at[axis] if node.mode == "constant" else self.padded(at[axis], size, node.mode)
        result = self._read(x, at)
        if node.mode != "constant" or node.fill == 0:
            return result
        number = {"bool": bool, "int": int, "float": float}[self.holds(result)]
        for axis, size in sizes.items():
            inside = self.apply("equal", at[axis], self.padded(at[axis], size, "edge"))
            result = self.apply("where", inside, result, self.constant(number(node.fill)))
        return result

    def _resized(self, node: nodes.Resize, x: Stored, at: list[int], shape: Shape) -> int:
        def column(array: np.ndarray, axis: int) -> int:
            return self._along(table(array), axis, shape)

        choices: list[list[tuple[int, int | None]]] = []
        for axis, (indices, weights) in zip(node.axes, node.taps(x.tensor.shape), strict=True):
            if factor := repeats(indices, x.tensor.shape[axis]):
                choices.append([(self.apply("trunc_div", at[axis], self.constant(factor)), None)])
            elif node.mode == "nearest":
                choices.append([(column(indices[:, 0], axis), None)])
            else:
                # One table of each kind, read at the tap's own offset, so that it takes two pointers.
                tables, count = (table(indices), table(weights.astype(np.float32))), indices.shape[1]
                places = ([at[axis], self.constant(tap)] for tap in range(count))
                choices.append(
                    [(self._read(tables[0], place), self._read(tables[1], place)) for place in places]
                )
        terms = []
        for taps in product(*choices):
            for axis, (index, _) in zip(node.axes, taps, strict=True):
                at[axis] = index
            shares = (share for _, share in taps if share is not None)
            terms.append(reduce(partial(self.apply, "mul"), shares, self._read(x, at)))
        return reduce(partial(self.apply, "add"), terms)
