import csv
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.graphs.readers.samples import CONV, TOML, UNUSUAL
from tests.graphs.readers.sources import labels, read, read_and_warnings, rows
from tuner.graphs.errors import InputError
from tuner.graphs.networks import NETWORKS
from tuner.graphs.problem import Step
from tuner.graphs.readers import workload_text, write_workload
from tuner.graphs.tensor import Tensor
from tuner.graphs.workload import Item

[MATMUL] = read("matmul m=2 n=3 k=4")


def test_toml(saved):
    assert rows(read(saved(TOML))) == [
        ("stem [[1]]", "conv 4x3x8x9 k6 3x3 s2x1 p0:1x1 bf16 nhwc +bias", 1),
        ("layers:17", "matmul m2 n3 k4 nn bf16", 5),
    ]


def test_tf32_as_the_default(saved):
    items, warnings = read_and_warnings(saved(TOML.replace("bf16", "tf32")))
    assert {item.problem.dtype for item in items} == {"float32"}
    assert "--allow-tf32" in warnings


def test_words_take_comments_and_are_named_after_their_line(saved):
    text = "matmul m=2 n=3 k=4  # the user's first\n"
    text += "matmul m=2 n=3 k=5 name='a # b' # c\nmatmul m=2 n=3 k=6 name=d#1"
    assert [item.name for item in read(saved(text))] == ["layers:1", "a # b", "d#1"]


def test_an_unnamed_gradient_goes_by_its_own_label():
    assert [item.name for item in read(CONV, direction="dgrad")] == ["dgrad 2x4x8x9 k6 3x3 fp16 nhwc"]


@pytest.mark.parametrize(
    "text",
    [
        '[{"m": 2, "n": 3, "k": 4.0, "name": "\\\\\\"[[["}]',
        '{"problems": [{"op": "gemm", "m": 2, "n": 3, "k": 4}]}',
        '{"problem": [{"m": 2, "n": 3, "k": 4}]}',
        "problems = [{m = 2, n = 3, k = 4}]",
        "# In words\nmatmul m=2 n=3 k=4\n",
    ],
)
def test_lists_written_by_hand(saved, text):
    assert labels(saved(text)) == ["matmul m2 n3 k4 nn fp16"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML.replace("count", "cuont"), "line 17: unknown key 'cuont'; did you mean 'count'"),
        (TOML.replace("[[matmul]]", "[[matmull]]"), "did you mean 'matmul'"),
        (TOML.replace("h = 8", "h 8"), "not valid TOML.*line 9"),
        ('[{"m": 2, "m": 3}]', "'m' is given twice"),
        (f'dtype = "fp32"\n{TOML}', "dtype is given both at the top and under defaults"),
        ("[matmul.qkv]\nm = 2", "unknown key 'qkv'"),
        ("matmul m=2 n=3 k=4 batch=7 batch_a=2 batch_b=2", "line 1: batch is 7, but .* make 2 products"),
        ("[" * 33 + "]" * 33, "at most 32 levels"),
        ("a = " + "[" * 10_000, "at most 32 levels"),
        ("[[conv]]\n" + "a." * 10_000 + "a = 1", "at most 32 levels"),
        (workload_text([MATMUL], "json").replace('"version": 1', '"version": 3'), "upgrade"),
        (workload_text([MATMUL], "json").replace('"op"', '"epilog": [], "op"'), "entry 1: .*'epilog'"),
        (workload_text([MATMUL], "json").replace("[2, 4]", "[2, 5]"), "entry 1: .*5 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_documents(saved, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text))


@pytest.mark.parametrize("format", ["csv", "json"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_what_is_written_reads_back_whatever_the_options(tmp_path, format, layout):
    items = read(*NETWORKS, *UNUSUAL, direction="all", layout=layout)
    write_workload(items, tmp_path / "saved", format)
    assert read(tmp_path / "saved", dtype="fp32", batch=3, direction="wgrad") == items


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        ({"constants": (1,)}, "constant inputs"),
        ({"epilogue": (Step("add", Tensor((1, 3), (3, 1), "float32")),)}, "mixed dtypes"),
        ({"a": Tensor((2, 4), (16, 2), "float16")}, "strides"),
        ({"epilogue": (Step("scale", value=0.5),)}, "epilogue"),
    ],
)
def test_json_holds_what_csv_refuses(tmp_path, change, obstacle):
    items = [Item("odd\n", replace(MATMUL.problem, **change), 3)]
    with pytest.raises(InputError, match=f"CSV cannot express the {obstacle}.*write JSON"):
        write_workload(items, tmp_path / "saved.csv")
    assert not (tmp_path / "saved.csv").exists()
    write_workload(items, tmp_path / "saved.json")
    assert read(tmp_path / "saved.json") == items
    assert json.loads((tmp_path / "saved.json").read_text())["version"] == 1


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["=1+1", "@a", "-2", "# a", "Total", "1/2", "'a"]) | st.text("aé=+;,\"'# ", min_size=1)
)
def test_names_are_text_to_a_spreadsheet_and_read_back(tmp_path, name):
    write_workload([Item(name, MATMUL.problem)], tmp_path / "saved.csv")
    _, (cell, *_) = csv.reader((tmp_path / "saved.csv").read_text("utf-8-sig").splitlines())
    assert cell[0].isalpha() or cell[0] == "'"
    assert read(tmp_path / "saved.csv")[0].name == (name.rstrip() or "saved:2")
