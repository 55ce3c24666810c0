"""The graph builder: named inputs, operations checked as they are added, and named outputs."""

from tuner.graphs.building import arithmetic, movement, products, reductions
from tuner.graphs.core import GraphCore
from tuner.graphs.core import Value as Value
from tuner.graphs.errors import InputError
from tuner.graphs.norm import Norm
from tuner.graphs.problem import AnyProblem


class Graph(GraphCore):
    """Operations on named inputs. Shapes are in logical N, C, (D,) (H,) W order; strides give the layout."""

    conv = products.conv
    conv_dgrad = products.conv_dgrad
    conv_wgrad = products.conv_wgrad
    conv_transpose = products.conv_transpose
    matmul = products.matmul

    literal = arithmetic.literal
    cast = arithmetic.cast
    quantize = arithmetic.quantize
    dequantize = arithmetic.dequantize
    bias = arithmetic.bias
    scale = arithmetic.scale
    apply = arithmetic.apply
    add = arithmetic.add
    mul = arithmetic.mul
    where = arithmetic.where
    sub = arithmetic.of_two("sub")
    div = arithmetic.of_two("div")
    pow = arithmetic.of_two("pow")
    maximum = arithmetic.of_two("maximum")
    minimum = arithmetic.of_two("minimum")
    equal = arithmetic.of_two("equal")
    not_equal = arithmetic.of_two("not_equal")
    less = arithmetic.of_two("less")
    less_equal = arithmetic.of_two("less_equal")
    greater = arithmetic.of_two("greater")
    greater_equal = arithmetic.of_two("greater_equal")
    logical_and = arithmetic.of_two("logical_and")
    logical_or = arithmetic.of_two("logical_or")
    logical_not = arithmetic.of_one("logical_not")
    abs = arithmetic.of_one("abs")
    neg = arithmetic.of_one("neg")
    exp = arithmetic.of_one("exp")
    log = arithmetic.of_one("log")
    sqrt = arithmetic.of_one("sqrt")
    rsqrt = arithmetic.of_one("rsqrt")
    reciprocal = arithmetic.of_one("reciprocal")
    erf = arithmetic.of_one("erf")
    sin = arithmetic.of_one("sin")
    cos = arithmetic.of_one("cos")
    floor = arithmetic.of_one("floor")
    ceil = arithmetic.of_one("ceil")
    round = arithmetic.of_one("round")

    relu = arithmetic.activation("relu")
    relu6 = arithmetic.activation("relu6")
    gelu_tanh = arithmetic.activation("gelu_tanh")
    silu = arithmetic.activation("silu")
    sigmoid = arithmetic.activation("sigmoid")
    tanh = arithmetic.activation("tanh")
    hardswish = arithmetic.activation("hardswish")
    hardsigmoid = arithmetic.activation("hardsigmoid")
    softplus = arithmetic.of_one("softplus")
    mish = arithmetic.of_one("mish")
    leaky_relu = arithmetic.leaky_relu
    gelu = arithmetic.gelu
    elu = arithmetic.elu
    clamp = arithmetic.clamp

    reshape = movement.reshape
    flatten = movement.flatten
    squeeze = movement.squeeze
    unsqueeze = movement.unsqueeze
    transpose = movement.transpose
    slice = movement.slice_axes
    flip = movement.flip
    split = movement.split
    concat = movement.concat
    expand = movement.expand
    tile = movement.tile
    pad = movement.pad
    resize = movement.resize
    take = movement.take
    embedding = movement.embedding
    take_along = movement.take_along

    max_pool = reductions.max_pool
    avg_pool = reductions.avg_pool
    global_max_pool = reductions.global_max_pool
    global_avg_pool = reductions.global_avg_pool
    batch_norm = reductions.batch_norm
    group_norm = reductions.group_norm
    instance_norm = reductions.instance_norm
    layer_norm = reductions.layer_norm
    rms_norm = reductions.rms_norm
    sum = reductions.over_axes("sum")
    mean = reductions.over_axes("mean")
    prod = reductions.over_axes("prod")
    max = reductions.over_axes("max")
    min = reductions.over_axes("min")
    argmax = reductions.argmax
    argmin = reductions.argmin
    cumsum = reductions.cumsum
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    attention = reductions.attention

    @classmethod
    def from_problem(cls, problem: AnyProblem) -> "Graph":
        """The graph of a problem. The epilogue's operands are named operand0, operand1 and so on."""
        graph = cls()
        if isinstance(problem, Norm) and (problem.over_batch or len(problem.outputs) > 1 or problem.dy):
            raise InputError("a graph has no norm over the batch, statistics or gradients; save a workload")
        first, (result,) = problem.names
        names = [*first, *(f"operand{number}" for number in range(len(problem.inputs) - len(first)))]
        rest = [
            graph.input(name, t.shape, t.dtype, strides=t.strides, constant=position in problem.constants)
            for position, (name, t) in enumerate(zip(names, problem.inputs, strict=True))
        ]
        if isinstance(problem, Norm):
            x, weight, bias = (rest.pop(0) if each else None for each in (True, problem.weight, problem.bias))
            value = graph.group_norm(x, problem.groups, weight, bias, problem.eps)  # type: ignore[arg-type]
        else:
            value = products.product(graph, problem, rest.pop(0), rest.pop(0))
        for step in problem.epilogue:
            if step.operand:
                operand = rest.pop(0)
                if step.value is not None:
                    operand = graph.scale(graph.cast(operand, "float32"), step.value)
                value = (graph.scale if step.kind == "mul" else graph.bias)(value, operand)
            elif step.kind == "round":
                value = graph.round(value)
            else:
                value = arithmetic.unary(graph, step.kind, value, step.value, step.bounds)
        graph.output(result, value, strides=problem.out.strides, dtype=problem.out.dtype)
        return graph
