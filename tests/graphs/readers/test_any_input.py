import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.graphs.readers.samples import CUBLASLT, CUTLASS, FRONTEND, TOML, TRACE, UNUSUAL
from tests.graphs.readers.sources import labels, read
from tuner.graphs.errors import InputError
from tuner.graphs.readers import workload_text
from tuner.graphs.workload import FORMATS

TEXT_FORMATS = [format for format in FORMATS if format != "onnx"]
SAMPLES = [
    TOML,
    CUBLASLT,
    CUTLASS,
    FRONTEND,
    TRACE,
    "\n".join(UNUSUAL[:3]),
    workload_text(read(*UNUSUAL[:2], UNUSUAL[-1]), "csv"),
    workload_text(read(UNUSUAL[0]), "json"),
    '{"dtype": "bf16", "conv": [{"c": 4, "w": 9, "k": 6, "s": 3, "pad": [[0, 1]], "name": "a"}]}',
    "Title\ntype;m;n;k;notes\nfp32;2;3;4,0;a\n",
    "MIOpenDriver convfp16 -n 2 -c 4 -k 6 -m trans -g 2 -u 2 -Y 1 -F 7 \\\n -I NHWC\nconv -z same -_ 3",
    '--dt=f32,bf16 --dir=BWD_D \\\n g2ic4oc6ih8oh4kh3sh2ph0n"a*2"\n--matmul --stag=acb 5x2x4:1x4x3',
    "Validator,A,1\nGemmStridedBatchedTunableOp_Half_NT,nt_8_5_6_B_3_ld_24_5_8,Default,1",
]
WORDS = [
    "",
    "0",
    "-1",
    "9" * 18,
    "9" * 5000,
    "1e400",
    "nan",
    "null",
    "true",
    "[]",
    "{}",
    "()",
    '""',
    "\\ud800",
]
WORDS += [*"\"'\\\n,;:=#[{x-_ ", "same", "all", "²", "\u0663", "\x85", "\\\n"]
SEEDED = settings(
    max_examples=1100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def gives_problems_or_an_input_error(path, format):
    try:
        assert all(labels(path, format=format, direction="all"))
    except InputError as error:
        assert str(error).startswith(str(path))


def test_the_samples_are_valid(saved):
    assert all(read(saved(sample)) for sample in SAMPLES)


@SEEDED
@given(
    st.sampled_from(SAMPLES),
    st.dictionaries(
        st.integers(0, 1000), st.sampled_from(WORDS) | st.text(max_size=3), min_size=1, max_size=3
    ),
)
def test_any_slip_in_any_format(saved, sample, changes):
    parts = re.findall(r"[0-9]+|[A-Za-z]+|.", sample, re.DOTALL)
    for place, word in changes.items():
        parts[place % len(parts)] = word
    gives_problems_or_an_input_error(saved("".join(parts)), None)


@settings(SEEDED, max_examples=300)
@given(
    st.binary() | st.sampled_from(SAMPLES) | st.lists(st.sampled_from(WORDS)).map("".join),
    st.sampled_from([None, *TEXT_FORMATS]),
)
def test_any_content_as_any_format(saved, content, format):
    gives_problems_or_an_input_error(saved(content), format)
