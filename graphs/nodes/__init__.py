"""A graph as data: inputs, nodes and outputs, and how each node's result follows from its operands.

This is also the JSON format. A new operation is a tagged class in `Node`, with a rule in batches.py, a
meaning in meaning.py and a method in building/.
"""

from tuner.graphs.nodes.base import Operation, Source
from tuner.graphs.nodes.document import (
    FORMAT,
    VERSION,
    Document,
    Input,
    Node,
    Output,
    Pointwise,
    decode_document,
    version_for,
)
from tuner.graphs.nodes.movement import (
    Concat,
    Expand,
    Indexing,
    Literal,
    Pad,
    Reshape,
    Slice,
    Take,
    TakeAlong,
    Transpose,
)
from tuner.graphs.nodes.pointwise import (
    Add,
    BatchNorm,
    Binary,
    Dequantize,
    Elementwise,
    Mul,
    Quantize,
    Scaling,
    Unary,
)
from tuner.graphs.nodes.products import ConvDgrad, ConvFprop, ConvWgrad, Matmul, Product, product_node
from tuner.graphs.nodes.reductions import (
    Attention,
    AvgPool,
    CumSum,
    GroupNorm,
    LayerNorm,
    MaxPool,
    Pool,
    Reduce,
    Softmax,
)
from tuner.graphs.nodes.resize import Resize

__all__ = [
    "FORMAT", "VERSION", "Add", "Attention", "AvgPool", "BatchNorm", "Binary", "Concat", "ConvDgrad",
    "ConvFprop", "ConvWgrad", "CumSum", "Dequantize", "Document", "Elementwise", "Expand", "GroupNorm",
    "Indexing", "Input", "LayerNorm", "Literal", "Matmul", "MaxPool", "Mul", "Node", "Operation", "Output",
    "Pad", "Pointwise", "Pool", "Product", "Quantize", "Reduce", "Reshape", "Resize", "Scaling", "Slice",
    "Softmax", "Source", "Take", "TakeAlong", "Transpose", "Unary", "decode_document", "product_node",
    "version_for",
]  # fmt: skip
