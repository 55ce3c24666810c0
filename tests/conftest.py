import gc
import os

import pytest

import tuner
from tests.commands import cli  # noqa: F401
from tests.gpu import why_no_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(autouse=True, scope="session")
def few_compilers():
    """Each holds a context, and a dozen for each of xdist's processes would fill the GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ and not why_no_gpu():
            patch.setattr("tuner.measure.compiling._MOST_SLOTS", 4)
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Every test starts from the default settings and an empty cache, and so do the processes it starts."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CUDNN_TUNER_CACHE", str(folder))
    monkeypatch.setenv("CUDNN_TUNER_PROGRESS", "0")  # what a test prints must not depend on the host's speed
    tuner.configure(reset=True)
    yield folder
    monkeypatch.undo()
    tuner.configure(reset=True)  # a module's fixtures are made before the next test's reset


@pytest.fixture
def machine(monkeypatch):
    """Only where there is no GPU, whose live objects would be handed to the simulated driver."""
    pytest.importorskip("torch")
    from tests.runtime.simulated import Machine

    if not why_no_gpu():
        pytest.skip("the real driver is in use")
    yield Machine(monkeypatch)
    gc.collect()
    Machine.forget()
