"""Activations that were written out, recognised by their values.

Exporters and model authors spell GELU in a dozen ways. So whatever is a smooth or clamped function of one
value is evaluated on a grid, and compared with the activations that kernels have.
"""

from functools import cache

import numpy as np

from tuner.graphs import nodes
from tuner.graphs.building.arithmetic import unary
from tuner.graphs.core import Value
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.importer.draft import Draft
from tuner.graphs.meaning import evaluate

_KNOWN = ("gelu", "gelu_tanh", "silu", "hardswish", "hardsigmoid", "relu6", "relu")
# None of these jumps or repeats itself, so a grid shows all that they do.
_PARTS = {"add", "sub", "mul", "div", "neg", "scale", "pow", "reciprocal", "exp", "erf", "tanh", "sigmoid"}
_PARTS |= {"clamp", "maximum", "minimum", "relu", "relu6", "hardsigmoid"}
_MAX_STEPS = 12
_FAR = np.array([50, 1e3, 1e6, 1e12, 3e38])
_GRID = np.concatenate([np.linspace(-8, 8, 257), _FAR, -_FAR])
# Authors round a constant such as the root of 2 to six digits.
_CONSTANTS_ERROR = 1e-5


def activation(g: Draft, value: Value) -> Value | None:
    node, operands = g.node(value), g.operands(value)
    if node is None or g.function(value) not in _PARTS or value.dtype not in FLOAT_DTYPES:
        return None
    # For each operand that is no number: its values on the grid, as a function of each value that decides it.
    curves = {
        each.source: g.curves.get(each.source, {}) | {each.source: _GRID}
        for each in operands
        if g.number(each) is None
    }
    first = next(iter(curves.values()), {})
    roots = [root for root in first if all(root in each for each in curves.values())][-_MAX_STEPS:]
    g.curves[value.source] = own = {}
    for root in roots:
        given = [curves[v.source][root] if v.source in curves else np.array(g.number(v)) for v in operands]
        own[root] = evaluate(node, given, value.dtype)
    if g.function(value) in _KNOWN:
        return None
    for root, samples in own.items():
        error, name = min(
            (_error(samples, name, FLOAT_DTYPES[value.dtype].roundoff), name) for name in _KNOWN
        )
        if error <= 1:
            return unary(g, name, g._values[root])
    return None


def _error(samples: np.ndarray, name: str, roundoff: float) -> float:
    """As a share of what is allowed. Far out that is only rounding, so that an added epsilon is not lost."""
    exact, near = _exact(name), abs(_GRID) < _FAR[0]
    allowed = np.where(
        near, max(roundoff, _CONSTANTS_ERROR) * (abs(exact) + 1), roundoff * abs(exact) + 1e-30
    )
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.max(abs(samples - exact) / allowed), nan=np.inf))


@cache
def _exact(name: str) -> np.ndarray:
    return evaluate(nodes.Unary((0,), name), [_GRID], "float32")
