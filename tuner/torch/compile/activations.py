"""Reading an activation from a node."""

from math import inf

from torch.fx import Node

from tuner.errors import InputError
from tuner.graphs.operations import activation_name
from tuner.graphs.problem import Step
from tuner.torch.activations import ACTIVATIONS
from tuner.torch.compile.nodes import arguments, fixed_float, name_of

_CLAMPS = {
    "clamp": "input min max",
    "clip": "input min max",
    "clamp_min": "input min",
    "clamp_max": "input max",
    "hardtanh": "input min_val max_val",
}
ACTIVATION_NAMES = {*ACTIVATIONS, *_CLAMPS}


def read_activation(node: Node, source: Node) -> tuple[str, float] | None:
    """Its name and its slope, as an op takes them, if it is an activation of `source`."""
    name = name_of(node).removesuffix("_")
    if name not in ACTIVATION_NAMES or not node.args or node.args[0] is not source:
        return None
    if name in _CLAMPS:
        return _clamp(node, name)
    if name == "leaky_relu":
        slope = fixed_float(arguments(node, "input negative_slope", negative_slope=0.01)["negative_slope"])
        return None if slope is None else (name, slope)
    return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else name, 0.0


def _clamp(node: Node, name: str) -> tuple[str, float] | None:
    given = arguments(node, _CLAMPS[name], min_val=-1.0, max_val=1.0)
    sides = ("min_val", "max_val") if name == "hardtanh" else ("min", "max")
    low, high = (
        absent if given.get(side) is None else fixed_float(given[side])
        for side, absent in zip(sides, (-inf, inf), strict=True)
    )
    if low is None or high is None:
        return None
    # Only then: at a bound, `clamp` passes the gradient on and ReLU6 does not.
    if name == "hardtanh" and (low, high) == (0, 6):
        return "relu6", 0.0
    try:
        step = Step("clamp", bounds=(None if low == -inf else low, None if high == inf else high))
    except InputError:
        return None
    return activation_name(step), 0.0
