"""Adding pointwise steps to a layer, with constant factors and addends folded as far back as they go.

A factor in 16-bit weights rounds them again, and may push them out of range. So those take only a batch
norm's, a residual branch's, and a power of two that is near 1. Any other stays a step, in float32.
"""

from math import frexp, isfinite, prod

from msgspec.structs import replace

from tuner.graphs import nodes
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, RESULT_DTYPES
from tuner.graphs.model.flow import Apply, Checked, Flow, Layer, NormScale, operands_of
from tuner.graphs.problem import ACTIVATIONS, Step

_MOST_STEPS = 12
_MOST_EXPONENT = 126  # of a divisor whose reciprocal is a normal float32
_EXACT_FACTORS = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)


def extended(flow: Flow, layer: Layer, node: Apply, position: int) -> Layer | None:
    """The layer whose result is that of `node`, which reads its result at `position`; None if none can be."""
    is_product = isinstance(layer.head, nodes.Product)
    if DTYPES[layer.result.dtype].is_8_bit:
        # Rounding keeps the order of values, and zero.
        return _then(layer, Step("relu")) if node.function == "relu" else None
    if node.dtype not in FLOAT_DTYPES and not (is_product and node.function == "quantize"):
        return None
    longer = _with_node(flow, replace(layer, result=replace(layer.result, dtype=node.dtype)), node, position)
    if longer is None or len(longer.steps) > _MOST_STEPS:
        return None
    return longer if not isinstance(layer.head, nodes.GroupNorm) or _norm_takes(flow, longer) else None


def dequantized(flow: Flow, layer: Layer, scale: int) -> Layer | None:
    """A layer with an int8 result, times `scale`; None if it cannot round within its epilogue."""
    row = DTYPES[layer.result.dtype]
    if not (row.is_8_bit and row.is_integer and DTYPES[flow.dtype(layer.sources[0])].is_integer):
        return None
    layer = replace(layer, result=replace(layer.result, dtype="float32"))
    layer = _then(layer, Step("clamp", bounds=(row.least, row.largest)))
    return _then(_then(layer, Step("round")), "mul", scale)


def times(flow: Flow, layer: Layer, factor: int, positive: bool = False) -> Layer:
    if not _is_per_channel(flow, layer, factor):
        return _then(layer, "mul", factor)
    of_norm = isinstance(flow.nodes[flow.viewed(factor)[0]], NormScale)
    folded = _folded(flow, layer, factor, of_norm or not _rounds_weights(flow, layer), positive)
    return folded or _then(layer, "mul", factor)


def _with_node(flow: Flow, layer: Layer, node: Apply, position: int) -> Layer | None:
    if node.function == "cast":
        return layer
    if node.step:
        return (
            _scaled(flow, layer, node.step.value or 0)
            if node.function == "scale"
            else _then(layer, node.step)
        )
    if len(node.operands) != 2 or flow.dtype(other := operands_of(node)[1 - position]) not in RESULT_DTYPES:
        return None
    number, constant = flow.number(other), flow.constant[other]
    match node.function, position:
        case "add", _:
            return _plus(flow, layer, other)
        case ("mul", _) | ("dequantize", 0):
            return times(flow, layer, other)
        case "sub", 0 if constant:
            dtype = flow.dtype(other) if flow.dtype(other) in FLOAT_DTYPES else "float32"
            return _plus(flow, layer, flow.apply("mul", other, flow.literal(-1), dtype=dtype))
        case "sub", 1:
            return _plus(flow, _scaled(flow, layer, -1.0), other)
        case "div", 0 if number and abs(frexp(number)[1]) < _MOST_EXPONENT and isfinite(number):
            return _scaled(flow, layer, 1 / number)
        case "div", 0 if constant and number is None:
            return _then(layer, "mul", flow.apply("reciprocal", other))  # an infinity must not be folded
        case "quantize", 0 if constant:
            return times(flow, layer, flow.apply("reciprocal", other), flow.is_positive(other))
        case ("maximum" | "minimum", _) if number is not None and isfinite(number):
            bounds = (number, None) if node.function == "maximum" else (None, number)
            return _then(layer, Step("relu") if bounds == (0, None) else Step("clamp", bounds=bounds))
    return None


def _then(layer: Layer, step: Step | str, operand: int = -1) -> Layer:
    return layer.changed(epilogue=[*layer.epilogue, (step, operand)])


def _scaled(flow: Flow, layer: Layer, number: float) -> Layer:
    harmless = abs(number) in _EXACT_FACTORS or not _rounds_weights(flow, layer)
    is_product = isinstance(layer.head, nodes.Product)
    folded = _folded(flow, layer, flow.literal(number), harmless) if is_product else None
    return folded or _then(layer, Step("scale", value=number))


def _plus(flow: Flow, layer: Layer, addend: int) -> Layer:
    *earlier, (step, operand) = layer.epilogue or [("", -1)]
    shorter, after_constant = (
        layer.changed(epilogue=earlier),
        operand >= 0 and _is_per_channel(flow, layer, operand),
    )
    if flow.function(addend) == "dequantize" and not flow.constant[addend]:
        narrow, scale = flow.operands(addend)
        if flow.is_positive(scale) and isinstance(layer.head, nodes.Product):
            # In the residual's own units it needs no scale, so that no number becomes part of the problem.
            units = flow.apply("reciprocal", scale)
            layer = _folded(flow, layer, units, False, True) or _then(layer, "mul", units)
            return _then(_then(layer, "add", narrow), "mul", scale)
    if not _is_per_channel(flow, layer, addend):
        own = flow.dtype(layer.sources[0]) == layer.result.dtype and flow.shape(addend) == layer.result.shape
        if step == "mul" and after_constant and own and flow.function(operand) != "reciprocal":
            # What a layer scale loses to underflow is lost beside the residual too.
            layer = _folded(flow, shorter, operand, True) or layer
        return _then(layer, "add", addend)
    of_norm = isinstance(flow.nodes[flow.viewed(addend)[0]], Checked)
    if step == "add" and after_constant and (of_norm or not _rounds_weights(flow, layer) or earlier):
        layer, addend = shorter, flow.apply("add", operand, addend)
    if _is_8_bit(flow, layer):
        addend = flow.apply("cast", addend)
    elif of_norm and not layer.steps and flow.dtype(layer.sources[0]) == layer.result.dtype:
        # cuBLASLt and cuDNN's precompiled fused engines take a bias only in the product's own dtype.
        addend = flow.fitted(addend, layer.result.dtype)
    return _then(layer, "add", addend)


def _folded(flow: Flow, layer: Layer, factor: int, in_weights: bool, positive: bool = False) -> Layer | None:
    """The layer times a constant for each channel, with no further step; None if it takes one."""
    if not layer.steps:
        return _in_weights(flow, layer, factor) if in_weights else None
    *earlier, (step, operand) = layer.epilogue
    shorter = layer.changed(epilogue=earlier)
    if isinstance(step, Step):
        commutes = positive and step.kind == "relu"
        folded = _folded(flow, shorter, factor, in_weights, positive) if commutes else None
        return folded and _then(folded, step)
    if not _is_per_channel(flow, layer, operand):
        return None
    scaled = flow.apply("mul", operand, factor)
    if step == "mul":
        return _then(shorter, "mul", scaled)
    keeps_dtype = not earlier and flow.dtype(operand) == layer.result.dtype
    folded = _folded(flow, shorter, factor, in_weights, positive)
    return folded and _then(folded, "add", flow.fitted(scaled, layer.result.dtype) if keeps_dtype else scaled)


def _in_weights(flow: Flow, layer: Layer, factor: int) -> Layer | None:
    (a, b), head = layer.sources, layer.head
    if not flow.constant[b] or _is_8_bit(flow, layer) or layer.result.dtype not in FLOAT_DTYPES:
        return None
    shape, dtype = flow.shape(b), flow.dtype(b)
    if prod(flow.shape(factor)) == 1 or isinstance(head, nodes.Matmul):
        scaled = flow.apply("mul", b, flow.along(factor, len(shape) - 1, len(shape)))
    elif isinstance(head, nodes.ConvDgrad):
        groups = head.conv.groups
        grouped = flow.reshape(b, (groups, shape[0] // groups, shape[1], prod(shape[2:])))
        scaled = flow.reshape(
            flow.apply("mul", grouped, flow.reshape(factor, (groups, 1, shape[1], 1))), shape
        )
    else:
        scaled = flow.apply("mul", b, flow.along(factor, 0, len(shape)))
    return layer.changed((a, flow.fitted(scaled, dtype)))


def channel_axis(layer: Layer) -> int:
    return layer.result.rank - 1 if isinstance(layer.head, nodes.Matmul) else 1


def _is_per_channel(flow: Flow, layer: Layer, value: int) -> bool:
    """Whether it is constant, and the same for all elements of a channel of a product's result."""
    if not flow.constant[value] or not isinstance(layer.head, nodes.Product):
        return False
    axes = enumerate(flow.shape(value), layer.result.rank - len(flow.shape(value)))
    along = all(size == 1 or axis == channel_axis(layer) for axis, size in axes)
    return along and not isinstance(layer.head, nodes.ConvWgrad)


def is_affine(flow: Flow, layer: Layer) -> bool:
    """Whether each of its steps adds or multiplies by a constant for each channel."""
    return all(isinstance(step, str) and _is_per_channel(flow, layer, at) for step, at in layer.epilogue)


def _rounds_weights(flow: Flow, layer: Layer) -> bool:
    return DTYPES[flow.dtype(layer.sources[0])].rounds_sums


def _is_8_bit(flow: Flow, layer: Layer) -> bool:
    return DTYPES[flow.dtype(layer.sources[0])].is_8_bit


def _norm_takes(flow: Flow, layer: Layer) -> bool:
    """A residual, and then an activation."""
    links = layer.epilogue
    if links and links[0][0] == "add":
        residual = flow.tensors[links.pop(0)[1]]
        if residual.shape != layer.result.shape or residual.dtype not in FLOAT_DTYPES:
            return False
    return len(links) < 2 and all(isinstance(step, Step) and step.kind in ACTIVATIONS for step, _ in links)
