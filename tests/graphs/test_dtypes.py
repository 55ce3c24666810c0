"""A dtype is one row of a table, which agrees with each library that it names."""

import ast
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from msgspec.structs import replace

from tests.cards import CARDS
from tuner.graphs.arguments import dtype_name
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import DTYPES, Dtype, numpy_dtype
from tuner.graphs.errors import InputError
from tuner.graphs.formulations import formulations
from tuner.graphs.operations import matmul_problem
from tuner.graphs.tensor import packed
from tuner.knob_spaces.floor import peak_flops
from tuner.knob_spaces.tolerance import tolerance
from tuner.measure.data import POISON, Data, fill_random, product_size
from tuner.providers.cudnn.library import frontend
from tuner.providers.kernels.compiler import read_code

ROOT = Path(__file__).parents[2]
EACH = pytest.mark.parametrize(("name", "row"), DTYPES.items(), ids=list(DTYPES))
FLOAT8 = Dtype(1, 2**-4, 2**-10, 448.0, 2, 89, ("e4m3",), cudnn_name="FP8_E4M3", cudnn_code=12)


def product(dtype, out_dtype=None):
    problem = matmul_problem(packed((64, 72), dtype), packed((72, 64), dtype))
    return replace(problem, out=replace(problem.out, dtype=out_dtype or dtype))


@EACH
def test_a_row_agrees_with_numpy(name, row):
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
    assert names[row.kernel_code] == name
    assert {dtype_name(word) for word in row.spellings} == {name}


def test_no_code_outside_the_table_tells_dtypes_apart_by_name():
    def names(node):
        return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & DTYPES.keys()

    found = []
    for path in (path for top in ("graphs", "knob_spaces", "tuner") for path in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "dtypes.py" else ():
            is_test = isinstance(node, ast.Compare) and names(node)
            if is_test or (isinstance(node, ast.Constant) and node.value == "bfloat16"):
                found.append(f"{path.relative_to(ROOT)}: {ast.unparse(node)}")
    assert not found


def test_one_new_row_reaches_all_that_needs_no_kernel(monkeypatch):
    monkeypatch.setitem(DTYPES, "float8_e4m3fn", FLOAT8)
    problem = product(dtype_name("e4m3"), "float16")
    assert describe(problem) == "matmul m64 n64 k72 nn e4m3>fp16"
    assert problem.traffic_bytes == 2 * 64 * 72 + 2 * 64 * 64
    assert numpy_dtype(problem.dtype) == ml_dtypes.float8_e4m3fn
    assert peak_flops(CARDS["h100"], problem.dtype) == 2 * peak_flops(CARDS["h100"], "float16")
    assert tolerance(problem) == tolerance(product("float16"))
    assert product_size(problem, Data.TOP) < FLOAT8.largest
    padded = next(each for each in formulations(problem) if each.name.startswith("padded"))
    assert padded.stages[-1].problem.sum_length == 80  # whole vectors of 16 bytes


def test_a_dtype_that_the_verifier_cannot_write_is_refused(monkeypatch):
    monkeypatch.setitem(DTYPES, "float8_e4m3fn", FLOAT8)
    with pytest.raises(InputError, match="float8_e4m3fn cannot be verified"):
        fill_random(0, packed((4,), "float8_e4m3fn"), 0, 1.0)
