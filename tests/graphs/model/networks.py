"""Small networks with random weights, and their schedules checked against what they mean."""

from math import prod

import numpy as np

import tuner
from tests.graphs.random_graphs import assert_close
from tests.model.twin import run_schedule
from tuner.graphs.dtypes import DTYPES, numpy_dtype
from tuner.graphs.model.schedule import schedule


class Net(tuner.Graph):
    def __init__(self, dtype="float16"):
        super().__init__()
        self.dtype, self.arrays, self._rng = dtype, {}, np.random.default_rng(0)

    def given(self, *shape, dtype=None, low=-1, high=1, **options):
        name, dtype = f"x{len(self.arrays)}", dtype or self.dtype
        if DTYPES[dtype].is_integer:
            self.arrays[name] = self._rng.integers(low, high, shape, endpoint=True).astype(dtype)
        else:
            self.arrays[name] = np.asarray(self._rng.uniform(low, high, shape)).astype(numpy_dtype(dtype))
        return self.input(name, shape, dtype, **options)

    def weight(self, *shape, **options):
        return self.given(*shape, constant=True, **options)

    def convolved(self, x, channels, size=1, bias=True, groups=1, **options):
        shape = (x.shape[1] // groups, *[size] * (len(x.shape) - 2))
        w = self.weight(channels, *shape, low=-(reach := prod(shape) ** -0.5), high=reach)
        y = self.conv(x, w, groups=groups, **{"padding": size // 2} | options)
        return self.bias(y, self.weight(channels)) if bias else y

    def linear(self, x, columns, bias=True):
        w = self.weight(columns, x.shape[-1], low=-(reach := x.shape[-1] ** -0.5), high=reach)
        y = self.matmul(x, self.transpose(w))
        return self.add(y, self.weight(columns)) if bias else y

    def normed(self, x):
        return self.layer_norm(x, self.weight(x.shape[-1]), self.weight(x.shape[-1]))

    def batch_normed(self, x):
        mean, variance, *affine = (self.weight(x.shape[1], low=0.5, dtype="float32") for _ in range(4))
        return self.batch_norm(x, mean, variance, *affine)

    def heads(self, x, count):
        return self.transpose(self.reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3))

    def planned(self, *outputs, check=True, **options):
        for number, value in enumerate(outputs):
            self.output(f"y{number}", value, "nchw" if len(value.shape) > 2 else None)
        found = schedule(self, **options)
        if check:
            assert_close(self, self.arrays, self.results(found))
        return found

    def results(self, planned):
        return run_schedule(planned, self.arrays, self.arrays)


def kinds(planned):
    """A word for each task."""
    return " ".join(getattr(task.work, "op", type(task.work).__name__.lower()) for task in planned.tasks)


def steps(task):
    return " ".join(step.kind for step in task.work.epilogue)
