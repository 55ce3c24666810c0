"""A whole graph as it is stored, and the versions of that format."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from tuner.graphs.errors import InputError
from tuner.graphs.functions import kind_of
from tuner.graphs.nodes.base import Record, Source
from tuner.graphs.nodes.movement import (
    Concat,
    Expand,
    Literal,
    Pad,
    Reshape,
    Slice,
    Take,
    TakeAlong,
    Transpose,
)
from tuner.graphs.nodes.pointwise import Add, BatchNorm, Dequantize, Elementwise, Mul, Quantize, Unary
from tuner.graphs.nodes.products import ConvDgrad, ConvFprop, ConvWgrad, Matmul
from tuner.graphs.nodes.reductions import (
    Attention,
    AvgPool,
    CumSum,
    GroupNorm,
    LayerNorm,
    MaxPool,
    Reduce,
    Softmax,
)
from tuner.graphs.nodes.resize import Resize
from tuner.graphs.problem import LATER_ACTIVATIONS
from tuner.graphs.tensor import Shape

FORMAT = "cudnn-tuner-graph"
VERSION = 2

# What can be a step of an epilogue.
Pointwise = Add | Mul | Unary | BatchNorm
_FirstNode = Matmul | ConvFprop | ConvDgrad | ConvWgrad | Pointwise | MaxPool | AvgPool | Reshape | Concat
Node = (
    _FirstNode
    | Literal | Transpose | Slice | Expand | Pad | Resize | Take | TakeAlong
    | Elementwise | Quantize | Dequantize
    | GroupNorm | LayerNorm | Reduce | CumSum | Softmax | Attention
)  # fmt: skip


class Input(Record, frozen=True):
    name: str
    shape: Shape
    dtype: str
    strides: Shape | None = None
    constant: bool = False
    min_batch: int | None = None


class Output(Record, frozen=True):
    name: str
    source: Source
    strides: Shape | None = None
    dtype: str | None = None


class Document(Record, frozen=True):
    format: str
    version: int
    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]


class _Header(Struct):
    format: Any = None
    version: Any = None


def version_for(nodes: Iterable[Node], dtypes: Iterable[str], batch_moves: bool) -> int:
    """The oldest version that holds a graph, so that older releases read whatever they can run."""

    def is_later(node: Node) -> bool:
        if isinstance(node, Unary):
            return node.function in LATER_ACTIVATIONS
        if isinstance(node, Reshape):
            return not node.shape
        return not isinstance(node, _FirstNode) or getattr(node, "out_dtype", None) is not None

    later = batch_moves or any(map(is_later, nodes)) or any(kind_of(dtype) != "float" for dtype in dtypes)
    return 2 if later else 1


def decode_document(text: str | bytes) -> Document:
    try:
        # The header is read alone, so that a newer file is refused as that and not as a damaged one.
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise InputError(
                f'this JSON is not a graph: "format" must be "{FORMAT}", as Graph.to_json writes it'
            )
        if isinstance(header.version, int) and header.version > VERSION:
            raise InputError(
                f"this graph is {FORMAT} version {header.version}, and this release reads up to "
                f"version {VERSION}; upgrade cudnn-tuner"
            )
        if header.version not in range(1, VERSION + 1):
            raise InputError(f'"version" must be from 1 to {VERSION}, not {header.version!r}')
        return msgspec.json.decode(text, type=Document)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"this is not a valid graph: {error}") from None
