"""From an ONNX file to a graph and its constants. All modules but this one import the onnx package.

The interpreter writes the file's nodes into a draft, by the table in operators/. As each node is written, the
rules of `patterns` replace what exporters decompose. `finishing` then copies what is still needed into the
graph, in the dtype that was asked for.
"""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tuner.graphs.arguments import dtype_name
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.errors import InputError

# A number, or for the batch a range: a `range`, or the least and the largest.
Size = int | range | tuple[int, int]


class Imported(NamedTuple):
    graph: Graph
    constants: dict[str, np.ndarray]
    notes: tuple[str, ...]  # what runs otherwise than the file says


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise InputError("reading an ONNX model needs the onnx package: pip install onnx (the `onnx` extra)")


def import_file(
    path: str | os.PathLike[str],
    dims: Mapping[str, Size] | None = None,
    batch: Size | None = None,
    dtype: Any = None,
) -> Imported:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "\0" in text:
        raise InputError(f"path must be the path of an ONNX file, not {path!r:.80}")
    dtype = None if dtype is None else dtype_name(dtype, FLOAT_DTYPES)
    require_onnx()
    from tuner.graphs.importer.whole import import_whole

    try:
        return import_whole(Path(text), {} if dims is None else dims, batch, dtype)
    except InputError as error:
        raise InputError(f"{text}: {error}") from None
