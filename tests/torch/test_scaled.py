"""PyTorch's 8-bit matmuls in the compile backend, with plans that the oracle runs."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional

import tuner.torch
from tests.problems import problem
from tests.torch.oracle_plans import use_oracle, use_timer
from tests.torch.rewrites import rewritten
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import Defaults
from tuner.knob_spaces.limits import Limits
from tuner.torch.backend import backend
from tuner.torch.flags import Flags
from tuner.torch.measuring import random_filled, rivals

M, N, K = 24, 32, 48
LINEAR = f"matmul m={M} n={N} k={K} trans_b=1"
BF16 = {"out_dtype": torch.bfloat16}


def operands(dtype, rows=M):
    torch.manual_seed(0)
    spread = 2 if dtype.is_floating_point else 30
    return (spread * torch.randn(rows, K)).to(dtype), (spread * torch.randn(N, K)).to(dtype)


def others():
    return torch.rand(()), torch.rand(M, 1), torch.rand(N), torch.randn(N).bfloat16()


@pytest.mark.parametrize(
    ("call", "words", "fast"),
    [
        (lambda a, b, one, *_: torch._scaled_mm(a, b, one, one * 2, **BF16), "scale=tensor+tensor", False),
        (
            lambda a, b, _, rows, columns, bias: torch.ops.aten._scaled_mm.default(
                a, b, rows, columns[None], bias, None, torch.bfloat16, True
            ),
            "scale=row+channel bias=1",
            True,
        ),
    ],
    ids=["tensor-wise", "row-wise"],
)
def test_fp8_calls_are_the_problems_that_workloads_state(monkeypatch, call, words, fast):
    log, seen, (x, w), rest = use_oracle(monkeypatch), [], operands(torch.float8_e4m3fn), others()
    compiled, _ = rewritten(lambda x, w, *rest: call(x, w.t(), *rest).relu(), seen)
    one, rows, columns, bias = rest
    product = x.double() @ w.double().t()
    expected = product * rows * columns + bias if fast else product * one * one * 2
    torch.testing.assert_close(compiled(x, w, *rest), expected.relu().bfloat16())
    (op,) = seen
    assert log == ["fprop"] and op.problem() == problem(f"{LINEAR} dtype=fp8 out_dtype=bf16 {words}")
    assert Flags(True, False, None).applied(Limits(fast_accumulation=not fast), op).fast_accumulation == fast


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this release's Dynamo cannot trace it")
def test_the_public_function_is_matched_too(monkeypatch):
    use_oracle(monkeypatch)
    (x, w), one, whole = operands(torch.float8_e4m3fn), torch.rand(1), functional.ScalingType.TensorWise
    compiled, found = rewritten(lambda x, w: functional.scaled_mm(x, w.t(), one, whole, one, whole))
    torch.testing.assert_close(compiled(x, w), (x.double() @ w.double().t() * one * one).bfloat16())
    assert found == ["matmul+tensor_scale+tensor_scale"]


@pytest.mark.parametrize(("shape", "matches"), [((N,), 1), ((1, N), 1), ((N, 1), 0)])
def test_a_bias_is_never_taken_along_the_rows(monkeypatch, shape, matches):
    use_oracle(monkeypatch)
    (x, w), one, bias = operands(torch.float8_e4m3fn, N), torch.ones(()), torch.randn(shape).bfloat16()
    compiled, found = rewritten(lambda x, w: torch._scaled_mm(x, w.t(), one, one, bias, **BF16))
    compiled(x, w)
    assert found == ["matmul+tensor_scale+tensor_scale+bias"] * matches


def changed_meanwhile(y, one, rows, columns, bias):
    y = y * columns
    columns.add_(1)
    return y + bias


@pytest.mark.parametrize(
    ("steps", "fused"),
    [
        (lambda y, *_: y, ""),
        (lambda y, *_: y * 2, ""),
        (
            lambda y, one, rows, columns, bias: (y * rows * columns).bfloat16() + bias,
            "+row_scale+column_scale+bias",
        ),
        (lambda y, one, *_: functional.silu(one * y.float().mul_(0.001)), "+scale+tensor_scale+silu"),
        (lambda y, one, rows, *_: (z := y * rows) + z.sum(), "+row_scale"),
        (lambda y, one, rows, *_: (y * rows).to(torch.int32), "+row_scale"),
        (lambda y, one, rows, *_: y * rows.expand(2, M, 1), ""),
        (changed_meanwhile, "+column_scale"),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("by_columns", [True, False])
def test_the_steps_after_an_int8_product_are_fused(monkeypatch, steps, fused, by_columns):
    def layer(x, w, *rest):
        return steps(torch._int_mm(x, w), *rest)

    log, seen, (x, w), rest = use_oracle(monkeypatch), [], operands(torch.int8), others()
    w = w.t() if by_columns else w.t().contiguous()
    compiled, found = rewritten(layer, seen)
    got, expected = (run(x, w, *[each.clone() for each in rest]) for run in (compiled, layer))
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=1 if fused else 0)
    assert (found, log) == ([f"matmul{fused}"], ["fprop"])
    (op,) = seen
    inputs = random_filled(op.empty_inputs(x.device))
    assert {work().shape for work in rivals(op, inputs).values()} == {(M, N)} and inputs[
        0
    ].unique().numel() > 50


def test_without_a_plan_pytorch_runs_it_at_any_size_and_strides(monkeypatch):
    def layer(x, w, scale):
        return (torch._int_mm(x, w.t()) * scale).relu()

    log, scale = use_oracle(monkeypatch, directions=()), torch.rand(2 * N)[::2]
    compiled, found = rewritten(layer, dynamic=True)
    for x, w in (operands(torch.int8), operands(torch.int8, 40)):
        torch.testing.assert_close(compiled(x, w, scale), layer(x, w, scale))
    assert (found, log) == (["matmul+column_scale+relu"], [])


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(operands(torch.float8_e4m3fn)[1], requires_grad=False)

    def forward(self, x, one):
        kept = torch._scaled_mm(x, self.w.t(), one, one, scale_result=one, **BF16)
        return torch._scaled_mm(x, self.w.t(), one, one, **BF16), kept


def test_the_backend_replaces_what_wins_and_says_why_it_leaves_the_rest(monkeypatch, tmp_path):
    log, model, x, one = use_oracle(monkeypatch), Layers(), operands(torch.float8_e4m3fn)[0], torch.ones(())
    use_timer(monkeypatch, lambda op: -100)
    compiled = torch.compile(model, backend=backend)
    torch.testing.assert_close(compiled(x, one), model(x, one))
    log.clear(), compiled(x, one)
    assert log == ["fprop"] and "not matched: it has out, scale_result" in str(tuner.torch.summary(compiled))
    with tuner.torch.record(tmp_path / "step.json"):
        compiled(x, one)
    (item,) = read_workloads([str(tmp_path / "step.json")], Defaults())
    assert item.problem == problem(f"{LINEAR} dtype=fp8 out_dtype=bf16 scale=tensor+tensor")
