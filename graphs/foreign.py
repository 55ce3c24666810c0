"""Files that are given by mistake for a workload or a model: what each is, and what to give in its place."""

import re

from tuner.graphs.errors import InputError

_TRACE = "give a torch.profiler trace recorded with record_shapes=True"
_EXPORT = f"export the model to ONNX, or {_TRACE}"
_NO_SHAPES = f"it has no layers' shapes, so {_TRACE}"
_AS_CSV = "save the table as CSV"
_UNPACK = "unpack it and give the file inside"

# Each pattern is matched at the start of the file.
_BINARY = (
    (rb'.{4}\0{4}\{\s*"', "a safetensors file, which holds only weights", _EXPORT),
    (rb"GGUF.\0", "a GGUF file of weights", _EXPORT),
    (rb"PK\x03\x04.{26}[^/]{1,255}/(data|archive_format|\.data)", "a file that PyTorch saved", _EXPORT),
    (rb"\x80[\x02-\x05]", "a pickle, as old PyTorch checkpoints and memory snapshots are", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, as Keras saves", _EXPORT),
    (rb"...\0TFL3", "a TensorFlow Lite model", "convert it to ONNX"),
    (rb"...\0ORTM", "a model in ONNX Runtime's own format", "give the .onnx file that it was made from"),
    (rb"(..\0\0\{.*\})?[fp]trt", "a TensorRT engine", "give the ONNX model that it was built from"),
    (rb"NVIDIA Tegra Profiler Report", "an Nsight Systems report", _NO_SHAPES),
    (rb"NV[RP]\0", "an Nsight Compute report", _NO_SHAPES),
    (rb"SQLite format 3\0", "an SQLite database, such as Nsight Systems exports", _NO_SHAPES),
    (
        rb"PK\x03\x04.*(\[Content_Types\]\.xml|xl/work|opendocument)|\xd0\xcf\x11\xe0",
        "a spreadsheet",
        _AS_CSV,
    ),
    (rb"PAR1\x15", "a Parquet table", _AS_CSV),
    (rb"\x93NUMPY", "a NumPy array", "save it as CSV, under a header such as m,n,k"),
    (rb"cudnn-tuner model", "a saved model of cudnn-tuner", "give the JSON of its graph"),
    (rb"cudnn-tuner plan.\0", "an entry of cudnn-tuner's cache", "see it with cudnn-tuner cache list"),
    (rb"PK\x03\x04", "a ZIP archive", f"{_UNPACK}, or if it is a bundle, use cudnn-tuner cache import"),
    (rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|.{257}ustar[\0 ]", "an archive", _UNPACK),
)
# A workload may quote any of these, so they only explain why nothing was read.
_TEXT = (
    (rb"\Aversion https://git-lfs", "a Git LFS pointer", "fetch the file itself with git lfs pull"),
    (rb"\A\s*<(?i:!doctype html|html)", "a web page", "download the raw file"),
    (rb'"format": ?"cudnn-tuner recording"', "a recording", "give it to tune --replay"),
    (rb"\[cudnn_frontend\]", "a log of cudnn-frontend with no graph's JSON", _TRACE),
    (rb"[IWE]! CuDNN \(v", "a log of cuDNN's backend", f"set CUDNN_FRONTEND_LOG_INFO=1 instead, or {_TRACE}"),
    (rb"I! cuBLAS \(v", "a log of cuBLAS", "set CUBLASLT_LOG_LEVEL=2 instead"),
    (rb"\[cublasLt\]\[", "a log of cuBLASLt with no matmul", "set CUBLASLT_LOG_LEVEL=2"),
    (
        rb"(onednn|dnnl)_verbose,",
        "a log of oneDNN",
        "turn it into benchdnn's form with its verbose_converter",
    ),
    (rb"Self CPU %", "the table that torch.profiler prints", "give what export_chrome_trace writes"),
    (rb'"schema": ?"[^"]*chakra', "a PyTorch execution trace", _TRACE),
    (rb'"Kernel Name",|Total Time \(ns\)', "a list of kernels from Nsight", _NO_SHAPES),
    (rb'"(architectures|model_type)": ', "a model's configuration", _EXPORT),
    (rb"<net name=", "an OpenVINO model", "give the ONNX model that it was made from"),
)
HEAD_BYTES = 2**16


def refuse_binary(head: bytes) -> None:
    for pattern, what, way_out in _BINARY:
        if re.match(pattern, head, re.DOTALL):
            raise InputError(f"it is {what}; {way_out}")


def refuse_text(text: str) -> None:
    ends = (text[:HEAD_BYTES] + text[-100:]).encode()
    for pattern, what, way_out in _TEXT:
        if re.search(pattern, ends):
            raise InputError(f"it is {what}; {way_out}")


def kind_of_file(data: bytes) -> str | None:
    """What it is, if it is any of these."""
    head = data[:HEAD_BYTES]
    kinds = [what for pattern, what, _ in _BINARY if re.match(pattern, head, re.DOTALL)]
    kinds += [what for pattern, what, _ in _TEXT if re.search(pattern, head)]
    return kinds[0] if kinds else None
