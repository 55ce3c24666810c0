"""The Chrome trace that torch.profiler writes with record_shapes=True."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import compress
from math import prod

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from tuner.graphs.arguments import integer_per_axis, layout_order
from tuner.graphs.dtypes import FLOAT_DTYPES, OPERAND_DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.operations import conv_problem, conv_transpose_problem, matmul_problem, with_epilogue
from tuner.graphs.problem import Problem, Step
from tuner.graphs.readers import shapes
from tuner.graphs.readers.quantised import FAST_REMARK, built_as, in_dtypes
from tuner.graphs.readers.reading import BAD_DTYPE, NOT_READ, Reading, Unsupported, check_axes
from tuner.graphs.readers.spellings import listed_dtype
from tuner.graphs.tensor import Shape, Tensor, packed
from tuner.graphs.workload import Item, in_direction

SIGNATURE = re.compile(r'"traceEvents"\s*:\s*\[')

# The inputs of the operators that layers come down to. Those above, such as conv2d, linear and matmul, call
# one of these after autocast, padding and reshaping.
_FORWARD = "x w bias stride padding dilation transposed output_padding groups"
_ADDING = "addend a b beta alpha"
_INPUTS = {
    **dict.fromkeys(("aten::convolution", "aten::_convolution"), _FORWARD),
    "aten::convolution_backward": f"dy {_FORWARD} wanted",
    "aten::cudnn_convolution": "x w padding stride dilation groups",
    "aten::cudnn_convolution_transpose": "x w padding output_padding stride dilation groups",
    "aten::cudnn_convolution_relu": "x w bias stride padding dilation groups",
    "aten::cudnn_convolution_add_relu": "x w addend alpha bias stride padding dilation groups",
    **dict.fromkeys(("aten::mm", "aten::bmm"), "a b"),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"), _ADDING),
    "aten::_addmm_activation": f"{_ADDING} gelu",
    "aten::_int_mm": "a b",
    "aten::_scaled_mm": "a b scale_a scale_b bias scale_result result_dtype fast",
}
_IN_8_BITS = ("aten::_int_mm", "aten::_scaled_mm")
_HOLDERS = re.compile(
    r"aten::(_scaled_dot_product_(?!attention_math).*|_\w+_mm(_v2)?|_cudnn_rnn.*|addmv_?"
    r"|mkldnn_(rnn_layer|convolution).*)|triton_tem.*"
)
# What runs while torch.compile compiles is on fake tensors, or is a benchmark.
_COMPILING = re.compile(r".*(compile_inner|bw_compiler|\._backward_impl) \(dynamo_timed\)")
# Under vmap an operator shows one item's operands, and calls this one with the whole batch.
_WHOLE_BATCH = {"aten::addmm": "aten::mm", "aten::mm": "aten::bmm", "aten::baddbmm": "aten::bmm"}
_DTYPES = {row.torch_code: name for name, row in OPERAND_DTYPES.items() if row.torch_code}


class _Event(Struct, gc=False):
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Trace(Struct):
    events: list[_Event] = field(name="traceEvents")


class _Arguments(Struct, frozen=True):
    dims: tuple[Shape, ...] = field(name="Input Dims", default=())
    types: tuple[str, ...] = field(name="Input type", default=())
    strides: tuple[Shape, ...] = field(name="Input Strides", default=())
    values: tuple[str, ...] = field(name="Concrete Inputs", default=())


def read_trace(text: str, reading: Reading) -> None:
    try:
        events = msgspec.json.decode(text, type=_Trace, strict=False).events
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"this is not a whole torch.profiler trace ({error}); export it again") from None
    reading.unit = "event"
    for number, event in _counted(events):
        if event.name in _INPUTS:
            reading.take(number, _items, event, f"{reading.name}:{number}", reading)
        else:
            reading.skip(number, NOT_READ, event.name)
    if not any(event.name.startswith("aten::") for event in events):
        raise InputError(
            "the trace has no PyTorch operators; record it with torch.profiler, with ProfilerActivity.CPU "
            "among the activities and record_shapes=True"
        )


def _counted(events: list[_Event]) -> list[tuple[int, _Event]]:
    """One event for each product, in the order of time: the outermost of those that nest in a thread."""
    names = {event.name for event in events}
    compiling = set(filter(_COMPILING.fullmatch, names))
    wanted = {*_INPUTS, *filter(_HOLDERS.fullmatch, names), *compiling}
    found = [(number, event) for number, event in enumerate(events, start=1) if event.name in wanted]
    counted: dict[int, _Event] = {}
    last: dict[object, tuple[int, _Event]] = {}
    for number, event in sorted(found, key=lambda pair: (pair[1].ts, -pair[1].dur)):
        outer_number, outer = last.get(thread := (event.pid, event.tid), (0, None))
        if outer and event.ts < outer.ts + outer.dur:
            if outer.name in compiling or event.name not in (outer.name, _WHOLE_BATCH.get(outer.name)):
                continue
            # Autocast and tensor subclasses call an operator again, with the operands that really run.
            del counted[outer_number]
        counted[number], last[thread] = event, (number, event)
    return [(number, event) for number, event in counted.items() if event.name not in compiling]


def _items(event: _Event, name: str, reading: Reading) -> Iterator[Item]:
    try:
        arguments = msgspec.json.decode(event.args, type=_Arguments)
    except msgspec.DecodeError as error:
        raise InputError(f"the inputs of {event.name} are not as PyTorch writes them ({error})") from None
    if not arguments.dims:
        raise InputError(
            f"{event.name} has no shapes; record the trace with torch.profiler.profile(record_shapes=True)"
        )
    if not arguments.strides:
        reading.remark("the trace has no strides, so convolutions take --layout and matrices are row-major")
    if event.name == "aten::_scaled_mm" and _Call(event.name, arguments).values("fast", 0)[0]:
        reading.remark(FAST_REMARK)
    forward, directions = _problem(event.name, arguments, reading.defaults.layout)
    for direction in directions:
        yield from in_direction(Item(name, forward), direction)


class _Call:
    """An operator's inputs by name."""

    def __init__(self, operator: str, arguments: _Arguments) -> None:
        self.operator, self._arguments = operator, arguments
        names = _INPUTS[operator].split()
        # One form of each matmul has the result's dtype after the operands.
        if "b" in names and arguments.types[len(names) : len(names) + 1] == ("Scalar",):
            names.insert(names.index("b") + 1, "out_dtype")
        self._places = {name: place for place, name in enumerate(names)}
        lengths = {len(each) for each in (arguments.dims, arguments.strides, arguments.values) if each}
        if lengths != {len(arguments.types)} or len(arguments.types) < len(names):
            raise InputError(f"{operator} must have {len(names)} inputs, each with its sizes and type")

    def has(self, name: str) -> bool:
        return name in self._places and self._arguments.types[self._places[name]] != ""

    def tensor(self, name: str) -> Tensor:
        place, arguments = self._places[name], self._arguments
        shape, kind = arguments.dims[place], arguments.types[place]
        check_axes(len(shape))
        if not kind:
            raise Unsupported("it has no sizes", NOT_READ, f"nested or symbolic {self.operator}")
        if 0 in shape:
            raise Unsupported("it is empty", "a tensor with no elements", self.operator)
        if arguments.strides and len(arguments.strides[place]) != len(shape):
            raise Unsupported("it has no strides", NOT_READ, f"sparse {self.operator}")
        try:
            dtype = listed_dtype(kind)
        except InputError:
            dtype = ""
        if dtype not in (OPERAND_DTYPES if self.operator in _IN_8_BITS else FLOAT_DTYPES):
            raise Unsupported("its dtype is not supported", BAD_DTYPE, kind)
        return Tensor(shape, arguments.strides[place], dtype) if arguments.strides else packed(shape, dtype)

    def values(self, name: str, *default: float) -> tuple[float, ...]:
        """A number, a flag or a list of them."""
        text = self._arguments.values[self._places[name]] if self._arguments.values and self.has(name) else ""
        if not text and not default:
            raise Unsupported("it has no geometry", "no stride or padding in the trace", self.operator)
        try:
            words = text.replace("True", "1").replace("False", "0").strip("[]").split(",")
            return (
                tuple(int(word) if word.strip().isdigit() else float(word) for word in words if word)
                or default
            )
        except ValueError:
            raise InputError(f"{name} is {text[:40]!r}, which is no number or list of numbers") from None


@lru_cache(maxsize=4096)
def _problem(operator: str, arguments: _Arguments, layout: str) -> tuple[Problem, tuple[str, ...]]:
    """The forward problem, and the directions in which the call runs it."""
    call = _Call(operator, arguments)
    if operator in _IN_8_BITS:
        return _in_8_bits(call), ("fprop",)
    if "a" in _INPUTS[operator].split():
        return _matmul(call), ("fprop",)
    problem = _conv(call, None if arguments.strides else layout)
    if call.has("dy"):
        return problem, tuple(compress(("dgrad", "wgrad"), call.values("wanted")))
    bias = packed(call.tensor("bias").shape, problem.dtype) if call.has("bias") else None
    residual = problem.out if call.has("addend") else None
    return with_epilogue(problem, bias, residual, "relu" if operator.endswith("relu") else None), ("fprop",)


def _conv(call: _Call, layout: str | None) -> Problem:
    x, w = call.tensor("x"), call.tensor("w")
    # PyTorch copies all tensors to one dense layout: channels-last if the input or the filter has it.
    is_last = any(each.rank > 3 and 0 < each.strides[1] < each.strides[2] for each in (x, w))
    order = layout_order(layout or ("nhwc" if is_last else "nchw"), x.rank)
    if w.rank != x.rank:
        raise InputError(f"the input {x.shape} and the filter {w.shape} must have the same number of axes")
    x, w = (packed(each.shape, x.dtype, order) for each in (x, w))
    stride, padding, dilation = (
        integer_per_axis(name, call.values(name), max(x.rank - 2, 1), least=0)
        for name in ("stride", "padding", "dilation")
    )
    [groups] = integer_per_axis("groups", call.values("groups"), 1, least=1)
    if call.values("transposed", call.operator.endswith("transpose"))[0]:
        extra = integer_per_axis("output_padding", call.values("output_padding"), len(stride), least=0)
        problem = conv_transpose_problem(x, w, stride, padding, extra, dilation, groups)
    else:
        problem = conv_problem(x, w, stride, padding, dilation, groups)
    return replace(problem, out=packed(problem.out.shape, x.dtype, order))


def _matmul(call: _Call) -> Problem:
    a, b = _for_blas(call.tensor("a")), _for_blas(call.tensor("b"))
    problem = shapes.strided_product(a, b, matmul_problem(a, b).out)
    if (alpha := call.values("alpha", 1)[0]) != 1:
        problem = replace(problem, epilogue=(Step("scale", value=alpha),))
    if call.has("addend") and call.values("beta", 1)[0]:
        addend = call.tensor("addend")
        sizes = [size if stride else 1 for size, stride in zip(addend.shape, addend.strides, strict=True)]
        problem = with_epilogue(problem, residual=packed(sizes, problem.dtype))
    if call.has("gelu"):
        problem = with_epilogue(problem, activation="gelu_tanh" if call.values("gelu", 0)[0] else "relu")
    if call.has("out_dtype"):
        if (code := call.values("out_dtype", -1)[0]) not in _DTYPES:
            raise Unsupported("its dtype is not supported", BAD_DTYPE, f"type {code}")
        problem = in_dtypes(problem, (problem.dtype,), _DTYPES[int(code)])
    return shapes.without_unit_batch(problem)


def _in_8_bits(call: _Call) -> Problem:
    a, b = _for_blas(call.tensor("a")), _for_blas(call.tensor("b"))
    layer = matmul_problem(*(replace(each, dtype=built_as(each.dtype)) for each in (a, b)))
    if not call.has("scale_a"):
        return in_dtypes(layer, (a.dtype, b.dtype), None)
    shapes_given = call.tensor("scale_a").shape, call.tensor("scale_b").shape
    if shapes_given == ((a.shape[0], 1), (1, b.shape[1])):
        scales = ("row", "channel")
    elif [*map(prod, shapes_given)] == [1, 1]:
        scales = ("tensor", "tensor")
    else:
        raise Unsupported("its scales are not supported", NOT_READ, "scales for blocks")
    out_dtype = a.dtype
    if call.has("result_dtype"):
        if (code := call.values("result_dtype", -1)[0]) not in _DTYPES:
            raise Unsupported("its dtype is not supported", BAD_DTYPE, f"type {code}")
        out_dtype = _DTYPES[int(code)]
    out_scales = ("tensor",) * (call.has("scale_result") and out_dtype not in FLOAT_DTYPES)
    bias_dtype = call.tensor("bias").dtype if call.has("bias") else None
    layer = shapes.with_bias(layer) if bias_dtype else layer
    return in_dtypes(layer, (a.dtype, b.dtype), out_dtype, scales, out_scales, bias_dtype)


def _for_blas(matrix: Tensor) -> Tensor:
    """PyTorch copies a matrix unless its rows or its columns are dense and apart."""
    if matrix.rank > 1:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.strides[-2:]
        if (across == 1 and down >= columns) or (down == 1 and across >= rows):
            return matrix
    return packed(matrix.shape, matrix.dtype)
