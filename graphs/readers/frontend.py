"""cudnn-frontend's graphs as JSON: alone, or wherever a log or an error message holds them.

Version 1 has tensors by name, and version 2 a list with uids. The Python class prints a form of its own.
"""

import json
import re
import struct
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.arguments import integer_per_axis
from tuner.graphs.dtypes import OPERAND_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import DEFAULT_SLOPE, with_rank
from tuner.graphs.problem import Conv, Problem, Step, matmul_shape
from tuner.graphs.readers import shapes
from tuner.graphs.readers.quantised import built_as, check_operands, in_dtypes
from tuner.graphs.readers.reading import BAD_DTYPE, NO_PRODUCT, NOT_READ, Reading, Unsupported, check_axes
from tuner.graphs.readers.spellings import listed_dtype
from tuner.graphs.tensor import Shape, Tensor, channels_first, channels_last, packed
from tuner.graphs.workload import Item

SIGNATURE = re.compile(r'\{\s*+"context"\s*+:\s*+\{(?=[^{}]{0,1000}_data_type")')

# The ports of each product's operands.
_PORTS = {
    "CONV_FPROP": ("X", "W"),
    "CONV_DGRAD": ("DY", "W"),
    "CONV_WGRAD": ("X", "DY"),
    "MATMUL": ("A", "B"),
}
_OTHER_KEYS = {"image": "X", "weight": "W", "filter": "W", "loss": "DY", "type": "tag", "dtype": "data_type"}
_OTHER_KEYS |= {"negative_slope": "relu_lower_clip_slope"}
_OTHER_KEYS |= {"lower_clip": "relu_lower_clip", "upper_clip": "relu_upper_clip"}
_STEPS = {name: name for name in ("add", "mul", "relu", "leaky_relu", "gelu", "sigmoid", "tanh", "identity")}
_STEPS |= {"bias": "add", "scale": "mul", "swish": "silu", "gelu_approx_tanh": "gelu_tanh"}
_UNBOUNDED = 3.4e38  # float32's largest number stands for no bound


class _Value(Struct):
    dim: Shape = ()
    stride: Shape = ()
    data_type: str | None = None
    is_virtual: bool = False
    pass_by_value: dict[str, Any] | None = None
    reordering_type: str | None = None
    uid: int | None = None


class _Node(Struct):
    tag: str
    inputs: dict[str, int | str] = {}
    outputs: dict[str, int | str] = {}


class _Document(Struct):
    context: dict[str, Any]
    nodes: list[dict[str, Any]]
    tensors: dict[str, _Value] | list[_Value]


def read_frontend(text: str, reading: Reading) -> None:
    decoder, line, counted, end = json.JSONDecoder(object_hook=_respelt), 1, 0, 0
    reading.unit = "node"
    while found := SIGNATURE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            document, end = decoder.raw_decode(text, found.start())
            graph = _Graph(msgspec.convert(document, _Document))
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(f"line {line}: this graph is cut short or damaged ({reason})") from None
        graph.read(line, reading)


def _respelt(values: dict[str, Any]) -> dict[str, Any]:
    own = values.pop("params") if isinstance(values.get("params"), dict) else {}
    # A tensor may have any name.
    return {key if isinstance(v, dict) else _OTHER_KEYS.get(key, key): v for key, v in (values | own).items()}


def _number(value: Any) -> float | None:
    """The frontend writes a float32 as its bits in hexadecimal."""
    if isinstance(value, str) and re.fullmatch(r"[0-9A-F]{8}", value):
        value = struct.unpack(">f", bytes.fromhex(value))[0]
    return float(f"{value:.7g}") if isinstance(value, int | float) and abs(value) < 1e39 else None


class _Graph:
    """The log has each graph as it was given, before the frontend infers sizes, strides and dtypes."""

    def __init__(self, document: _Document) -> None:
        tensors = document.tensors
        self._values = tensors if isinstance(tensors, dict) else {str(each.uid): each for each in tensors}
        self._io_dtype, self._options = document.context.get("io_data_type"), document.nodes
        self._nodes = msgspec.convert(document.nodes, list[_Node])
        self._users: dict[str, list[int]] = defaultdict(list)
        for place, node in enumerate(self._nodes):
            for name in node.inputs.values():
                self._users[str(name)].append(place)
        self._fused: set[int] = set()

    def read(self, line: int, reading: Reading) -> None:
        for place, node in enumerate(self._nodes):
            label = f"{place + 1} of the graph at line {line}"
            if node.tag in _PORTS:
                reading.take(label, self._items, place, f"{reading.name}:{line}")
            elif place not in self._fused:
                reading.skip(label, NOT_READ if re.search("SDPA|MATMUL", node.tag) else NO_PRODUCT, node.tag)

    def _value(self, name: object) -> _Value:
        if str(name) not in self._values:
            raise InputError(f"the graph has no tensor {str(name)[:40]!r}")
        return self._values[str(name)]

    def _dtype(self, value: _Value) -> str:
        words = (str(each).rpartition(".")[2] for each in (value.data_type, self._io_dtype))
        word = next((each for each in words if each not in ("None", "NOT_SET")), "none stated")
        try:
            return listed_dtype(word, of_result=True)
        except InputError:
            raise Unsupported("its dtype is not supported", BAD_DTYPE, word) from None

    def _input(self, name: object) -> Tensor:
        value = self._value(name)
        check_axes(len(value.dim))
        dtype = self._dtype(value)
        if value.is_virtual or value.reordering_type not in (None, "NONE"):
            kind = "a computed operand" if value.is_virtual else "a reordered operand"
            raise Unsupported("its operand is not in memory as it is", NOT_READ, kind)
        return Tensor(value.dim, value.stride, dtype)

    def _items(self, place: int, name: str) -> list[Item]:
        node, options = self._nodes[place], self._options[place]
        if len(node.outputs) != 1 or not node.inputs.keys() >= set(_PORTS[node.tag]):
            raise InputError(
                f"a {node.tag} needs the inputs {' and '.join(_PORTS[node.tag])}, and one output"
            )
        a, b = (self._input(node.inputs[port]) for port in _PORTS[node.tag])
        check_operands(operands := (a.dtype, b.dtype))
        if a.dtype not in OPERAND_DTYPES:
            raise Unsupported("its dtype is not supported", BAD_DTYPE, a.dtype)
        a, b = (replace(each, dtype=built_as(each.dtype)) for each in (a, b))
        if len(node.inputs) > 2 or options.get("math_mode") == "CONVOLUTION":
            raise Unsupported(
                "it is not supported", NOT_READ, f"{node.tag} with a flipped filter or more inputs"
            )
        [result] = map(str, node.outputs.values())
        shape, conv = self._value(result).dim, None
        if node.tag == "MATMUL":
            shape = matmul_shape(a.shape, b.shape)
        else:
            x = shape if node.tag == "CONV_DGRAD" else a.shape
            w = shape if node.tag == "CONV_WGRAD" else b.shape
            conv = _geometry(options, x, w)
            shape = conv.output_shape(x, w) if node.tag == "CONV_FPROP" else shape
        steps, last = self._epilogue(result, len(shape))
        out = packed(shape, a.dtype, (channels_last if conv else channels_first)(len(shape)))
        strides = last.stride or self._value(result).stride or out.strides
        out_dtype = a.dtype if last.is_virtual else self._dtype(last)
        out = Tensor(shape, strides, built_as(out_dtype))
        op: Any = node.tag.lower()
        layer = Problem(op, a, b, out, conv) if conv else shapes.strided_product(a, b, out)
        if (a.dtype, out.dtype) != (operands[0], out_dtype):
            layer = in_dtypes(
                layer, operands, out.dtype if steps and out_dtype not in OPERAND_DTYPES else out_dtype
            )
        layer = replace(layer, epilogue=steps)
        return [Item(name, layer if conv else shapes.without_unit_batch(layer))]

    def _epilogue(self, name: str, rank: int) -> tuple[tuple[Step, ...], _Value]:
        """The pointwise nodes that follow in a chain, and the value at its end."""
        steps = []
        while self._value(name).is_virtual and len(self._users[name]) == 1:
            [place] = self._users[name]
            if place in self._fused or (step := self._step(place, name, rank)) is None:
                break
            self._fused.add(place)
            steps += step
            [name] = map(str, self._nodes[place].outputs.values())
        return tuple(steps), self._value(name)

    def _step(self, place: int, source: str, rank: int) -> list[Step] | None:
        node, options = self._nodes[place], self._options[place]
        kind = _STEPS.get(str(options.get("mode")).lower().removesuffix("_fwd"))
        others = [name for name in node.inputs.values() if str(name) != source]
        if not kind or len(node.outputs) != 1 or len(others) != (kind in ("add", "mul")):
            return None
        if _number(options.get("swish_beta")) not in (None, 1):
            return None
        if others:
            operand = self._value(others[0])
            factor = _number((operand.pass_by_value or {}).get("value"))
            if kind == "mul" and factor is not None:
                return [Step("scale", value=factor)]
            if operand.is_virtual or len(operand.dim) > rank:
                return None
            return [Step(kind, with_rank(self._input(others[0]), rank))]
        slope = _number(options.get("relu_lower_clip_slope"))
        ends = _number(options.get("relu_lower_clip")) or 0, _number(options.get("relu_upper_clip"))
        low, high = (end if end is not None and abs(end) < _UNBOUNDED else None for end in ends)
        if (low, high) != (0, None):
            if kind != "relu" or slope or low is high is None:
                return None
            return [Step("relu6") if (low, high) == (0, 6) else Step("clamp", bounds=(low, high))]
        if kind == "leaky_relu" or (kind == "relu" and slope):
            return [Step("leaky_relu", value=DEFAULT_SLOPE if slope is None else slope)]
        return [] if kind == "identity" else [Step(kind)]


def _geometry(options: dict[str, Any], x: Shape, w: Shape) -> Conv:
    if not 3 <= len(x) == len(w) <= 5 or min(*x, *w) < 1:
        raise InputError(f"the image {x} and the filter {w} must both be given, with 3, 4 or 5 sizes")
    padding = options.get("padding")
    before, after, stride, dilation = (
        integer_per_axis(name, options.get(name) or default, len(x) - 2, least=0)
        for name, default in (
            ("pre_padding", padding),
            ("post_padding", padding),
            ("stride", 1),
            ("dilation", 1),
        )
    )
    return Conv(before, after, stride, dilation, max(x[1] // w[1], 1))
