"""The fixture is what `torch.save` wrote under version 0.1.0: an optimized model, an input and its output."""

import pickle
import pickletools
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch

from tests.torch.oracle_plans import use_oracle
from tuner.torch import optimize, undo
from tuner.torch.eager.modules import POLICIES, PRODUCT_KINDS


def test_a_model_stored_by_the_first_release_loads_runs_its_plans_and_is_undone(monkeypatch):
    log = use_oracle(monkeypatch)
    stored = torch.load(Path(__file__).parent / "fixtures" / "optimized-v1.pt", weights_only=False)
    model, x, y = stored["model"], stored["x"], stored["y"]
    torch.testing.assert_close(model(x), y)
    assert log == ["fprop"] * len(PRODUCT_KINDS)

    log.clear()
    torch.testing.assert_close(undo(model)(x), y)
    assert not log
    assert {type(layer) for layer in model} > set(PRODUCT_KINDS)
    assert not any(POLICIES in vars(layer) for layer in model)


def test_a_model_stored_now_names_what_the_first_release_has():
    model = optimize(torch.nn.Linear(2, 2))
    model(torch.ones(2))
    operations = pickletools.genops(pickle.dumps(model, protocol=2))
    named = {name for code, name, _ in operations if code.name == "GLOBAL" and name.startswith("tuner")}
    assert named == {"tuner.torch.modules _blank", "tuner.torch.choices Memo"}
