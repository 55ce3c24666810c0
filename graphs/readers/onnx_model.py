"""Loads an ONNX model without its weights, sets its symbolic sizes and infers every shape."""

from collections.abc import Iterator
from math import prod
from typing import Any

from tuner.graphs.errors import InputError
from tuner.graphs.readers.onnx_nodes import Nodes, subgraphs
from tuner.graphs.readers.onnx_shapes import MAX_KEPT_ELEMENTS
from tuner.graphs.readers.reading import MAX_NESTING, Reading

MAX_NODES = 1_000_000
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def read_onnx(data: bytes, reading: Reading) -> None:
    try:
        import onnx
        import onnx.inliner
        from google.protobuf.message import Error as ProtobufError
    except ImportError:
        raise InputError(
            "reading an ONNX model needs the onnx package: pip install onnx (the `onnx` extra)"
        ) from None
    reading.unit = "node"
    onnx_errors = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
    try:
        model = onnx.ModelProto.FromString(data)
        _drop_weights(model.graph)
        _check_size(model)
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        unset = _set_sizes(model.graph, reading)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except InputError:
        raise
    except (ProtobufError, ValueError, RuntimeError, IndexError, *onnx_errors) as error:
        raise InputError(f"this is not a valid ONNX model ({str(error)[:200]})") from None
    Nodes(model, unset, reading).read()


def _drop_weights(graph: Any) -> None:
    """Inference copies the whole model twice."""
    for tensor in graph.initializer:
        if prod(tensor.dims[:MAX_NESTING]) > MAX_KEPT_ELEMENTS:
            for field in _DATA_FIELDS:
                tensor.ClearField(field)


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


def _set_sizes(graph: Any, reading: Reading) -> list[str]:
    """Apply --dim and --batch, and return the options that would set what is still open."""
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    sizes, batch = reading.defaults.dim_sizes, reading.defaults.batch
    open_axes = list(_open_axes(inputs))
    for name in sizes.keys() - {name for name, _, _ in _open_axes([*inputs, *graph.value_info])}:
        reading.remark(f"--dim {name} changes nothing, as the model has no symbolic size of that name")
    leading = [name for name, axis, _ in open_axes if axis == 0]
    if batch and not leading:
        reading.remark("--batch changes nothing, as the model's batch size is fixed")
    if batch:
        # Where an input starts with another size, such as a sequence's length, the batch is the one so named.
        named = [name for name, _, _ in open_axes if "batch" in name.lower() and "[" not in name]
        sizes = dict.fromkeys(named + [name for name in leading if not named or "[" in name], batch) | sizes
    for name, _, dim in _open_axes([*inputs, *graph.value_info, *graph.output]):
        if name in sizes:
            dim.dim_value = sizes[name]
        elif dim.HasField("dim_value"):
            dim.ClearField("dim_value")
    options = (f"--dim {name}=VALUE" + " (or --batch)" * (axis == 0) for name, axis, _ in _open_axes(inputs))
    return list(dict.fromkeys(options))


def _open_axes(values: list[Any]) -> Iterator[tuple[str, int, Any]]:
    """The sizes that are no number, each with its axis. One with no name is called like "image[2]"."""
    for value in values:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                yield str(dim.dim_param) or f"{value.name}[{axis}]", axis, dim
