"""Where each value is written: in which order of axes, and whether into an output or a concatenation.

A walk forwards finds how each value would lie if nobody minded. A walk backwards then passes the readers'
wishes through views and pointwise steps, up to the kernel that can write either order for nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.model.flow import Flow, Given, Layer
from tuner.graphs.model.groups import Group
from tuner.graphs.model.tasks import Stored, Tasks
from tuner.graphs.model.views import expanded, inverse, pieces, reshaped, sliced
from tuner.graphs.model.work import attention_takes
from tuner.graphs.nodes import Operation
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Shape, Tensor, channels_first, channels_last, layout_of, packed

VIEWS = nodes.Transpose | nodes.Reshape | nodes.Slice | nodes.Expand


class _Wish(NamedTuple):
    firm: bool  # the reader would need a copy, and not merely be slower
    order: Shape


def view_of(node: Operation, x: Tensor) -> tuple[Tensor, int] | None:
    """One of `VIEWS` and its offset in bytes; None for a reshape that the strides forbid."""
    if isinstance(node, nodes.Transpose):
        return x.permuted(node.axes), 0
    if isinstance(node, nodes.Slice):
        return sliced(x, node.starts, node.steps, node.shape)
    if isinstance(node, nodes.Expand):
        return expanded(x, node.shape), 0
    assert isinstance(node, nodes.Reshape)
    tensor = reshaped(x, node.shape)
    return (tensor, 0) if tensor else None


def has_vectors(tensor: Tensor) -> bool:
    """Whether it is dense, or else its gaps leave every row contiguous and aligned."""
    steps = sorted(stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1)
    aligned = all(step * tensor.item_bytes % ALIGNMENT_BYTES == 0 for step in steps[1:])
    return tensor.is_dense or (aligned and steps[0] == 1 and not tensor.overlaps)


def slots(whole: Stored, node: nodes.Concat, shapes: list[Shape]) -> list[Stored]:
    found, start = [], 0
    for shape in shapes:
        offset_bytes = start * whole.tensor.strides[node.axis] * whole.tensor.item_bytes
        found.append(whole.seen_as(replace(whole.tensor, shape=shape), offset_bytes))
        start += shape[node.axis]
    return found


def head_of(node: Operation) -> Operation:
    return node.head if isinstance(node, Layer) else node


def is_convolution(node: Operation) -> bool:
    return isinstance(head := head_of(node), nodes.Product) and not isinstance(head, nodes.Matmul)


class Layouts:
    def __init__(
        self, flow: Flow, readers: dict[int, list[int]], groups: Mapping[int, Group], tasks: Tasks
    ) -> None:
        self._flow, self._readers, self._groups = flow, readers, groups
        self._guesses: dict[int, Tensor] = {}
        self._wishes: dict[int, _Wish] = {}
        self.orders: dict[int, Shape] = {}
        self.homes: dict[int, Stored] = {}
        values = [value for value in readers if not flow.constant[value]]
        for value in values:
            self._guesses[value] = self._guess(value)
        for name, value in flow.outputs.items():
            self.homes.setdefault(value, tasks.outputs[name])
        for value in reversed(values):
            self._settle(value, tasks)

    def _is_view(self, value: int) -> bool:
        return isinstance(self._flow.nodes[value], VIEWS) and value not in self._groups

    def _guess(self, value: int) -> Tensor:
        flow, node = self._flow, self._flow.nodes[value]
        shape, dtype = flow.shape(value), flow.dtype(value)
        operands = [self._guesses[each] for each in flow.operands(value) if each in self._guesses]
        if isinstance(node, Given):
            return node.tensor
        if self._is_view(value):
            seen = view_of(node, operands[0])
            return seen[0] if seen else packed(shape, dtype)
        if is_convolution(node):
            return packed(shape, dtype, channels_last(len(shape)))
        if isinstance(head_of(node), nodes.Matmul):
            return packed(shape, dtype)
        if isinstance(node, nodes.Attention):
            return packed(shape, dtype, (0, 2, 1, 3))
        alike = [each for each in operands if each.rank == len(shape) and not each.overlaps]
        if not alike or (isinstance(node, nodes.Take) and len(flow.shape(flow.operands(value)[1])) != 1):
            return packed(shape, dtype)
        largest = max(alike, key=lambda each: each.elements)
        return packed(shape, dtype, layout_of(largest) if _has_channels(node) else largest.order)

    def _settle(self, value: int, tasks: Tasks) -> None:
        flow, node, guess = self._flow, self._flow.nodes[value], self._guesses[value]
        wish, operands = self._wishes.get(value), flow.operands(value)
        if value in self.homes and not self._can_live(value, self.homes[value], wish):
            del self.homes[value]
        home = self.homes.get(value)
        wish = _Wish(True, home.tensor.order) if home else wish
        if wish and not _grants(node, wish):
            wish = None
        free = wish and not isinstance(node, Layer | nodes.MaxPool)
        order = self.orders[value] = wish.order if wish and free else guess.order
        if self._is_view(value):
            self._through_view(node, operands[0], guess, wish, home)
        elif isinstance(node, nodes.Concat) and value not in self._groups:
            home = self.homes[value] = home or tasks.buffer(packed(guess.shape, guess.dtype, order))
            for part, slot in zip(operands, slots(home, node, list(map(flow.shape, operands))), strict=True):
                self.homes.setdefault(part, slot)
        elif isinstance(node, nodes.Attention):
            for each in operands:
                if each in self._guesses and (
                    each in operands[3:] or not attention_takes(self._guesses[each])
                ):
                    self._wish(each, True, channels_first(4))
        elif isinstance(node, Layer) and isinstance(node.head, nodes.Product):
            self._for_product(node, value)
        elif _has_channels(node):
            for each in operands:
                if len(flow.shape(each)) == guess.rank:
                    self._wish(
                        each, True, layout_of(packed(guess.shape, guess.dtype, wish.order if wish else order))
                    )
        elif wish and not isinstance(node, nodes.Take):
            for each in operands:
                if _has_axes_of(flow.shape(value), flow.shape(each)):
                    self._wish(each, False, order)

    def _wish(self, value: int, firm: bool, order: Shape) -> None:
        """Of equally firm wishes the earliest reader's counts."""
        guess = self._guesses.get(value)
        if guess and (firm or not self._wishes.get(value, _Wish(False, ())).firm):
            self._wishes[value] = _Wish(firm, guess.order if guess.is_ordered(order) else order)

    def _for_product(self, layer: Layer, value: int) -> None:
        flow, rank = self._flow, layer.result.rank
        for each in layer.sources:
            guess = self._guesses.get(each)
            if is_convolution(layer):
                self._wish(each, True, channels_last(rank))
            elif guess and (rank == 2 or 1 not in guess.strides[-2:]):
                self._wish(each, 1 not in guess.strides[-2:], channels_first(guess.rank))
        for _, operand in layer.epilogue:
            if operand >= 0 and flow.shape(operand) == flow.shape(value):
                self._wish(operand, True, self.orders[value])

    def _through_view(
        self, node: Operation, x: int, guess: Tensor, wish: _Wish | None, home: Stored | None
    ) -> None:
        shape = self._flow.shape(x)
        if isinstance(node, nodes.Reshape):
            if reshaped(self._guesses[x], node.shape) is None:
                wish = _Wish(True, wish.order if wish else guess.order)
            if wish:
                self._wish(x, wish.firm, _order_before(shape, node.shape, wish.order))
            else:
                # Whatever another reader wishes, these axes must stay together.
                self._wish(
                    x,
                    len(pieces(shape, node.shape) or shape) > sum(n > 1 for n in node.shape),
                    self._guesses[x].order,
                )
            if home and (tensor := reshaped(home.tensor, shape)):
                self.homes.setdefault(x, home.seen_as(tensor))
        elif isinstance(node, nodes.Transpose) and wish:
            self._wish(x, wish.firm, tuple(node.axes[axis] for axis in wish.order))
            if home:
                self.homes.setdefault(x, home.seen_as(home.tensor.permuted(inverse(node.axes))))
        elif isinstance(node, nodes.Slice) and wish:
            self._wish(x, wish.firm, self._guesses[x].order if guess.is_ordered(wish.order) else wish.order)

    def _can_live(self, value: int, home: Stored, wish: _Wish | None) -> bool:
        """Whether its kernel can write there, and its other readers can read it there."""
        flow, tensor = self._flow, home.tensor
        node, usable = flow.nodes[value], home.is_aligned and has_vectors(tensor)
        if isinstance(node, Given) or (isinstance(node, Layer | nodes.MaxPool) and not usable):
            return False
        if isinstance(node, nodes.Attention) and not (usable and attention_takes(tensor)):
            return False
        if wish and wish.firm and not (usable and tensor.is_ordered(wish.order)):
            return False
        readers = (head_of(flow.nodes[each]) for each in self._readers[value] if each >= 0)
        return tensor.is_dense or not any(
            isinstance(reader, nodes.GroupNorm)
            or (wish and isinstance(reader, nodes.Reshape) and reshaped(tensor, reader.shape) is None)
            for reader in readers
        )


def _grants(node: Operation, wish: _Wish) -> bool:
    if isinstance(node, nodes.Attention):
        return wish.order[-1] == 3
    return wish.firm or not isinstance(node, nodes.Concat)  # its producers would pay for it


def _has_axes_of(shape: Shape, other: Shape) -> bool:
    """Whether an order of its axes says something of all the other's."""
    return len(shape) == len(other) and all(
        own > 1 or size == 1 for own, size in zip(shape, other, strict=True)
    )


def _has_channels(node: Operation) -> bool:
    """Whether its kernel works channels-first or channels-last, and writes as it reads."""
    return isinstance(head_of(node), nodes.Pool | nodes.GroupNorm)


def _order_before(shape: Shape, new: Shape, order: Shape) -> Shape:
    """The order in which a value must lie for its reshape to `new` to be a view, nearest to `order`."""
    places: dict[int, int] = {}
    for piece in pieces(shape, new) or ():
        places.setdefault(piece.first, order.index(piece.second))
    nearest = tuple(sorted(range(len(shape)), key=lambda axis: places.get(axis, -1)))
    return nearest if reshaped(packed(shape, "float32", nearest), new) else channels_first(len(shape))
