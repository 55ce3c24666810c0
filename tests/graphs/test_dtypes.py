"""A dtype is one row of a table, which agrees with each library that it names."""

import ast
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from tests.cards import CARDS
from tests.emulator import emulate
from tuner.graphs.arguments import dtype_name
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES, FLOAT_DTYPES, numpy_dtype, rounded
from tuner.graphs.errors import InputError
from tuner.graphs.formulations import formulations
from tuner.graphs.operations import matmul_problem
from tuner.graphs.stages import Ref
from tuner.graphs.tensor import packed
from tuner.knob_spaces.floor import peak_flops
from tuner.measure.data import POISON, fill_random
from tuner.providers.cudnn.library import frontend
from tuner.providers.kernels.compiler import KernelSource, compile_cubin, read_code

ROOT = Path(__file__).parents[2]
EACH = pytest.mark.parametrize(("name", "row"), DTYPES.items(), ids=list(DTYPES))


def product(dtype, out_dtype=None):
    problem = matmul_problem(packed((64, 72), dtype), packed((72, 64), dtype))
    return replace(problem, out=replace(problem.out, dtype=out_dtype or dtype))


@EACH
def test_a_row_agrees_with_numpy(name, row):
    assert row.item_bytes == numpy_dtype(name).itemsize
    if row.kind == "integer":
        assert (row.least, row.largest) == (np.iinfo(name).min, np.iinfo(name).max)
    if row.is_integer:
        return
    facts = ml_dtypes.finfo(numpy_dtype(name))
    assert (row.item_bytes, row.roundoff, row.largest) == (facts.bits / 8, facts.eps / 2, float(facts.max))
    assert row.smallest in (float(facts.smallest_subnormal) / 2, float(facts.smallest_normal))
    poison = np.full(row.item_bytes, POISON, np.uint8).view(numpy_dtype(name))
    assert np.isnan(poison.astype(np.float32)).all()


@EACH
def test_a_row_agrees_with_cudnn_onnx_and_our_kernels(name, row):
    onnx = pytest.importorskip("onnx")
    assert onnx.helper.tensor_dtype_to_np_dtype(row.onnx_code) == numpy_dtype(name)
    assert hasattr(frontend().data_type, row.cudnn_name)
    names = re.search(r"enum Dtype : i64 \{ (.*) \}", read_code("verify.cu"))[1].lower().split(", ")
    assert row.kernel_code is None or names[row.kernel_code] == name
    assert {dtype_name(word) for word in row.spellings} == {name}


def test_no_code_outside_the_table_tells_dtypes_apart_by_name():
    def names(node):
        """Those in it, but for any that only look up a row."""
        if isinstance(node, ast.Constant):
            return {node.value} & DTYPES.keys() - {"bool"}
        parts = () if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
        return {name for part in parts for name in names(part)}

    found = []
    for path in (path for top in ("graphs", "knob_spaces", "tuner") for path in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "dtypes.py" else ():
            is_test = isinstance(node, ast.Compare) and names(node)
            if is_test or (isinstance(node, ast.Constant) and node.value == "bfloat16"):
                found.append(f"{path.relative_to(ROOT)}: {ast.unparse(node)}")
    assert not found


def test_a_row_reaches_all_that_needs_no_kernel():
    problem = product(dtype_name("e4m3"), "float16")
    assert describe(problem) == "matmul m64 n64 k72 nn e4m3>fp16"
    assert problem.traffic_bytes == 2 * 64 * 72 + 2 * 64 * 64
    assert peak_flops(CARDS["h100"], problem.dtype) == 2 * peak_flops(CARDS["h100"], "float16")
    padded = next(each for each in formulations(problem) if each.name == "k_major")
    assert padded.stages[-1].problem.sum_length == 80  # whole vectors of 16 bytes


def test_a_dtype_that_the_verifier_cannot_write_is_refused():
    with pytest.raises(InputError, match="int64 cannot be verified"):
        fill_random(0, packed((4,), "int64"), 0, 1.0)


def hard_values():
    """Every value of the 8-bit dtypes, the ties between them, and the neighbours of all those."""
    every = np.arange(256, dtype=np.uint8)
    parts = [[np.inf, -np.inf, np.nan, 2.0**31, -(2.0**31), 2.0**63, 3e38, 255.5, 464, 480, 61440]]
    for name in (name for name, row in DTYPES.items() if row.is_8_bit):
        values = np.unique(every.view(numpy_dtype(name)).astype(np.float32))
        values = values[np.isfinite(values)]
        parts += [values, (values[1:] + values[:-1]) / 2]
    values = np.concatenate(parts).astype(np.float32)
    return np.concatenate([values, -values, *(np.nextafter(values, np.float32(to)) for to in (-1e9, 1e9))])


def test_rounding_is_to_even_and_saturates():
    values = [0.5, 1.5, 2.5, -2.5, 127.5, -128.5, 1e9, -np.inf, np.nan]
    assert rounded(values, "int8").tolist() == [0, 2, 2, -2, 127, -128, 127, -128, 0]
    for name, largest in (("float8_e4m3fn", 448), ("float8_e5m2", 57344)):
        *finite, last = rounded([1e9, -np.inf, 1.0625, np.nan], name).astype(float)
        assert finite == [largest, -largest, 1] and np.isnan(last)


def test_our_kernels_convert_as_numpy_does():
    names, values = [name for name in DTYPES if name not in FLOAT_DTYPES], hard_values()
    lines = (
        f"o{n}[i] = from_float<{name}>(x[i]); back[{n * len(values)} + i] = to_float(o{n}[i]);"
        for n, name in enumerate(names)
    )
    code = f"""{read_code("common.cuh")}
        extern "C" __global__ void run(
            const float* x, float* back, {", ".join(f"{name}* o{n}" for n, name in enumerate(names))}) {{
            for (int i = 0; i < {len(values)}; ++i) {{ {" ".join(lines)} }}
        }}"""
    back = np.zeros((len(names), len(values)), np.float32)
    arrays = [values, back, *(np.zeros(len(values), numpy_dtype(name)) for name in names)]
    buffers = [array.reshape(-1).view(np.uint8) for array in arrays]
    emulate(KernelSource(code, "run", (1, 1, 1), (1, 1, 1)), buffers, map(Ref, range(len(buffers))))
    for name, stored, read in zip(names, arrays[2:], back, strict=True):
        expected = rounded(values, name).astype(np.float32)
        np.testing.assert_array_equal(stored.astype(np.float32), expected, name)
        np.testing.assert_array_equal(read, expected, name)
    assert all(compile_cubin(code, architecture) for architecture in (75, 90))
