"""A graph and PyTorch's float64 evaluation of it, built side by side; and a schedule run on the CPU."""

import numpy as np
import torch
import torch.nn.functional as F
from msgspec.structs import replace

import tuner
from tests.interpreter import DTYPES, run_gather
from tests.model.meanings import array_at, converted, run_attention, run_fused, run_max_pool
from tests.oracle import evaluate_all
from tuner.graphs.model.weights import memory_image
from tuner.graphs.model.work import Attention, Fused, written
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import ALIGNMENT_BYTES, Gather, Ref


class Twin:
    """Each method takes and gives pairs: a value of the graph, and the tensor that it should hold."""

    def __init__(self, dtype="float32", seed=0):
        self.graph, self.dtype = tuner.Graph(), dtype
        self.inputs, self.constants, self.expected = {}, {}, {}
        self._random = np.random.default_rng(seed)

    def input(self, shape, scale=1.0, shift=0.0, dtype=None, **options):
        name, dtype = f"input{len(self.inputs) + len(self.constants)}", dtype or self.dtype
        array = (self._random.uniform(-1, 1, shape) * scale + shift).astype(DTYPES[dtype])
        (self.constants if options.get("constant") else self.inputs)[name] = array
        return self.graph.input(name, shape, dtype, **options), torch.from_numpy(array.astype(np.float64))

    def constant(self, *shape, **options):
        return self.input(shape, constant=True, **options)

    def output(self, x, **options):
        name = f"output{len(self.expected)}"
        self.graph.output(name, x[0], **options)
        self.expected[name] = x[1].numpy()

    def conv(self, x, channels, size=1, groups=1, transposed=False):
        own, axes = x[0].shape[1], len(x[0].shape) - 2
        shape = (own, channels // groups) if transposed else (channels, own // groups)
        w = self.constant(*shape, *[size] * axes, scale=(own * size**axes / 3) ** -0.5)
        name, options = "conv_transpose" if transposed else "conv", {"padding": size // 2, "groups": groups}
        return getattr(self.graph, name)(x[0], w[0], **options), getattr(F, f"{name}{axes}d")(
            x[1], w[1], **options
        )

    def linear(self, x, columns):
        w = self.constant(x[0].shape[-1], columns, scale=x[0].shape[-1] ** -0.5, layout="column_major")
        return self.graph.matmul(x[0], w[0]), x[1] @ w[1]

    def bias(self, x):
        bias = self.constant(x[0].shape[1])
        return self.graph.bias(x[0], bias[0], axis=1), x[1] + bias[1].reshape(-1, *[1] * (x[1].ndim - 2))

    def batch_norm(self, x, weight=True, bias=True):
        def vector(shift=0.0):
            return self.constant(x[0].shape[1], shift=shift, dtype="float32")

        given = [
            vector(),
            vector(1.5),
            vector() if weight else (None, None),
            vector() if bias else (None, None),
        ]
        values, tensors = zip(*given, strict=True)
        return self.graph.batch_norm(x[0], *values, eps=0.01), F.batch_norm(x[1], *tensors, eps=0.01)

    def group_norm(self, x, groups, weight=True, bias=True):
        given = [self.constant(x[0].shape[1]) if has else (None, None) for has in (weight, bias)]
        values, tensors = zip(*given, strict=True)
        return self.graph.group_norm(x[0], groups, *values, eps=0.01), F.group_norm(
            x[1], groups, *tensors, 0.01
        )

    def pool(self, x, kind, *arguments, **options):
        expected = getattr(F, f"{kind}_pool{x[1].ndim - 2}d")(x[1], *arguments, **options)
        return getattr(self.graph, f"{kind}_pool")(x[0], *arguments, **options), expected

    def global_pool(self, x, kind):
        expected = getattr(F, f"adaptive_{kind}_pool{x[1].ndim - 2}d")(x[1], 1)
        return getattr(self.graph, f"global_{kind}_pool")(x[0]), expected

    def concat(self, parts, axis=1):
        return self.graph.concat([part[0] for part in parts], axis), torch.cat(
            [part[1] for part in parts], axis
        )

    def flatten(self, x):
        return self.graph.flatten(x[0]), x[1].flatten(1)

    def reshape(self, x, shape):
        return self.graph.reshape(x[0], shape), x[1].reshape(shape)

    def apply(self, name, *operands):
        values, tensors = zip(*operands, strict=True)
        return getattr(self.graph, name)(*values), getattr(torch, name)(*tensors)


def max_pool(pooling, source):
    window, source = pooling.window, torch.from_numpy(source.astype(np.float64))
    function = getattr(F, f"max_pool{len(window.size)}d")
    return function(
        source, window.size, window.stride, window.padding, window.dilation, window.ceil_mode
    ).numpy()


_MEANINGS = {Fused: run_fused, Attention: run_attention, MaxPooling: run_max_pool}


def run_work(work, buffers):
    """Do a task's work, given the memory at each of its pointers."""
    if isinstance(work, AnyProblem | Attention | MaxPooling):
        assert all(each.ctypes.data % ALIGNMENT_BYTES == 0 for each in buffers)
    if isinstance(work, AnyProblem):
        *inputs, out = (array_at(*each) for each in zip(buffers, work.tensors, strict=True))
        (values,) = evaluate_all(work, inputs)
        with np.errstate(all="ignore"):
            out[...] = converted(values, work.out.dtype) if work.out.item_bytes == 1 else values
    elif isinstance(work, Gather):
        run_gather(replace(work, refs=tuple(map(Ref, range(len(buffers))))), buffers)
    else:
        _MEANINGS[type(work)](work, buffers)


def run_schedule(schedule, inputs, constants, run=run_work):
    """The outputs, computed in an arena that starts full of NaNs. A target is spoilt before its task."""
    arena = np.full(schedule.arena_bytes, 0xFF, np.uint8)
    buffers = [arena[offset:] for offset in schedule.offsets_bytes]
    for number, (name, tensor) in enumerate(schedule.inputs.items()):
        array_at(buffers[number], tensor)[...] = inputs[name]
    for task in schedule.tasks:
        memory = [
            buffers[at] if isinstance(at, int) else memory_image(at, constants).copy()
            for at in task.locations
        ]
        memory = [each[offset:] for each, offset in zip(memory, task.offsets_bytes, strict=True)]
        for at, target in zip(reversed(memory), reversed(written(task.work)), strict=False):
            array_at(at, target).view(f"i{target.item_bytes}")[...] = -1
        run(task.work, memory)
    outputs = enumerate(schedule.outputs.items(), len(schedule.inputs))
    return {name: array_at(buffers[number], tensor) for number, (name, tensor) in outputs}
