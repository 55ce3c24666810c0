"""The last pass: a task for each value that is no view, and a copy wherever a kernel cannot take a view."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.model.expressions import copy_task, task_of
from tuner.graphs.model.flow import Flow, Given, Layer
from tuner.graphs.model.folding import Weights
from tuner.graphs.model.groups import Group, grouped
from tuner.graphs.model.layouts import VIEWS, Layouts, has_vectors, is_convolution, slots, view_of
from tuner.graphs.model.tasks import Steps, Stored, Tasks
from tuner.graphs.model.views import expanded, pieces, reshaped
from tuner.graphs.model.work import Attention, attention_takes
from tuner.graphs.norm import fuse_steps
from tuner.graphs.operations import with_rank
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import Problem, Step
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import Shape, Tensor, channels_first, channels_last, layout_of, packed


def lower(flow: Flow, tasks: Tasks, fuses: Callable[[Attention], bool]) -> None:
    _Lowering(flow, tasks, fuses).run()


class _Lowering:
    def __init__(self, flow: Flow, tasks: Tasks, fuses: Callable[[Attention], bool]) -> None:
        self._flow, self._tasks, self._fuses = flow, tasks, fuses
        self._readers = flow.readers()
        self._groups = grouped(flow, self._readers)
        self._layouts = Layouts(flow, self._readers, self._groups, tasks)
        self._weights = Weights(flow)
        self._stored: dict[int, Stored] = {}
        self._copies: dict[tuple[int, Shape], Stored] = {}

    def run(self) -> None:
        for value in self._readers:
            if group := self._groups.get(value):
                if value == group.last:
                    self._group(group)
            elif not self._flow.constant[value]:
                self._stored[value] = self._lowered(value)
        for name, value in self._flow.outputs.items():
            self._fill(self._tasks.outputs[name], value)

    def _lowered(self, value: int) -> Stored:
        node, operands = self._flow.nodes[value], self._flow.operands(value)
        match node:
            case Given():
                return self._tasks.inputs[node.name]
            case Layer(head=nodes.Product() as head):
                return self._product(value, node, head)
            case Layer(head=nodes.GroupNorm() as head):
                return self._group_norm(value, node, head)
            case Layer(head=nodes.AvgPool() as head):
                x = self._found(operands[0])
                target = self._target(value, layout_of(x.tensor))
                self._tasks.average(x, target, head, self._steps(node, target.tensor))
                return target
            case nodes.MaxPool():
                x = self._found(operands[0])
                x = x if x.is_aligned else self._packed(operands[0], layout_of(x.tensor))
                target = self._target(value, layout_of(x.tensor))
                self._tasks.add(MaxPooling(x.tensor, target.tensor, node.window), x, target)
                return target
            case nodes.Attention():
                return self._attention(value, node)
            case nodes.Concat():
                whole = self._target(value)
                for part, slot in zip(
                    operands, slots(whole, node, list(map(self._flow.shape, operands))), strict=True
                ):
                    self._fill(slot, part)
                return whole
        assert isinstance(node, VIEWS), node
        x = self._stored[operands[0]]
        return x.seen_as(*seen) if (seen := view_of(node, x.tensor)) else self._reshape(value, x)

    def _found(self, value: int, order: Shape | None = None) -> Stored:
        """Where a value lies. A constant is laid out for its reader, in the innermost axes of `order`."""
        flow = self._flow
        if not flow.constant[value]:
            return self._stored[value]
        own = flow.unexpanded(value)
        missing = len(order or ()) - len(flow.shape(own))
        inner = tuple(axis - missing for axis in order or () if axis >= missing)
        weight = self._weights.stored(own, inner if missing >= 0 else None)
        return weight if own == value else weight.seen_as(expanded(weight.tensor, flow.shape(value)))

    def _packed(self, value: int, order: Shape) -> Stored:
        """The value, aligned and without gaps in this order. One copy serves all who ask."""
        if self._flow.constant[value]:
            return self._weights.stored(value, order)
        x = self._stored[value]
        if x.is_aligned and x.tensor.is_packed(order):
            return x
        if (value, order) not in self._copies:
            self._copies[value, order] = self._buffer(value, order)
            self._copy(x, self._copies[value, order])
        return self._copies[value, order]

    def _usable(self, value: int, order: Shape, suits: Callable[[Tensor], bool]) -> Stored:
        """The value as it lies if a plan can take that and it `suits`, or else packed."""
        x = self._stored.get(value)
        fit = x and x.is_aligned and has_vectors(x.tensor) and suits(x.tensor)
        return x if x and fit else self._packed(value, order)

    def _buffer(self, value: int, order: Shape) -> Stored:
        return self._tasks.buffer(packed(self._flow.shape(value), self._flow.dtype(value), order))

    def _target(self, value: int, order: Shape | None = None) -> Stored:
        return self._layouts.homes.get(value) or self._buffer(value, order or self._layouts.orders[value])

    def _fill(self, target: Stored, value: int) -> None:
        if not (source := self._found(value, target.tensor.order)).is_at(target):
            self._copy(source, target)

    def _copy(self, source: Stored, target: Stored) -> None:
        if source.tensor.dtype in FLOAT_DTYPES and source.tensor.rank:
            self._tasks.copy(source, target)
        else:
            self._tasks.tasks.append(copy_task(source, target))

    def _reshape(self, value: int, x: Stored) -> Stored:
        """One copy, in a shape that splits the axes of both, so that it may also change their order."""
        shape, own = self._flow.shape(value), x.tensor.shape
        found = pieces(own, shape)
        fine = own if found is None else [piece.size for piece in found]
        home = self._layouts.homes.get(value)
        if home is None or reshaped(home.tensor, fine) is None:
            home = self._buffer(value, self._layouts.orders[value] if found else channels_first(len(shape)))
        source, target = reshaped(x.tensor, fine), reshaped(home.tensor, fine)
        assert source and target
        self._copy(x.seen_as(source), home.seen_as(target))
        return home

    def _group(self, group: Group) -> None:
        targets = {value: self._target(value) for value in group.stored}
        # A table that is indexed keeps its rows contiguous; other constants lie as the result does.
        members = (self._flow.nodes[each] for each in group.members)
        tables = {node.operands[0] for node in members if isinstance(node, nodes.Take)}
        order = targets[group.last].tensor.order

        def found(value: int) -> Stored:
            return self._found(value, None if value in tables else order)

        self._tasks.tasks.append(task_of(self._flow, group, found, targets))
        self._stored |= targets

    def _steps(self, layer: Layer, result: Tensor) -> Steps:
        order = channels_last(result.rank) if is_convolution(layer) else channels_first(result.rank)
        steps: Steps = []
        for step, value in layer.epilogue:
            if isinstance(step, Step):
                steps.append((step, None))
                continue
            x = self._found(value, order)
            if x.tensor.shape == result.shape and isinstance(layer.head, nodes.Product):
                x = self._usable(value, order, lambda t: t.is_ordered(order) or t.is_ordered(result.order))
            elif not x.is_aligned or x.tensor.overlaps:
                x = self._packed(value, channels_first(x.tensor.rank))
            steps.append((Step(step, with_rank(x.tensor, result.rank)), x))
        return steps

    def _product(self, value: int, layer: Layer, head: nodes.Product) -> Stored:
        operand = self._image if is_convolution(layer) else self._matrix
        a, b = (operand(each, position) for position, each in enumerate(layer.sources))
        target = self._target(value)
        steps, rank = self._steps(layer, target.tensor), target.tensor.rank
        read = (a, b, *(at for _, at in steps if at))
        plain, epilogue = head.problem(a.tensor, b.tensor), tuple(step for step, _ in steps)
        tensors = with_rank(a.tensor, rank), with_rank(b.tensor, rank), target.tensor
        self._tasks.add(Problem(plain.op, *tensors, plain.conv, epilogue, _constants(read)), *read, target)
        return target

    def _image(self, value: int, position: int) -> Stored:
        shape, x = self._flow.shape(value), self._stored.get(value)
        order = channels_last(len(shape))
        # The formulations that suit so few channels copy the image anyway, from whatever layout it has.
        thin = x and position == 0 and shape[1] * x.tensor.item_bytes < ALIGNMENT_BYTES
        return self._usable(value, order, lambda tensor: bool(thin) or tensor.is_ordered(order))

    def _matrix(self, value: int, position: int) -> Stored:
        """Where it has the choice, the summed axis is contiguous, which is all that 8-bit engines take."""
        *batch, rows, columns = range(len(self._flow.shape(value)))
        order = (*batch, columns, rows) if position else (*batch, rows, columns)
        return self._usable(value, order, lambda t: 1 in t.strides[-2:] or 1 in t.shape[-2:])

    def _group_norm(self, value: int, layer: Layer, head: nodes.GroupNorm) -> Stored:
        first, *vectors = layer.sources
        order = layout_of(self._found(first).tensor)
        read = [self._packed(first, order), *(self._packed(each, (0,)) for each in vectors)]
        plain = head.problem(*(each.tensor for each in read))
        residuals = [self._packed(each, order) for _, each in layer.epilogue if each >= 0]
        steps = [Step(step, residuals[0].tensor) if isinstance(step, str) else step for step in layer.steps]
        target, read = self._target(value, order), read + residuals
        problem = replace(fuse_steps(plain, steps)[0], out=target.tensor, constants=_constants(read))
        self._tasks.add(problem, *read, target)
        return target

    def _attention(self, value: int, node: nodes.Attention) -> Stored:
        operands, order = self._flow.operands(value), channels_first(4)

        def work(read: list[Stored], out: Tensor) -> Attention:
            q, k, v, *mask = (each.tensor for each in read)
            return Attention(q, k, v, out, node.scale, next(iter(mask), None), node.causal)

        masks = [self._packed(each, order) for each in operands[3:]]
        masks = [mask.seen_as(packed(mask.tensor.shape, mask.tensor.dtype)) for mask in masks]
        read = [*(self._usable(each, order, attention_takes) for each in operands[:3]), *masks]
        home, shape, dtype = self._layouts.homes.get(value), self._flow.shape(value), self._flow.dtype(value)
        if self._fuses(
            work(read, home.tensor if home else packed(shape, dtype, self._layouts.orders[value]))
        ):
            target = self._target(value)
        else:  # as it was accepted in the first pass
            read = [self._packed(each, order) for each in operands[:3]]
            read = [*(each.seen_as(packed(each.tensor.shape, dtype)) for each in read), *masks]
            target = self._buffer(value, order)
        self._tasks.add(work(read, target.tensor), *read, target)
        return target


def _constants(read: Sequence[Stored]) -> tuple[int, ...]:
    return tuple(number for number, each in enumerate(read) if not isinstance(each.location, int))
