"""A plain float64 NumPy evaluation of any problem, for tests to compare against."""

import math

import numpy as np

_erfc = np.vectorize(math.erfc, otypes=[np.float64])

_ACTIVATIONS = {
    "relu": lambda v: np.maximum(v, 0),
    "gelu": lambda v: v / 2 * _erfc(-v / math.sqrt(2)),
    "gelu_tanh": lambda v: v / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "silu": lambda v: v * np.exp(-np.logaddexp(0, -v)),
    "sigmoid": lambda v: np.exp(-np.logaddexp(0, -v)),
    "tanh": np.tanh,
    "relu6": lambda v: np.clip(v, 0, 6),
    "hardsigmoid": lambda v: np.clip(v / 6 + 0.5, 0, 1),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "clamp": np.clip,
}


def evaluate(problem, arrays):
    """The output of `problem`, given arrays of logical shape in the order of `problem.inputs`."""
    a, b, *operands = arrays = [np.asarray(array).astype(np.float64) for array in arrays]
    assert [array.shape for array in arrays] == [tensor.shape for tensor in problem.inputs]
    return _stepped(_convolve(problem, a, b) if problem.conv else a @ b, problem.epilogue, operands)


def evaluate_all(problem, arrays):
    """Each of the outputs of a problem of any kind."""
    is_norm = problem.op.startswith("norm")
    return list(evaluate_norm(problem, arrays).values()) if is_norm else [evaluate(problem, arrays)]


def evaluate_norm(problem, arrays):
    """The outputs by name, given arrays in the order of `problem.inputs`."""
    given = {n: np.asarray(a).astype(np.float64) for n, a in zip(problem.named_inputs, arrays, strict=True)}
    shape, count = problem.x.shape, problem.group_elements
    grouped = (shape[0], problem.groups, shape[1] // problem.groups, -1)
    x, residual = given["x"].reshape(grouped), given.get("residual", np.zeros(shape)).reshape(grouped)
    weight = given.get("weight", np.ones(shape[1])).reshape(*grouped[1:])
    bias = given.get("bias", np.zeros(shape[1])).reshape(*grouped[1:])
    within = {"axis": (0, 2, 3) if problem.over_batch else (2, 3), "keepdims": True}

    def activate(z):
        return _stepped(z, [problem.activation] if problem.activation else [], [])

    if problem.op == "norm_fprop":
        mean, variance = x.mean(**within), x.var(**within)
        rstd = (variance + problem.eps) ** -0.5
        results = {"y": activate((x - mean) * rstd * weight + bias + residual), "mean": mean, "rstd": rstd}
        results["variance"] = variance * count / max(count - 1, 1)
    else:
        mean, rstd = (given[name][..., None, None] for name in ("mean", "rstd"))
        h = (x - mean) * rstd
        z = h * weight + bias + residual
        dz = given["dy"].reshape(grouped) * (activate(z + 1e-6) - activate(z - 1e-6)) / 2e-6
        dh = dz * weight
        results = {"dx": rstd * (dh - dh.mean(**within) - h * (dh * h).mean(**within)), "dresidual": dz}
        results |= {"dweight": (dz * h).sum((0, 3)), "dbias": dz.sum((0, 3))}
    return {name: results[name].reshape(tensor.shape) for name, tensor in problem.named_outputs.items()}


def _stepped(result, steps, operands):
    for step in steps:
        if step.kind == "add":
            result = result + operands.pop(0)
        elif step.kind == "add_scaled":
            result = result + operands.pop(0) * step.value
        elif step.kind == "round":
            result = np.rint(result)
        elif step.kind == "mul":
            result = result * operands.pop(0)
        elif step.kind == "scale":
            result = result * step.value
        elif step.kind == "leaky_relu":
            result = np.where(result > 0, result, result * step.value)
        else:
            result = _ACTIVATIONS[step.kind](result, *step.numbers)
    return result


def _convolve(problem, a, b):
    """Add up one product over channels for each tap of the filter."""
    conv, groups = problem.conv, problem.conv.groups
    x, w, y = (np.zeros(tensor.shape) for tensor in (problem.x, problem.w, problem.y))
    x, w, y = {"conv_fprop": (a, b, y), "conv_dgrad": (x, b, a), "conv_wgrad": (a, w, b)}[problem.op]
    x = np.pad(x, [(0, 0), (0, 0), *zip(conv.pre_padding, conv.post_padding, strict=True)])
    batch = len(x)
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, conv.dilation, conv.stride, y.shape[2:], strict=True)
        window = x[..., *(slice(t * d, t * d + (size - 1) * s + 1, s) for t, d, s, size in axes)]
        weights = w[..., *tap]
        xs = window.reshape(batch, groups, w.shape[1], -1)
        ws = weights.reshape(groups, -1, w.shape[1])
        ys = y.reshape(batch, groups, len(w) // groups, -1)
        if problem.op == "conv_fprop":
            y += np.einsum("ngcp,gkc->ngkp", xs, ws).reshape(y.shape)
        elif problem.op == "conv_dgrad":
            window += np.einsum("ngkp,gkc->ngcp", ys, ws).reshape(window.shape)
        else:
            weights += np.einsum("ngcp,ngkp->gkc", xs, ys).reshape(weights.shape)
    if problem.op == "conv_dgrad":
        axes = zip(conv.pre_padding, problem.x.shape[2:], strict=True)
        return x[..., *(slice(pad, pad + size) for pad, size in axes)]
    return y if problem.op == "conv_fprop" else w
