"""A real export: all-MiniLM-L6-v2, of opset 11."""

import os

import pytest

from tests.onnx_models import compare, operations
from tuner.graphs.importer import import_file


@pytest.fixture(scope="module")
def path():
    try:
        import onnxruntime  # noqa: F401
        import torch  # noqa: F401
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:  # the client's errors for a missing network have no common class
        if os.environ.get("REQUIRE_DOWNLOADS"):
            raise
        pytest.skip(f"all-MiniLM-L6-v2 cannot be fetched and run: {error!r:.200}")


@pytest.mark.parametrize(("dtype", "limit"), [(None, 1e-5), ("float16", 5e-3)])
def test_it_agrees_with_onnxruntime(path, dtype, limit):
    imported = import_file(path, {"batch_size": (1, 8), "sequence_length": 12}, dtype=dtype)
    found = operations(imported)
    assert [found[name] for name in ("matmul", "attention", "layer_norm", "gelu")] == [36, 6, 13, 6]
    compare(path, imported, limit, batch=2)
