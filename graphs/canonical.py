"""A graph with its names taken away: as the one problem it may be, and as a key."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Document, GroupNorm, Output, Product, Source
from tuner.graphs.norm import Norm, fuse_steps
from tuner.graphs.operations import broadcast_operand
from tuner.graphs.problem import AnyProblem, Problem, Step, is_first_release
from tuner.graphs.tensor import Tensor, channels_first

_RULE = "a problem is one convolution, matmul or group norm of inputs, followed by a chain of pointwise steps"


def as_problem(graph: Document, tensors: Mapping[Source, Tensor]) -> tuple[AnyProblem, tuple[str, ...]]:
    """The problem, and the name of each of its inputs. `tensors` has those of all inputs and nodes."""
    if not graph.outputs:
        raise InputError("the graph has no output; name its result with output(name, value)")
    if len(graph.outputs) > 1:
        raise InputError(
            f"the graph has {len(graph.outputs)} outputs, but a problem has one; split the graph"
        )
    out = _output_tensor(graph.outputs[0], tensors)
    node, steps, sources = _Chain(graph, tensors).ending_at(graph.outputs[0].source, out.dtype)
    names = tuple(each for each in sources if isinstance(each, str))
    if len(names) < len(sources):
        raise InputError(
            f"{_RULE} whose other operands are inputs; this graph computes an operand, so split it there"
        )
    if unused := [each.name for each in graph.inputs if each.name not in names]:
        raise InputError(f"the output does not depend on the input {unused[0]!r}; use it or leave it out")
    constant = {each.name for each in graph.inputs if each.constant}
    plain = node.problem(*(tensors[operand] for operand in node.operands))
    constants = tuple(position for position, name in enumerate(names) if name in constant)
    if isinstance(plain, Norm):
        fused, count = fuse_steps(plain, steps)
        if count < len(steps):
            raise InputError(
                f"a group norm takes only a residual and then an activation with it, not this "
                f"{steps[count].kind}; run the graph as a tuner.Model"
            )
        return replace(fused, out=out, constants=constants), names
    return Problem(plain.op, plain.a, plain.b, out, plain.conv, tuple(steps), constants), names


class _Chain:
    """Reads the nodes between a product or norm and an output as the steps of an epilogue."""

    def __init__(self, graph: Document, tensors: Mapping[Source, Tensor]) -> None:
        self._nodes, self._tensors = graph.nodes, tensors

    def ending_at(self, source: Source, dtype: str) -> tuple[Product | GroupNorm, list[Step], list[Source]]:
        """The first node, the steps after it, and the operands of all these, for an output in `dtype`."""
        steps: list[Step] = []
        operands: list[Source] = []
        rounding: str | None = dtype  # a problem rounds once, at its end
        while not isinstance(node := self._node(source), Product | GroupNorm):
            if node is None:
                raise InputError(f"the output is a pointwise function of the input {source!r}, but {_RULE}")
            source, step, operand = self._read(node, rounding)
            rounding = None
            steps += [step] if step else []
            operands += [] if operand is None else [operand]
        return node, steps[::-1], [*node.operands, *operands[::-1]]

    def _read(self, node: nodes.Node, rounding: str | None) -> tuple[Source, Step | None, Source | None]:
        """The value before a node, its step if it needs one, and the operand of that step."""
        tensors = [self._tensors[operand] for operand in node.operands]
        match node:
            case nodes.Unary():
                return node.operands[0], node.step(tensors), None
            case nodes.Binary():
                return self._binary(node)
            case nodes.Elementwise(function="cast", dtype="float32"):
                return node.operands[0], None, None
            case nodes.Elementwise(function="cast") if (
                node.dtype == rounding and not DTYPES[node.dtype].is_integer
            ):
                return node.operands[0], None, None
            case nodes.Elementwise(function="round"):
                return node.operands[0], Step("round"), None
            case nodes.Dequantize(operands=(x, scale)):
                if (factor := self._number(scale)) is None:
                    return x, Step("mul", node.scale(tensors)), scale
                return x, Step("scale", value=factor), None
            case nodes.Quantize(operands=(x, scale)) if node.dtype == rounding:
                if not (divisor := self._number(scale)):
                    raise InputError(
                        "a problem quantizes only by a number; for a scale on the device, multiply by its "
                        "inverse and give the output an 8-bit dtype, or run the graph as a tuner.Model"
                    )
                return x, None if divisor == 1 else Step("scale", value=1 / divisor), None
        name = node.function if isinstance(node, nodes.Elementwise | nodes.Reduce) else node.op
        raise InputError(f"the graph has {name}, but {_RULE}; run it as a tuner.Model")

    def _binary(self, node: nodes.Add | nodes.Mul) -> tuple[Source, Step, Source]:
        x, other = node.operands
        computed = isinstance(x, int) and isinstance(other, int)
        if computed and self._tensors[x].shape == self._tensors[other].shape:
            x, other = (other, x) if isinstance(self._scaled(x)[0], str) else (x, other)
        operand, factor = self._scaled(other)
        if factor is not None and isinstance(node, nodes.Mul):
            operand, factor = other, None
        tensor = broadcast_operand("the operand", self._tensors[operand], self._tensors[x].shape, node.axis)
        return x, Step(node.op, tensor) if factor is None else Step("add_scaled", tensor, factor), operand

    def _scaled(self, source: Source) -> tuple[Source, float | None]:
        """A value as another and the number that it is multiplied by, if any. Widening it takes no step."""
        factor = None
        match node := self._node(source):
            case nodes.Unary(function="scale"):
                source, factor = node.operands[0], node.value
            case nodes.Dequantize() if (factor := self._number(node.operands[1])) is not None:
                source = node.operands[0]
        match node := self._node(source):
            case nodes.Elementwise(function="cast", dtype="float32"):
                source = node.operands[0]
        return source, factor

    def _number(self, source: Source) -> float | None:
        node = self._node(source)
        return float(node.array.item()) if isinstance(node, nodes.Literal) and node.array.size == 1 else None

    def _node(self, source: Source) -> nodes.Node | None:
        return self._nodes[source] if isinstance(source, int) else None


def canonical_key(graph: Document, tensors: Mapping[Source, Tensor]) -> str:
    """The key of the graph's problem where that says all there is to say, and else one of its structure."""
    batches = {each.name: [each.min_batch] for each in graph.inputs if each.min_batch}
    with suppress(InputError):
        problem, names = as_problem(graph, tensors)
        # A scaled residual was no problem in version 1, and such a graph keeps its key.
        keeps_key = graph.version == 1 and not is_first_release(problem)
        if len(set(names)) == len(names) and not batches and not keeps_key:
            return problem.key
    # Numbering values as a walk from the outputs meets them leaves out names and the order of building.
    walk = list(dict.fromkeys(output.source for output in graph.outputs))
    numbers = {source: number for number, source in enumerate(walk)}
    constant = {each.name for each in graph.inputs if each.constant}
    records: list[object] = [
        (numbers[output.source], _plain(_output_tensor(output, tensors))) for output in graph.outputs
    ]
    for source in walk:
        if isinstance(source, str):
            records.append((_plain(tensors[source]), source in constant, *batches.get(source, ())))
            continue
        node = graph.nodes[source]
        for operand in node.operands:
            if operand not in numbers:
                numbers[operand] = len(walk)
                walk.append(operand)
        records.append(replace(node, operands=tuple(numbers[operand] for operand in node.operands)))
    return hashlib.sha256(msgspec.json.encode(records)).hexdigest()


def _output_tensor(output: Output, tensors: Mapping[Source, Tensor]) -> Tensor:
    result = tensors[output.source]
    return Tensor(result.shape, output.strides or result.strides, output.dtype or result.dtype)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.canonical(channels_first(tensor.rank))
