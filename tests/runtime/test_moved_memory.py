"""Tensors that are given other memory, or lose theirs, while something remembers their address."""

import cupy
import pytest

import tuner
from tests.runtime import staged
from tests.runtime.reference import assert_matches, conv, torch
from tests.runtime.simulated import filled
from tuner.runtime.holds import Hold


def through_a_module(tensor):
    module = torch.nn.Module()
    module._parameters["w"] = tensor
    dtype = tensor.dtype
    module.double().to(dtype)


def regrown(tensor):
    shape, strides = tensor.shape, tensor.stride()
    tensor.resize_(4 * tensor.untyped_storage().nbytes()).as_strided_(shape, strides)


MOVES = pytest.mark.parametrize(
    "move",
    [lambda t: setattr(t, "data", t.data.clone()), lambda t: t.set_(t.clone()), through_a_module, regrown],
    ids=["data", "set_", "module.to", "resize_"],
)


@MOVES
@pytest.mark.parametrize("repacks", [False, True])
def test_a_bound_plan_follows_its_tensors(machine, move, repacks):
    w, out = filled(1), filled(0)
    bound = machine.plan(repacks).bind(filled(0), w, y=out)
    assert (bound() == 1).all()
    move(w)
    move(out)
    w.fill_(2)
    assert bound() is out and (out == 2).all()


def test_a_bound_plan_refuses_what_bind_would_and_recovers(machine):
    x, w, out = filled(0), filled(1), filled(0)
    bound = machine.plan().bind(x, w, y=out)
    for data, message in [
        (filled(1).half(), "w has dtype"),
        (filled(1).t(), "w has strides"),
        (out, "overlaps"),
    ]:
        w.data = data
        with pytest.raises(tuner.InputError, match=message):
            bound()
    w.data = filled(3)
    assert (bound() == 3).all()


@pytest.mark.parametrize("position", range(3))
def test_a_tensor_without_its_memory_is_refused(machine, position):
    arrays = x, w, out = [filled(1).repeat(2, 1)[4:] for _ in range(3)]
    plan = machine.plan()
    calls = (lambda: plan(x, w, y=out), plan.bind(x, w, y=out))
    calls[0]()
    arrays[position].untyped_storage().resize_(0)
    for call in (*calls, lambda: machine.plan()(x, w, y=out)):
        with pytest.raises(tuner.InputError, match="needs 128 bytes, but its storage was resized to 0"):
            call()
    arrays[position].untyped_storage().resize_(128)
    w.fill_(5)
    assert (calls[1]() == 5).all()


def test_new_constants_never_pass_for_the_old_by_their_address(machine):
    plan, x, out = machine.plan(repacks=True), filled(0), filled(0)
    memory = filled(1).numpy()
    first, second = (torch.from_numpy(memory).as_subclass(type(x)) for _ in range(2))
    plan(x, first, y=out)
    first.data = filled(1)
    second.fill_(2)  # as if an allocator had handed the address out again
    assert (plan(x, second, y=out) == 2).all()


def test_a_hold_keeps_a_storage_and_sees_through_a_cupy_array_over_it():
    tensor = torch.zeros(4)
    old = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), 16, Hold([tensor]), 0)
    hold = Hold([cupy.ndarray((4,), "float32", cupy.cuda.MemoryPointer(memory, 0))])
    assert not hold.moved()
    tensor.data = tensor.data.clone()
    assert hold.moved() and not old.expired()
    del hold, memory
    assert old.expired()


@pytest.mark.gpu
@MOVES
@pytest.mark.parametrize("first", [lambda x: x, cupy.from_dlpack], ids=["torch", "cupy"])
def test_no_freed_memory_is_read_on_the_gpu(xw, move, first):
    x, w = xw
    plan, array = staged.plan(), first(x)
    calls = (plan.bind(array, w), lambda: plan(array, w))
    litter = []
    for _ in range(3):
        for call in calls:
            assert_matches(torch.from_dlpack(call()), conv(x, w))
        move(w)
        w.normal_()
        litter += [torch.full_like(w, torch.nan) for _ in range(8)]
    w.untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises(tuner.InputError, match="storage was resized"):
            call()
