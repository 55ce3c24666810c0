"""Inputs that a model can be checked and timed on."""

import re

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import DTYPES, numpy_dtype
from tuner.graphs.nodes import Source

_MASK = re.compile("mask", re.IGNORECASE)
_POSITIONS = re.compile("position", re.IGNORECASE)
_LENGTHS = re.compile("length", re.IGNORECASE)


def sample_inputs(graph: Graph, seed: int = 0) -> dict[str, np.ndarray]:
    """For the largest batch. Token ids lie within their table, and masks hide the ends of some items."""
    random, rows, samples = np.random.default_rng(seed), _table_rows(graph), {}
    inputs = graph._run_inputs()
    for name, tensor in inputs.items():
        shape, row = tensor.shape, DTYPES[tensor.dtype]
        values: np.ndarray
        if _MASK.search(name) and len(shape) > 1:
            values = np.ones(shape)
            values[1::2, ..., max(1, shape[-1] * 3 // 4) :] = 0
        elif not row.is_integer:
            values = random.random(shape, np.float32)
        elif _POSITIONS.search(name) and shape:
            values = np.broadcast_to(np.arange(shape[-1]) % rows.get(name, shape[-1]), shape)
        elif _LENGTHS.search(name):
            values = np.full(shape, min((t.shape[1] for t in inputs.values() if t.rank > 1), default=1))
        else:  # bytes are pixels
            limit = rows.get(name, row.largest + 1 if row.item_bytes == 1 else 2)
            values = random.integers(0, int(min(limit, row.largest + 1)), shape)
        samples[name] = np.array(values, numpy_dtype(tensor.dtype), order="C")
    return samples


def _table_rows(graph: Graph) -> dict[Source, int]:
    """For each value that is used as indices, as it is or in another shape: the smallest table's size."""
    document, tensors, rows = graph._document(), graph._tensors(), dict[Source, int]()
    for position, node in reversed(list(enumerate(document.nodes))):
        if isinstance(node, nodes.Indexing):
            source, size = node.operands[1], tensors[node.operands[0]].shape[node.axis]
        elif len(node.operands) == 1 and position in rows and not isinstance(node, nodes.CumSum):
            source, size = node.operands[0], rows[position]
        else:
            continue
        rows[source] = min(size, rows.get(source, size))
    return rows
