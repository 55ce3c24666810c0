"""Finds the convolutions and matmuls of an ONNX graph, each with the bias and activation that follow it."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf, isclose, isfinite, nan, prod, sqrt
from typing import Any

from msgspec.structs import replace

from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.problem import Problem, Step
from tuner.graphs.readers import onnx_products, shapes
from tuner.graphs.readers.onnx_products import Attributes
from tuner.graphs.readers.onnx_shapes import static_shape, value_types
from tuner.graphs.readers.reading import BAD_DTYPE, NO_PRODUCT, NOT_READ, Reading, Unsupported, check_axes
from tuner.graphs.tensor import Shape
from tuner.graphs.workload import Item, in_direction

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_QUANTIZED = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "MatMulNBits")
# Products that other operators hold, which would be missed in a list of harmless ones.
_HOLDERS = (
    "Einsum",
    "Attention",
    "LSTM",
    "GRU",
    "RNN",
    "DeformConv",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
)
_ACTIVATIONS = {"Relu": "relu", "Sigmoid": "sigmoid", "Tanh": "tanh", "HardSwish": "hardswish"}
# By their numbers in TensorProto.DataType.
_DTYPES = {row.onnx_code: name for name, row in FLOAT_DTYPES.items() if row.onnx_code}
_OTHER_DTYPES = {2: "uint8", 3: "int8", 6: "int32", 7: "int64", 11: "float64"}
# The field that holds each type of attribute, by its number in AttributeProto.AttributeType.
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 7: "ints"}


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _kind(node: Any) -> str:
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _attributes(node: Any) -> Attributes:
    values = {}
    for each in node.attribute:
        if field := _ATTRIBUTE_FIELDS.get(each.type):
            value = getattr(each, field)
            values[each.name] = (
                list(value) if field == "ints" else value.decode(errors="replace") if field == "s" else value
            )
    return values


def _is_hardsigmoid(node: Any) -> bool:
    """With PyTorch's slope, which is not ONNX's default."""
    given = _attributes(node)
    alpha, beta = onnx_products.number(given, "alpha", 0.2), onnx_products.number(given, "beta", 0.5)
    return isclose(alpha, 1 / 6, rel_tol=1e-3) and beta == 0.5


class Nodes:
    """`unset` holds the options that would set the sizes that the graph's inputs leave open."""

    def __init__(self, model: Any, unset: list[str], reading: Reading) -> None:
        graph = model.graph
        self._nodes, self._unset, self._reading = list(graph.node), unset, reading
        self._types = {
            name: (each.tensor_type.elem_type, static_shape(each))
            for name, each in value_types(model, _PRODUCTS).items()
        }
        self._stored = {each.name: each for each in graph.initializer}
        self._outputs = {value.name for value in graph.output}
        self._users: dict[str, list[int]] = defaultdict(list)
        for place, node in enumerate(self._nodes):
            for name in node.input:
                self._users[name].append(place)
            if _kind(node) == "Constant" and node.output and node.attribute:
                self._stored[node.output[0]] = node.attribute[0].t
        self._fused: set[int] = set()
        self._lost: list[str] = []  # an operand of unknown shape for each product that has one

    def read(self) -> None:
        for place, node in enumerate(self._nodes):
            label, kind = repr(node.name) if node.name else str(place), _kind(node)
            if kind in _PRODUCTS:
                self._reading.take(label, self._items, node)
            elif place not in self._fused:
                self._skip(label, node, "")
        if self._lost:
            self._report_lost()

    def _report_lost(self) -> None:
        """A list that lacks most of a model would pass for the model, so that is an error."""
        total = sum(_kind(node) in _PRODUCTS for node in self._nodes)
        makers = {name: node for node in self._nodes for name in node.output}
        value, cause = self._lost[0], f"the input {self._lost[0]!r}"
        while value and value in makers:
            node = makers.pop(value)
            cause = f"the {_kind(node)} that makes {value!r}"
            value = next((name for name in node.input if name and self._shape(name) is None), "")
        text = (
            f"{len(self._lost):,} of its {total:,} convolutions and matmuls have unknown shapes, starting at "
            f"{cause}; export it with fixed sizes and standard operators, or give a torch.profiler trace"
        )
        if 2 * len(self._lost) > total:
            raise InputError(text)
        self._reading.remark(f"THE LIST IS INCOMPLETE: {text}")

    def _skip(self, label: str, node: Any, within: str) -> None:
        if node.op_type in _QUANTIZED:
            self._reading.skip(label, BAD_DTYPE, _kind(node))
        elif node.op_type in _PRODUCTS + _HOLDERS:
            self._reading.skip(label, NOT_READ, _kind(node) + within)
        else:
            self._reading.skip(label, NO_PRODUCT, _kind(node))
        for graph in subgraphs(node):
            for inner in graph.node:
                self._skip(label, inner, f" inside {_kind(node)}")

    def _items(self, node: Any) -> list[Item]:
        kind, defaults = node.op_type, self._reading.defaults
        if len(node.input) < 2 or not all(node.input[:2]) or not node.output:
            raise InputError(f"a {kind} needs two inputs and an output")
        code = self._types.get(node.input[0], (0, None))[0]
        if code and code not in _DTYPES:
            raise Unsupported(
                "its dtype is not supported", BAD_DTYPE, _OTHER_DTYPES.get(code, f"type {code}")
            )
        operands = [self._operand(name, kind) for name in node.input[:3] if name]
        dtype = _DTYPES.get(code, defaults.dtype)
        if kind == "MatMul":
            problem = onnx_products.matmul(operands, dtype)
        elif kind == "Gemm":
            problem = onnx_products.gemm(operands, _attributes(node), dtype)
        else:
            problem = onnx_products.conv(operands, _attributes(node), dtype, defaults.layout, kind != "Conv")
        problem, value = self._with_bias(problem, node)
        step, places = self._activation(value)
        if step:
            problem = replace(problem, epilogue=(*problem.epilogue, step))
            self._fused.update(places)
        return in_direction(Item(str(node.name or node.output[0]), problem), defaults.direction)

    def _shape(self, name: str) -> Shape | None:
        return self._types.get(name, (0, None))[1]

    def _operand(self, name: str, kind: str) -> Shape:
        shape = self._shape(name)
        if shape is None and self._unset:
            raise InputError(
                f"the shape of {name!r} depends on symbolic sizes; give {', '.join(self._unset[:8])}"
            )
        if shape is None:
            self._lost.append(name)
            raise Unsupported("its shapes are not known", "shapes that ONNX cannot infer", kind)
        check_axes(len(shape))
        if min(shape, default=1) < 1:
            raise InputError(f"{name!r} has shape {shape}, with a size below 1")
        return shape

    def _followers(self, value: str) -> dict[str, int]:
        """The nodes that use `value`, by kind; none where it has to be stored for others anyway."""
        places = self._users[value]
        if value in self._outputs or len(places) > 2:
            return {}
        found = {_kind(self._nodes[p]): p for p in places if p not in self._fused and self._nodes[p].output}
        return found if len(found) == len(places) else {}

    def _other_input(self, place: int, value: str) -> str:
        return next((name for name in self._nodes[place].input if name != value), "")

    def _with_bias(self, problem: Problem, node: Any) -> tuple[Problem, str]:
        """Take in what adds a number to each channel. In inference, a batch normalization folds into that."""
        value, biased = node.output[0], shapes.with_bias(replace(problem, epilogue=()))
        if problem.epilogue not in ((), biased.epilogue):
            return problem, value
        bias, rank = biased.inputs[2], len(self._shape(value) or ())
        while len(followers := self._followers(value)) == 1:
            [(kind, place)] = followers.items()
            follower = self._nodes[place]
            if kind == "BatchNormalization":
                is_inference = len(follower.output) == 1 and not _attributes(follower).get("training_mode")
                fits = is_inference and follower.input[0] == value and (problem.conv is not None or rank == 2)
            else:
                shape, tail = (
                    self._shape(self._other_input(place, value)) or (),
                    bias.shape[1:] if problem.conv else bias.shape[-1:],
                )
                fits = kind == "Add" and shape[-len(tail) :] == tail and prod(shape) == bias.elements
            if not fits:
                break
            self._fused.add(place)
            problem, value = biased, follower.output[0]
        return problem, value

    def _activation(self, value: str) -> tuple[Step | None, list[int]]:
        """The activation that alone uses `value`, and the nodes that make it up."""
        followers = self._followers(value)
        places = list(followers.values())
        for gate, name in (("Sigmoid", "silu"), ("HardSigmoid", "hardswish")):
            if followers.keys() == {gate, "Mul"}:
                node = self._nodes[followers[gate]]
                gated = self._followers(node.output[0]) == {"Mul": followers["Mul"]}
                return Step(name) if gated and (gate == "Sigmoid" or _is_hardsigmoid(node)) else None, places
        if followers.keys() == {"Div", "Mul"}:
            return self._written_out_gelu(value, followers["Div"], followers["Mul"])
        if len(followers) != 1:
            return None, []
        kind, attributes = next(iter(followers)), _attributes(self._nodes[places[0]])
        if kind == "LeakyRelu":
            return Step("leaky_relu", value=onnx_products.number(attributes, "alpha", 0.01)), places
        if kind == "HardSigmoid":
            return Step("hardsigmoid") if _is_hardsigmoid(self._nodes[places[0]]) else None, places
        if kind == "Clip":
            return self._clip(self._nodes[places[0]], attributes), places
        if kind == "Gelu":
            return Step("gelu_tanh" if attributes.get("approximate") == "tanh" else "gelu"), places
        return Step(_ACTIVATIONS[kind]) if kind in _ACTIVATIONS else None, places

    def _clip(self, node: Any, attributes: Attributes) -> Step | None:
        """Its bounds are attributes below opset 11, and from then on inputs, which must be constants."""
        names = [*node.input[1:], "", ""]
        low, high = (
            self._scalar(name) if name else onnx_products.number(attributes, side, absent)
            for name, side, absent in zip(names, ("min", "max"), (-inf, inf), strict=False)
        )
        if (low, high) == (0, 6):
            return Step("relu6")
        if not low <= high or not (isfinite(low) or isfinite(high)):
            return None
        return Step("clamp", bounds=(low if isfinite(low) else None, high if isfinite(high) else None))

    def _written_out_gelu(self, value: str, divide: int, multiply: int) -> tuple[Step | None, list[int]]:
        """x * (erf(x / sqrt(2)) + 1) * 0.5, as PyTorch exports it below opset 20."""
        places, values = [divide], [value]
        for kind in ("Erf", "Add", "Mul", "Mul"):
            values.append(self._nodes[places[-1]].output[0])
            if (followers := self._followers(values[-1])).keys() != {kind}:
                return None, []
            places.append(followers[kind])
        constants = ((0, sqrt(2)), (2, 1), (4, 0.5))
        matches = all(
            self._is_scalar(self._other_input(places[i], values[i]), number) for i, number in constants
        )
        return Step("gelu") if matches and places[3] == multiply else None, places

    def _is_scalar(self, name: str, number: float) -> bool:
        return isclose(self._scalar(name), number, rel_tol=0.01)

    def _scalar(self, name: str) -> float:
        """NaN unless it is a stored number."""
        from onnx.numpy_helper import to_array

        tensor = self._stored.get(name)
        # Data in another file is never opened.
        if tensor is None or tensor.data_location or tensor.data_type not in _DTYPES:
            return nan
        try:
            return float(to_array(tensor).item())
        except (ValueError, TypeError):
            return nan
