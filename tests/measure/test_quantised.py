"""The verifier on 8-bit problems: honest engines pass on all its data, and each planted fault is caught."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from msgspec.structs import replace

from tests.graphs.formulations.strategies import mixed_problems
from tests.measure.devices import device, read, write, write_bytes  # noqa: F401
from tests.oracle import evaluate
from tests.quantised import E4M3, E5M2, scaled
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Step
from tuner.measure.data import Data
from tuner.measure.kinds import hard_data
from tuner.measure.quantised import is_exact
from tuner.measure.verify import Verifier

pytestmark = pytest.mark.usefixtures("device")

INT8 = ("int8",) * 3
LAYER = ("mul:channel:float32", "add:channel:float32", "add_scaled:all:int8", "relu")


def matmul(k, dtypes, *steps):
    return scaled(f"matmul m=16 n=24 k={k}", dtypes, *steps)


def scale(value):
    return Step("scale", value=value)


def in_float32(sums, problem, operands):
    """The epilogue as an engine runs it."""
    x, operands = sums.astype(np.float32), iter(operands)
    for step in problem.epilogue:
        other = next(operands).astype(np.float32) if step.operand else None
        match step.kind:
            case "mul" | "scale":
                x = x * (np.float32(step.value) if other is None else other)
            case "add" | "add_scaled":
                x = x + other * np.float32(step.value or 1)
            case "relu" | "relu6" | "clamp":
                x = np.clip(x, *{"relu": (0, None), "relu6": (0, 6)}.get(step.kind, step.numbers))
            case _:
                x = {"round": np.rint, "tanh": np.tanh}[step.kind](x)
    return x.astype(np.float64) if problem.epilogue else sums


def in_runs(run, add_run, total=np.float32):
    def multiply(a, b):
        parts = (add_run(a[:, at : at + run], b[at : at + run]) for at in range(0, len(b), run))
        return sum((part.astype(total) for part in parts), total(0)).astype(np.float64)

    return multiply


def float8_tensor_core(a, b):
    """As Hopper's are reported to add: 32 products and the sum, each cut to 14 bits of the largest."""

    def cut(values, largest):
        step = 2.0 ** (np.frexp(largest)[1] - 14)
        return np.trunc(values / step) * step

    total = np.zeros((len(a), b.shape[1]))
    for at in range(0, len(b), 32):
        terms = np.concatenate([a[:, at : at + 32, None] * b[at : at + 32], total[:, None]], 1)
        total = cut(terms, np.abs(terms).max(1, keepdims=True)).sum(1)
        total = cut(total, total)
    return total


def faults(problem, multiply=np.matmul, store=np.asarray, **options):
    """On each kind of data, of an engine that makes its sums and stores its results in these ways."""
    verifier, found = Verifier(problem, **options), {}
    for data in (Data.USUAL, *hard_data(problem)):
        verifier.use(data)
        verifier.arm(0)
        a, b, *operands = map(read, verifier.pointers, problem.inputs)
        with np.errstate(all="ignore"):
            write(verifier.pointers[-1], problem.out, store(in_float32(multiply(a, b), problem, operands)))
        found[data] = verifier.check().fault
    return {data: fault for data, fault in found.items() if fault}


HONEST = {
    "sums": matmul(1500, ("int8", "int8", "int32")),
    "sums_in_float32": matmul(1500, ("int8", "int8", "float32")),
    "no_scale": matmul(600, INT8),
    "layer": matmul(576, INT8, *LAYER),
    "numbers": matmul(64, INT8, scale(3e-4), "add:channel:float16", "relu6", scale(21.2)),
    "rounded_twice": matmul(
        64,
        INT8,
        "add:channel:int32",
        "mul:channel:float32",
        Step("clamp", bounds=(-128, 127)),
        "round",
        scale(0.7),
        "add:all:int8",
    ),
    "rows_and_columns": matmul(64, ("int8", "int8", "float16"), "mul:row:float32", "mul:channel:float32"),
    "one_term": matmul(1, INT8, "mul:channel:float32"),
    "float8": matmul(256, (E4M3,) * 3, *LAYER),
    "mixed_float8": matmul(256, (E5M2, E4M3, "bfloat16"), "mul:one:float32", "tanh"),
    "to_int8": matmul(64, ("float16", "float16", "int8"), "relu", scale(30)),
    "to_float8": matmul(64, ("float32", "float32", E5M2)),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_engine_passes_on_data_that_fills_the_range(name):
    problem = HONEST[name]
    assert faults(problem) == {}
    verifier = Verifier(problem)
    values = evaluate(problem, list(map(read, verifier.pointers, problem.inputs)))
    out = DTYPES[problem.out.dtype]
    assert (np.abs(values) > out.largest).mean() < 0.1
    assert (np.abs(values) > 16 * out.smallest).mean() > 0.3


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(mixed_problems().filter(lambda problem: problem.flops < 5e4))
def test_the_reference_of_any_problem_is_the_oracles(problem):
    verifier = Verifier(problem)
    for data in (Data.USUAL, *hard_data(problem)):
        verifier.use(data)
        verifier.arm(0)
        with np.errstate(all="ignore"):
            write(
                verifier.pointers[-1],
                problem.out,
                evaluate(problem, list(map(read, verifier.pointers, problem.inputs))),
            )
        assert verifier.check().fault == ""


def half_away(x):
    return np.sign(x) * np.floor(np.abs(x) + 0.5)


def in_16_bits(a, b):
    return in_runs(16, np.matmul, np.float16)(a / 256, b) * 256


PLANTED = {
    "truncates": ("layer", {"store": np.trunc}, Data.USUAL),
    "truncates_a_float": ("to_int8", {"store": np.trunc}, Data.USUAL),
    "rounds_ties_away": ("layer", {"store": half_away}, Data.INTEGERS),
    "rounds_through_float16": ("layer", {"store": lambda x: x.astype(np.float16)}, Data.SATURATING),
    "wraps": ("layer", {"store": lambda x: (np.rint(x) + 128) % 256 - 128}, Data.SATURATING),
    "saturates_at_127": ("no_scale", {"store": lambda x: np.clip(x, -127, 127)}, Data.SATURATING),
    "overflows_to_nan": ("float8", {"store": lambda x: np.where(x > 464, np.nan, x)}, Data.SATURATING),
    "loses_nan": ("float8", {"store": np.nan_to_num}, Data.NAN),
    "stores_nan_as_least": ("to_int8", {"store": lambda x: np.nan_to_num(x, nan=-128)}, Data.NAN),
    "drops_a_product": ("layer", {"multiply": lambda a, b: a[:, 1:] @ b[1:]}, Data.USUAL),
    "drops_a_float8_product": (
        "float8",
        {"multiply": lambda a, b: a[:, 1:] @ b[1:], "fast_accumulation": True},
        Data.INTEGERS,
    ),
    "misreads_minus_128": ("sums", {"multiply": lambda a, b: np.maximum(a, -127) @ b}, Data.TOP),
    "sums_in_float32": ("sums", {"multiply": in_runs(1, np.matmul)}, Data.TOP),
    "sums_in_16_bits": ("layer", {"multiply": in_16_bits}, Data.CANCELLING),
    "sums_float8_in_16_bits": ("float8", {"multiply": in_runs(16, np.matmul, np.float16)}, Data.TOP),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(name):
    problem, engine, data = PLANTED[name]
    assert data in faults(HONEST[problem], **engine)


def test_one_wrong_sum_and_one_byte_in_a_gap_are_caught():
    problem = HONEST["sums"]
    assert len(faults(problem, store=lambda x: x + (np.arange(x.size) == 7).reshape(x.shape))) == 4
    plain = HONEST["no_scale"]
    verifier = Verifier(replace(plain, out=replace(plain.out, strides=(25, 1))))
    verifier.arm(0)
    write_bytes(verifier.pointers[-1] + 24, np.zeros(1, np.uint8))
    assert "wrote to 1 of the gaps" in verifier.check().fault


def test_ties_are_judged_only_where_float32_is_exact():
    assert is_exact(matmul(64, INT8, scale(2**-6)), Data.INTEGERS)
    assert not is_exact(matmul(64, INT8, scale(0.01)), Data.INTEGERS)
    assert not is_exact(matmul(64, INT8, scale(2**-6), "tanh"), Data.INTEGERS)


@pytest.mark.parametrize("dtypes", [(E4M3, E4M3, "float32"), (E5M2, E5M2, E4M3)])
def test_a_short_accumulator_may_hold_a_whole_sum_only_with_fast_accumulation(dtypes):
    problem = scaled("matmul m=4 n=12 k=4096", dtypes, "mul:one:float32")
    assert faults(problem, in_runs(128, float8_tensor_core)) == {}
    assert Data.CANCELLING in faults(problem, float8_tensor_core)
    assert faults(problem, float8_tensor_core, fast_accumulation=True) == {}
