"""Reading and adding the nodes of a graph that Dynamo captured, whose `example_value`s are fake tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from tuner import torch_compat as compat
from tuner.torch.ops import DTYPES

_OWN_MODULES = {"torch", "torch.functional", "torch.nn.functional", "_operator"}
_OWN_MODULES.add(functional.linear.__module__)
_AUGMENTED = {
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "imatmul",
    "iand",
    "ior",
    "ixor",
}


def value_of(node: Any) -> Any:
    """A node's fake tensor, or None if it is not a plain dense one."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    is_plain = isinstance(value, compat.FakeTensor)
    return value if is_plain and value.layout is torch.strided else None  # type: ignore[union-attr]


def name_of(node: Node) -> str:
    """What a node calls, if that is a tensor's method or a function of PyTorch's or of `operator`."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr and node.args[1] in ("T", "mT"):
        return str(node.args[1])
    module = getattr(node.target, "__module__", None) or ""
    if node.op == "call_function" and module in _OWN_MODULES:
        return getattr(node.target, "__name__", "")
    return ""


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    """By name, with None for those that are neither given nor in `defaults`."""
    order = names.split()
    return dict.fromkeys(order) | defaults | dict(zip(order, node.args, strict=False)) | dict(node.kwargs)


def storages(nodes: Iterable[Any]) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in map(value_of, nodes) if value is not None}


def written(node: Node) -> set[torch.UntypedStorage]:
    """The storages that a node may change."""
    if node.op in ("placeholder", "get_attr", "output"):
        return set()
    name = name_of(node)
    if compat.is_pure_operator(node.target):
        return set()
    if not name or "out" in node.kwargs or (name.startswith("_") and name.endswith("_")):
        return storages(node.all_input_nodes)
    if node.target in (functional.batch_norm, functional.instance_norm):
        given = norm_arguments(node)
        return storages([given["running_mean"], given["running_var"]] * is_measuring_norm(node))
    if name in ("batch_norm", "instance_norm"):
        return storages(node.all_input_nodes[1:])
    # An `inplace` flag may come by position, but then the result is the very tensor that went in.
    same = node.args and value_of(node) is not None and value_of(node) is value_of(node.args[0])
    flagged = same and node.op == "call_function" and not is_identity(node)
    if name.endswith("_") or name in _AUGMENTED or name == "setitem" or node.kwargs.get("inplace") or flagged:
        return storages(node.all_input_nodes[:1])
    return set()


def fixed_inputs(graph: Graph) -> set[Node]:
    """The inputs that nothing in the graph changes."""
    changed = set().union(*map(written, graph.nodes))
    inputs = (node for node in graph.nodes if node.op in ("placeholder", "get_attr"))
    return {node for node in inputs if storages([node]) - changed}


def stays_same(read: Iterable[Any], start: Node, end: Node) -> bool:
    """Whether the values of these nodes are at `end` what they were at `start`, and the modes are too."""
    held, between = storages(read), start.next
    while between is not end:
        # A call without a result may switch a mode. torchvision's functions all log their use with one.
        switches = between.meta.get("example_value") is None and between.target is not compat.log_use
        if switches or written(between) & held:
            return False
        between = between.next
    return True


def permutation_of(node: Node) -> list[int] | None:
    """For each axis of a node that only reorders axes, its input's axis."""
    name, value = name_of(node), value_of(node)
    if name not in ("permute", "transpose", "t", "T", "mT") or node.kwargs or value is None:
        return None
    rank = value.dim()
    if name in ("t", "T"):
        return list(range(rank))[::-1]
    given: Any = (-2, -1) if name == "mT" else node.args[1:]
    given = given[0] if given and isinstance(given[0], list | tuple) else given
    if not rank or not all(isinstance(axis, int) for axis in given):
        return None
    axes = [axis % rank for axis in given]
    if name == "permute":
        return axes
    return [{axes[0]: axes[1], axes[1]: axes[0]}.get(axis, axis) for axis in range(rank)]


def norm_arguments(node: Node) -> dict[str, Any]:
    if node.target is functional.group_norm:
        return arguments(node, "input num_groups weight bias eps", eps=1e-5)
    names = "input running_mean running_var weight bias {} momentum eps"
    if node.target is functional.instance_norm:
        return arguments(node, names.format("use_input_stats"), use_input_stats=True, momentum=0.1, eps=1e-5)
    return arguments(node, names.format("training"), momentum=0.1, eps=1e-5)


def is_inference_norm(node: Node) -> bool:
    return node.target is functional.batch_norm and not norm_arguments(node)["training"]


def is_measuring_norm(node: Node) -> bool:
    """Whether it is a group, instance or batch norm that takes its statistics from its input."""
    if node.target is functional.instance_norm:
        return bool(norm_arguments(node)["use_input_stats"])
    return node.target in (functional.group_norm, functional.batch_norm) and not is_inference_norm(node)


def is_identity(node: Node) -> bool:
    """Whether it gives its input's values back."""
    if node.target is functional.dropout:
        given = arguments(node, "input p training inplace", p=0.5, training=True)
        return given["training"] is False or given["p"] == 0
    return name_of(node) == "contiguous"


def fixed_float(argument: Any) -> float | None:
    """A number's value. With `dynamic=True` it is symbolic, and reading it adds a guard."""
    value = argument.meta.get("example_value") if isinstance(argument, Node) else argument
    is_known = isinstance(value, torch.SymFloat) and value.node.has_hint()
    return float(value) if is_known or isinstance(value, int | float) else None  # type: ignore[arg-type]


def hints(sizes: Sequence[Any]) -> tuple[int, ...]:
    """The sizes of the call that is being compiled, read without adding a guard. Unknown ones are 0."""
    return tuple(size if isinstance(size, int) else int(size.node.hint or 0) for size in sizes)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(statically_known_true(m == n) for m, n in zip(a, b, strict=True))


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(list(axes).index, range(len(axes))))


def emit(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call of a function, or of the method so named, with its fake result."""
    is_method = isinstance(target, str)
    node = graph.create_node("call_method" if is_method else "call_function", target, args, kwargs)
    node.meta["example_value"] = evaluated(node)
    return node


def evaluated(node: Node) -> Any:
    """The fake result of a call, from those of its inputs."""
    target: Any = node.target
    values, named = map_arg((node.args, node.kwargs), lambda each: each.meta["example_value"])
    source: Any = node.all_input_nodes[0].meta["example_value"]
    with (
        (source[0] if isinstance(source, list | tuple) else source).fake_mode,
        compat.python_dispatcher(),
    ):
        if node.op == "call_method":
            return getattr(values[0], target)(*values[1:], **named)
        return target(*values, **named)


@contextmanager
def standing_for(node: Node) -> Iterator[Callable[..., Node]]:
    """Gives `emit` for nodes that go before this one, traced in the modes that gave it its result."""
    y = value_of(node)

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        new = emit(node.graph, target, *args, **kwargs)
        new.meta[compat.MODULE_STACK] = node.meta.get(compat.MODULE_STACK, {})
        return new

    with node.graph.inserting_before(node), torch.set_grad_enabled(y.requires_grad), _autocast_to(y):
        yield add


@contextmanager
def _autocast_to(y: torch.Tensor) -> Iterator[None]:
    """Float32 too, to which CUDA's autocast can widen 16-bit operands. The meta device has no autocast."""
    device = y.device.type
    if not torch.amp.is_autocast_available(device):
        yield
        return
    with torch.autocast(device, enabled=False, cache_enabled=False):  # which restores the mode
        if y.dtype in DTYPES:
            torch.set_autocast_dtype(device, y.dtype)
            torch.set_autocast_enabled(device, True)
        yield


def permuted(add: Callable[..., Node], node: Node, axes: Sequence[int]) -> Node:
    return node if list(axes) == sorted(axes) else add("permute", node, tuple(axes))


def supersede(old: Node, new: Node) -> None:
    """Put `new`, which has the same strides, in the place of `old`."""
    # Later views of the result know it by the old fake tensor's storage.
    new.meta["example_value"] = old.meta["example_value"]
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
