"""How the time to schedule a graph grows with its size. It needs no GPU.

    python -m bench.models.scheduling --output bench/results/scheduling.json

Each family of graphs is scheduled at two sizes, ten times apart. A figure is the least CPU time of 3 runs.
"""

import argparse
import json
import time
import timeit
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path

import tuner
from tuner.graphs.core import Value
from tuner.graphs.model.schedule import schedule


def _conv(g: tuner.Graph, x: Value, number: int, channels: int = 8) -> Value:
    w = g.input(f"w{number}", (channels, x.shape[1], 3, 3), "float16", constant=True)
    return g.relu(g.conv(x, w, padding=1))


def chain(g: tuner.Graph, x: Value, count: int) -> Value:
    """Residual layers, of which two values are live at a time."""
    return reduce(lambda y, number: g.add(_conv(g, y, number), y), range(count), x)


def skips(g: tuner.Graph, x: Value, count: int) -> Value:
    """A U-Net's shape: every value of the way down is live until the way up reads it."""
    down = [x]
    for number in range(count // 2):
        down.append(_conv(g, down[-1], number, 8 + number % 5 * 8))
    y = down.pop()
    for number, skip in enumerate(reversed(down), count // 2):
        y = g.add(_conv(g, y, number, skip.shape[1]), skip)
    return y


def branches(g: tuner.Graph, x: Value, count: int) -> Value:
    """Layers side by side, all live until they are pooled and joined."""
    sides = [_conv(g, x, number, 8 + number % 5 * 8) for number in range(count)]
    return g.concat([g.max_pool(side, 2) for side in sides])


def steps(g: tuner.Graph, x: Value, count: int) -> Value:
    """Nothing but pointwise steps, each reading the two before it."""
    last = x, g.tanh(x)
    for number in range(count):
        last = last[1], (g.add if number % 2 else g.mul)(*last)
    return last[1]


FAMILIES = (chain, skips, branches, steps)


def seconds(family: Callable[[tuner.Graph, Value, int], Value], count: int) -> float:
    g = tuner.Graph()
    g.output("y", family(g, g.input("x", (2, 8, 16, 16), "float16"), count))
    return min(timeit.repeat(partial(schedule, g), timer=time.process_time, repeat=3, number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=400, help="of the smaller graphs")
    parser.add_argument("--output", type=Path)
    options, rows = parser.parse_args(), []
    for family in FAMILIES:
        small, large = (seconds(family, options.layers * times) for times in (1, 10))
        rows.append({"family": family.__name__, "layers": options.layers, "s": small, "ten_times_s": large})
        print(f"{family.__name__:10} {small:7.3f} s, and {large / small:.1f}x that for 10x the layers")
        if options.output:
            options.output.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
