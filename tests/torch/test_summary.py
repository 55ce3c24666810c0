"""What `summary` says of a compiled model, beyond the times."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.torch.oracle_plans import comparison, use_oracle
from tuner.torch import optimize, summary
from tuner.torch.compile.choosing import Setting, replace_patterns
from tuner.torch.decisions import OpDecision
from tuner.torch.ops import LINEAR, LayerOp
from tuner.torch.summaries import row_of


def rows_of(model, *inputs):
    """On the CPU no plan wins, so nothing is compiled."""

    def backend(module, given):
        replace_patterns(module, given, Setting(None, {}, False, False))
        return module

    with torch.no_grad():
        torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return summary(model)


class Tied(nn.Module):
    def __init__(self, has_head):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False) if has_head else None
        if has_head:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        y = self.table(tokens)
        return self.head(y) if self.head else y @ self.table.weight.T


@pytest.mark.parametrize(("has_head", "layer"), [(True, "head"), (False, "Tied")])
def test_a_tied_table_is_not_shown_as_a_matmul(has_head, layer):
    (row,) = rows_of(Tied(has_head), torch.arange(3))
    assert (row.layer, row.problem) == (layer, "matmul m3 n5 k4 nt fp32")


class Scores(nn.Module):
    def forward(self, x):
        return torch.einsum("bii->b", (x @ x.mT).softmax(-1)), x @ x.mT


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.BatchNorm1d(2), nn.Upsample(scale_factor=1.5)
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1))
        self.attention, self.kept = nn.MultiheadAttention(6, 2), nn.Linear(6, 6)
        self.parts = nn.ModuleList([Scores()])

    def forward(self, x):
        y = self.conv(self.up(self.norm(x)))
        return self.parts[0](checkpoint(self.kept, self.attention(y, y, y)[0], use_reentrant=False))


def test_what_was_not_matched_is_listed_with_its_reason():
    model = Odd().eval()
    rows = rows_of(model, torch.randn(3, 2, 4))
    expected = [
        ("norm", "batch_norm of 3x2x4 and 2", "a layer right before it"),
        ("conv", "conv 3x2x6 k2 1 fp32", "on cpu"),
        ("attention", "multi_head_attention_forward of", "only batch-first self-attention"),
        ("attention.out_proj", "multi_head_attention_forward of", "only batch-first self-attention"),
        ("kept", "", "as a checkpoint"),
        ("up", "interpolate of 3x2x4", "not folded: its factors are not fixed whole numbers"),
        ("parts.0", "matmul of 3x2x6 and 3x6x2", "not matched: it is part of an attention"),
        ("parts.0", "einsum of 3x2x2", "not one product"),
        ("parts.0", "matmul b3 m2 n2 k6 nt", "on cpu"),
    ]
    assert [row.layer for row in rows] == [layer for layer, _, _ in expected], rows
    for row, (_, problem, reason) in zip(rows, expected, strict=True):
        assert row.problem.startswith(problem) and reason in row.reason


@pytest.mark.parametrize("frozen", [False, True])
def test_merged_layers_each_show_the_one_product(frozen):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(2, 3, bias=False), nn.Linear(2, 3, bias=False)

        def forward(self, x):
            return functional.silu(self.gate(x)) * self.up(x)

    with torch._inductor.config.patch(freezing=frozen):
        rows = rows_of(Gated(), torch.randn(16, 2))
    assert [(row.layer, row.problem) for row in rows] == [
        (n, "matmul m16 n6 k2 nt fp32") for n in ("gate", "up")
    ]


@pytest.mark.parametrize(
    ("plan_us", "words"), [(90, "as a whole"), (99, "ties"), (101, "ties"), (110, "measured faster")]
)
def test_a_tie_is_called_one(plan_us, words):
    times = comparison(plan=(plan_us, 10))
    decision = OpDecision(LayerOp("fprop", LINEAR, (2, 2), (2, 2), torch.float32), object(), times)
    assert words in row_of(decision, False, times.pytorch, "Inductor").reason


def test_an_eager_tie_is_not_blamed_on_host_time(monkeypatch):
    use_oracle(monkeypatch, plan=(99, 10), layer=((99, 12), (100, 10)))
    with torch.no_grad():
        (row,) = summary(optimize(nn.Linear(2, 2), torch.randn(2, 2)))
    assert row.runs == "PyTorch" and "ties" in row.reason and "host" not in row.reason
