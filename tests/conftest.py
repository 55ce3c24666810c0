import pytest

import tuner
from tests.commands import cli  # noqa: F401
from tests.gpu import why_no_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Every test starts from the default settings and an empty cache, and so do the processes it starts."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CUDNN_TUNER_CACHE", str(folder))
    tuner.configure(reset=True)
    return folder
