"""The first pass: a graph's nodes in fewer kinds, and in the forms that run best."""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite, prod

import numpy as np
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.functions import kind_of
from tuner.graphs.model import convolutions
from tuner.graphs.model.cropping import Box, cropped, whole
from tuner.graphs.model.flow import (
    Apply,
    AttentionWeights,
    Checked,
    Flow,
    Given,
    NormScale,
    Notes,
    Rearranging,
    operands_of,
)
from tuner.graphs.model.tasks import dense
from tuner.graphs.model.work import Attention, mask_dtype
from tuner.graphs.nodes import Document, Operation, Source
from tuner.graphs.problem import Step
from tuner.graphs.tensor import Shape, Tensor, packed

_NEUTRAL = {"scale": 1, "mul": 1, "div": 1, "add": 0, "sub": 0}
_MOST_TAPS = 16  # that one kernel of a resize reads for each element, if it has several axes


def simplified(
    graph: Document, tensors: Mapping[Source, Tensor], fuses: Callable[[Attention], bool], notes: Notes
) -> Flow:
    flow = _Simplifier(fuses, notes)
    values: dict[Source, int] = {
        each.name: flow.add(Given((), each.name, dense(tensors[each.name]), each.constant))
        for each in graph.inputs
    }
    boxes: dict[Source, Box] = {each.name: whole(each.shape) for each in graph.inputs}
    for position, box, parts in reversed(list(cropped(graph, tensors))):
        node, boxes[position] = graph.nodes[position], box
        operands = [values[each] for each in node.operands]
        if parts:
            operands = list(map(flow.part, operands, (boxes[each] for each in node.operands), parts))
        if parts and isinstance(node, nodes.Slice | nodes.Take):
            values[position] = flow.reshape(operands[0], tensors[position].shape)
        else:
            values[position] = flow.put(replace(node, operands=tuple(operands)))
    for output in graph.outputs:
        value = values[output.source]
        flow.outputs[output.name] = flow.stored(value, output.dtype or flow.dtype(value))
    return flow


class _Simplifier(Flow):
    """Broadcasts and dequantisation are put off for as long as they can be, as both make a value larger."""

    def __init__(self, fuses: Callable[[Attention], bool], notes: Notes) -> None:
        super().__init__()
        self._fuses, self._notes = fuses, notes

    def put(self, node: Operation) -> int:
        """The value of a node, however it is then computed."""
        x, *others = operands_of(node) or (-1,)
        match node:
            case nodes.Literal():
                return self._literal(node)
            case nodes.Reshape():
                return self.reshape(x, node.shape)
            case nodes.Transpose():
                return self.transpose(x, node.axes)
            case nodes.Expand():
                return self.expand(x, node.shape)
            case nodes.Slice():
                return self._slice(node, x)
            case nodes.Binary():
                other = others[0] if node.axis is None else self._along(others[0], node.axis, x)
                return self._pointwise(Apply((x, other), node.op, self.dtype(x)))
            case nodes.Unary():
                return self._pointwise(Apply((x,), node.function, self.dtype(x), node.step([])))
            case nodes.Elementwise():
                return self._pointwise(Apply(node.operands, node.function, node.dtype))
            case nodes.Scaling():
                return self._pointwise(Apply((x, self._scale(node, x, *others)), node.op, node.dtype))
            case Apply():
                return self._pointwise(node)
            case nodes.BatchNorm():
                return self._batch_norm(node, x)
            case nodes.Matmul():
                return self._matmul(node, x, *others)
            case nodes.ConvFprop():
                return self.add(convolutions.absorbing(self, node))
            case nodes.Pool():
                return self._pool(node, x)
            case nodes.Take():
                return self._take(node, x, *others)
            case nodes.Concat():
                return self._concat(node)
            case nodes.Resize():
                return self._resize(node, x)
            case nodes.Attention():
                return self._attention(node, x, *others)
            case nodes.Pad() if not any(node.before + node.after):
                return x
        return self.add(node)

    def stored(self, value: int, dtype: str) -> int:
        """An output in its dtype. It is rounded as a problem's result is, where a cast would truncate."""
        if self.dtype(value) != dtype and DTYPES[dtype].is_signed_byte:
            return self.put(Apply((value, self.literal(1)), "quantize", dtype))
        if kind_of(dtype) == "int" and not DTYPES[self.dtype(value)].is_integer:
            value = self.put(Apply((value,), "round", "float32"))
        return self.put(Apply((value,), "cast", dtype))

    def part(self, value: int, holds: Box, box: Box) -> int:
        starts = tuple(inner.start - outer.start for inner, outer in zip(box, holds, strict=True))
        return self.put(nodes.Slice((value,), starts, (1,) * len(box), tuple(map(len, box))))

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        below = self._below(value, nodes.Reshape((value,), tuple(shape)))
        return super().reshape(value, shape) if below is None else below

    def transpose(self, value: int, axes: Shape) -> int:
        below = self._below(value, nodes.Transpose((value,), axes))
        return super().transpose(value, axes) if below is None else below

    def _below(self, value: int, view: Rearranging) -> int | None:
        """A view of a broadcast or dequantised value, as that of a view."""
        node = self.nodes[value]
        if not isinstance(node, nodes.Expand) and self.function(value) != "dequantize":
            return None
        moved = [self.rearranged(each, view, self.shape(value)) for each in operands_of(node)]
        operands = tuple(each for each in moved if each is not None)
        if len(operands) < len(moved):
            return None
        if isinstance(node, nodes.Expand):
            return self.expand(operands[0], view.infer([self.tensors[value]]).shape)
        return self.add(replace(node, operands=operands))

    def _in_8_bits(self, node: Operation) -> int | None:
        """A node that only picks among values, run before they are dequantised if they share a scale."""
        parts = operands_of(node)
        if any(self.function(part) != "dequantize" for part in parts):
            return None
        narrow, scales = zip(*map(self.operands, parts), strict=True)
        dtype, *other_dtypes = set(map(self.dtype, narrow))
        if other_dtypes or len(set(scales)) > 1 or not self.is_positive(scales[0]):
            return None
        if self.tensors[narrow[0]].item_bytes > 1:
            return None
        picked = replace(node, operands=narrow, **({"dtype": dtype} if isinstance(node, Apply) else {}))
        return self.apply("dequantize", self.put(picked), scales[0], dtype=self.dtype(parts[0]))

    def _picking(self, node: Operation) -> int:
        narrow = self._in_8_bits(node)
        return self.add(node) if narrow is None else narrow

    def _along(self, vector: int, axis: int, x: int) -> int:
        return self.along(vector, axis, len(self.shape(x)))

    def _literal(self, node: nodes.Literal) -> int:
        """As a broadcast along the axes where it only repeats itself, as the masks of exporters do."""
        array = node.array
        for axis in range(array.ndim):
            first = array.take([0], axis)
            array = first if np.broadcast_to(first, array.shape).tobytes() == array.tobytes() else array
        return self.expand(self.literal(array, node.dtype), node.shape)

    def _slice(self, node: nodes.Slice, x: int) -> int:
        steps = tuple(step if size > 1 else 1 for step, size in zip(node.steps, node.shape, strict=True))
        if node.shape == self.shape(x) and set(steps) <= {1}:
            return x
        return self._picking(replace(node, steps=steps))

    def _scale(self, node: nodes.Scaling, x: int, scale: int) -> int:
        if node.axis is not None and prod(self.shape(scale)) > 1:
            return self._along(scale, node.axis, x)
        scale = self.reshape(scale, ())
        if self.constant[scale] and not self.constant[x] and self.number(scale) is None:
            return self.add(Checked((scale,), "scale", self.dtype(scale)))
        return scale

    def _pointwise(self, node: Apply) -> int:
        shape = node.infer([self.tensors[each] for each in operands_of(node)]).shape
        node = replace(node, operands=tuple(map(self.unexpanded, operands_of(node))))
        x, *others = operands_of(node)
        if self.dtype(x) == node.dtype and (node.function == "cast" or self._changes_nothing(node, *others)):
            value = x
        elif node.function == "quantize":
            value = self._quantize(node, x, *others)
        elif node.function == "relu":
            value = self._picking(node)
        else:
            value = self.add(self._as_scaling(node) or node)
        return self.expand(value, shape)

    def _changes_nothing(self, node: Apply, *others: int) -> bool:
        numbers = node.step.numbers if node.step else tuple(map(self.number, others))
        return numbers == (_NEUTRAL.get(node.function, "none"),)

    def _as_scaling(self, node: Apply) -> Apply | None:
        if node.function == "mul" and kind_of(node.dtype) == "float":
            for x, factor in (operands_of(node), operands_of(node)[::-1]):
                if (number := self.number(factor)) is not None and isfinite(number):
                    return Apply((x,), "scale", node.dtype, Step("scale", value=number))
        return None

    def _quantize(self, node: Apply, x: int, scale: int) -> int:
        producer = self.nodes[x]
        if self.function(x) == "dequantize" and self.is_positive(scale):
            narrow, own_scale = self.operands(x)
            if (self.dtype(narrow), own_scale) == (node.dtype, scale):
                return narrow
        if isinstance(producer, nodes.Concat) and not self.shape(scale):
            parts = self.operands(x)
            if all(self.function(part) == "dequantize" for part in parts):
                narrowed = (self.put(replace(node, operands=(part, scale))) for part in parts)
                return self.put(replace(producer, operands=tuple(narrowed)))
        return self.add(node)

    def _batch_norm(self, node: nodes.BatchNorm, x: int) -> int:
        given = {role: self._along(int(vector), 1, x) for role, vector in node.parameters.items()}
        scale = self.add(
            NormScale(tuple(given[role] for role in ("variance", "weight") if role in given), node.eps)
        )
        bias = given["bias"] if node.has_bias else self.literal(0)
        shift = self.fitted(self.apply("sub", bias, self.apply("mul", given["mean"], scale)), "float32")
        return self.apply("add", self.apply("mul", x, scale, dtype=self.dtype(x)), shift, dtype=self.dtype(x))

    def _matmul(self, node: nodes.Matmul, a: int, b: int) -> int:
        """Where one matrix serves the whole batch, the batch is just more rows."""
        *batch, length, columns = self.shape(b)
        if prod(batch) > 1:
            return self.add(node)
        shape = node.infer([self.tensors[a], self.tensors[b]]).shape
        flat = self.reshape(a, (prod(shape[:-1]), length)), self.reshape(b, (length, columns))
        return self.reshape(self.add(replace(node, operands=flat)), shape)

    def _pool(self, node: nodes.Pool, x: int) -> int:
        window, shape = node.window, self.shape(x)
        covers = all(
            taps - pad >= size for taps, pad, size in zip(window.size, window.padding, shape[2:], strict=True)
        )
        once = prod(window.output_shape(shape)[2:]) == 1 and set(window.dilation) == {1}
        if not (covers and once and kind_of(self.dtype(x)) == "float"):
            return self.add(node) if isinstance(node, nodes.AvgPool) else self._picking(node)
        axes = tuple(range(2, len(shape)))
        if not isinstance(node, nodes.AvgPool):
            return self.add(nodes.Reduce((x,), "max", axes))
        share = prod(shape[2:]) / prod(count for (count,) in window.counts(shape, node.count_include_pad))
        return self.put(nodes.Unary((self.add(nodes.Reduce((x,), "mean", axes)),), "scale", share))

    def _take(self, node: nodes.Take, x: int, indices: int) -> int:
        shape, axis = node.infer([self.tensors[x], self.tensors[indices]]).shape, node.axis
        known, own = self.nodes[indices], self.shape(x)
        if isinstance(known, nodes.Literal):
            at = known.array.reshape(-1).astype(np.int64)
            at = np.where(at < 0, at + own[axis], at)
            step, *other_steps = set(np.diff(at).tolist()) or {1}
            if step > 0 and not other_steps and at[0] >= 0 and at[-1] < own[axis]:
                starts, steps, sizes = [0] * len(own), [1] * len(own), list(own)
                starts[axis], steps[axis], sizes[axis] = int(at[0]), step, len(at)
                return self.reshape(self.put(nodes.Slice((x,), *map(tuple, (starts, steps, sizes)))), shape)
        fewer = self.with_rank(self.unexpanded(indices), len(self.shape(indices)))
        if self.function(x) == "dequantize" and not self.shape(scale := self.operands(x)[1]):
            taken = self.add(replace(node, operands=(self.operands(x)[0], fewer)))
            return self.expand(self.apply("dequantize", taken, scale, dtype=self.dtype(x)), shape)
        return self.expand(self.add(replace(node, operands=(x, fewer))), shape)

    def _concat(self, node: nodes.Concat) -> int:
        parts = operands_of(node)
        if len(parts) == 1:
            return parts[0]
        # Each of a dense block's concatenations is the one before and one more value, so one buffer has all.
        earlier = self._numbers.get(replace(node, operands=parts[:-1]))
        value = self._picking(node if earlier is None else replace(node, operands=(earlier, parts[-1])))
        return self._numbers.setdefault(node, value)

    def _resize(self, node: nodes.Resize, x: int) -> int:
        taps = prod(indices.shape[1] for indices, _ in node.taps(self.shape(x)))
        if taps <= _MOST_TAPS or len(node.axes) == 1:
            return self._picking(node) if taps == 1 else self.add(node)
        value = self.put(Apply((x,), "cast", "float32"))  # no partial sum is rounded to 16 bits
        for axis, size, scale in zip(node.axes, node.sizes, node.scales, strict=True):
            value = self.add(replace(node, operands=(value,), axes=(axis,), sizes=(size,), scales=(scale,)))
        return self.put(Apply((value,), "cast", self.dtype(x)))

    def _attention(self, node: nodes.Attention, q: int, k: int, v: int, *given: int) -> int:
        masks = [self.with_rank(self.unexpanded(mask), 4) for mask in given]
        (q, q_factor), (k, k_factor) = self._unscaled(q), self._unscaled(k)
        node = replace(node, scale=node.scale * q_factor * k_factor)
        if self.shape(keys := self._unrepeated(k))[1] == self.shape(values := self._unrepeated(v))[1]:
            k, v = keys, values
        (batch, heads, queries, size), (_, shared, length, _) = self.shape(q), self.shape(k)
        dtype, result = self.dtype(q), (batch, heads, queries, self.shape(v)[3])
        rows = [self.expand(mask, (*self.shape(mask)[:3], length)) for mask in masks]
        additive = [self.apply("additive_mask", x, dtype=mask_dtype(self.dtype(x), dtype)) for x in rows]
        first, second, third, *mask = (packed(self.shape(x), self.dtype(x)) for x in (q, k, v, *additive))
        work = Attention(first, second, third, packed(result, dtype), node.scale, next(iter(mask), None))
        if all(self.constant[each] for each in (q, k, v, *masks)):
            return self.add(replace(node, operands=(q, k, v, *masks)))
        if self._fuses(replace(work, causal=node.causal)):
            return self.add(replace(node, operands=(q, k, v, *additive)))
        reason = work.objection() or "cuDNN has no fused engine for it on this card"
        self._notes.add(f"Attention of {'x'.join(map(str, self.shape(q)))} runs as three tasks: {reason}")
        # The heads that share keys are more rows of one product.
        stacked = (batch, shared, heads // shared * queries)
        pair = self.reshape(q, (*stacked, size)), self.transpose(k, (0, 1, 3, 2))
        scores = self.reshape(self.put(nodes.Matmul(pair, "float32")), (batch, heads, queries, length))
        weights = self.add(AttentionWeights((scores, *masks), node.scale, node.causal, dtype))
        return self.reshape(self.put(nodes.Matmul((self.reshape(weights, (*stacked, length)), v))), result)

    def _unscaled(self, value: int) -> tuple[int, float]:
        """Queries or keys without a factor that the attention can apply itself, and that factor."""
        root, views = self.viewed(value)
        node = self.nodes[root]
        factor = node.step.value if isinstance(node, Apply) and node.step and node.function == "scale" else 0
        if (
            not factor
            or not 0 < factor <= 1
            or self.dtype(inner := self.operands(root)[0]) != self.dtype(root)
        ):
            return value, 1.0
        for view in views:
            inner = self.put(replace(self.nodes[view], operands=(inner,)))
        return inner, factor

    def _unrepeated(self, heads: int) -> int:
        """Keys or values without the repeats that exporters write for grouped heads."""
        batch, count, *rest = self.shape(heads)
        repeated = self._unshaped(heads)
        full, own = self.shape(repeated), self.shape(self.unexpanded(repeated))
        shared = full[1] if len(full) == 5 else count
        if (own, full) == ((batch, shared, 1, *rest), (batch, shared, count // shared, *rest)):
            return self.reshape(self.unexpanded(repeated), (batch, shared, *rest))
        return heads
