"""From a problem to cuDNN's operations, and from those to a frontend graph."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.views import simplified
from tuner.graphs.norm import NORM_OPS, Norm
from tuner.graphs.problem import PRODUCT_OPS, AnyProblem, ByOp, Problem, Step
from tuner.graphs.tensor import Tensor, channels_first, channels_last, packed
from tuner.providers.cudnn.library import calling, frontend

_METHODS = {"silu": "swish", "gelu_tanh": "gelu_approx_tanh"}
_LARGEST = DTYPES["float32"].largest


class ComputeType(NamedTuple):
    name: str  # in the frontend's `data_type`
    code: int  # in cudnnDataType_t


def _compute_type(dtype: str) -> ComputeType:
    return ComputeType(DTYPES[dtype].cudnn_name, DTYPES[dtype].cudnn_code)


# In the first, FP8 engines add the tensor cores' sums to float32 ones every few steps. In the second, never.
_FLOAT, _FAST_FLOAT = _compute_type("float32"), ComputeType("FAST_FLOAT_FOR_FP8", 14)


class Operand(NamedTuple):
    uid: int
    tensor: Tensor
    virtual: bool = False
    by_value: bool = False


class Pointwise(NamedTuple):
    """An operation on the result so far. `method` is the frontend's name for it.

    A virtual `operand` is an earlier result. With a `source`, it works on that instead.
    """

    method: str
    operand: Operand | None
    options: dict[str, float]  # the method's keyword arguments
    result: Operand
    source: Operand | None = None


class Gate(NamedTuple):
    """What comes before a batch norm's backward pass: ReLU's argument `z` again, and `dy` where z > 0."""

    inputs: dict[str, Operand]  # x, mean, rstd, weight and bias
    z: Operand
    dy: Operand


class _Earlier(NamedTuple):
    """The result as it was this many operations ago."""

    operations: int


class _Times(NamedTuple):
    """Starts a branch: the operation works on `operand` and `factor`, and not on the result so far."""

    operand: Operand
    factor: float


# A method, its second operand and its options. A number is an operand that is passed by value.
_Operation = tuple[str, Operand | _Earlier | _Times | float | None, dict[str, float]]
_RELU6: _Operation = ("relu", None, {"lower_clip": 0.0, "upper_clip": 6.0})
# A float32 from 2^23 to 2^24 has no fraction, so adding this rounds to nearest even. cuDNN has no such step.
_ROUNDER = 1.5 * 2**23
_HARDSIGMOID: list[_Operation] = [("add", 3.0, {}), _RELU6, ("mul", 1 / 6, {})]


class Lowered(NamedTuple):
    """One operation, and pointwise ones on the first of its `results`.

    Uids count from 1 through `problem.tensors`, then through `aliases`, which are the positions of
    tensors that are passed once more, and then through `scalars`, which are passed by value.
    """

    problem: AnyProblem
    method: str
    attributes: dict[str, Any]  # the method's keyword arguments
    inputs: tuple[Operand, ...]
    results: tuple[Operand, ...]
    pointwise: tuple[Pointwise, ...] = ()
    scalars: tuple[float, ...] = ()
    aliases: tuple[int, ...] = ()
    roles: tuple[str, ...] = ()  # of a norm's inputs and then its results
    gate: Gate | None = None
    compute_type: ComputeType = _FLOAT  # of the first operation


def lower(problem: AnyProblem, fast_accumulation: bool = False) -> Lowered:
    lowered = LOWERINGS[problem.op](problem)
    return lowered._replace(compute_type=_FAST_FLOAT) if fast_accumulation else lowered


def _lower_product(problem: Problem) -> Lowered:
    problem = simplified(problem)
    a, b, *rest, out = (Operand(uid, tensor) for uid, tensor in enumerate(problem.tensors, 1))
    given = iter(rest)
    steps = [(step, next(given) if step.operand else None) for step in problem.epilogue]
    # The precompiled fused engines match only a residual that is added before the bias.
    if [step.kind for step, _ in steps[:2]] == ["add", "add"]:
        steps[:2] = sorted(steps[:2], key=lambda pair: -pair[1].tensor.elements if pair[1] else 0)
    operations = [each for pair in steps for each in _operations(*pair)]
    numbers = (second.factor if isinstance(second, _Times) else second for _, second, _ in operations)
    scalars = tuple(each for each in numbers if isinstance(each, float))
    scalar = packed((1,) * out.tensor.rank, "float32")
    by_value = (Operand(out.uid + 1 + number, scalar, by_value=True) for number in range(len(scalars)))

    between = Tensor(out.tensor.shape, out.tensor.strides, "float32")
    first_uid = out.uid + len(scalars) + 1
    results = [*(Operand(first_uid + n, between, virtual=True) for n in range(len(operations))), out]
    pointwise = []
    for n, (method, second, options) in enumerate(operations):
        source = None
        if isinstance(second, _Times):
            source, second = second.operand, second.factor
            results[n + 1] = results[n + 1]._replace(tensor=replace(source.tensor, dtype="float32"))
        if isinstance(second, float | _Earlier):
            second = results[n - second.operations] if isinstance(second, _Earlier) else next(by_value)
        pointwise.append(Pointwise(method, second, options, results[n + 1], source))
    names = ("pre_padding", "post_padding", "stride", "dilation") if problem.conv else ()
    geometry = {name: getattr(problem.conv, name) for name in names}
    lowered = Lowered(problem, problem.op, geometry, (a, b), (results[0],), tuple(pointwise), scalars)
    return lowered._replace(compute_type=_compute_type(DTYPES[problem.dtype].sum_dtype))


def _operations(step: Step, operand: Operand | None) -> list[_Operation]:
    match step.kind, step.numbers:
        case "scale", (factor,):
            return [("mul", factor, {})]
        case "add_scaled", (factor,) if operand:
            return [("mul", _Times(operand, factor), {}), ("add", _Earlier(1), {})]
        case "round", _:
            return [("add", _ROUNDER, {}), ("add", -_ROUNDER, {})]
        case "leaky_relu", (slope,):
            return [("leaky_relu", None, {"negative_slope": slope})]
        case "clamp", (low, high):
            return [("relu", None, {"lower_clip": max(low, -_LARGEST), "upper_clip": min(high, _LARGEST)})]
        case "relu6", _:
            return [_RELU6]
        case "hardsigmoid", _:
            return _HARDSIGMOID
        case "hardswish", _:
            return [*_HARDSIGMOID, ("mul", _Earlier(len(_HARDSIGMOID)), {})]
    return [(_METHODS.get(step.kind, step.kind), operand, {})]


def _lower_norm(problem: Norm) -> Lowered:
    """A packed batch or instance norm with a weight and a bias, and no activation but ReLU."""
    rank = max(problem.x.rank, 4)
    order = channels_last(rank) if problem.is_channels_last else channels_first(rank)

    def lifted(tensor: Tensor) -> Tensor:
        shape = tensor.shape if tensor.rank > 1 else (1, *tensor.shape)
        return packed((*shape, *[1] * (rank - len(shape))), tensor.dtype, order)

    named = {name: Operand(uid, lifted(t)) for uid, (name, t) in enumerate(problem.named_tensors.items(), 1)}
    method = "batchnorm" if problem.over_batch else "instancenorm"
    if problem.op == "norm_bprop":
        roles = ("dy", "x", "weight", "mean", "rstd", "dx", "dweight", "dbias")
        gate = None
        if problem.activation:
            z, dz = (Operand(len(named) + n, named["dy"].tensor, virtual=True) for n in (1, 2))
            gate = Gate(
                {role: named[role] for role in ("x", "mean", "rstd", "weight", "bias")}, z, named["dy"]
            )
            named["dy"] = dz
        operands = tuple(named[role] for role in roles)
        return Lowered(problem, f"{method}_backward", {}, operands[:5], operands[5:], roles=roles, gate=gate)

    # It gives a variance only as a running average. With a momentum of 1, the old one need only be finite.
    runs = problem.statistics == 3
    again = {"old_mean": "weight", "old_variance": "weight", "new_mean": "mean"} if runs else {}
    scalars = {"eps": problem.eps} | ({"momentum": 1.0} if runs else {})
    aliases = tuple(named[name].uid - 1 for name in again.values())
    for role, name in again.items():
        named[role] = Operand(len(named) + 1, named[name].tensor)
    for role in scalars:
        named[role] = Operand(len(named) + 1, packed((1,) * rank, "float32"), by_value=True)
    between = replace(named["y"].tensor, dtype="float32")
    virtual = (Operand(len(named) + 1 + n, between, virtual=True) for n in range(len(problem.epilogue)))
    named["y"], *after = *virtual, named["y"]
    pointwise = tuple(
        Pointwise(step.kind, named["residual"] if step.operand else None, {}, result)
        for step, result in zip(problem.epilogue, after, strict=True)
    )
    given = ("x", "weight", "bias", *["old_mean", "old_variance"] * runs, *scalars)
    made = ("y", "mean", "rstd", *["new_mean", "variance"] * runs)
    inputs, results = (tuple(named[role] for role in roles) for roles in (given, made))
    return Lowered(
        problem, method, {}, inputs, results, pointwise, tuple(scalars.values()), aliases, (*given, *made)
    )


LOWERINGS = ByOp[Callable[[Any], Lowered]](
    "lowering to cuDNN", dict.fromkeys(PRODUCT_OPS, _lower_product) | dict.fromkeys(NORM_OPS, _lower_norm)
)


def empty_graph(**target: Any) -> Any:
    """The frontend's compiled graph class. Its Python wrapper triples the host time of a call."""
    cudnn = frontend()
    single = cudnn.data_type.FLOAT
    return cudnn._pybind_module.backend_graph(
        intermediate_data_type=single, compute_data_type=single, **target
    )


def frontend_graph(lowered: Lowered, **target: Any) -> Any:
    """A validated operation graph for a `handle`, or for a `device_property` and `sm_version`."""

    def data_type(tensor: Tensor) -> Any:
        return getattr(frontend().data_type, DTYPES[tensor.dtype].cudnn_name)

    @cache
    def given(operand: Operand) -> Any:
        tensor = operand.tensor
        return graph.tensor(
            tensor.shape,
            tensor.strides,
            data_type(tensor),
            is_pass_by_value=operand.by_value,
            uid=operand.uid,
        )

    def made(value: Any, operand: Operand) -> Any:
        tensor = operand.tensor
        value.set_dim(tensor.shape).set_stride(tensor.strides).set_uid(operand.uid)
        return value.set_data_type(data_type(tensor)).set_output(not operand.virtual)

    with calling("build_operation_graph"):
        graph = empty_graph(**target)
        inputs = [None if operand.virtual else given(operand) for operand in lowered.inputs]
        if gate := lowered.gate:
            z = made(graph.batchnorm_inference(*map(given, gate.inputs.values())), gate.z)
            inputs[0] = made(graph.relu_backward(given(gate.dy), z), lowered.inputs[0])
        if lowered.method == "instancenorm":
            inputs.insert(0, frontend().norm_forward_phase.TRAINING)
        elif lowered.method == "batchnorm" and not lowered.aliases:
            inputs[3:] = None, None, inputs[3], None  # no running averages
        attributes = lowered.attributes
        if lowered.compute_type != _FLOAT:
            attributes = attributes | {
                "compute_data_type": getattr(frontend().data_type, lowered.compute_type.name)
            }
        values = getattr(graph, lowered.method)(*inputs, **attributes)
        pairs = zip(values if len(lowered.results) > 1 else [values], lowered.results, strict=False)
        results = {operand.uid: made(value, operand) for value, operand in pairs}
        value = results[lowered.results[0].uid]
        for step in lowered.pointwise:
            other = step.operand
            extra = [results[other.uid] if other.virtual else given(other)] if other else []
            value = given(step.source) if step.source else value
            value = made(getattr(graph, step.method)(value, *extra, **step.options), step.result)
            results[step.result.uid] = value
        graph.validate()
        graph.build_operation_graph()
    return graph
