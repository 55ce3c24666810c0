"""Autograd with float32 operands for a 16-bit op, which is what autocast gives them."""

import itertools

import pytest

pytest.importorskip("torch")

import numpy as np
import torch

from tests.emulator import emulate
from tests.search.synthetic import PLATFORM
from tests.torch.oracle_plans import OraclePlan, use_oracle
from tuner.cache import Cache
from tuner.cache.pruning import removals
from tuner.graphs.stages import Ref
from tuner.providers.kernels import KernelSource
from tuner.torch.eager import chores
from tuner.torch.eager.autograd import TunedAutograd
from tuner.torch.eager.comparing import layer_rivals
from tuner.torch.launches import addressable
from tuner.torch.ops import LINEAR, LayerOp, Signature, conv_geometry

CONV = conv_geometry((2, 2), 1, 1, 1, 1)._replace(channels_last=True)
TASKS = {
    "conv": LayerOp("fprop", CONV, (2, 3, 4, 4), (4, 3, 2, 2), torch.bfloat16, bias=True),
    "linear": LayerOp("fprop", LINEAR, (2, 3, 5), (4, 5), torch.float16, bias=True),
    "heavy": LayerOp("fprop", LINEAR, (1, 5), (4, 5), torch.float16, bias=True),
}
ALL = ("fprop", "dgrad", "wgrad")


def operands_for(op, dtypes, needs=(True, True, True)):
    """Small integers, with which every dtype gives exact results."""
    pairs = zip(op.empty_inputs("cpu"), dtypes, needs, strict=True)
    return [each.to(dtype).random_(-1, 2).requires_grad_(needed) for each, dtype, needed in pairs]


def both_ways(op, operands, directions=ALL):
    signature = Signature.of(op, operands)
    ops = [
        op,
        *(op.bare(name) for name, needed in zip(ALL[1:], signature.needs, strict=False) if needed),
    ]
    plans = {each.direction: OraclePlan(each, []) for each in ops if each.direction in directions}
    autograd = TunedAutograd(signature, plans, pooled=False)
    return autograd, lambda *given: op.in_pytorch([each.to(op.dtype) for each in given])


@pytest.mark.parametrize("directions", [ALL, ("fprop",), ("dgrad", "wgrad"), ("fprop", "wgrad")])
@pytest.mark.parametrize("name", TASKS)
def test_first_and_second_gradients_reach_the_float32_operands(name, directions, monkeypatch):
    use_oracle(monkeypatch)
    op = TASKS[name]
    decisions = itertools.product(itertools.product((torch.float32, op.dtype), repeat=3), range(1, 8))
    for dtypes, mask in decisions:
        operands = operands_for(op, dtypes, [bool(mask & bit) for bit in (1, 2, 4)])
        wanted = [each for each in operands if each.requires_grad]
        results = []
        for run in both_ways(op, operands, directions):
            y = run(*operands)
            dy = y.detach().sign().requires_grad_()
            first = torch.autograd.grad(y, wanted, dy, retain_graph=True)
            again = torch.autograd.grad(y, wanted, dy, create_graph=True)
            second = torch.autograd.grad(sum(map(torch.sum, again)), [dy, *wanted], materialize_grads=True)
            results.append([y, *first, *second])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_calls_on_small_inputs_keep_no_copies_of_the_weight(monkeypatch):
    use_oracle(monkeypatch)
    x, w, bias = operands = operands_for(TASKS["heavy"], [torch.float32] * 3)
    autograd, _ = both_ways(TASKS["heavy"], operands)
    results = [autograd(x, w, bias) for _ in range(3)]
    assert {y.grad_fn.saved_tensors[1].data_ptr() for y in results} == {w.data_ptr()}


def test_a_gradient_without_memory_is_given_some():
    x, seen = torch.ones(8, requires_grad=True), []
    x.register_hook(seen.append)
    torch.autograd.grad(x.sgn().sum(), x)
    assert seen[0].data_ptr() == 0
    copy = addressable(seen[0])
    assert copy.data_ptr() != 0 and copy.tolist() == [0] * 8
    assert addressable(copy) is copy and addressable(copy[1:]).data_ptr() % 16 == 0


def test_operands_in_another_layout_or_dtype_are_brought_into_shape(monkeypatch):
    use_oracle(monkeypatch)
    x, w, bias = operands_for(TASKS["conv"], (torch.float16, torch.float32, torch.float32))
    operands = [x, w.contiguous(), bias.repeat_interleave(2)[::2]]
    autograd, expected = both_ways(TASKS["conv"], operands)
    assert autograd.signature.unfit == (0, 1, 2)
    results = [(y := run(*operands), *torch.autograd.grad(y.sum(), operands)) for run in (autograd, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("trains", [False, True])
def test_both_sides_of_a_layers_comparison_do_the_same_work(trains, monkeypatch):
    use_oracle(monkeypatch)
    operands = operands_for(TASKS["conv"], (torch.bfloat16, torch.float32, torch.float32), [trains] * 3)
    works = layer_rivals({"plan": both_ways(TASKS["conv"], operands)[0]}, torch.device("cpu"))
    torch.testing.assert_close(works["plan"](), works["pytorch"](), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("widens", [False, True])
def test_the_kernel_converts_as_pytorch_does(half, widens):
    source, target = (half, "float32") if widens else ("float32", half)
    counts = (2049, 7, 4096)
    given = [(torch.randn(count) * 100).to(getattr(torch, source)) for count in counts]
    given[1][:4] = torch.tensor([float("inf"), -1e30, 1e-7, -0.0])
    expected = [each.to(getattr(torch, target)).view(torch.uint8).numpy() for each in given]
    buffers = []
    for each, result in zip(given, expected, strict=True):
        buffers += [each.view(torch.uint8).numpy(), np.zeros_like(result)]
    listed = ", ".join(f"{kind}* p{n}" for n, kind in enumerate([source, target] * 3))
    call = f"{source}_to_{target}({', '.join([*(f'p{n}' for n in range(6)), *map(str, counts)])})"
    code = f"{chores.source_code()}\nvoid entry({listed}) {{ {call}; }}"
    launch = ((chores.blocks(counts), 1, 1), (chores.THREADS, 1, 1))
    emulate(KernelSource(code, "entry", *launch), buffers, [Ref(n) for n in range(6)])
    assert all(map(np.array_equal, buffers[1::2], expected))


def test_the_kernel_advances_the_averages_as_pytorch_does():
    layer, x = torch.nn.BatchNorm1d(300, momentum=0.3), torch.randn(5, 300) + 2
    layer(x + 1)
    given = (x.mean(0), x.var(0), layer.running_mean, layer.running_var, layer.num_batches_tracked[None])
    buffers = [each.clone().view(torch.uint8).numpy() for each in given]
    layer(x)
    call = f"advance_averages(a, b, c, d, count, 300, {np.float32(0.3).view(np.uint32)})"
    listed = "float* a, float* b, float* c, float* d, i64* count"
    code = f"{chores.source_code()}\nvoid entry({listed}) {{ {call}; }}"
    emulate(KernelSource(code, "entry", (2, 1, 1), (chores.THREADS, 1, 1)), buffers, [*map(Ref, range(5))])
    for got, wanted in zip(buffers[2:], given[2:], strict=True):
        torch.testing.assert_close(torch.from_numpy(got).view(wanted.dtype), wanted)


def test_the_kernel_is_compiled_once_and_a_damaged_copy_is_replaced(tmp_path, monkeypatch):
    code = chores.stored_cubin(Cache(tmp_path), PLATFORM)
    (file,) = tmp_path.glob("torch/*.cubin")
    whole = file.read_bytes()
    file.write_bytes(whole[:-1] + b"x")
    assert chores.stored_cubin(Cache(tmp_path), PLATFORM) == code
    assert file.read_bytes() == whole
    assert [each.path for each in removals(tmp_path, most_bytes=0)] == [str(file)]
    monkeypatch.delattr("tuner.providers.kernels.compile_cubin")
    assert chores.stored_cubin(Cache(tmp_path / "other", [tmp_path]), PLATFORM) == code
