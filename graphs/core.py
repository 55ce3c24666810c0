"""What a graph holds, whatever its operations: named inputs and outputs, checked nodes, its key and JSON."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from tuner.graphs import batches, nodes
from tuner.graphs.arguments import dtype_name, integer, integers, strides_for
from tuner.graphs.canonical import as_problem, canonical_key
from tuner.graphs.errors import InputError
from tuner.graphs.nodes import Node, Source
from tuner.graphs.problem import AnyProblem
from tuner.graphs.tensor import Shape, Tensor, packed


@dataclass(frozen=True, eq=False)
class Value:
    """An input of a graph, or the result of one of its operations."""

    graph: "GraphCore" = field(repr=False)
    source: Source
    tensor: Tensor
    # Where a 1-D bias goes; None until a convolution or matmul has settled it.
    bias_axis: int | None = field(default=None, repr=False)
    # The axis that grows and shrinks with the batch, if one does.
    batch: batches.Batch | None = field(default=None, repr=False)

    @property
    def batched(self) -> bool:
        return self.batch is not None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


class GraphCore:
    def __init__(self) -> None:
        self._values: dict[Source, Value] = {}
        self._inputs: dict[str, nodes.Input] = {}
        self._nodes: list[Node] = []
        self._outputs: dict[str, tuple[Value, Tensor]] = {}
        self._batch_sizes: range | None = None

    def __repr__(self) -> str:
        return f"<Graph {list(self._inputs)} -> {list(self._outputs)}, {len(self._nodes)} operations>"

    def input(
        self,
        name: str,
        shape: Sequence[int],
        dtype: Any,
        layout: str | None = None,
        strides: Sequence[int] | None = None,
        constant: bool = False,
        min_batch: int | None = None,
    ) -> Value:
        """Declare an input: row-major, unless `layout` or `strides` (in elements) is given.

        `constant` promises that its contents stay the same between runs. With `min_batch`, a Model takes
        any size on axis 0 from that up to `shape[0]`.
        """
        self._check_name(name)
        with _about(f"input {name!r}"):
            sizes = integers("shape", shape, least=1)
            tensor = _with_layout(packed(sizes, dtype_name(dtype)), layout, strides)
            least = None if min_batch is None else self._declare_batch(tensor, min_batch, constant)
        self._inputs[name] = nodes.Input(name, sizes, tensor.dtype, tensor.strides, bool(constant), least)
        self._values[name] = Value(self, name, tensor, batch=None if least is None else batches.Batch(0, 1))
        return self._values[name]

    def output(
        self,
        name: str,
        value: Value,
        layout: str | None = None,
        strides: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> None:
        """Name a result. Unless they are given, its layout and dtype follow the inputs'."""
        self._check_name(name)
        with _about(f"output {name!r}"):
            tensor = _with_layout(self._tensor("value", value), layout, strides)
            if isinstance(value.source, str):
                raise InputError(f"value must be the result of an operation, not the input {value.source!r}")
            if tensor.overlaps:
                raise InputError(f"strides {tensor.strides} make its elements overlap")
            if not self._batch_leads(value):
                raise InputError(
                    f"its shape {value.shape} must hold the batch's items one after another on axis 0; "
                    "transpose it, or declare the inputs without min_batch"
                )
            if value.batched:
                batches.check_outermost(tensor)
            self._outputs[name] = value, tensor if dtype is None else replace(tensor, dtype=dtype_name(dtype))

    @property
    def input_tensors(self) -> dict[str, Tensor]:
        """The inputs as they were declared."""
        return {name: self._values[name].tensor for name in self._inputs}

    @property
    def output_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, (_, tensor) in self._outputs.items()}

    @property
    def batch_sizes(self) -> range | None:
        """The batch sizes that the inputs with a `min_batch` take; None if there is no such input."""
        return self._batch_sizes

    @property
    def input_names(self) -> tuple[str, ...]:
        """The name of each of `problem().inputs`; an input that is used twice comes twice."""
        return as_problem(self._document(), self._tensors())[1]

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self._outputs)

    def problem(self) -> AnyProblem:
        """This graph as one convolution, matmul or group norm with its pointwise steps, or else an error."""
        return as_problem(self._document(), self._tensors())[0]

    @property
    def key(self) -> str:
        """A digest of what is computed. Names, order of building and size-1 axes' strides do not count."""
        return canonical_key(self._document(), self._tensors())

    def to_json(self) -> str:
        return msgspec.json.encode(self._document()).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The graph that `to_json` wrote, checked as if it were built again."""
        if not isinstance(text, str | bytes):
            raise InputError(f"text must be the JSON itself, as str or bytes, not a {type(text).__name__}")
        return cls._from_document(nodes.decode_document(text))

    def with_batch(self, batch: int) -> Self:
        """This graph for one of its `batch_sizes`, with every shape fixed."""
        sizes = self._batch_sizes
        if sizes is None:
            raise InputError("the graph has no range of batch sizes; declare an input with min_batch")
        if integer("batch", batch, least=1) not in sizes:
            raise InputError(f"batch {batch} is outside the graph's range of {sizes[0]} to {sizes[-1]}")
        held = {source: value.batch for source, value in self._values.items()}
        return self._from_document(batches.with_batch(self._document(), held, batch, sizes[-1]))

    @classmethod
    def _from_document(cls, document: nodes.Document) -> Self:
        graph = cls()
        for each in document.inputs:
            graph.input(each.name, each.shape, each.dtype, None, each.strides, each.constant, each.min_batch)
        for position, node in enumerate(document.nodes):
            with _about(f"node {position}"):
                graph._append(node)
        for out in document.outputs:
            graph.output(out.name, graph._value(out.source), strides=out.strides, dtype=out.dtype)
        return graph

    def _document(self) -> nodes.Document:
        outputs = [nodes.Output(name, v.source, t.strides, t.dtype) for name, (v, t) in self._outputs.items()]
        inputs = tuple(self._inputs.values())
        dtypes = {each.dtype for each in (*self.input_tensors.values(), *self.output_tensors.values())}
        version = nodes.version_for(
            self._nodes, dtypes, not all(map(self._batch_leads, self._values.values()))
        )
        return nodes.Document(nodes.FORMAT, version, inputs, tuple(self._nodes), tuple(outputs))

    def _batch_leads(self, value: Value) -> bool:
        return (
            not value.batch or not self._batch_sizes or value.batch.leads(value.shape, self._batch_sizes[-1])
        )

    def _tensors(self) -> dict[Source, Tensor]:
        return {source: value.tensor for source, value in self._values.items()}

    def _run_inputs(self) -> dict[str, Tensor]:
        """The inputs that are not constant, which each run is given."""
        return {name: self._values[name].tensor for name, each in self._inputs.items() if not each.constant}

    def _batched_names(self) -> frozenset[str]:
        """The inputs and outputs whose axis 0 follows the batch."""
        outputs = (name for name, (value, _) in self._outputs.items() if value.batched)
        return frozenset([*(name for name in self._inputs if self._values[name].batched), *outputs])

    def _declare_batch(self, tensor: Tensor, min_batch: int, constant: bool) -> int | None:
        """The least batch, or None for a range of one size."""
        least = integer("min_batch", min_batch, least=1)
        if constant:
            raise InputError("a constant has one shape; leave min_batch out")
        if not tensor.rank or least > tensor.shape[0]:
            raise InputError(f"shape {tensor.shape} must start with the largest batch, at least {least}")
        sizes, known = range(least, tensor.shape[0] + 1), self._batch_sizes
        if len(sizes) == 1:
            return None
        if known not in (None, sizes):
            raise InputError(f"a graph has one range of batch sizes, and this one's is {known}, not {sizes}")
        batches.check_outermost(tensor)
        self._batch_sizes = sizes
        return least

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise InputError(f"name must be a string that is not empty, not {name!r}")
        if name in self._inputs or name in self._outputs:
            raise InputError(f"name {name!r} is already taken in this graph; choose another")

    def _tensor(self, argument: str, value: object) -> Tensor:
        if not isinstance(value, Value):
            kind = type(value).__name__
            raise InputError(f"{argument} must come from this graph's input() or operations, not be a {kind}")
        if value.graph is not self:
            raise InputError(f"{argument} belongs to another graph; declare it in this one")
        return value.tensor

    def _value(self, source: Source) -> Value:
        if source not in self._values:
            raise InputError(
                f"{source!r} is neither the name of an input nor the position of an earlier node"
            )
        return self._values[source]

    def _append(self, node: Node) -> Value:
        operands = [self._value(source) for source in node.operands]
        tensors = [operand.tensor for operand in operands]
        tensor = node.infer(tensors)
        if isinstance(node, nodes.BatchNorm):
            for role, source in node.parameters.items():
                if not isinstance(source, str) or not self._inputs[source].constant:
                    raise InputError(f"the {role} of batch_norm must be an input with constant=True")
        batch = None
        if self._batch_sizes:
            batch = batches.follow(node, tensors, [v.batch for v in operands], tensor, self._batch_sizes[-1])
        value = Value(self, len(self._nodes), tensor, _bias_axis(node, operands, tensor), batch)
        self._values[value.source] = value
        self._nodes.append(node)
        return value


def _bias_axis(node: Node, operands: Sequence[Value], result: Tensor) -> int | None:
    if isinstance(node, nodes.Matmul):
        return result.rank - 1
    if isinstance(node, nodes.Product | nodes.Pool | nodes.BatchNorm | nodes.GroupNorm):
        return 1
    if isinstance(node, nodes.Reshape | nodes.Transpose | nodes.Take | nodes.Literal):
        return None
    return operands[0].bias_axis if operands[0].tensor.rank == result.rank else None


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def _with_layout(tensor: Tensor, layout: str | None, strides: Sequence[int] | None) -> Tensor:
    chosen = strides_for(tensor.shape, layout, strides)
    return tensor if chosen is None else Tensor(tensor.shape, chosen, tensor.dtype)
