import runpy
import sys
from pathlib import Path

import pytest

import tuner
from tests.graphs.meaning import evaluate
from tuner.graphs.model.schedule import schedule
from tuner.graphs.problem import Problem

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "graph.py": "y: (8, 64, 28, 28) 576",
    "knobs.py": "timed as_given",
    "mlp.py": "{'y': (5, 16)}",
    "one_shot.py": "matmul: (256, 128)",
    "resnet50.py": "median latency",
    "transformer_block.py": "{'y': (3, 64, 128)}",
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_runs(name, monkeypatch, capsys):
    tuner.configure(budget=0.05)
    if name == "resnet50.py":
        pytest.importorskip("torchvision")
        tuner.configure(on_miss="heuristic")
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out


def test_resnet50_is_its_54_layers_and_two_pools():
    tasks = schedule(runpy.run_path(str(EXAMPLES / "resnet50.py"))["resnet50"](2)).tasks
    problems = [task.work for task in tasks if isinstance(task.work, Problem)]
    assert (len(problems), len(tasks)) == (54, 56)
    assert sum(problem.flops for problem in problems) == 2 * 2 * 4_089_184_256  # torchvision's multiply-adds


def test_the_transformer_block_is_pytorchs():
    torch = pytest.importorskip("torch")
    graph = runpy.run_path(str(EXAMPLES / "transformer_block.py"))["transformer_block"](2, 5, 16, 2, 9)
    torch.manual_seed(0)
    options = {"activation": "gelu", "batch_first": True, "norm_first": True, "dtype": torch.float64}
    layer = torch.nn.TransformerEncoderLayer(16, 2, 64, 0, **options).requires_grad_(False)
    ids = torch.tensor([[3, 8, 1, 0, 0], [2, 2, 7, 5, 4]])
    given = {"ids": ids, "words": torch.randn(9, 16).double(), "positions": torch.randn(5, 16).double()}
    names = [f"{part}.{kind}" for part in ("qkv", "out", "up", "down", "norm1", "norm2") for kind in "wb"]
    given |= {name: each.normal_(0, 0.3).t() for name, each in zip(names, layer.parameters(), strict=True)}
    expected = layer(given["words"][ids] + given["positions"], src_key_padding_mask=ids == 0)
    torch.testing.assert_close(torch.from_numpy(evaluate(graph, given)["y"]), expected)
