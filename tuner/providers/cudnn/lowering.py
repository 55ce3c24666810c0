"""From a problem to cuDNN's operations, and from those to a frontend graph."""

from typing import Any, NamedTuple

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations.views import simplified
from tuner.graphs.problem import PRODUCT_OPS, AnyProblem, ByOp, Problem
from tuner.graphs.tensor import Tensor, packed
from tuner.providers.cudnn.library import calling, frontend

_METHODS = {"scale": "mul", "silu": "swish", "gelu_tanh": "gelu_approx_tanh"}


class Operand(NamedTuple):
    uid: int
    tensor: Tensor
    virtual: bool = False
    by_value: bool = False


class Pointwise(NamedTuple):
    """An operation on the result so far. `method` is the frontend's name for it."""

    method: str
    operand: Operand | None
    slope: float | None
    result: Operand


class Lowered(NamedTuple):
    """One operation, and pointwise ones on the first of its `results`.

    Uids count from 1 through `problem.tensors`, then through `scalars`, which are passed by value.
    """

    problem: AnyProblem
    method: str
    attributes: dict[str, Any]  # the method's keyword arguments
    inputs: tuple[Operand, ...]
    results: tuple[Operand, ...]
    pointwise: tuple[Pointwise, ...] = ()
    scalars: tuple[float, ...] = ()


def lower(problem: AnyProblem) -> Lowered:
    return LOWERINGS[problem.op](problem)


def _lower_product(problem: Problem) -> Lowered:
    problem = simplified(problem)
    a, b, *rest, out = (Operand(uid, tensor) for uid, tensor in enumerate(problem.tensors, 1))
    scalars = tuple(step.value or 0.0 for step in problem.epilogue if step.kind == "scale")
    scalar = packed((1,) * out.tensor.rank, "float32")
    given = iter(rest)
    by_value = (Operand(out.uid + 1 + number, scalar, by_value=True) for number in range(len(scalars)))
    steps = [
        (step, next(given) if step.operand else next(by_value) if step.kind == "scale" else None)
        for step in problem.epilogue
    ]
    # The precompiled fused engines match only a residual that is added before the bias.
    if [step.kind for step, _ in steps[:2]] == ["add", "add"]:
        steps[:2] = sorted(steps[:2], key=lambda pair: -pair[1].tensor.elements if pair[1] else 0)

    between = Tensor(out.tensor.shape, out.tensor.strides, "float32")
    first_uid = out.uid + len(scalars) + 1
    product, *results = *(Operand(first_uid + n, between, virtual=True) for n in range(len(steps))), out
    pointwise = tuple(
        Pointwise(_METHODS.get(step.kind, step.kind), operand, None if operand else step.value, result)
        for (step, operand), result in zip(steps, results, strict=True)
    )
    names = ("pre_padding", "post_padding", "stride", "dilation") if problem.conv else ()
    geometry = {name: getattr(problem.conv, name) for name in names}
    return Lowered(problem, problem.op, geometry, (a, b), (product,), pointwise, scalars)


LOWERINGS = ByOp("lowering to cuDNN", dict.fromkeys(PRODUCT_OPS, _lower_product))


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
        values = getattr(graph, lowered.method)(*map(given, lowered.inputs), **lowered.attributes)
        pairs = zip(values if len(lowered.results) > 1 else [values], lowered.results, strict=True)
        value, *_ = [made(*pair) for pair in pairs]
        for step in lowered.pointwise:
            extra = [given(step.operand)] if step.operand else [] if step.slope is None else [step.slope]
            value = made(getattr(graph, step.method)(value, *extra), step.result)
        graph.validate()
        graph.build_operation_graph()
    return graph
