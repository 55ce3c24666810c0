"""Opening up `nn.MultiheadAttention`, whose two linear layers Dynamo hides inside one call."""

import inspect
import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from tuner import torch_compat as compat
from tuner.torch.compile.nodes import arguments, emit, value_of

_NATIVE = (
    "query key value embed_dim_to_check num_heads in_proj_weight in_proj_bias out_proj_weight out_proj_bias "
    "attn_mask need_weights"
)
_EXTRAS = (
    "attn_mask key_padding_mask need_weights bias_k bias_v add_zero_attn use_separate_proj_weight static_k "
    "static_v is_causal"
)


def is_attention(node: Node) -> bool:
    return node.target is compat.native_attention or node.target is functional.multi_head_attention_forward


def open_attention(graph: Graph, node: Node) -> None:
    """Spell out plain self-attention on a batch-first input. Any other node is left as it is."""
    is_native = node.target is compat.native_attention
    if is_native:
        given = arguments(node, _NATIVE, need_weights=True)
    elif node.target is functional.multi_head_attention_forward:
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        given = bound.arguments
    else:
        return
    if not _is_plain(node, given, is_native):
        return
    add = partial(emit, graph)
    with graph.inserting_before(node):
        x = given["query"] if is_native else add("transpose", given["query"], 0, 1)
        qkv = add(functional.linear, x, given["in_proj_weight"], given["in_proj_bias"])
        heads = add("permute", add("unflatten", qkv, -1, (3, given["num_heads"], -1)), 2, 0, 3, 1, 4)
        mixed = add(functional.scaled_dot_product_attention, *(add("select", heads, 0, n) for n in range(3)))
        merged = add("flatten", add("transpose", mixed, 1, 2), 2)
        y = add(functional.linear, merged, given["out_proj_weight"], given["out_proj_bias"])
        if not is_native:
            y = add("contiguous", add("transpose", y, 0, 1))
    for user in list(node.users):
        if user.args[1] == 0:
            # Later views of the result know it by the old fake tensor's storage.
            y.meta["example_value"] = user.meta["example_value"]
        user.replace_all_uses_with(y)
        graph.erase_node(user)
    graph.erase_node(node)


def _is_plain(node: Node, given: dict[str, Any], is_native: bool) -> bool:
    x = value_of(given["query"])
    if x is None or x.dim() != 3 or not given["query"] is given["key"] is given["value"]:
        return False
    only_output = all(
        user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users
    )
    weights = [given[f"{side}_proj_{part}"] for side in ("in", "out") for part in ("weight", "bias")]
    # The new nodes are traced under the autocast of the whole graph, which a block inside it may change.
    device = x.device.type
    converts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if converts else x.dtype
    return bool(
        only_output
        and node.meta["example_value"][0].dtype == dtype
        and not any(given.get(name) for name in _EXTRAS.split())
        and not (given.get("training") and given["dropout_p"])
        and isinstance(given["num_heads"], int)
        and all(each is None or value_of(each) is not None for each in weights)
        and (is_native or x.transpose(0, 1).is_contiguous())
    )
