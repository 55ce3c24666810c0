from functools import cache

import pytest

import tuner
from tests.commands import cli  # noqa: F401
from tuner.backend.platform import live_platform


@cache
def why_no_gpu():
    try:
        live_platform()
    except tuner.UnavailableError as error:
        return str(error)
    return ""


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
