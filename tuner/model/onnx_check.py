"""A model's outputs against those that onnxruntime gets from its file on the CPU."""

from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tuner.errors import UnavailableError
from tuner.graphs import nodes
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES

# Rounding adds up over a deep network's layers. A wrong layer is off by tens of percent.
_ROUNDINGS = 64
_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.15


class Difference(NamedTuple):
    relative: float  # the error's norm over the result's; of integers, the share that differ
    largest: float  # of any element


def reference_outputs(path: Path, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    try:
        import onnxruntime
    except ImportError:
        raise UnavailableError("onnxruntime is not installed: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Its fused 8-bit kernels saturate on some CPUs, and it would then be the one that is wrong.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        return session.run(list(dict.fromkeys(each.name for each in session.get_outputs())), dict(inputs))
    except Exception as error:  # its errors have no common class
        raise UnavailableError(f"onnxruntime cannot run the file ({str(error)[:300]})") from None


def tolerance(graph: Graph, allow_tf32: bool = False) -> float:
    """By the coarsest values in the graph. One that is quantised may round to the next step."""
    if any(
        isinstance(n, nodes.Scaling) or getattr(n, "function", "") == "round" for n in graph._document().nodes
    ):
        return _MOST_TOLERANCE
    dtypes = {each.dtype for each in graph._tensors().values()} | ({"float16"} if allow_tf32 else set())
    roundoff = max((DTYPES[name].roundoff for name in dtypes if name in FLOAT_DTYPES), default=0)
    return min(max(_ROUNDINGS * roundoff, _LEAST_TOLERANCE), _MOST_TOLERANCE)


def difference(found: np.ndarray, expected: np.ndarray) -> Difference:
    if found.shape != expected.shape:
        return Difference(inf, inf)
    ours, theirs = found.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        errors = np.nan_to_num(np.where(same, 0, abs(ours - theirs)), nan=inf, posinf=inf)
    if (expected.dtype.kind in "biu" and expected.dtype.itemsize != 1) or expected.dtype.kind == "b":
        return Difference(float(np.mean(~same)), float(errors.max()))
    norm, error = (float(np.linalg.norm(each)) for each in (theirs[np.isfinite(theirs)], errors.ravel()))
    return Difference(error / norm if norm else inf if error else 0, float(errors.max()))
