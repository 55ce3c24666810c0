"""What a whole graph computes, node by node in float64, int64 and bool. It knows nothing of schedules."""

import numpy as np

from tests.oracle import evaluate_all
from tuner.graphs import meaning, nodes
from tuner.graphs.dtypes import DTYPES, rounded
from tuner.graphs.functions import kind_of


def evaluate(graph, arrays):
    """The outputs by name, given an array for each input and constant. Outputs in floats are not rounded."""
    values = evaluate_nodes(graph, arrays)
    return {out.name: _stored(values[out.source], out.dtype) for out in graph._document().outputs}


def evaluate_nodes(graph, arrays, after=None):
    """Every value by its source. `after(node, array, dtype)` may change each result, as rounding would."""
    tensors = graph._tensors()
    values = {name: meaning.widened(np.asarray(arrays[name])) for name in graph.input_tensors}
    for position, node in enumerate(graph._document().nodes):
        operands, dtype = [values[source] for source in node.operands], tensors[position].dtype
        with np.errstate(all="ignore"):
            if isinstance(node, nodes.Product | nodes.GroupNorm):
                problem = node.problem(*(tensors[source] for source in node.operands))
                shaped = [a.reshape(t.shape) for a, t in zip(operands, problem.inputs, strict=True)]
                result = _stored(evaluate_all(problem, shaped)[0], dtype)
            elif isinstance(node, nodes.Pool):
                result = _pool(node, *operands)
            else:
                result = meaning.evaluate(node, operands, dtype)
        values[position] = result if after is None else after(node, result, dtype)
    return values


def _stored(array, dtype):
    if kind_of(dtype) == "float":
        return array.astype(np.float64)
    wraps = DTYPES[dtype].is_integer and not DTYPES[dtype].is_8_bit and array.dtype.kind != "f"
    return meaning.widened((meaning.converted if wraps else rounded)(array, dtype))


def _pool(node, x):
    window, sizes = node.window, node.window.output_shape(x.shape)[2:]
    is_max = isinstance(node, nodes.MaxPool)

    def windows(padded, beyond):
        padded = np.pad(padded, [(0, 0)] * 2 + [(0, step) for step in window.stride], constant_values=beyond)
        for tap in np.ndindex(window.size):
            axes = zip(tap, window.dilation, window.stride, sizes, strict=True)
            yield padded[..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]

    def pad(array, fill):
        return np.pad(array, [(0, 0)] * 2 + [(n, n) for n in window.padding], constant_values=fill)

    if is_max:
        return np.max(list(windows(pad(x.astype(np.float64), -np.inf), -np.inf)), 0).astype(x.dtype)
    return sum(windows(pad(x, 0), 0)) / sum(windows(pad(np.ones_like(x), node.count_include_pad), 0))
