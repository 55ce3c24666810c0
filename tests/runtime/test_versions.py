"""Writing a PyTorch tensor advances its version, as PyTorch's own `out=` does."""

import cupy
import pytest

import tuner
from tests.runtime import staged
from tests.runtime.reference import assert_matches, randn, torch
from tests.runtime.simulated import filled


def assert_autograd_notices(write, out):
    for _ in range(3):  # the first call takes another path than the later ones
        loss = (torch.ones_like(out).requires_grad_() * out).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_plan_advances_its_outputs_version_and_no_inputs(machine):
    plan, x, w, out = machine.plan(), filled(0), filled(1), filled(0)
    assert_autograd_notices(lambda: plan(x, w, y=out), out)
    assert_autograd_notices(plan.bind(x, w, y=out), out)
    assert x._version == w._version == 0


def test_an_inference_tensor_is_written_in_any_mode(machine):
    plan, ordinary = machine.plan(), filled(0)
    with torch.inference_mode():
        out = filled(0)
        assert (plan(filled(0), filled(1), y=out) == 1).all()
        plan(filled(0), filled(1), y=ordinary)
    assert ordinary._version
    assert (plan.bind(filled(0), filled(2), y=out)() == 2).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [lambda x: x, cupy.from_dlpack], ids=["torch", "cupy"])
def test_every_way_to_write_a_tensor_advances_its_version(xw, kind):
    tuner.configure(on_miss="heuristic")
    a = randn(16, 16)
    left = kind(a)
    for out in (randn(16, 16), randn(257)[1:].view(16, 16), randn(16, 16).cpu().pin_memory(), a):
        assert_autograd_notices(lambda out=out: tuner.matmul(left, left, out=out), out)

    plan, x, w = staged.plan(), kind(xw[0]), xw[1]
    for out in (randn(*staged.Y), randn(*staged.Y, channels_last=True)):
        assert_autograd_notices(lambda out=out: plan(x, w, y=out), out)
    assert_autograd_notices(plan.bind(x, w, y=out), out)
    bound = plan.bind(*xw)
    assert_autograd_notices(bound, bound.output)


@pytest.mark.gpu
def test_inference_tensors_are_written_in_place_and_through_copies():
    tuner.configure(on_miss="heuristic")
    a = randn(16, 16)
    with torch.inference_mode():
        outs = (randn(16, 16), randn(257)[1:].view(16, 16))
    for out in outs * 2:
        assert_matches(tuner.matmul(a.normal_(), a, out=out), a.double() @ a.double())


@pytest.mark.gpu
def test_a_model_advances_its_outputs_versions_and_refuses_freed_memory():
    g = tuner.Graph()
    g.output("y", g.matmul(g.input("a", (16, 16), "float16"), g.input("b", (16, 16), "float16")))
    a = randn(16, 16)
    with tuner.Model(g, on_miss="heuristic") as model:
        for out in (randn(16, 16).cpu(), randn(16, 16).t(), randn(16, 16)):
            assert_autograd_notices(lambda out=out: model.run([a, a], [out]), out)
        a.untyped_storage().resize_(0)
        with pytest.raises(tuner.InputError, match="storage was resized"):
            model.run([a, a], [out])
