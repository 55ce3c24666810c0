"""Serve token embeddings and one transformer block, with a padding mask, at any batch size up to 8."""

import numpy as np

import tuner


def transformer_block(batch=8, tokens=64, width=128, heads=4, words=1000):
    g = tuner.Graph()

    def weight(name, *shape):
        return g.input(name, shape, "float16", constant=True)

    def linear(name, x, columns):
        return g.bias(g.matmul(x, weight(f"{name}.w", x.shape[-1], columns)), weight(f"{name}.b", columns))

    def norm(name, x):
        return g.layer_norm(x, weight(f"{name}.w", width), weight(f"{name}.b", width))

    ids = g.input("ids", (batch, tokens), "int64", min_batch=1)
    x = g.add(g.embedding(weight("words", words, width), ids), weight("positions", tokens, width))
    mask = g.unsqueeze(g.not_equal(ids, 0), (1, 2))  # token 0 is padding

    qkv = g.reshape(linear("qkv", norm("norm1", x), 3 * width), (batch, tokens, 3 * heads, -1))
    attended = g.attention(*g.split(g.transpose(qkv, (0, 2, 1, 3)), 3), mask)
    x = g.add(x, linear("out", g.flatten(g.transpose(attended, (0, 2, 1, 3)), 2), width))
    g.output("y", g.add(x, linear("down", g.gelu(linear("up", norm("norm2", x), 4 * width)), width)))
    return g


if __name__ == "__main__":
    graph, random = transformer_block(), np.random.default_rng(0)
    shapes = {name: tensor.shape for name, tensor in graph.input_tensors.items() if name != "ids"}
    weights = {name: random.normal(0, 0.1, shape).astype(np.float16) for name, shape in shapes.items()}
    with tuner.Model(graph, buckets=[8]) as model:
        model.set_constants(weights)
        print(model.run({"ids": random.integers(0, 1000, (3, 64))}).shapes)
