"""Tune a graph ahead of time, and run its plan from the cache."""

import numpy as np

import tuner

g = tuner.Graph()
x = g.input("x", (8, 64, 28, 28), "float16", layout="nhwc")
w = g.input("w", (64, 64, 3, 3), "float16", layout="nhwc")
g.output("y", g.relu(g.conv(x, w, padding=1)))

result = tuner.tune(g)
print(f"winner: {result.winner.candidate}, {result.winner.time_us:.1f} us")
print(f"cuDNN's first choice: {result.baseline.time_us:.1f} us")

plan = tuner.load(g)  # in any later process too; it never searches
y = plan(x=np.ones(x.shape, np.float16), w=np.ones(w.shape, np.float16))
print("y:", y.shape, y[0, 0, 1, 1])
