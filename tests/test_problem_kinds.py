"""Another kind of problem is a struct and an entry in each table. A toy with two outputs shows it."""

import hashlib

import msgspec
import numpy as np
import pytest
from msgspec import Struct
from msgspec.structs import replace

from tests.cache import samples
from tests.cards import CARDS
from tests.measure.devices import device, read, write, write_bytes  # noqa: F401
from tuner.cache.vetting import UNKNOWN_STAGES, objection
from tuner.graphs.describe import DESCRIPTIONS, describe
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.errors import InputError
from tuner.graphs.formulations import RULES, formulations
from tuner.graphs.problem import PRODUCT_OPS, TENSOR_NAMES
from tuner.graphs.stages import AS_GIVEN, CudnnStage, Formulation, Ref
from tuner.graphs.tensor import Tensor, channels_last, packed
from tuner.knob_spaces.deny import never_allowed
from tuner.knob_spaces.engines import Engine
from tuner.knob_spaces.floor import floor_us, peak_bandwidth
from tuner.measure.data import FILLERS, Data, Filler, GuardedBuffer, fill_random, hard_data
from tuner.measure.reference import REFERENCES, Expected
from tuner.measure.verify import Verifier
from tuner.memory_plan import memory_plan
from tuner.providers.cudnn.lowering import LOWERINGS, Lowered, Operand, frontend_graph, lower
from tuner.providers.cudnn.planner import Planner
from tuner.report.stages import stage_texts


class Moments(Struct, frozen=True):
    """The sum and the sum of squares of each channel."""

    x: Tensor
    sums: Tensor
    squares: Tensor
    constants: tuple[int, ...] = ()

    op, epilogue = "moments", ()
    inputs = property(lambda self: (self.x,))
    outputs = property(lambda self: (self.sums, self.squares))
    tensors = property(lambda self: self.inputs + self.outputs)
    dtype = property(lambda self: self.x.dtype)
    flops = property(lambda self: 3 * self.x.elements)
    traffic_bytes = property(lambda self: sum(tensor.size_bytes for tensor in self.tensors))
    key = property(lambda self: hashlib.sha256(msgspec.json.encode(self)).hexdigest())


def moments(size=3):
    per_channel = packed((1, 8, 1, 1), "float32", channels_last(4))
    return Moments(packed((2, 8, size, size), "float16", channels_last(4)), per_channel, per_channel)


def exact(problem, pointer):
    x = read(pointer, problem.x)
    return [(x**power).sum((0, 2, 3), keepdims=True) for power in (1, 2)]


class MomentsReference:
    def __init__(self, problem):
        self.problem, self.buffers = problem, [GuardedBuffer(8 * out.elements) for out in problem.outputs]

    def compute(self, inputs, data, allow_tf32):
        underflow, expected = DTYPES["float32"].smallest, []
        for buffer, values in zip(self.buffers, exact(self.problem, *inputs), strict=True):
            write_bytes(buffer.pointer, values.ravel())
            expected.append(Expected(buffer.pointer, 0, 1, 1e-4, underflow, np.linalg.norm(values), 1e-5))
        return expected


def rules(problem):
    yield Formulation(AS_GIVEN, (CudnnStage(problem, (Ref(0), Ref(1), Ref(2))),))


def lowered(problem):
    x, *results = (Operand(uid, tensor) for uid, tensor in enumerate(problem.tensors, 1))
    return Lowered(problem, "genstats", {}, (x,), tuple(results))


def fill(problem, buffers, seed, data):
    fill_random(buffers[0].pointer, problem.x, seed, 2.0**12 if data is Data.TOP else 1.0)


ENTRIES = [
    (TENSOR_NAMES, (("x",), ("sums", "squares"))),
    (DESCRIPTIONS, lambda problem: ["moments", f"c{problem.x.shape[1]}"]),
    (RULES, rules),
    (LOWERINGS, lowered),
    (FILLERS, Filler(fill, lambda problem: [Data.TOP])),
    (REFERENCES, MomentsReference),
]


@pytest.fixture
def known(monkeypatch):
    for table, entry in ENTRIES:
        monkeypatch.setitem(table, "moments", entry)


def test_every_table_serves_the_same_ops():
    assert {frozenset(table) for table, _ in ENTRIES} == {frozenset(PRODUCT_OPS)}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("use", [describe, formulations, lower, hard_data, Verifier])
def test_an_unknown_kind_is_refused(use):
    with pytest.raises(InputError, match=r"op 'moments' has no .*; use one of conv_fprop"):
        use(moments())


def test_a_product_cannot_be_given_another_op():
    conv = samples.conv()
    with pytest.raises(InputError, match="op 'moments' is not a product"):
        type(conv)("moments", conv.a, conv.b, conv.out, conv.conv)


def test_it_is_described_and_has_a_floor(known):
    problem = moments(4096)
    (text,) = stage_texts(formulations(problem)[0].stages, problem)
    assert text == "cuDNN computes sums and squares from x: moments c8"
    seconds = problem.traffic_bytes / peak_bandwidth(CARDS["h100"])
    assert floor_us(problem, CARDS["h100"]) == pytest.approx(seconds * 1e6)


def test_cudnn_takes_its_graph(known):
    graph = frontend_graph(lower(moments()), **Planner.for_profile("h100")._target)
    assert graph.get_engine_count() > 0


@pytest.mark.parametrize(("constants", "kept"), [((), False), ((0,), True)])
def test_every_output_of_a_stage_varies_with_its_inputs(constants, kept):
    problem = replace(moments(), constants=constants)
    into_scratch = Formulation("scratch", (CudnnStage(problem, (Ref(0), Ref(3), Ref(4))),), (32, 32))
    assert memory_plan(problem, into_scratch).placements == ((kept, 0), (kept, 256))


def test_an_entry_is_vetted_against_its_own_rules(known):
    entry = samples.entry(moments())
    assert objection(entry, trusted=False) is None
    swapped = Formulation(AS_GIVEN, (CudnnStage(moments(), (Ref(0), Ref(2), Ref(1))),))
    assert objection(samples.running(entry, swapped), trusted=False) == UNKNOWN_STAGES


@pytest.mark.parametrize(("dtype", "denied"), [("float32", False), ("float16", True)])
def test_no_output_may_hold_rounded_partial_sums(dtype, denied):
    problem = replace(moments(), sums=replace(moments().sums, dtype=dtype))
    (stage,) = next(rules(problem)).stages
    assert bool(never_allowed(stage, Engine(1, (), ("REDUCED_PRECISION_REDUCTION",), ()))) == denied


def play(verifier, skipped=None):
    """Write the right values to every output but `skipped`."""
    problem, (x, *outputs) = verifier.problem, verifier.pointers
    workspace = verifier.arm(16)
    for position, values in enumerate(exact(problem, x)):
        if position != skipped:
            write(outputs[position], problem.outputs[position], values)
    return workspace


@pytest.mark.usefixtures("device", "known")
@pytest.mark.parametrize(("position", "name"), [(0, "sums"), (1, "squares")])
def test_each_output_is_verified_guarded_and_hashed(position, name):
    verifier = Verifier(moments())
    pointer, tensor = verifier.pointers[1 + position], verifier.problem.outputs[position]
    for data in (*hard_data(verifier.problem), Data.USUAL):
        verifier.use(data)
        play(verifier)
        assert verifier.check().fault == ""
    digest = verifier.digest()

    write(pointer, tensor, read(pointer, tensor) * 1.01)
    assert verifier.check().fault.startswith(f"{name}: relative error 1.00e-02")
    assert verifier.check().error == pytest.approx(0.01, rel=1e-3)
    assert verifier.digest() != digest

    play(verifier, skipped=position)
    assert verifier.check().fault == f"{name}: 8 of 8 elements unwritten or not finite"

    workspace = play(verifier)
    for stray in (pointer + tensor.span_bytes, workspace - 1):
        write_bytes(stray, np.zeros(1, np.uint8))
    assert verifier.check().fault == (
        f"{name}: wrote outside the output, changing 1 of its guard bytes; "
        "wrote outside the workspace, changing 1 of its guard bytes"
    )
