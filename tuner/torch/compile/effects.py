"""What running a captured graph does besides giving its results."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tuner import torch_compat as compat
from tuner.torch.compile.nodes import is_inference_norm, storages, value_of, written

# Anybody else's operator may hide a collective, a counter or a file.
_NAMESPACES = {"aten", "prims", "cudnn_tuner", "torchvision"}
_PACKAGES = {"torch", "_operator", "operator", "math", "builtins", "einops", "torchvision", "tuner"}
_OUTSIDE = re.compile("distributed|hook|print|stream|effects|torchbind|trace_wrapped|leaf_func|flat_apply")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def why_not_run(module: GraphModule, inputs: Sequence[Any]) -> str:
    """Why the graph must not run more often than the program asks, if there is a reason."""
    for value in (*inputs, *module.parameters(), *module.buffers()):
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter, compat.FakeTensor)
        if not (isinstance(value, _NUMBERS) or (is_plain and value.layout is torch.strided)):
            return f"it takes a {type(value).__name__} that cannot be copied"
    for node in _nodes(module):
        if node.op.startswith("call_") and not _stays_inside(node):
            return f"it calls {_name(node)}, which may have effects outside the graph"
    return ""


def changed_inputs(module: GraphModule) -> set[Node]:
    """The placeholders and attributes whose memory the graph may write."""
    nodes = module.graph.nodes
    changed = set().union(*map(written, nodes))
    for node in nodes:
        # The schemas of PyTorch's lower batch norms do not say that they write their statistics.
        if node.op == "call_function" and "batch_norm" in _name(node) and not is_inference_norm(node):
            changed |= storages(node.all_input_nodes[1:])
    inputs = [node for node in nodes if node.op in ("placeholder", "get_attr") and value_of(node) is not None]
    changed |= storages(node for node in inputs if compat.was_written(value_of(node)))
    return {node for node in inputs if storages([node]) & changed}


def writes_a_moving_input(module: GraphModule) -> bool:
    """Inductor then makes no CUDA graph.

    A fake tensor that was made with an offset counts as written, so some node must be able to write it too.
    """
    changed = set().union(*map(written, module.graph.nodes))
    return any(
        storages([node]) & changed
        and compat.was_written(value_of(node))
        and not compat.has_fixed_address(node)
        for node in module.graph.find_nodes(op="placeholder")
        if value_of(node) is not None
    )


def can_be_captured(module: GraphModule) -> bool:
    """Whether all of it runs on one GPU, and the host never waits for a value."""
    waits = any(node.meta.get("unbacked_bindings") for node in _nodes(module))
    return not waits and [device.type for device in devices_of(module)] == ["cuda"]


def devices_of(module: GraphModule) -> set[torch.device]:
    """A tensor on the CPU that has no axes is only a number."""
    values = (value for node in _nodes(module) if (value := value_of(node)) is not None)
    return {value.device for value in values if value.dim() or value.is_cuda}


def _nodes(module: GraphModule) -> Iterator[Node]:
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


def _name(node: Node) -> str:
    if isinstance(node.target, str) or compat.namespace_of(node.target):
        return str(node.target)
    named = node.target if hasattr(node.target, "__name__") else type(node.target)
    return f"{getattr(named, '__module__', None) or 'torch'}.{named.__name__}"


def _stays_inside(node: Node) -> bool:
    name = _name(node)
    if node.op == "call_module" or _OUTSIDE.search(name):
        return False
    if namespace := compat.namespace_of(node.target):
        return namespace in _NAMESPACES
    return node.op == "call_method" or name.partition(".")[0] in _PACKAGES
