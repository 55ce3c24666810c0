"""A graph with its names taken away: as the one problem it may be, and as a key."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Binary, Document, GroupNorm, Output, Product, Source, Unary
from tuner.graphs.norm import Norm, fuse_steps
from tuner.graphs.problem import AnyProblem, Problem, Step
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
    steps: list[Step] = []
    sources: list[Source] = []
    source = graph.outputs[0].source
    while isinstance(source, int) and not isinstance(node := graph.nodes[source], Product | GroupNorm):
        if not isinstance(node, Binary | Unary):
            raise InputError(
                f"the graph has {node.__struct_config__.tag}, but {_RULE}; run it as a tuner.Model"
            )
        steps.insert(0, node.step([tensors[operand] for operand in node.operands]))
        source, *others = node.operands
        sources = others + sources
    if isinstance(source, str):
        raise InputError(f"the output is a pointwise function of the input {source!r}, but {_RULE}")
    assert isinstance(node, Product | GroupNorm)
    sources = [*node.operands, *sources]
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
    out = _output_tensor(graph.outputs[0], tensors)
    if isinstance(plain, Norm):
        fused, count = fuse_steps(plain, steps)
        if count < len(steps):
            raise InputError(
                f"a group norm takes only a residual and then an activation with it, not this "
                f"{steps[count].kind}; run the graph as a tuner.Model"
            )
        return replace(fused, out=out, constants=constants), names
    return Problem(plain.op, plain.a, plain.b, out, plain.conv, tuple(steps), constants), names


def canonical_key(graph: Document, tensors: Mapping[Source, Tensor]) -> str:
    """The key of the graph's problem where that says all there is to say, and else one of its structure."""
    batches = {each.name: [each.min_batch] for each in graph.inputs if each.min_batch}
    with suppress(InputError):
        problem, names = as_problem(graph, tensors)
        if len(set(names)) == len(names) and not batches:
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
