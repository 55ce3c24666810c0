"""What loading a model spares the host, on a simulated GPU."""

import os
import threading

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.model.folding import Computed
from tuner.graphs.model.weights import Plain, memory_image
from tuner.graphs.tensor import packed
from tuner.model import model as container
from tuner.model.file import read_model, write_model

pytest.importorskip("torch")

_random = np.random.default_rng(0)
X = _random.normal(size=(1, 8, 5, 5)).astype(np.float16)
CONSTANTS = {
    "odd": np.array([True, False, True]),
    "w": _random.normal(0, 0.1, (8, 8, 3, 3)).astype(np.float16),
    "plain": _random.normal(0, 0.1, (8, 8, 1, 1)).astype(np.float16),
}


def upsampler():
    """Its first filter is folded with the resize, and its second is only moved."""
    g = tuner.Graph()
    x = g.input("x", X.shape, "float16")
    _, w, plain = (g.input(name, a.shape, a.dtype.name, constant=True) for name, a in CONSTANTS.items())
    g.output("y", g.conv(g.conv(g.resize(x, (10, 10)), w, padding=1), plain))
    return g


@pytest.fixture
def allocator(machine, monkeypatch):
    from tests.model.simulated import Simulation

    return Simulation(machine, monkeypatch).allocator


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.model"


def saved_result(path, allocator, constants=CONSTANTS):
    with tuner.Model(upsampler(), allocator=allocator) as model:
        model.set_constants(constants)
        model.save(path)
        return model.run(X)["y"]


def loaded_result(path, allocator, **options):
    with tuner.Model.load(path, allocator=allocator, **options) as model:
        return model.run(X)["y"]


def test_a_weight_that_takes_arithmetic_is_read_and_not_folded_again(path, allocator, monkeypatch):
    expected, values, computed = saved_result(path, allocator), Computed.values, []
    assert [len(data) for data in read_model(path).folded.values()] == [8 * 8 * 4 * 4 * 2]
    monkeypatch.setattr(Computed, "values", lambda w, given: computed.extend(w.names) or values(w, given))
    np.testing.assert_array_equal(loaded_result(path, allocator), expected)
    assert computed == ["plain"]


def test_folded_weights_that_are_absent_unfit_or_untrusted_are_computed(path, allocator):
    expected, record = saved_result(path, allocator), read_model(path)
    ((digest, data),) = record.folded.items()
    for folded, trust in [({}, True), ({digest: data[2:]}, True), ({digest: bytes(len(data))}, False)]:
        write_model(path, replace(record, folded=folded))
        np.testing.assert_array_equal(loaded_result(path, allocator, trust=trust), expected)


def test_a_loaded_model_takes_new_constants_and_saves_them_over_its_own_file(path, allocator):
    changed = {"w": -CONSTANTS["w"]}
    expected = saved_result(path, allocator, CONSTANTS | changed)
    saved_result(path, allocator)
    with tuner.Model.load(path, allocator=allocator) as model:
        path.write_bytes(b"")
        model.set_constants(changed)
        np.testing.assert_array_equal(model.run(X)["y"], expected)
        model.save(path)
    np.testing.assert_array_equal(loaded_result(path, allocator), expected)


def test_a_constant_that_was_not_saved_is_still_asked_for(path, allocator):
    expected = saved_result(path, allocator)
    with tuner.Model(upsampler(), allocator=allocator) as model:
        model.set_constants({name: a for name, a in CONSTANTS.items() if name != "w"})
        model.save(path)
    with tuner.Model.load(path, allocator=allocator) as model:
        with pytest.raises(tuner.InputError, match="the constants w;"):
            model.run(X)
        model.set_constant("w", CONSTANTS["w"])
        np.testing.assert_array_equal(model.run(X)["y"], expected)


def test_saved_constants_that_do_not_serve_are_refused_and_leak_nothing(path, allocator):
    saved_result(path, allocator)
    record, tracking = read_model(path), tuner.TrackingAllocator(allocator)
    for constants, message in [
        ({"w": b"short"}, "does not fit"),
        ({"x": X.tobytes()}, "no constant 'x'"),
        ({"w": np.full_like(CONSTANTS["w"], 60_000).tobytes()}, "too large"),
    ]:
        write_model(path, replace(record, constants=constants, folded={}))
        with pytest.raises(tuner.InputError, match=message):
            tuner.Model.load(path, allocator=tracking)
        assert tracking.current_bytes == 0


def test_a_model_is_read_from_a_pipe(path, allocator, tmp_path):
    expected = saved_result(path, allocator)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(path.read_bytes(),), daemon=True).start()
    np.testing.assert_array_equal(loaded_result(pipe, allocator), expected)


def test_the_gpu_starts_while_a_model_is_read_and_not_for_another_file(path, allocator, monkeypatch):
    saved_result(path, allocator)
    started = threading.Event()
    monkeypatch.setattr(container, "primary_context", lambda ordinal: started.set())
    with pytest.raises(tuner.InputError, match="not a saved model"):
        tuner.Model.load(__file__)
    assert not started.is_set()
    monkeypatch.setattr(container, "read_model", lambda path: started.wait(60) and read_model(path))
    loaded_result(path, allocator)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("shape", "order"), [((37, 300), (1, 0)), ((3, 40, 9, 11), (0, 2, 3, 1))])
def test_a_large_transpose_of_unaligned_bytes_keeps_every_element(shape, order, dtype):
    array = _random.integers(-100, 100, shape).astype(numpy_dtype(dtype))
    unaligned = np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(shape)
    image = memory_image(Plain(packed(shape, dtype, order), "w"), {"w": unaligned})
    assert image.tobytes() == array.transpose(order).tobytes()


def test_a_large_transpose_still_reports_an_overflow():
    with pytest.raises(tuner.InputError, match="too large"):
        memory_image(Plain(packed((37, 300), "float16", (1, 0)), "w"), {"w": np.full((37, 300), 1e6)})
