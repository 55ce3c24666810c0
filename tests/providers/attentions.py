"""Attentions as a model's scheduler lays them out. Run as a program, it has cuDNN build them for profiles."""

import json
import sys

from msgspec.structs import replace

from tuner.errors import UnsupportedError
from tuner.graphs.model.work import Attention
from tuner.graphs.tensor import Tensor, packed
from tuner.providers.cudnn.attention import AttentionPlanner


def attention(batch, heads, queries, keys, size, dtype="float16", mask=None, shared=None, causal=False):
    """q, k and v are thirds of wider rows, and the result has its heads within each token."""

    def third(count, tokens):
        row = 3 * count * size
        return Tensor((batch, count, tokens, size), (tokens * row, size, row, 1), dtype)

    q, kv = third(heads, queries), third(shared or heads, keys)
    return Attention(q, kv, kv, packed(q.shape, dtype, (0, 2, 1, 3)), size**-0.5, mask, causal)


_ONE = attention(1, 1, 1, 9, 8)
CASES = {
    "padded": attention(3, 2, 37, 37, 32, mask=packed((3, 1, 1, 37), "float16")),
    "grouped": attention(1, 4, 70, 133, 40, "bfloat16", packed((1, 1, 70, 133), "bfloat16"), 2, causal=True),
    "wide_mask": attention(2, 2, 5, 197, 64, mask=packed((2, 2, 5, 197), "float32")),
    "one_query": replace(_ONE, q=replace(_ONE.q, strides=(1, 3, 5, 1))),
}

if __name__ == "__main__":
    outcomes = {}
    for card, name in (each.split(":") for each in sys.argv[1:]):
        planner = AttentionPlanner.for_profile(card)
        try:
            plan = planner.restore(None, planner.compile_attention(CASES[name]))
            outcomes[f"{card}:{name}"] = plan._graph._get_variant_pack_uids_sorted()
        except UnsupportedError as error:
            outcomes[f"{card}:{name}"] = error.status
    print(json.dumps(outcomes))
