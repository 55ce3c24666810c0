import io
import lzma
import pickle
import zipfile
from pathlib import Path

import pytest

import tuner
from tests.graphs.readers.sources import labels, read
from tuner.graphs.errors import InputError


def zipped(member):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(member, "m,n,k")
    return data.getvalue()


FILES = {
    "safetensors.*export the model to ONNX": (264).to_bytes(8, "little") + b'{"weight": {}}',
    "a pickle": pickle.dumps({"weight": [1]}),
    "TensorRT engine; give the ONNX": b"ftrt" + bytes(40),
    "Nsight Systems report.*record_shapes=True": b"NVIDIA Tegra Profiler Report 2025",
    "Nsight Compute": b"NVR\0\2\0\0\0",
    "a spreadsheet; save the table as CSV": zipped("[Content_Types].xml"),
    "a ZIP archive; unpack": zipped("layers.csv"),
    "an archive": lzma.compress(b"m,n,k"),
    "a saved model": (Path(__file__).parents[2] / "model/version1.model").read_bytes(),
    "a recording": (Path(tuner.__file__).parent / "data/recording.json.gz").read_bytes(),
    "cuDNN's backend.*CUDNN_FRONTEND_LOG_INFO": "\nI! CuDNN (v91000 17) function cudnnCreate() called:\n",
    "cuBLAS; set CUBLASLT_LOG_LEVEL": "I! cuBLAS (v13.0) function cublasStatus_t cublasGemmEx() called:\n",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\nsize 9\n",
    "a model's configuration": '{"model_type": "bert", "hidden_size": 384}',
}


@pytest.mark.parametrize("message", FILES)
def test_a_file_that_is_no_workload_is_named(saved, message):
    with pytest.raises(InputError, match=f"layers.csv: it is .*{message}"):
        read(saved(FILES[message]))


def test_a_large_checkpoint_is_named_before_its_size_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(2), tmp_path / "net.pt")
    with (tmp_path / "net.pt").open("r+b") as file:
        file.truncate(2**32)
    with pytest.raises(InputError, match="a file that PyTorch saved; export"):
        read(tmp_path / "net.pt")


def test_a_workload_may_quote_such_a_file(saved):
    assert labels(saved("# from I! cuBLAS (v13.0)\nm,n,k\n2,3,4")) == ["matmul m2 n3 k4 nn fp16"]
