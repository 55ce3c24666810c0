"""Finds the convolutions and matmuls of an ONNX graph, each with the bias and activation that follow it."""

from collections import defaultdict
from math import prod
from typing import Any

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.core import Value
from tuner.graphs.dtypes import FLOAT_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.importer.draft import type_name
from tuner.graphs.importer.files import kind_of_node, subgraphs
from tuner.graphs.importer.interpreter import Interpreter
from tuner.graphs.problem import ACTIVATIONS, Problem, Step
from tuner.graphs.readers import onnx_products, shapes
from tuner.graphs.readers.onnx_products import Attributes
from tuner.graphs.readers.quantised import built_as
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
_MAX_ACTIVATION_NODES = 12
# By their numbers in TensorProto.DataType.
_DTYPES = {row.onnx_code: name for name, row in FLOAT_DTYPES.items() if row.onnx_code}
# The field that holds each type of attribute, by its number in AttributeProto.AttributeType.
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 7: "ints"}


def _attributes(node: Any) -> Attributes:
    values = {}
    for each in node.attribute:
        if field := _ATTRIBUTE_FIELDS.get(each.type):
            value = getattr(each, field)
            values[each.name] = (
                list(value) if field == "ints" else value.decode(errors="replace") if field == "s" else value
            )
    return values


class Nodes:
    """`unset` holds the options that would set the sizes that the graph's inputs leave open."""

    def __init__(self, model: Any, interpreter: Interpreter, unset: list[str], reading: Reading) -> None:
        graph = model.graph
        self._nodes = list(graph.node)
        self._interpreter, self._unset, self._reading = interpreter, unset, reading
        self._outputs = {value.name for value in graph.output}
        self._users: dict[str, list[int]] = defaultdict(list)
        for place, node in enumerate(self._nodes):
            for name in node.input:
                self._users[name].append(place)
        self._fused: set[int] = set()
        self._lost: list[str] = []  # an operand of unknown shape for each product that has one

    def read(self) -> None:
        for place, node in enumerate(self._nodes):
            label, kind = repr(node.name) if node.name else str(place), kind_of_node(node)
            if kind in _PRODUCTS:
                self._reading.take(label, self._items, node)
            elif place not in self._fused:
                self._skip(label, node, "")
        if self._lost:
            self._report_lost()

    def _report_lost(self) -> None:
        """A list that lacks most of a model would pass for the model, so that is an error."""
        total = sum(kind_of_node(node) in _PRODUCTS for node in self._nodes)
        makers = {name: node for node in self._nodes for name in node.output}
        value, cause = self._lost[0], f"the input {self._lost[0]!r}"
        while value and value in makers:
            node = makers.pop(value)
            cause = f"the {kind_of_node(node)} that makes {value!r}"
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
            self._reading.skip(label, BAD_DTYPE, kind_of_node(node))
        elif node.op_type in _PRODUCTS + _HOLDERS:
            self._reading.skip(label, NOT_READ, kind_of_node(node) + within)
        else:
            self._reading.skip(label, NO_PRODUCT, kind_of_node(node))
        for graph in subgraphs(node):
            for inner in graph.node:
                self._skip(label, inner, f" inside {kind_of_node(node)}")

    def _items(self, node: Any) -> list[Item]:
        kind, defaults = node.op_type, self._reading.defaults
        if len(node.input) < 2 or not all(node.input[:2]) or not node.output:
            raise InputError(f"a {kind} needs two inputs and an output")
        code = self._interpreter.type_of(node.input[0]).code
        if code and code not in _DTYPES:
            raise Unsupported("its dtype is not supported", BAD_DTYPE, type_name(code))
        operands = [self._operand(name, kind) for name in node.input[:3] if name]
        dtype = _DTYPES.get(code, built_as(defaults.dtype))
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
        return self._interpreter.type_of(name).shape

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
        found = {
            kind_of_node(self._nodes[p]): p for p in places if p not in self._fused and self._nodes[p].output
        }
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

    def _activation(self, value: str) -> tuple[Step | None, set[int]]:
        """The activation that alone uses `value`, as the importer recognised it, and its nodes."""
        scope, draft = self._interpreter.scope, self._interpreter.draft
        places: set[int] = set()
        inner = [value]
        for _ in range(_MAX_ACTIVATION_NODES):
            waiting = {place for name in inner for place in self._users[name]} - places
            if not waiting or not self._outputs.isdisjoint(inner):
                break
            places.add(place := min(waiting))
            name = next(iter(self._nodes[place].output), "")
            result = scope.get(name)
            if (
                len(waiting) == 1
                and isinstance(result, Value)
                and draft.operands(result) == [scope.get(value)]
            ):
                node = draft.node(result)
                if isinstance(node, nodes.Unary) and node.function in ACTIVATIONS:
                    return node.step([]), places
            inner += [name] * bool(name)
        return None, set()
