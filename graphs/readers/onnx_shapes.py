"""The shapes that ONNX's own inference leaves open, found by working out a model's shape arithmetic.

An export with symbolic sizes computes the shape of each reshape, and ONNX follows only some of that.
"""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from tuner.graphs.readers.onnx_products import gemm_rows
from tuner.graphs.tensor import Shape

# Shape inference reads tensors that hold shapes and scalars; anything larger is a weight.
MAX_KEPT_ELEMENTS = 1024

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Min", "Max", "Floor", "Ceil", "Sqrt", "ReduceProd"}
_ARITHMETIC |= {"Constant", "ConstantOfShape", "Identity", "Cast", "Equal", "Not", "Where", "Range", "Expand"}
_ARITHMETIC |= {
    "Gather",
    "Slice",
    "Concat",
    "Squeeze",
    "Unsqueeze",
    "Reshape",
    "Transpose",
    "Flatten",
    "Tile",
}
_ARITHMETIC |= {"Abs", "Pow", "Reciprocal", "Round", "Less", "Greater", "And", "Or", "CastLike", "Split"}


def static_shape(value_type: Any) -> Shape | None:
    tensor = value_type.tensor_type
    if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        return tuple(dim.dim_value for dim in tensor.shape.dim)
    return None


def value_types(model: Any, products: tuple[str, ...]) -> dict[str, Any]:
    """The type of each value in a model that ONNX has inferred, as far as the `products` need it."""
    from onnx.helper import make_tensor_type_proto

    graph = model.graph
    types: dict[str, Any] = {}
    for value in (*graph.value_info, *graph.output, *graph.input):
        if value.name not in types or static_shape(value.type) is not None:
            types[value.name] = value.type
    types |= {each.name: make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
    operands = (name for node in graph.node if node.op_type in products for name in node.input if name)
    if any(name not in types or static_shape(types[name]) is None for name in operands):
        _work_out(model, types)
    return types


def _work_out(model: Any, types: dict[str, Any]) -> None:
    from onnx import defs, numpy_helper, shape_inference

    opsets = {each.domain: each.version for each in model.opset_import}
    known = {each.name: each for each in model.graph.initializer if _is_at_hand(each)}
    for node in model.graph.node:
        inputs = [name for name in node.input if name]
        if node.domain or not all(name in types for name in inputs):
            continue
        # ONNX raises errors of every class for a node that it cannot do. Its results then stay unknown,
        # and a product that needs them is counted in a warning.
        with suppress(Exception):
            schema = defs.get_schema(node.op_type, opsets[""])
            if node.op_type == "Gemm" and len(static_shape(types[inputs[0]]) or ()) > 2:
                types[node.output[0]] = _loose_gemm_type(node, types)
                continue
            data = {name: known[name] for name in inputs if name in known}
            found = shape_inference.infer_node_outputs(
                schema, node, {name: types[name] for name in inputs}, data
            )
            types |= {
                name: each
                for name, each in found.items()
                if name not in types or static_shape(types[name]) is None
            }
            shapes = [static_shape(found[name]) for name in node.output]
            if all(shape is not None and prod(shape) <= MAX_KEPT_ELEMENTS for shape in shapes):
                for name, result in zip(node.output, _evaluated(node, data, types, opsets), strict=False):
                    known[name] = numpy_helper.from_array(np.asarray(result), name)


def _loose_gemm_type(node: Any, types: dict[str, Any]) -> Any:
    """ONNX infers nothing for an A of more than 2 axes."""
    from onnx.helper import make_tensor_type_proto

    a, b = (static_shape(types[name]) or () for name in node.input[:2])
    k, n = b[::-1] if any(each.name == "transB" and each.i for each in node.attribute) else b
    return make_tensor_type_proto(types[node.input[0]].tensor_type.elem_type, (*gemm_rows(a, k), n))


def _is_at_hand(tensor: Any) -> bool:
    """Data in another file is never opened."""
    return not tensor.data_location and prod(tensor.dims[:8]) <= MAX_KEPT_ELEMENTS


def _evaluated(node: Any, data: dict[str, Any], types: dict[str, Any], opsets: dict[str, int]) -> Any:
    """The node's results, or none where they are no shape arithmetic."""
    from onnx.helper import make_empty_tensor_value_info, make_graph
    from onnx.reference import ReferenceEvaluator

    if node.op_type in ("Shape", "Size") and (shape := static_shape(types[node.input[0]])) is not None:
        ends = {each.name: each.i for each in node.attribute}
        sizes = np.array(shape[ends.get("start") : ends.get("end")], np.int64)
        return [sizes if node.op_type == "Shape" else sizes.prod()]
    if node.op_type not in _ARITHMETIC or any(name and name not in data for name in node.input):
        return []
    if not all(_is_at_hand(each.t) and not each.HasField("sparse_tensor") for each in node.attribute):
        return []
    # Given a bare node, the evaluator ignores `opsets` and takes the newest form of the operator.
    graph = make_graph([node], "", [], list(map(make_empty_tensor_value_info, node.output)), [*data.values()])
    with np.errstate(all="raise"):
        return ReferenceEvaluator(graph, opsets=opsets).run(None, {})
