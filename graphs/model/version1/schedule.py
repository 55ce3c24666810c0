"""Each operation with the pointwise steps that alone read it, in the layout that the graph declares."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.core import GraphCore
from tuner.graphs.model.tasks import Schedule, Steps, Stored, Task, Tasks, dense
from tuner.graphs.model.version1.weights import Folded, Norm, Scale, Shift
from tuner.graphs.model.weights import Plain
from tuner.graphs.nodes import Document, Node, Source
from tuner.graphs.operations import with_rank
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import Problem, Step
from tuner.graphs.tensor import Tensor, channels_first, packed

_TAKES_EPILOGUE = nodes.Product | nodes.AvgPool | nodes.Pointwise


def first_schedule(graph: GraphCore) -> Schedule:
    """For a graph whose format is version 1."""
    return _Scheduler(graph).finish()


def _count_uses(graph: Document) -> Counter[Source]:
    """How often each value is read on the way to an output, or is one. A dead value has 0."""
    uses = Counter(output.source for output in graph.outputs)
    for position in reversed(range(len(graph.nodes))):
        if uses[position]:
            uses.update(graph.nodes[position].operands)
    return uses


def _cut(graph: Document, tensors: Mapping[Source, Tensor]) -> dict[int, list[Node]]:
    """The groups by the position of their last node, in an order that they can run in.

    Each node after a group's first has the one before as its first operand, and is that one's only reader.
    """
    uses = _count_uses(graph)
    groups: dict[int, list[Node]] = {}

    def is_open(source: Source) -> bool:
        return (
            isinstance(source, int) and uses[source] == 1 and isinstance(groups[source][0], _TAKES_EPILOGUE)
        )

    for position, node in enumerate(graph.nodes):
        if not uses[position]:
            continue
        if isinstance(node, nodes.Add | nodes.Mul) and node.axis is None:
            first, second = node.operands
            a, b = tensors[first], tensors[second]
            # Of two candidates the later one takes the step, so that groups keep the order of building.
            later = not is_open(first) or (isinstance(second, int) and second > int(first))
            if is_open(second) and later and (a.shape, a.dtype) == (b.shape, b.dtype):
                node = replace(node, operands=(second, first))
        joins = isinstance(node, nodes.Pointwise) and is_open(node.operands[0])
        # A group moves to its last node's place, where every operand of its steps has been computed.
        groups[position] = [*(groups.pop(int(node.operands[0])) if joins else ()), node]
    return groups


class _Scheduler(Tasks):
    def __init__(self, graph: GraphCore) -> None:
        super().__init__(graph)
        self._graph, self._tensors = graph._document(), graph._tensors()
        self._uses = _count_uses(self._graph)
        self._stored: dict[Source, Stored] = {
            name: self.inputs.get(name) or Stored(dense(tensor), Plain(dense(tensor), name))
            for name, tensor in graph.input_tensors.items()
        }

    def finish(self) -> Schedule:
        for position, group in _cut(self._graph, self._tensors).items():
            self._stored[position] = self._group(position, group)
        for output in self._graph.outputs:
            source, target = self._stored[output.source], self.outputs[output.name]
            if source.location != target.location:
                self.copy(source, target)
        return self.scheduled()

    def _group(self, position: int, group: Sequence[Node]) -> Stored:
        head, *chain = group
        operands = [self._stored[source] for source in head.operands]
        if isinstance(head, nodes.Reshape):
            return self._reshape(operands[0], head)
        result = head.infer([operand.tensor for operand in operands])
        target = self._target(position, result)
        x = operands[0]
        if isinstance(head, nodes.Product):
            self._product(head, chain, result, target)
        elif isinstance(head, nodes.Concat):
            start = 0
            for part in operands:
                offset_bytes = start * target.tensor.strides[head.axis] * target.tensor.item_bytes
                view = Stored(replace(target.tensor, shape=part.tensor.shape), target.location, offset_bytes)
                self.copy(part, view)
                start += part.tensor.shape[head.axis]
        elif isinstance(head, nodes.MaxPool):
            pooled = target if target.tensor.dtype == result.dtype else self.buffer(result)
            self.add(MaxPooling(x.tensor, pooled.tensor, head.window), x, pooled)
            if pooled is not target:
                self.copy(pooled, target)
        elif isinstance(head, nodes.AvgPool):
            self.average(x, target, head, self._steps(chain, result))
        else:
            self.copy(x, target, self._steps(group, result))
        return target

    def _target(self, position: int, result: Tensor) -> Stored:
        """An output's own buffer, unless other readers need the value in another dtype or layout."""
        for output in self._graph.outputs:
            target = self.outputs[output.name]
            if output.source == position:
                same = target.tensor.dtype == result.dtype and result.has_strides(target.tensor.strides)
                if same or self._uses[position] == 1:
                    return target
        return self.buffer(result)

    def _reshape(self, x: Stored, node: nodes.Reshape) -> Stored:
        if not x.tensor.is_packed(channels_first(x.tensor.rank)):
            x = self.copy(x, self.buffer(packed(x.tensor.shape, x.tensor.dtype)))
        return Stored(node.infer([x.tensor]), x.location)

    def _product(self, node: nodes.Product, chain: Sequence[Node], result: Tensor, target: Stored) -> None:
        a, b = (self._stored[source] for source in node.operands)
        plain = node.problem(a.tensor, b.tensor)
        steps: Steps = []
        if isinstance(b.location, Plain) and isinstance(node.operands[1], str):
            name, tensor = b.location.name, b.tensor
            if plain.conv:
                tensor = packed(tensor.shape, tensor.dtype, plain.layout)
            b = Stored(tensor, Plain(tensor, name))
            bias = self._channel_bias(chain[0], result) if chain else None
            rest = chain[bias is not None :]
            # The norm's channels must be those that the second operand produces.
            axis = {"conv_fprop": 0, "conv_dgrad": 1}.get(plain.op, 1 if result.rank == 2 else None)
            if rest and isinstance(rest[0], nodes.BatchNorm) and axis is not None:
                norm, chain = _norm(rest[0]), rest[1:]
                b = Stored(tensor, Folded(tensor, name, norm, axis, plain.conv.groups if plain.conv else 1))
                # cuDNN's precompiled fused engines take a bias only in the convolution's own dtype.
                shift = Shift(_per_channel(result, plain.dtype), norm, bias)
                steps.append((Step("add", shift.tensor), Stored(shift.tensor, shift)))
        steps += self._steps(chain, result)
        locations = (a.location, b.location, *(at.location for _, at in steps if at), target.location)
        constants = tuple(number for number, at in enumerate(locations) if not isinstance(at, int))
        epilogue = tuple(step for step, _ in steps)
        operand = with_rank(b.tensor, result.rank)
        problem = Problem(plain.op, plain.a, operand, target.tensor, plain.conv, epilogue, constants)
        self.tasks.append(Task(problem, locations, (0,) * len(locations)))

    def _channel_bias(self, node: Node, result: Tensor) -> str | None:
        """The name of the constant that a node adds, if it has one element for each channel."""
        if isinstance(node, nodes.Add):
            ((step, at),) = self._steps([node], result)
            if at and step.operand and step.operand.shape == _per_channel(result).shape:
                return at.location.name if isinstance(at.location, Plain) else None
        return None

    def _steps(self, chain: Sequence[Node], result: Tensor) -> Steps:
        steps: Steps = []
        for node in chain:
            if isinstance(node, nodes.BatchNorm):
                tensor, norm = _per_channel(result), _norm(node)
                steps += [
                    (Step("mul", tensor), Stored(tensor, Scale(tensor, norm))),
                    (Step("add", tensor), Stored(tensor, Shift(tensor, norm))),
                ]
            elif isinstance(node, nodes.Binary):
                other = self._stored[node.operands[1]]
                steps.append((node.step([result, other.tensor]), other))
            else:
                assert isinstance(node, nodes.Unary)
                steps.append((node.step([result]), None))
        return steps


def _norm(node: nodes.BatchNorm) -> Norm:
    return Norm(node.eps, **{role: str(source) for role, source in node.parameters.items()})


def _per_channel(result: Tensor, dtype: str = "float32") -> Tensor:
    return packed([size if axis == 1 else 1 for axis, size in enumerate(result.shape)], dtype)
