"""An ONNX file: parsing it, writing out its functions, and reading its tensors."""

import os
import stat
from collections.abc import Iterator
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import Error as ProtobufError

from tuner.graphs.errors import InputError
from tuner.graphs.foreign import kind_of_file

MAX_FILE_BYTES = 2**31  # all that protobuf can hold
MAX_NODES = 1_000_000
MAX_NESTING = 32
# Tensors that hold shapes and numbers are at most this large; anything larger is a weight.
MAX_SHAPE_ELEMENTS = 1024
# What the onnx package raises for a damaged model.
ONNX_ERRORS = (
    *(ProtobufError, ValueError, RuntimeError, LookupError, TypeError),
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError),
)


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise InputError("it is larger than the 2 GiB of an ONNX file; export with external weights")
            return file.read()
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None


def parse(data: bytes) -> Any:
    """The model, with its own functions written out."""
    if data.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer and not the model; fetch that with `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(data)
        if not model.HasField("graph"):
            raise ValueError("it has no graph")
        _check_size(model)
        _put_in_order(model.graph)
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except InputError:
        raise
    except ONNX_ERRORS as error:
        if kind := kind_of_file(data):
            raise InputError(f"it is {kind}; give an ONNX file") from None
        raise InputError(f"this is not a valid ONNX model ({str(error)[:200]})") from None


def kind_of_node(node: Any) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _put_in_order(graph: Any) -> None:
    """onnxruntime runs nodes in any order, and its float16 converter leaves its casts at the end."""

    def taken(node: Any) -> Iterator[str]:
        yield from node.input
        for inner in subgraphs(node):
            yield from (name for each in inner.node for name in taken(each))

    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = [{makers[name] for name in taken(node) if name in makers} for node in graph.node]
    if all(maker < place for place, each in enumerate(needs) for maker in each):
        return
    sorter, order, ready = TopologicalSorter(dict(enumerate(needs))), list[int](), list[int]()
    try:
        sorter.prepare()
    except CycleError:
        return  # the node that lacks an input is refused by name
    while sorter.is_active():
        for place in sorter.get_ready():
            heappush(ready, place)
        order.append(heappop(ready))  # the file's order wherever it can stay, as that keeps few values alive
        sorter.done(order[-1])
    nodes = [deepcopy(graph.node[place]) for place in order]
    del graph.node[:]
    graph.node.extend(nodes)


def _check_size(model: Any) -> None:
    """Count the nodes as they will be with every function written out, before that is done."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise InputError(f"a model's functions and subgraphs may nest at most {MAX_NESTING} levels deep")
        total = len(nodes)
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += sizes.get(key, 0) + sum(size(graph.node, depth + 1) for graph in subgraphs(node))
            if total > MAX_NODES:
                raise InputError(f"a model may have at most {MAX_NODES:,} nodes")
        return total

    size(model.graph.node, 0)


class Tensors:
    """Reads the tensors of the model at `path`. With `stand_ins`, a weight that cannot be read is all ones.

    The onnx package is never left to open a file, as it would look in the current folder.
    """

    def __init__(self, path: Path | None, stand_ins: bool = False) -> None:
        self._path, self._stand_ins = path, stand_ins

    def array(self, tensor: Any) -> np.ndarray:
        try:
            if isinstance(tensor, onnx.SparseTensorProto):
                values, at = self.array(tensor.values), self.array(tensor.indices)
                dense = np.zeros(tuple(tensor.dims), values.dtype)
                dense.flat[at if at.ndim == 1 else np.ravel_multi_index(tuple(at.T), dense.shape)] = values
                return dense
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                try:
                    data = self._external(tensor)
                except InputError:
                    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    if not self._stand_ins or (dtype == np.int64 and prod(tensor.dims) <= MAX_SHAPE_ELEMENTS):
                        raise
                    return np.broadcast_to(np.ones((), dtype), tuple(tensor.dims))
                tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            return onnx.numpy_helper.to_array(tensor)
        except InputError:
            raise
        except (*ONNX_ERRORS, MemoryError) as error:
            raise InputError(f"its data does not fit its shape and type ({str(error)[:200]})") from None

    def _external(self, tensor: Any) -> bytes:
        where = {each.key: each.value for each in tensor.external_data}
        location, offset = where.get("location", ""), int(where.get("offset", 0))
        if self._path is None:
            raise InputError(f"its data is in the file {location!r}; give the model's path")
        # A download cache links a model and its weights into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        target = Path(os.path.realpath(self._path.parent / location))
        if os.path.isabs(location) or not any(map(target.is_relative_to, folders)):
            raise InputError(
                f"its data is in {location!r}, which is or links to a place outside the model's folder; "
                "external weights are read only from inside it, so copy them there"
            )
        try:
            status = target.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"its data is in {location!r}, which is not a regular file")
            whole = prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            length = int(where.get("length", min(whole, status.st_size - offset)))
            if min(offset, length) < 0 or offset + length > status.st_size:
                raise InputError(f"its data lies beyond the end of {location!r}; copy that file again")
            with target.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except OSError as error:
            raise InputError(
                f"its data is in {location!r}, which cannot be read: {error.strerror}; "
                "keep that file beside the model"
            ) from None
