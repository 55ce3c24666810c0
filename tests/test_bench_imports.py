"""Most benchmarks need a GPU, so nothing else would notice that one no longer starts."""

from importlib import import_module
from pkgutil import walk_packages

import pytest

import bench


@pytest.mark.parametrize("name", [each.name for each in walk_packages(bench.__path__, "bench.")])
def test_the_module_imports(name):
    for library in ("torch", "cupy"):
        pytest.importorskip(library)
    assert import_module(name).__name__ == name
