"""Our constants, structs and signatures against the installed header."""

import ctypes
import re
import subprocess

import pytest

from tuner.cuda.loader import loaded_file
from tuner.providers.cublaslt import api
from tuner.providers.cublaslt.tiles import tile_shapes
from tuner.providers.cudnn.library import cublaslt, frontend

TYPES = {"int": ctypes.c_int, "size_t": ctypes.c_size_t, "cudaDataType": ctypes.c_int}
TYPES |= {
    f"{name}_t": getattr(ctypes, f"c_{name}")
    for name in ("int8", "int32", "int64", "uint16", "uint32", "uint64")
}


@pytest.fixture(scope="module")
def folder():
    frontend()
    folder = loaded_file(cublaslt()._name).parents[1] / "include"
    if not (folder / "cublasLt.h").exists():
        pytest.skip("cublasLt.h is not installed beside the library")
    return folder


def without_comments(text):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def constants():
    named = {name: value for name, value in vars(api).items() if name.startswith(("CUBLAS", "CUDA_"))}
    return named | {status.name: status.value for status in api.Status}


def test_constants_and_structs(folder, tmp_path):
    """The rest of the header needs the toolkit's own, so the compiler gets only its plain definitions."""
    text = without_comments(
        "".join((folder / name).read_text() for name in ("library_types.h", "cublas_api.h", "cublasLt.h"))
    )
    plain = r"typedef enum[^{;]*\{.*?\}[^;]*;|typedef struct \{.*?\}[^;]*;|#define CUBLASLT_NUMERICAL[^\n]*"
    ours = {name: value[0] if isinstance(value, tuple) else value for name, value in constants().items()}
    result = "cublasLtMatmulHeuristicResult_t"
    ours["sizeof(cublasLtMatmulAlgo_t)"] = ctypes.sizeof(api.Algo)
    ours[f"sizeof({result})"] = ctypes.sizeof(api.HeuristicResult)
    for field, _ in api.HeuristicResult._fields_:
        ours[f"offsetof({result}, {field})"] = getattr(api.HeuristicResult, field).offset
    source = ["#include <stddef.h>", "#include <stdint.h>", *re.findall(plain, text, re.DOTALL)]
    source += [f'static_assert({name} == {value}, "{name}");' for name, value in ours.items()]
    (path := tmp_path / "check.cpp").write_text("\n".join(source))
    compiled = subprocess.run(["g++", "-fsyntax-only", path], capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_attributes_have_their_documented_types(folder):
    text = (folder / "cublasLt.h").read_text()
    for name, value in constants().items():
        if isinstance(value, tuple):
            comment = text[: text.index(f"  {name} =")].rpartition("/**")[2]
            written = re.findall(r"u?int\d+_t|void \*", comment)[-1]
            assert TYPES.get(written, ctypes.c_void_p) is value[1], name


def test_signatures(folder):
    def kind(parameter):
        written = parameter.replace("const ", "").split()[0]
        if written in ("cublasComputeType_t", "cudaDataType_t") or re.search(r"Attributes?_t$", written):
            return ctypes.c_int
        return ctypes.c_void_p if re.search(r"[*\[]", parameter) else TYPES.get(written, ctypes.c_void_p)

    text = without_comments((folder / "cublasLt.h").read_text())
    for name, ours in api.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI\s+{name}\((.*?)\);", text, re.DOTALL)[1]
        assert tuple(map(kind, parameters.split(","))) == ours, name


def test_tile_shapes(folder):
    found = re.findall(r"CUBLASLT_MATMUL_TILE_(\d+)x(\d+) = (\d+)", (folder / "cublasLt.h").read_text())
    theirs = {int(number): (int(rows), int(columns)) for rows, columns, number in found}
    shared = theirs.keys() & tile_shapes().keys()
    assert len(shared) > 30
    assert {n: tile_shapes()[n] for n in shared} == {n: theirs[n] for n in shared}
