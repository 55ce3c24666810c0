"""Serve a small network at any batch size up to 64, and save it as one file."""

import tempfile
from pathlib import Path

import numpy as np

import tuner

g = tuner.Graph()
x = g.input("x", (64, 128), "float16", min_batch=1)
w1 = g.input("w1", (128, 256), "float16", constant=True)
w2 = g.input("w2", (256, 16), "float16", constant=True)
g.output("y", g.matmul(g.relu(g.matmul(x, w1)), w2))

random = np.random.default_rng(0)
weights = {"w1": random.normal(0, 0.1, w1.shape), "w2": random.normal(0, 0.1, w2.shape)}
batch = random.normal(0, 1, (5, 128)).astype(np.float16)

with tempfile.TemporaryDirectory() as folder:
    with tuner.Model(g, buckets=[64]) as model:
        model.set_constants({name: array.astype(np.float16) for name, array in weights.items()})
        model.save(Path(folder, "mlp.model"))

    with tuner.Model.load(Path(folder, "mlp.model"), num_runtimes=2, on_miss="error") as model:
        run = model.run({"x": batch}, graph_mode=True)
        np.testing.assert_allclose(run["y"], np.maximum(batch @ weights["w1"], 0) @ weights["w2"], atol=0.05)
        print(run.shapes)
        print(model.benchmark({"x": batch}, count=50, num_threads=2, unique_stream_per_thread=True))
