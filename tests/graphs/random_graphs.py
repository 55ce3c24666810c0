"""Seeded random graphs over all the builder's operations, and a comparison of results with their meaning."""

import random
from contextlib import suppress
from math import prod

import numpy as np

from tests.graphs.meaning import evaluate, evaluate_nodes
from tuner.graphs import nodes
from tuner.graphs.builder import Graph
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, numpy_dtype, rounded
from tuner.graphs.errors import InputError
from tuner.graphs.functions import FUNCTIONS, QUANTIZED, kind_of
from tuner.graphs.meaning import widened
from tuner.graphs.nodes.resize import Coordinates, Rounding
from tuner.graphs.problem import ACTIVATIONS

LARGEST_BATCH = 3
_SIZES = (1, 2, 3, 4, 5, 7, 8, 16)
_MOST_ELEMENTS = 6000
_MOVERS = (
    nodes.Literal
    | nodes.Reshape
    | nodes.Transpose
    | nodes.Slice
    | nodes.Expand
    | nodes.Concat
    | nodes.Indexing
)


def random_graph(seed, steps=8, only=None, batched=False, dtype=None):
    """A graph of about `steps` of `OPERATIONS`, or of `only` those, and an array for each of its inputs.

    Its outputs are finite, and rounding does not change them by leaps, so `assert_close` can judge them.
    """
    for attempt in range(200):
        maker = _Maker(f"{seed}:{attempt}", batched, dtype)
        if maker.grow(steps, list(only or OPERATIONS)) and _is_steady(maker.g, maker.arrays):
            return maker.g, maker.arrays
    raise AssertionError(f"seed {seed} gave no graph of {only}")


def assert_close(graph, arrays, results):
    """Integers must be equal, and floats about as close to the meaning as with every value rounded."""
    for name, (exact, error) in _outputs_and_errors(graph, arrays).items():
        result, tensor = widened(np.asarray(results[name])), graph.output_tensors[name]
        assert result.shape == exact.shape, name
        if kind_of(tensor.dtype) == "float":
            np.testing.assert_allclose(result, exact, 0, 4 * error + 1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(result, exact, err_msg=name)


def _outputs_and_errors(graph, arrays):
    """Each output, with the most that it moves when floats are rounded, or pushed as far as that could."""
    exact, rng = evaluate(graph, arrays), np.random.default_rng(0)
    errors = dict.fromkeys(exact, 0.0)

    def disturbed(node, array, dtype):
        if kind_of(dtype) != "float" or isinstance(node, _MOVERS):
            return array
        sums = not isinstance(node, nodes.Pointwise | nodes.Elementwise | nodes.Scaling | nodes.Pad)
        size = abs(np.nan_to_num(array, posinf=0, neginf=0))
        # A sum's error follows its terms, however well they cancel.
        reach = size * DTYPES[dtype].roundoff + (size.max() * sums + size) * 2**-22
        return np.asarray(array + reach * push(array.shape))

    pushes = [lambda _: 1, lambda _: -1, *[lambda shape: rng.choice([-1, 1], shape)] * 4]
    for push in pushes:  # noqa: B007
        values = evaluate_nodes(graph, arrays, disturbed)
        for out in graph._document().outputs:
            moved = abs(widened(rounded(values[out.source], out.dtype)) * 1.0 - exact[out.name]).max()
            errors[out.name] = np.maximum(errors[out.name], moved)
    return {name: (exact[name], errors[name]) for name in exact}


def _is_steady(graph, arrays):
    with np.errstate(all="ignore"):
        return all(
            error <= (0.05 * abs(exact).max() if kind_of(graph.output_tensors[name].dtype) == "float" else 0)
            for name, (exact, error) in _outputs_and_errors(graph, arrays).items()
        )


class _Maker(random.Random):
    """Each `make_` method adds to the graph and gives a value, or raises InputError if `x` is unfit."""

    def __init__(self, seed, batched, dtype):
        super().__init__(seed)
        self.g, self.arrays, self._rng = Graph(), {}, np.random.default_rng(self.getrandbits(32))
        self.dtype = dtype or self.choice(["float32", "float32", "float16", "float16", "bfloat16"])
        shape = [self.choice(_SIZES) for _ in range(self.choice([1, 2, 2, 3, 3, 3, 4]))]
        while prod(shape) > 600:
            shape[shape.index(max(shape))] //= 2
        first = LARGEST_BATCH if batched else self.choice([1, 2, 3])
        self.values = [self.input((first, *shape), constant=False, min_batch=1 if batched else None)]

    def grow(self, steps, operations):
        for _ in range(10 * steps):
            x = self.values[-1] if self.random() < 0.7 else self.choice(self.values)
            with suppress(InputError):
                value = getattr(self, f"make_{self.choice(operations)}")(x)
                if value.tensor.elements <= _MOST_ELEMENTS and len(value.shape) <= 6:
                    self.values.append(value)
            if len(self.values) > steps:
                break
        computed = [value for value in self.values if isinstance(value.source, int)]
        for value in computed[-1:] + self.sample(computed, min(len(computed), self.choice([0, 1, 2]))):
            dtype = self.choice(list(FLOAT_DTYPES)) if self.rarely() else None
            with suppress(InputError):
                layout = self.layout(value.shape, value.batched) if self.rarely() else None
                self.g.output(f"y{len(self.g.output_names)}", value, layout, dtype=dtype)
        return bool(self.g.output_names)

    def rarely(self):
        return self.random() < 0.2

    def flip_coin(self):
        return self.random() < 0.5

    def layout(self, shape, batched=False):
        turned = len(shape) > 1 + batched
        return self.choice([None, *["channels_last"] * (len(shape) > 2), *["column_major"] * turned])

    def axis(self, x):
        if not x.shape:
            raise InputError("no axis")
        return self.randrange(-len(x.shape), len(x.shape))

    def input(self, shape, dtype=None, low=-1.0, high=1.0, constant=None, min_batch=None):
        name, dtype = f"x{len(self.arrays)}", dtype or self.dtype
        constant = self.flip_coin() if constant is None else constant
        layout = self.layout(shape, bool(min_batch))
        value = self.g.input(name, shape, dtype, layout, constant=constant, min_batch=min_batch)
        if DTYPES[dtype].is_integer:
            array = self._rng.integers(max(low, DTYPES[dtype].least), high, shape, endpoint=True)
        else:
            array = self._rng.uniform(low, high, shape)
        self.arrays[name] = np.asarray(array).astype(numpy_dtype(dtype))
        return value

    def partner(self, x, dtype=None, **bounds):
        """An earlier value, a new one that broadcasts with `x`, or a literal."""
        alike = [v for v in self.values if v.shape == x.shape and v.dtype == (dtype or v.dtype)]
        if alike and not bounds and self.flip_coin():
            return self.choice(alike)
        shape = [
            self.choice([1, 3] if size == 1 else [1, size, size])
            if not x.batch or x.batch.axis != axis
            else 1
            for axis, size in enumerate(x.shape)
        ][self.choice([0, 0, 1, len(x.shape)]) :]
        value = self.input(shape, dtype or x.dtype, **bounds)
        return self.g.literal(self.arrays[value.source]) if self.rarely() else value

    def floats(self, x):
        return x if kind_of(x.dtype) == "float" else self.g.cast(x, self.dtype)

    def parameter(self, shape, **options):
        return None if self.rarely() else self.input(shape, self.choice([self.dtype, "float32"]), **options)

    def image(self, x):
        if not 3 <= len(x.shape) <= 5:
            raise InputError("no image")
        return self.floats(x)

    def make_conv(self, x):
        x, size = self.image(x), self.choice([1, 3])
        groups = self.choice([1, 1, x.shape[1]])
        own, channels = x.shape[1] // groups, groups * self.choice([1, 2] if groups > 1 else [3, 8, 16])
        taps, reach = [size] * (len(x.shape) - 2), (own * size) ** -0.5
        options = {"stride": self.choice([1, 1, 2]), "padding": size // 2, "groups": groups}
        if self.rarely():
            w = self.input((x.shape[1], channels // groups, *taps), x.dtype, -reach, reach)
            return self.g.conv_transpose(x, w, **options)
        return self.g.conv(x, self.input((channels, own, *taps), x.dtype, -reach, reach), **options)

    def make_matmul(self, x):
        x, _ = self.floats(x), self.axis(x)
        if self.rarely() and (rank := len(x.shape)) > 1:
            return self.g.matmul(x, self.g.transpose(x, (*range(rank - 2), -1, -2)))
        w = self.input((x.shape[-1], self.choice(_SIZES)), x.dtype, -0.5, 0.5)
        return self.g.matmul(x, w, out_dtype="float32" if self.rarely() else None)

    def make_quantized_product(self, x):
        """Of 8-bit values, or of dequantised ones as an exporter writes it."""
        g, dtype, _ = self.g, self.choice(["int8", *QUANTIZED]), self.axis(x)
        is_conv = 3 <= len(x.shape) <= 5 and self.flip_coin()
        channels, largest = self.choice([3, 8, 16]), 100 if dtype == "int8" else 4
        shape = (channels, x.shape[1], *[3] * (len(x.shape) - 2)) if is_conv else (x.shape[-1], channels)
        w = self.input(shape, dtype, -largest, largest, constant=not self.rarely())
        scales = self.input((channels,), "float32", 0.1 / largest, 0.3 / largest)
        x = x if x.dtype == dtype else g.quantize(self.floats(x), 2**-5, dtype)
        product, options = (g.conv, {"padding": 1}) if is_conv else (g.matmul, {})
        if self.flip_coin():
            return product(x, w, scale=(2**-5, scales), out_dtype=self.choice([None, self.dtype]), **options)
        w = g.dequantize(w, scales, self.dtype, 0 if is_conv else 1)
        return product(g.dequantize(x, 2**-5, self.dtype), w, **options)

    def make_quantize(self, x):
        axis = self.axis(x) if self.flip_coin() else None
        scale = 2**-4 if axis is None else self.input((x.shape[axis],), "float32", 0.05, 0.5)
        x = (
            x
            if x.dtype in QUANTIZED
            else self.g.quantize(self.floats(x), scale, self.choice(QUANTIZED), axis)
        )
        return x if self.rarely() else self.g.dequantize(x, scale, self.dtype, axis)

    def make_bias(self, x):
        axis = self.axis(x) if x.bias_axis is None or self.rarely() else x.bias_axis
        return self.choice([self.g.bias, self.g.scale])(x, self.input((x.shape[axis],)), axis)

    def make_activation(self, x):
        name = self.choice(ACTIVATIONS)
        return getattr(self.g, name)(x, *{"clamp": (-1, self.choice([1, 0.5, None]))}.get(name, ()))

    def make_add(self, x):
        return self.choice([self.g.add, self.g.mul])(*self.sample([x, self.partner(x)], 2))

    def make_function(self, x):
        name = self.choice([name for name, row in FUNCTIONS.items() if row.arity < 3 and name != "cast"])
        if name in ("log", "log1p", "sqrt", "rsqrt", "reciprocal", "acosh", "pow"):
            x = self.g.add(self.g.abs(x), 2)
        if FUNCTIONS[name].arity == 1:
            return self.g.apply(name, x)
        divides = "div" in name or "mod" in name
        other = self.partner(x, low=1, high=3) if divides else self.partner(x)
        other = self.choice([2, 3, 0.5, -1.5]) if self.rarely() else other
        return self.g.apply(name, *((x, other) if divides or self.flip_coin() else (other, x)))

    def make_where(self, x):
        condition = self.partner(x, "bool", low=0) if self.flip_coin() else self.g.greater(x, 0)
        return self.g.where(condition, x, self.choice([self.partner(x), 0, -2.5]))

    def make_cast(self, x):
        dtype = self.choice(list(DTYPES))
        spread = kind_of(dtype) == "int" and kind_of(x.dtype) == "float"
        return self.g.cast(self.g.mul(x, self.choice([4, 256])) if spread else x, dtype)

    def make_pool(self, x):
        pool = self.choice([self.g.max_pool, self.g.avg_pool])
        return pool(self.image(x), self.choice([2, 3]), self.choice([1, 2]), 1, ceil_mode=self.flip_coin())

    def make_global_pool(self, x):
        return self.choice([self.g.global_avg_pool, self.g.global_max_pool])(self.image(x))

    def make_channel_norm(self, x):
        x = self.image(x)
        weight, bias = (self.parameter(x.shape[1:2], constant=True) for _ in range(2))
        if self.flip_coin():
            return self.g.group_norm(x, self.choice([1, 2, x.shape[1]]), weight, bias, 0.01)
        mean, variance = (self.input(x.shape[1:2], "float32", low, low + 1, True) for low in (-0.5, 0.5))
        return self.g.batch_norm(x, mean, variance, weight, bias)

    def make_layer_norm(self, x):
        axis = self.axis(x) if self.rarely() else -1
        weight, bias = self.parameter(x.shape[axis:]), self.parameter(x.shape[axis:])
        if self.rarely():
            return self.g.rms_norm(self.floats(x), weight, 0.01, axis)
        return self.g.layer_norm(self.floats(x), weight, bias, 0.01, axis)

    def make_softmax(self, x):
        return self.choice([self.g.softmax, self.g.log_softmax])(self.floats(x), self.axis(x))

    def make_reduce(self, x):
        name = self.choice(["sum", "mean", "mean", "prod", "max", "min", "argmax", "argmin"])
        axes = (
            self.axis(x)
            if "arg" in name
            else self.sample(range(len(x.shape)), self.axis(x) % len(x.shape) + 1)
        )
        return getattr(self.g, name)(x, axes, self.flip_coin())

    def make_cumsum(self, x):
        return self.g.cumsum(x, self.axis(x), self.rarely(), self.rarely())

    def make_attention(self, x):
        """As models have it: the heads are views of one product."""
        g, x, _ = self.g, self.floats(x), self.axis(x)
        heads, size = self.choice([(2, 2), (4, 2), (2, 1), (1, 1)]), self.choice([3, 8, 8, 16])
        x = g.reshape(x, (x.shape[0], -1, x.shape[-1]))
        batch, tokens, _ = x.shape
        if tokens > 40:
            raise InputError("too long")
        widths = [count * size for count in (*heads, heads[1])]
        parts = g.split(g.matmul(x, self.input((x.shape[2], sum(widths)), x.dtype, -0.5, 0.5)), widths, 2)
        q, k, v = (g.transpose(g.reshape(part, (batch, tokens, -1, size)), (0, 2, 1, 3)) for part in parts)
        if self.rarely():
            k, v = (g.slice(each, 2, 0, None, 2) for each in (k, v))
        shape = self.choice([(k.shape[2],), (tokens, k.shape[2]), (1, heads[0], tokens, 1)])
        mask = self.choice([None, "bool", x.dtype, "float32"])
        y = g.attention(q, k, v, mask and self.input(shape, mask), self.rarely(), self.choice([None, 0.5]))
        return g.flatten(g.transpose(y, (0, 2, 1, 3)), 2) if self.flip_coin() else y

    def make_reshape(self, x):
        shape, axis = list(x.shape), self.axis(x) % len(x.shape)
        if self.flip_coin():
            return self.g.flatten(x, axis, self.randrange(axis, len(shape)))
        factor = self.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        return self.g.reshape(x, [*shape[:axis], factor, -1, *shape[axis + 1 :]])

    def make_transpose(self, x):
        return self.g.transpose(x, self.sample(range(len(x.shape)), len(x.shape)))

    def make_slice(self, x):
        start, stop = (self.choice([None, None, self.randint(-5, 5)]) for _ in range(2))
        return self.g.slice(x, self.axis(x), start, stop, self.choice([1, 1, 1, 2, 3, -1, -2]))

    def make_concat(self, x):
        axis = self.axis(x)
        shape = list(x.shape)
        shape[axis] = self.choice(_SIZES)
        if x.batch:
            own = self.input([1 if at == x.batch.axis else n for at, n in enumerate(shape)], x.dtype)
            new = self.g.expand(own, shape, x.batch.axis)
        else:
            new = self.input(shape, x.dtype)
        alike = [v for v in self.values if (v.shape, v.dtype) == (x.shape, x.dtype)]
        return self.g.concat(self.sample([x, new, self.choice(alike)], self.choice([1, 2, 2, 3])), axis)

    def make_expand(self, x):
        if self.flip_coin():
            return self.g.tile(x, [self.choice([1, 1, 2]) for _ in x.shape[1:]])
        return self.g.expand(x, [2] * self.rarely() + [3 if size == 1 else -1 for size in x.shape])

    def make_pad(self, x):
        mode = self.choice(["constant", "reflect", "edge", "wrap"])
        padding = [(self.randint(-1, 3), self.randint(0, 2)) for _ in x.shape[self.axis(x) :][:3]]
        return self.g.pad(x, padding, mode, self.choice([0, 1, -1.5]) if mode == "constant" else 0)

    def make_resize(self, x):
        axes = self.sample(range(len(x.shape)), min(len(x.shape), 2)) if self.rarely() else None
        sizes, scales = (
            (self.choice(_SIZES), None) if self.rarely() else (None, self.choice([2, 2, 0.5, 1.5]))
        )
        mode = self.choice(["nearest", "linear", "cubic"])
        coordinates = self.choice(Coordinates.__args__) if self.flip_coin() else None
        rounding, antialias = self.choice(Rounding.__args__), mode != "nearest" and self.rarely()
        return self.g.resize(x, sizes, scales, mode, coordinates, rounding, axes, antialias=antialias)

    def make_take(self, x):
        if kind_of(x.dtype) == "int":
            return self.g.embedding(self.input((5, self.choice(_SIZES))), x)
        axis, dtype = self.axis(x), self.choice(["int32", "int64"])
        bounds = -x.shape[axis], x.shape[axis] - 1 + 2 * self.rarely()
        if self.flip_coin():
            return self.g.take(x, self.input(self.choice([(), (1,), (4,), (2, 3)]), dtype, *bounds), axis)
        shape = [size if self.flip_coin() else self.randint(1, size) for size in x.shape]
        shape[axis] = self.choice(_SIZES)
        return self.g.take_along(x, self.input(shape, dtype, *bounds), axis)


OPERATIONS = tuple(name.removeprefix("make_") for name in vars(_Maker) if name.startswith("make_"))
