"""A graph of many operations as the tasks that compute it, with a place in the arena for every buffer."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.core import GraphCore
from tuner.graphs.errors import InputError
from tuner.graphs.formulations.sketch import Affine, Indices
from tuner.graphs.model.arena import Lifetime, arrange
from tuner.graphs.model.groups import count_uses, cut
from tuner.graphs.model.weights import Folded, Norm, Plain, Scale, Shares, Shift, Weight
from tuner.graphs.nodes import Node, Source
from tuner.graphs.norm import fuse_steps
from tuner.graphs.operations import with_rank
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import AnyProblem, Problem, Step
from tuner.graphs.stages import Gather, Ref
from tuner.graphs.tensor import Tensor, channels_first, packed

Kernel = Gather | MaxPooling
# The number of a buffer in the arena, or a weight.
Location = int | Weight


class Task(Struct, frozen=True):
    """A problem to tune, or one of our kernels. `locations` follows its pointers; it writes only the last."""

    work: AnyProblem | Kernel
    locations: tuple[Location, ...]

    @property
    def offsets_bytes(self) -> tuple[int, ...]:
        """How far into its location each pointer lies."""
        if isinstance(self.work, Gather):
            return tuple(ref.offset_bytes for ref in self.work.refs)
        return (0,) * len(self.locations)


class Schedule(Struct, frozen=True):
    """Buffers are numbered: the inputs that are not constant, the outputs, and then the intermediates.

    Inputs and outputs are dense. They have room in the arena too, for runs that must copy them.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    tasks: tuple[Task, ...]
    offsets_bytes: tuple[int, ...]
    arena_bytes: int

    @property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(at for t in self.tasks for at in t.locations if not isinstance(at, int)))


def schedule(graph: GraphCore) -> Schedule:
    """The schedule for the shapes that the graph declares, which are those of its largest batch."""
    if not graph.output_names:
        raise InputError("the graph has no output; name its result with output(name, value)")
    return _Scheduler(graph).finish()


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_dense:
        return tensor
    return packed(tensor.shape, tensor.dtype, None if tensor.overlaps else tensor.order)


class _Stored(NamedTuple):
    tensor: Tensor
    location: Location


# Each step of an epilogue, with where its operand lies.
_Steps = list[tuple[Step, Location | None]]


class _Scheduler:
    def __init__(self, graph: GraphCore) -> None:
        self._graph, self._tensors = graph._document(), graph._tensors()
        self._uses = count_uses(self._graph)
        self._sizes_bytes: list[int] = []
        self._tasks: list[Task] = []
        self._stored: dict[Source, _Stored] = {}
        self._inputs: dict[str, Tensor] = {}
        for each in self._graph.inputs:
            tensor = _dense(self._tensors[each.name])
            if each.constant:
                self._stored[each.name] = _Stored(tensor, Plain(tensor, each.name))
            else:
                self._stored[each.name], self._inputs[each.name] = self._buffer(tensor), tensor
        self._outputs = {name: self._buffer(_dense(tensor)) for name, tensor in graph.output_tensors.items()}

    def finish(self) -> Schedule:
        for position, group in cut(self._graph, self._tensors).items():
            self._stored[position] = self._group(position, group)
        for output in self._graph.outputs:
            source, target = self._stored[output.source], self._outputs[output.name]
            if source.location != target.location:
                self._copy(source, target)
        first = dict.fromkeys(range(len(self._inputs)), -1)
        last = dict(first)
        for number, task in enumerate(self._tasks):
            for buffer in task.locations:
                if isinstance(buffer, int):
                    first.setdefault(buffer, number)
                    last[buffer] = number
        last |= {len(self._inputs) + number: len(self._tasks) for number in range(len(self._outputs))}
        offsets, size_bytes = arrange(
            [Lifetime(n, first[b], last[b]) for b, n in enumerate(self._sizes_bytes)]
        )
        outputs = {name: stored.tensor for name, stored in self._outputs.items()}
        return Schedule(self._inputs, outputs, tuple(self._tasks), offsets, size_bytes)

    def _group(self, position: int, group: Sequence[Node]) -> _Stored:
        head, *chain = group
        operands = [self._stored[source] for source in head.operands]
        if isinstance(head, nodes.Reshape):
            return self._reshape(operands[0], head)
        result = head.infer([operand.tensor for operand in operands])
        target = self._target(position, result)
        x = operands[0]
        if isinstance(head, nodes.Product):
            self._product(head, chain, result, target)
        elif isinstance(head, nodes.GroupNorm):
            self._group_norm(head, operands, self._steps(chain, result), target)
        elif isinstance(head, nodes.Concat):
            start = 0
            for part in operands:
                offset_bytes = start * target.tensor.strides[head.axis] * target.tensor.item_bytes
                view = _Stored(replace(target.tensor, shape=part.tensor.shape), target.location)
                self._copy(part, view, offset_bytes=offset_bytes)
                start += part.tensor.shape[head.axis]
        elif isinstance(head, nodes.MaxPool):
            pooled = target if target.tensor.dtype == result.dtype else self._buffer(result)
            self._tasks.append(
                Task(MaxPooling(x.tensor, pooled.tensor, head.window), (x.location, pooled.location))
            )
            if pooled is not target:
                self._copy(pooled, target)
        elif isinstance(head, nodes.AvgPool):
            self._average(x, target, head, self._steps(chain, result))
        else:
            self._copy(x, target, self._steps(group, result))
        return target

    def _target(self, position: int, result: Tensor) -> _Stored:
        """An output's own buffer, unless other readers need the value in another dtype or layout."""
        for output in self._graph.outputs:
            target = self._outputs[output.name]
            if output.source == position:
                same = target.tensor.dtype == result.dtype and result.has_strides(target.tensor.strides)
                if same or self._uses[position] == 1:
                    return target
        return self._buffer(result)

    def _reshape(self, x: _Stored, node: nodes.Reshape) -> _Stored:
        if not x.tensor.is_packed(channels_first(x.tensor.rank)):
            x = self._copy(x, self._buffer(packed(x.tensor.shape, x.tensor.dtype)))
        return _Stored(node.infer([x.tensor]), x.location)

    def _product(self, node: nodes.Product, chain: Sequence[Node], result: Tensor, target: _Stored) -> None:
        a, b = (self._stored[source] for source in node.operands)
        plain = node.problem(a.tensor, b.tensor)
        steps: _Steps = []
        if isinstance(b.location, Plain) and isinstance(node.operands[1], str):
            name, tensor = b.location.name, b.tensor
            if plain.conv:
                tensor = packed(tensor.shape, tensor.dtype, plain.layout)
            b = _Stored(tensor, Plain(tensor, name))
            bias = self._channel_bias(chain[0], result) if chain else None
            rest = chain[bias is not None :]
            # The norm's channels must be those that the second operand produces.
            axis = {"conv_fprop": 0, "conv_dgrad": 1}.get(plain.op, 1 if result.rank == 2 else None)
            if rest and isinstance(rest[0], nodes.BatchNorm) and axis is not None:
                norm, chain = _norm(rest[0]), rest[1:]
                b = _Stored(tensor, Folded(tensor, name, norm, axis, plain.conv.groups if plain.conv else 1))
                # cuDNN's precompiled fused engines take a bias only in the convolution's own dtype.
                shift = Shift(_per_channel(result, plain.dtype), norm, bias)
                steps.append((Step("add", shift.tensor), shift))
        steps += self._steps(chain, result)
        locations = (a.location, b.location, *(at for _, at in steps if at is not None), target.location)
        constants = tuple(number for number, at in enumerate(locations) if not isinstance(at, int))
        epilogue = tuple(step for step, _ in steps)
        operand = with_rank(b.tensor, result.rank)
        problem = Problem(plain.op, plain.a, operand, target.tensor, plain.conv, epilogue, constants)
        self._tasks.append(Task(problem, locations))

    def _group_norm(
        self, node: nodes.GroupNorm, operands: Sequence[_Stored], steps: _Steps, target: _Stored
    ) -> None:
        problem, count = fuse_steps(node.problem(*(each.tensor for each in operands)), [s for s, _ in steps])
        # Steps that it cannot take run in a copy, from a result that is not yet rounded.
        result = self._buffer(replace(problem.out, dtype="float32")) if steps[count:] else target
        read = (*(each.location for each in operands), *(at for _, at in steps[:count] if at is not None))
        constants = tuple(number for number, at in enumerate(read) if not isinstance(at, int))
        self._tasks.append(
            Task(replace(problem, out=result.tensor, constants=constants), (*read, result.location))
        )
        if result is not target:
            self._copy(result, target, steps[count:])

    def _channel_bias(self, node: Node, result: Tensor) -> str | None:
        """The name of the constant that a node adds, if it has one element for each channel."""
        if isinstance(node, nodes.Add):
            ((step, at),) = self._steps([node], result)
            if isinstance(at, Plain) and step.operand and step.operand.shape == _per_channel(result).shape:
                return at.name
        return None

    def _steps(self, chain: Sequence[Node], result: Tensor) -> _Steps:
        steps: _Steps = []
        for node in chain:
            if isinstance(node, nodes.BatchNorm):
                tensor, norm = _per_channel(result), _norm(node)
                steps += [
                    (Step("mul", tensor), Scale(tensor, norm)),
                    (Step("add", tensor), Shift(tensor, norm)),
                ]
            elif isinstance(node, nodes.Binary):
                other = self._stored[node.operands[1]]
                steps.append((node.step([result, other.tensor]), other.location))
            else:
                assert isinstance(node, nodes.Unary)
                steps.append((node.step([result]), None))
        return steps

    def _average(self, x: _Stored, target: _Stored, node: nodes.AvgPool, steps: _Steps) -> None:
        window, indices = node.window, Indices()
        n, c, *spatial = (indices.axis(size) for size in target.tensor.shape)
        axes = zip(spatial, window.stride, window.size, window.padding, strict=True)
        at = [n, c, *(index * stride + indices.sum(taps) - pad for index, stride, taps, pad in axes)]
        counts = window.counts(x.tensor.shape, node.count_include_pad)
        if all(len(set(along)) == 1 for along in counts):
            steps = [(Step("scale", value=1 / prod(along[0] for along in counts)), None), *steps]
        else:
            shares = Shares(packed((1, 1, *target.tensor.shape[2:]), "float32"), counts)
            steps = [(Step("mul", shares.tensor), shares), *steps]
        self._gather(x, target, indices, at, steps)

    def _copy(
        self, x: _Stored, target: _Stored, steps: _Steps | None = None, offset_bytes: int = 0
    ) -> _Stored:
        indices = Indices()
        self._gather(x, target, indices, [indices.axis(n) for n in x.tensor.shape], steps or [], offset_bytes)
        return target

    def _gather(
        self,
        x: _Stored,
        target: _Stored,
        indices: Indices,
        coordinates: Sequence[Affine],
        steps: _Steps,
        offset_bytes: int = 0,
    ) -> None:
        read = (x.location, *(at for _, at in steps if at is not None))
        refs = (*map(Ref, range(len(read))), Ref(len(read), offset_bytes))
        gather = indices.stage(target.tensor, x.tensor, coordinates, (step for step, _ in steps), *refs)
        self._tasks.append(Task(gather, (*read, target.location)))

    def _buffer(self, tensor: Tensor) -> _Stored:
        self._sizes_bytes.append(tensor.size_bytes)
        return _Stored(tensor, len(self._sizes_bytes) - 1)


def _norm(node: nodes.BatchNorm) -> Norm:
    return Norm(node.eps, **{role: str(source) for role, source in node.parameters.items()})


def _per_channel(result: Tensor, dtype: str = "float32") -> Tensor:
    return packed([size if axis == 1 else 1 for axis, size in enumerate(result.shape)], dtype)
