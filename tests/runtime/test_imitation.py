"""Queueing a library's kernels ourselves gives what the library gives, at any addresses."""

import ctypes
import random
import threading
from collections import Counter

import pytest
from cuda.bindings import driver as bindings

import tuner
from tests.problems import problem
from tests.runtime.reference import assert_matches, conv, randn, torch
from tuner.cuda import imitation, nodes
from tuner.cuda.driver import on_device
from tuner.cuda.imitation import Patch, moved, patches
from tuner.cuda.nodes import Kernel, Node, UnreadableError
from tuner.errors import CudaError, UnsupportedError
from tuner.execution import imitable
from tuner.execution.imitable import ImitableStage, studying
from tuner.graphs.formulations import formulations
from tuner.graphs.stages import CublasLtStage, CudnnStage
from tuner.knob_spaces.deny import Denials
from tuner.knob_spaces.limits import Limits
from tuner.providers.registry import Providers
from tuner.runtime import cached_graphs

FIRST = [0x7F00_0000_0000, 0x7F00_0000_0000, 0x7F20_0000_0200, 0]  # one array twice, and no workspace
SECOND = moved(FIRST, [16, 16, 16, 256])
KERNEL = Kernel(64, (2, 1, 1), (128, 1, 1), 0, (("CLUSTER_DIMENSION", b"\2\0\0\0\1\0\0\0\1"),), (0, 16), 32)


def found_in(words, kernel=KERNEL):
    return patches(Node(KERNEL, words(*FIRST), False), Node(kernel, words(*SECOND), True), FIRST, SECOND)


def test_pointers_are_told_from_constants_and_from_each_other():
    found = found_in(lambda a, b, out, workspace: (7, b, a - 64, out + 32, workspace))
    assert found == [Patch(1, 1, 0), Patch(2, 0, -64), Patch(3, 2, 32)]


@pytest.mark.parametrize(
    "word",
    [
        lambda a, b, out: a >> 4,
        lambda a, b, out: out - a,
        lambda a, b, out: a + out - b,
        lambda a, b, out: out & 0xFFFF_FFFF,
        lambda a, b, out: (out & 0xFFFF_FFFF) | 5 << 32,
        lambda a, b, out: out << 32 & (1 << 64) - 1,
        lambda a, b, out: (out + 31) // 32 * 32,
        lambda a, b, out: int(a == b),
    ],
)
def test_any_other_function_of_the_addresses_is_refused(word):
    with pytest.raises(UnreadableError, match="no pointer"):
        found_in(lambda a, b, out, _: (a, word(a, b, out)))


def test_a_kernel_that_depends_on_alignment_is_refused():
    with pytest.raises(UnreadableError, match="another kernel"):
        found_in(lambda *addresses: addresses, KERNEL._replace(function=128))


@pytest.mark.parametrize("offsets", [(0, 16), None])
def test_a_launch_hands_the_driver_the_patched_arguments(offsets, monkeypatch):
    def queue(config, function, arguments, extra):
        if offsets:
            given = b"".join(ctypes.string_at(nodes._word(arguments, number), 16) for number in range(2))
        else:
            given = nodes._extra(extra)[1]
        seen.append((int(config.hStream), bool(arguments), bool(extra), list(memoryview(given).cast("Q"))))
        cluster, overlap = config.attrs
        assert (cluster.value.clusterDim.x, overlap.value.programmaticStreamSerializationAllowed) == (2, 1)
        return (bindings.CUresult.CUDA_SUCCESS,)

    seen, kernel = [], KERNEL._replace(offsets=offsets)
    monkeypatch.setattr(imitation, "driver", lambda: bindings)
    monkeypatch.setattr(bindings, "cuLaunchKernelEx", queue)
    step = imitation._KernelLaunch(Node(kernel, (7, 1, 9, 1), True), kernel, [Patch(1, 1, 0), Patch(3, 0, 8)])
    step.launch(FIRST, 0)
    step.launch([32, 48], 96)
    form = (bool(offsets), not offsets)
    assert seen == [(0, *form, [7, FIRST[1], 9, FIRST[0] + 8]), (96, *form, [7, 48, 9, 40])]


class Counted:
    workspace_bytes = launches = 0

    def launch(self, pointers, workspace, stream, handle=None):
        self.launches += 1


@pytest.mark.parametrize("fails", ["when studied", "when launched"])
def test_the_library_takes_over_for_good_from_an_imitation_that_fails(fails, monkeypatch):
    def refuse(*_):
        refusals.append(fails)
        raise CudaError("cuLaunchKernelEx", "CUDA_ERROR_INVALID_VALUE")

    refusals, library = [], Counted()
    monkeypatch.setattr(imitable, "imitation", refuse if fails == "when studied" else lambda *_: [refuse])
    stage = ImitableStage(library, 0)
    stage.launch([16], 0, 0)
    assert not refusals
    with studying():
        for _ in range(3):
            stage.launch([16], 0, 0)
    assert (library.launches, len(refusals)) == (4, 1)


def plans_of(stage):
    """The first listed config of each engine that may be run."""
    providers = Providers.for_device(0)
    space = providers.provider_for(stage).space(stage)
    denials, plans = Denials(stage, space, providers.platform, Limits(allow_tf32=True)), {}
    for config in space.heuristics + space.fallbacks:
        if config.engine not in plans and not denials.reason(config):
            try:
                plans[config.engine] = providers.load(stage, config, None)
            except UnsupportedError:
                continue
    return plans


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (CudnnStage, "conv n=8 c=64 h=28 w=28 k=64 kernel=3 pad=1"),
        (CudnnStage, "conv n=8 c=64 h=28 w=28 k=64 kernel=3 pad=1 bias=1 activation=relu"),
        (CudnnStage, "conv n=8 c=64 h=28 w=28 k=64 kernel=3 pad=1 stride=2 direction=dgrad"),
        (CudnnStage, "conv n=8 c=64 h=28 w=28 k=64 kernel=3 pad=1 direction=wgrad"),
        (CudnnStage, "conv n=8 c=64 h=28 w=28 k=128 kernel=1 layout=nchw dtype=float32"),
        (CudnnStage, "matmul m=256 n=256 k=256"),
        (CublasLtStage, "matmul m=512 n=768 k=512 bias=1"),
        (CublasLtStage, "matmul m=16 n=256 k=8192"),
    ],
)
def test_an_imitation_gives_the_librarys_result_wherever_the_tensors_lie(kind, words):
    stage = next(s for each in formulations(problem(words)) for s in each.stages if type(s) is kind)
    values = [
        torch.randint(-2, 3, (each.span_bytes // each.item_bytes,), device="cuda").to(
            getattr(torch, each.dtype)
        )
        for each in stage.problem.tensors
    ]
    places, kept, outcomes = random.Random(0), [], Counter()

    def result(plan, shifted):
        """Small integers add up exactly, in any order."""
        tensors = []
        for each in values:
            shift = shifted * places.randrange(64) * 16 // each.itemsize
            tensors.append(each.new_empty(shift + len(each))[shift:].copy_(each))
        workspace = torch.full((plan.workspace_bytes + 1,), 255, dtype=torch.uint8, device="cuda")
        kept.extend([*tensors, workspace])
        with on_device(0):
            plan.launch([each.data_ptr() for each in tensors], workspace.data_ptr(), stream.cuda_stream)
        return tensors[-1]

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for engine, plan in plans_of(stage).items():
            imitated = ImitableStage(plan, 0)
            with studying():
                expected = result(imitated, shifted=False)
            outcomes[bool(imitated._steps)] += 1
            for _ in range(3 * bool(imitated._steps)):
                assert torch.equal(result(imitated, shifted=True), expected), engine
                assert imitated._steps, engine
            kept.clear()
    assert outcomes[True] or torch.cuda.get_device_capability()[0] > 9


@pytest.mark.gpu
@pytest.mark.parametrize("beside_a_thread", [False, True])
def test_a_plan_is_studied_once_and_only_where_it_may_be_captured(beside_a_thread, monkeypatch):
    studies, study = [], imitable.imitation
    monkeypatch.setattr(imitable, "imitation", lambda *given: studies.append(1) or study(*given))
    g, ended = tuner.Graph(), threading.Event()
    x, w = g.input("x", (8, 64, 28, 28), "float16", "nhwc"), g.input("w", (64, 64, 3, 3), "float16", "nhwc")
    g.output("y", g.conv(x, w, padding=1))
    tuner.tune(g, config=tuner.knob_space(g).heuristics[0], store=True)
    plan, w = tuner.load(g), randn(64, 64, 3, 3, channels_last=True)
    if beside_a_thread:
        threading.Thread(target=ended.wait).start()
    else:  # threads that other tests left do not count
        monkeypatch.setattr(cached_graphs, "may_capture_unasked", lambda: True)
    try:
        for x in [randn(8, 64, 28, 28, channels_last=True) for _ in range(5)]:
            assert_matches(plan(x, w), conv(x, w, padding=1))
    finally:
        ended.set()
    assert len(studies) == (not beside_a_thread)
