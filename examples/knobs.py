"""List a convolution's engines and knobs, and time one config of your choice."""

import tuner

g = tuner.Graph()
x = g.input("x", (8, 64, 28, 28), "float16", layout="nhwc")
w = g.input("w", (64, 64, 3, 3), "float16", layout="nhwc")
g.output("y", g.conv(x, w, padding=1))

space = tuner.knob_space(g)
for engine in space.engines:
    print(engine)

result = tuner.tune(g, config=space.heuristics[0], store=False)
print(f"timed {result.winner.candidate}: {result.winner.time_us:.1f} us")
