import runpy
import sys
from pathlib import Path

import pytest

import tuner
from tuner.graphs.model.schedule import schedule
from tuner.graphs.problem import Problem

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "graph.py": "y: (8, 64, 28, 28) 576",
    "knobs.py": "timed as_given",
    "mlp.py": "{'y': (5, 16)}",
    "one_shot.py": "matmul: (256, 128)",
    "resnet50.py": "median latency",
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
