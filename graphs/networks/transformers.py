"""Transformer architectures, with one matmul for the query, key and value projections together."""

from tuner.graphs.networks.convolutional import CLASSES, IMAGE
from tuner.graphs.networks.tracer import Tracer


def vit_b16(net: Tracer) -> None:
    width, rows, columns = net.conv("patches", IMAGE, 768, 16, stride=16)
    _base_encoder(net, tokens=rows * columns + 1)
    net.linear("head", 1, width, CLASSES)


def bert_base(net: Tracer) -> None:
    _base_encoder(net, tokens=128)
    net.linear("pooler", 1, 768, 768)


def llama3_8b(net: Tracer) -> None:
    """A whole sequence at once, with logits for every token."""
    tokens, width, hidden, vocabulary = 2048, 4096, 14336, 128256
    heads, key_heads, head_size = 32, 8, 128
    for _ in range(32):
        net.linear("attention.qkv", tokens, width, (heads + 2 * key_heads) * head_size)
        net.attention("attention", tokens, heads, head_size)
        net.linear("attention.out", tokens, width, width)
        net.linear("mlp.gate", tokens, width, hidden)
        net.linear("mlp.up", tokens, width, hidden)
        net.linear("mlp.down", tokens, hidden, width)
    net.linear("lm_head", tokens, width, vocabulary)


def _base_encoder(net: Tracer, tokens: int) -> None:
    width, heads = 768, 12
    for _ in range(12):
        net.linear("attention.qkv", tokens, width, 3 * width)
        net.attention("attention", tokens, heads, width // heads)
        net.linear("attention.out", tokens, width, width)
        net.linear("mlp.up", tokens, width, 4 * width)
        net.linear("mlp.down", tokens, 4 * width, width)
