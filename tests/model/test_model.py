import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import tuner
from tuner.cache.format import encode
from tuner.cuda.driver import call
from tuner.model import transfer
from tuner.model.file import read_model, write_model

torch = pytest.importorskip("torch")
from tests.model.twin import Twin  # noqa: E402

pytestmark = pytest.mark.gpu
DELAY_CYCLES = 200_000_000  # about a tenth of a second


def network():
    """Every kind of task, in two problems. Batches 1 to 4 run in the buckets 2 and 4."""
    twin = Twin("float16")
    x = twin.input((4, 8, 9, 9), layout="nhwc", min_batch=1)
    y = twin.apply("relu", twin.apply("add", twin.batch_norm(twin.conv(x, 8, 3)), x))
    y = twin.concat([twin.pool(y, "max", 3, 2, 1), twin.pool(y, "avg", 3, 2, 1, count_include_pad=False)])
    twin.output(y)
    twin.output(twin.bias(twin.linear(twin.flatten(y), 8)))
    return twin


TWIN = network()
BIAS = list(TWIN.constants)[-1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    with tuner.Model(TWIN.graph, buckets=[2], cache=folder / "cache", budget=0.05) as model:
        with pytest.raises(tuner.InputError, match="input1, input2"):
            model.run(images())
        for number, (name, array) in enumerate(TWIN.constants.items()):
            model.set_constant(name, torch.from_numpy(array).cuda() if number % 2 else array)
        check(model.run(images()))
        model.save(folder / "small.model")
    return folder / "small.model"


@pytest.fixture
def model(saved):
    with tuner.Model.load(saved, on_miss="error") as model:
        yield model


def images(rows=slice(None)):
    return torch.from_numpy(TWIN.inputs["input0"][rows]).cuda().contiguous(memory_format=torch.channels_last)


def spoilt(rows=4):
    """Outputs full of NaNs, in the graph's layouts."""
    first, second = (
        torch.full((rows, *e.shape[1:]), torch.nan).half().cuda() for e in TWIN.expected.values()
    )
    return {"output0": first.contiguous(memory_format=torch.channels_last), "output1": second}


def check(run, rows=slice(None), added=0):
    for name, expected in TWIN.expected.items():
        found = run[name].cpu().numpy() if torch.is_tensor(run[name]) else run[name]
        assert found.shape == expected[rows].shape
        np.testing.assert_allclose(found, expected[rows] + added * (name == "output1"), atol=0.02, rtol=0.01)


@pytest.mark.parametrize("graph_mode", [False, True])
def test_every_batch_is_right_and_stays_inside_its_arrays(model, graph_mode):
    assert (model.input_names, model.num_outputs, model.buckets) == (("input0",), 2, (2, 4))
    assert model.max_output_shapes["output1"] == (4, 8) and model.output_dtypes["output1"] == "float16"
    held = []  # so that every run has new pointers
    for start, stop in [(0, 4), (1, 2), (1, 4), (2, 4), (0, 1), (0, 4), (0, 3)]:
        held.append((images(slice(start, stop)), spoilt()))
        run = model.run(*held[-1], graph_mode=graph_mode)
        check(run, slice(start, stop))
        assert run.shapes["output1"] == (stop - start, 8)
        assert all(array[stop - start :].isnan().all() for array in held[-1][1].values())


def test_arrays_may_be_in_any_layout_and_on_the_host(model):
    given = {name: array.contiguous() for name, array in spoilt().items()}
    assert model.run(images().contiguous(), given)["output0"] is given["output0"]
    check(given)
    host = {name: np.zeros(array.shape, np.float16) for name, array in TWIN.expected.items()}
    model.run(images().cpu().pin_memory(), host)
    check(host)
    for run in (model.run(TWIN.inputs), model.run_with_outputs_on_host([images()], sync=False).wait()):
        assert isinstance(run["output0"], np.ndarray)
        check(run)
    for arguments, message in [
        (({},), "no array was passed for input0"),
        (({"input0": images(), "x": images()},), "no input 'x'"),
        ((torch.cat([images()] * 2),), "from 1 to 4"),
        ((images().float(),), "dtype float32"),
        ((images(), spoilt(3)), "output0 has shape"),
        ((images(), None, "default"), "stream must be"),
    ]:
        with pytest.raises(tuner.InputError, match=message):
            model.run(*arguments)


def test_arrays_like_earlier_ones_skip_only_the_checks_that_cannot_differ(model):
    for graph_mode in (False, True):
        for rows in (slice(0, 1), slice(1, 2), slice(0, 2), slice(2, 4)):
            check(model.run(images(rows), spoilt(rows.stop - rows.start), graph_mode=graph_mode), rows)
            check(model.run(images(rows), graph_mode=graph_mode), rows)
            check(model.run(images(rows).contiguous(), spoilt(), graph_mode=graph_mode), rows)
    assert len(model._ports.usable) == 4
    assert isinstance(model.run_with_outputs_on_host(images(rows))["output1"], np.ndarray)
    outputs = spoilt(2)
    outputs["output1"] = outputs["output0"].as_strided((2, 8), (8, 1))
    with pytest.raises(tuner.InputError, match="overlap"):
        model.run(images(rows), outputs)


def test_a_thread_without_a_context_is_left_without_one(model):
    x, outputs = images(), spoilt()

    def run_alone():
        model.run(x, outputs, sync=False, graph_mode=True).wait()
        return int(call("cuCtxGetCurrent"))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_alone).result() == 0
    check(outputs)


def test_cupy_arrays_managed_memory_and_a_cupy_capture(model, monkeypatch):
    import cupy

    moved, prefetch = [], transfer.prefetch
    monkeypatch.setattr(
        transfer, "prefetch", lambda ranges, *to: (moved.extend(ranges), prefetch(ranges, *to))
    )
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        x = cupy.asarray(np.ascontiguousarray(TWIN.inputs["input0"].transpose(0, 2, 3, 1))).transpose(
            0, 3, 1, 2
        )
    model.run(x)
    outputs = dict(model.run(x))
    assert moved == [(x.data.ptr, x.nbytes)] * 2
    check({name: array.get() for name, array in outputs.items()})
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for array in outputs.values():
            array.fill(0)
        stream.begin_capture()
        model.run(x, outputs, sync=False)
        stream.end_capture().launch(stream)
        stream.synchronize()
    check({name: array.get() for name, array in outputs.items()})


@pytest.mark.parametrize("graph_mode", [False, True])
@pytest.mark.parametrize("kind", ["legacy", "per_thread", "non_blocking"])
def test_a_run_is_ordered_with_the_callers_work_and_with_other_runs(model, kind, graph_mode):
    makers = {"legacy": torch.cuda.default_stream, "per_thread": lambda: torch.cuda.ExternalStream(2)}
    stream, second, third = makers.get(kind, torch.cuda.Stream)(), torch.cuda.Stream(), torch.cuda.Stream()
    source, late, outputs, copies, others = images(), torch.zeros_like(images()), spoilt(), spoilt(), spoilt()
    model.run(source, graph_mode=graph_mode)
    torch.cuda._sleep(1)  # loads its kernel
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(source)
    run = model.run(late, outputs, stream, sync=False, graph_mode=graph_mode)
    assert not run.query()
    run.make_stream_wait(second)
    with torch.cuda.stream(second):
        for name in outputs:
            copies[name].copy_(outputs[name])
    model.run(source, others, third, graph_mode=graph_mode)
    assert run.query(), "the one runtime served a later run first"
    second.synchronize()
    check(copies)
    check(others)


def test_a_new_constant_reaches_captured_graphs_but_not_runs_in_flight(model):
    x, outputs, stream, graph = images(), spoilt(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    model.run(x, graph_mode=True)
    with torch.cuda.graph(graph, stream=stream):
        with pytest.raises(tuner.InputError, match="sync=False"):
            model.run(x, outputs)
        model.run(x, outputs, sync=False, graph_mode=True)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        earlier = model.run(x, sync=False, graph_mode=True)
    model.set_constant(BIAS, TWIN.constants[BIAS] + np.float16(1))
    check(earlier.wait())
    check(model.run(x, graph_mode=True), added=1)
    with pytest.raises(tuner.InputError, match="shape"):
        model.set_constants({BIAS: TWIN.constants[BIAS], "input1": np.zeros(3, np.float16)})
    model.close()
    graph.replay()
    check(outputs, added=1)
    for use in (lambda: model.run(x), lambda: model.set_constants({}), lambda: model.save("never")):
        with pytest.raises(tuner.InputError, match="closed"):
            use()


def test_threads_share_runtimes_and_allocate_nothing(saved):
    lines = []
    allocator = tuner.TrackingAllocator("torch", lines.append)
    with tuner.Model.load(saved, 2, allocator, on_miss="error") as model:
        allocations = allocator.allocations
        work = [(slice(n, n + 1), images(slice(n, n + 1)), spoilt(1), torch.cuda.Stream()) for n in range(4)]
        torch.cuda.synchronize()

        def serve(rows, x, outputs, stream):
            with torch.cuda.stream(stream):
                for turn in range(50):
                    check(model.run(x, outputs, sync=turn % 3 > 0, graph_mode=turn % 2).wait(), rows)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, *zip(*work, strict=True)))
        timed = model.benchmark(images(), 5, 3, unique_stream_per_thread=True, graph_mode=True)
        assert timed.runs == 15 and 0 < timed.median_us <= timed.p99_us < 1e6 * timed.elapsed_s
        assert (allocator.allocations, allocator.current_bytes) == (allocations, model.device_bytes)
    assert allocator.current_bytes == 0
    assert any("input0 to the arena" in line for line in lines)


def test_running_out_of_memory_leaks_nothing_and_spoils_nothing(saved):
    class Rationed(tuner.TrackingAllocator):
        left = 2

        def allocate(self, size_bytes, device, stream):
            self.left -= 1
            return super().allocate(size_bytes if self.left >= 0 else 2**42, device, stream)

    allocator = Rationed()
    with pytest.raises(tuner.OutOfMemoryError):
        tuner.Model.load(saved, 2, allocator)
    assert allocator.current_bytes == 0
    allocator.left = 2
    with tuner.Model.load(saved, 1, allocator) as model:
        x, outputs = images(), spoilt()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.mul_(1)
            with pytest.raises(tuner.OutOfMemoryError):
                model.run(x, outputs, sync=False)
        check(model.run(x))


def test_loading_without_trust_and_on_another_platform(saved, tmp_path):
    record, path = read_model(saved), tmp_path / "changed.model"
    write_model(
        path, replace(record, kernels={n: replace(k, code=b"junk") for n, k in record.kernels.items()})
    )
    with tuner.Model.load(path, trust=False, on_miss="error") as model:
        check(model.run(images()))

    other = replace(record.platform, libraries=replace(record.platform.libraries, cudnn="9.0.0"))
    entries = (replace(entry, key=replace(entry.key, platform=other)) for entry in record.decoded_entries())
    write_model(path, replace(record, platform=other, entries=tuple(map(encode, entries))))
    with pytest.raises(tuner.CacheMissError, match=r"9\.0\.0"):
        tuner.Model.load(path, on_miss="error")
    with tuner.Model.load(path, on_miss="error", cache=saved.parent / "cache") as model:
        check(model.run(images()))


def test_a_model_of_untuned_plans_is_saved_as_one(tmp_path):
    with tuner.Model(TWIN.graph, buckets=[2], on_miss="heuristic") as model:
        for name, array in TWIN.constants.items():
            model.set_constant(name, array)
        model.save(tmp_path / "untuned.model")
    with tuner.Model.load(tmp_path / "untuned.model", trust=False, on_miss="error") as model:
        check(model.run(images()))
        assert "untuned plan" in str(model.summary())


def test_a_new_process_neither_searches_nor_compiles_and_exits_with_the_model_open(saved, tmp_path):
    np.save(tmp_path / "x.npy", TWIN.inputs["input0"])
    script = f"""
import sys, numpy, tuner
model = tuner.Model.load({os.fspath(saved)!r}, on_miss="error")
numpy.savez("y.npz", **model.run(numpy.load("x.npy"), graph_mode=True))
model.run(numpy.load("x.npy"), sync=False, graph_mode=True)
assert not {{"optuna", "typer", "tuner.tuning.searches", "tuner.providers.kernels"}} & set(sys.modules)
"""
    root = os.path.dirname(os.path.dirname(tuner.__file__))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([root, *filter(None, sys.path)])}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0 and b"Exception" not in done.stderr, done.stderr.decode()
    check(np.load(tmp_path / "y.npz"))
