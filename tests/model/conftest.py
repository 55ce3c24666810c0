import pytest

import tuner


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def options(request, monkeypatch):
    """Arguments of Model: for the simulated GPU, and then for a real one."""
    if request.param == "gpu":
        tuner.configure(on_miss="heuristic", allow_tf32=False)
        return {}
    machine = request.getfixturevalue("machine")
    from tests.model.simulated import Simulation

    return {"allocator": Simulation(machine, monkeypatch).allocator}
