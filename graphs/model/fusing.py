"""The second pass: products, group norms and averages become layers, and take the steps that follow them."""

from collections.abc import Sequence

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.model.epilogues import dequantized, extended, is_affine
from tuner.graphs.model.flow import Apply, Flow, Layer, Notes, Rearranging, operands_of
from tuner.graphs.model.groups import is_fused
from tuner.graphs.model.quantized import in_8_bits
from tuner.graphs.model.views import inverse
from tuner.graphs.nodes import Operation


def fused(flow: Flow, notes: Notes) -> Flow:
    return _Fuser(flow, notes).finish()


class _Fuser:
    """A step that follows views is moved before them, where that brings it to the kernel that it reads."""

    def __init__(self, old: Flow, notes: Notes) -> None:
        self._old, self._new, self._notes = old, Flow(), notes
        self._readers = old.readers()
        # Whether nothing else reads it, nor what it views or dequantises.
        self._alone: dict[int, bool] = {}
        for value, readers in self._readers.items():
            passes = isinstance(old.nodes[value], Rearranging) or self._unpacks(value)
            self._alone[value] = len(readers) == 1 and (not passes or self._alone[old.operands(value)[0]])
        self._narrowed: set[int] = set()  # layers that end in a cast, which no step may come before

    def finish(self) -> Flow:
        moved: dict[int, int] = {}
        for value, node in self._new.rebuilding(self._old, moved):
            moved[value] = self._new.add(node) if self._old.constant[value] else self._put(value, node)
        return self._new

    def _put(self, value: int, node: Operation) -> int:
        flow = self._new
        if isinstance(node, nodes.Product | nodes.GroupNorm | nodes.AvgPool):
            head = replace(node, operands=(0,) * len(node.operands))
            layer = Layer(node.operands, head, (), self._old.tensors[value])
            return flow.add(in_8_bits(flow, layer, self._notes))
        if isinstance(node, Rearranging):
            return self._view(operands_of(node)[0], node)
        if isinstance(node, Apply) and not self._unpacks(value):
            sources = self._old.operands(value)
            whole = [n for n, each in enumerate(sources) if self._old.shape(each) == self._old.shape(value)]
            # Of two candidates the later one takes the step, as the other's result is there by then.
            for position in sorted(whole, key=lambda n: -self._origin(operands_of(node)[n])):
                is_open = self._alone[sources[position]] and not self._old.constant[sources[position]]
                if is_open and (joined := self._joined(value, node, position)) is not None:
                    return joined
        return flow.add(node)

    def _unpacks(self, value: int) -> bool:
        """Whether it dequantises 8 bits, which is left where it is for whatever can read those themselves."""
        old = self._old
        return old.function(value) == "dequantize" and old.tensors[old.operands(value)[0]].item_bytes == 1

    def _origin(self, value: int) -> int:
        flow = self._new
        return flow.viewed(flow.operands(value)[0] if flow.function(value) == "dequantize" else value)[0]

    def _joined(self, value: int, node: Apply, position: int) -> int | None:
        flow, operand = self._new, operands_of(node)[position]
        root, views = flow.viewed(self._dequantizing(operand))
        producer = flow.nodes[root]
        if isinstance(producer, Layer):
            if root in self._narrowed or self._widens_for_a_kernel(value, producer):
                return None
            root, views = self._in_order_of_addend(
                root, views, [x for x in operands_of(node) if x != operand]
            )
        elif not (views and is_fused(producer)):
            return None
        operands = [
            root if n == position else self._unviewed(x, views) for n, x in enumerate(operands_of(node))
        ]
        if None in operands:
            return None
        moved, producer = replace(node, operands=tuple(operands)), flow.nodes[root]
        if not isinstance(producer, Layer):
            return self._viewed(flow.add(moved), views)
        if (layer := extended(flow, producer, moved, position)) is None:
            return None
        result = flow.add(layer)
        if node.function == "cast" and DTYPES[node.dtype].rounds_sums:
            self._narrowed.add(result)
        return self._viewed(result, views)

    def _widens_for_a_kernel(self, value: int, layer: Layer) -> bool:
        """Whether it is a cast that is free in its reader, and would double what the layer writes."""
        old = self._old
        widens = old.function(value) == "cast" and old.tensors[value].item_bytes > layer.result.item_bytes
        return widens and all(reader >= 0 and is_fused(old.nodes[reader]) for reader in self._readers[value])

    def _dequantizing(self, value: int) -> int:
        """The same value, from its product's own epilogue if it is that product quantised and dequantised."""
        flow = self._new
        if flow.function(value) == "dequantize":
            narrow, scale = flow.operands(value)
            root, views = flow.viewed(narrow)
            layer = flow.nodes[root]
            longer = (
                dequantized(flow, layer, scale)
                if isinstance(layer, Layer) and flow.is_positive(scale)
                else None
            )
            return self._viewed(flow.add(longer), views) if longer else value
        return value

    def _in_order_of_addend(
        self, root: int, views: list[int], others: Sequence[int]
    ) -> tuple[int, list[int]]:
        """A matmul whose result has its rows permuted takes them permuted, unless its residual has too.

        So PyTorch's attention, which puts the sequence before the batch, leaves the residual as it lies.
        """
        flow, layer = self._new, self._new.nodes[root]
        assert isinstance(layer, Layer)
        turns = [node for view in views if isinstance(node := flow.nodes[view], nodes.Transpose)]
        if not (turns and isinstance(layer.head, nodes.Matmul) and layer.result.rank == 2):
            return root, views
        (a, b), shape, columns = layer.sources, flow.shape(views[-1]), layer.result.shape[1]
        of_rows = all(flow.shape(view)[-1:] == (columns,) for view in views) and columns > 1
        if not of_rows or any(turn.axes[-1] != len(turn.axes) - 1 for turn in turns):
            return root, views
        unviewed = (self._unviewed(other, views) for other in others if flow.shape(other) == shape)
        turned = (view for each in unviewed if each is not None for view in flow.viewed(each)[1])
        if not is_affine(flow, layer) or not any(isinstance(flow.nodes[n], nodes.Transpose) for n in turned):
            return root, views
        rows, length = flow.shape(a)
        for node in (flow.nodes[view] for view in views):
            a = self._view(
                a,
                replace(node, shape=(*node.shape[:-1], length)) if isinstance(node, nodes.Reshape) else node,
            )
        return flow.viewed(flow.reshape(flow.add(layer.changed((flow.reshape(a, (rows, length)), b))), shape))

    def _view(self, value: int, node: Operation) -> int:
        if isinstance(node, nodes.Transpose):
            return self._new.transpose(value, node.axes)
        assert isinstance(node, nodes.Reshape)
        return self._new.reshape(value, node.shape)

    def _viewed(self, value: int, views: Sequence[int]) -> int:
        for view in views:
            value = self._view(value, self._new.nodes[view])
        return value

    def _unviewed(self, value: int, views: Sequence[int]) -> int | None:
        """What broadcasts to the operand of the views as `value` does to their result, if anything does."""
        flow = self._new
        if (
            views
            and flow.function(value) == "dequantize"
            and not flow.shape(scale := flow.operands(value)[1])
        ):
            narrow = self._unviewed(flow.operands(value)[0], views)
            return (
                None if narrow is None else flow.apply("dequantize", narrow, scale, dtype=flow.dtype(value))
            )
        for view in reversed(views):
            node, back = flow.nodes[view], nodes.Reshape((view,), flow.shape(flow.operands(view)[0]))
            undoing = replace(node, axes=inverse(node.axes)) if isinstance(node, nodes.Transpose) else back
            if (moved := flow.rearranged(value, undoing, flow.shape(view))) is None:
                return None
            value = moved
        return value
