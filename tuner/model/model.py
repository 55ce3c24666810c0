"""The model container."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from tuner.cuda.driver import on_device, primary_context, private_stream
from tuner.errors import InputError, TunerError
from tuner.graphs.arguments import flag, integer
from tuner.graphs.batches import bucket_sizes
from tuner.graphs.builder import Graph
from tuner.graphs.describe import describe
from tuner.graphs.dtypes import numpy_dtype
from tuner.graphs.importer import Imported, Size, import_file
from tuner.graphs.model.schedule import Schedule, schedule
from tuner.graphs.tensor import Shape
from tuner.knob_spaces.trials import Trial
from tuner.model.benchmark import Benchmark, time_threads
from tuner.model.file import VERSION, FilePath, SavedModel, is_saved_model, read_model, write_model
from tuner.model.host import host_copy
from tuner.model.network import folded_weights
from tuner.model.parts import Parts, inherited_limits, is_scheduled_as_released, is_tuned_as_released
from tuner.model.ports import FIXED, Arrays, Ports, by_name
from tuner.model.run import Run
from tuner.model.server import Server
from tuner.model.summary import Summary, summarize
from tuner.model.transfer import leading_library
from tuner.model.untuned import Fuses
from tuner.providers.platform import current_ordinal, libraries
from tuner.runtime.allocators import Allocator, resolve_allocator
from tuner.runtime.captures import tidy
from tuner.settings import Settings, resolve
from tuner.thread_pool import ThreadPool


class Model:
    """A graph of many operations, served from tuned plans. Any thread may use it.

    Args:
        graph: What to compute. Later changes to it do not reach the model.
        num_runtimes: How many calls may run at once; more wait their turn.
        allocator: "async" (the default), "cupy", "torch" or an Allocator, for the weights and arenas.
        buckets: The batch sizes to tune, besides the largest. By default, the powers of two in the range.
        device: The GPU's ordinal; by default the current one.
        settings: Arguments of `configure`, such as `budget` or `on_miss`, for this model alone.
    """

    def __init__(
        self,
        graph: Graph,
        num_runtimes: int = 1,
        allocator: Allocator | str | None = None,
        *,
        buckets: Sequence[int] | None = None,
        device: int | None = None,
        **settings: Any,
    ) -> None:
        if not isinstance(graph, Graph):
            raise InputError(f"graph must be a tuner.Graph, not a {type(graph).__name__}")
        self._build(graph, num_runtimes, allocator, buckets, device, resolve(**settings))

    @classmethod
    def from_onnx(
        cls,
        path: FilePath,
        dims: Mapping[str, Size] | None = None,
        dtype: Any = None,
        *,
        batch: Size | None = None,
        num_runtimes: int = 1,
        allocator: Allocator | str | None = None,
        buckets: Sequence[int] | None = None,
        device: int | None = None,
        **settings: Any,
    ) -> Self:
        """The model in an ONNX file, with its weights set. What is not supported is refused before tuning.

        Args:
            dims: A number for each symbolic size, by its name. The batch's may be a range: (least, largest).
            dtype: What to compute in, such as "float16". Inputs and outputs keep the file's dtypes.
            batch: The batch's size or range, whatever the file calls it.

        The other arguments are those of `Model`.
        """
        resolve(**settings)  # a misspelt one is reported before a long import
        imported = import_file(path, dims, batch, dtype)
        return cls._from_imported(
            imported, num_runtimes, allocator, buckets=buckets, device=device, **settings
        )

    @classmethod
    def _from_imported(cls, imported: Imported, *arguments: Any, **options: Any) -> Self:
        model = cls(imported.graph, *arguments, **options)
        model._notes = imported.notes
        model.set_constants(imported.constants)
        return model

    @classmethod
    def load(
        cls,
        path: FilePath,
        num_runtimes: int = 1,
        allocator: Allocator | str | None = None,
        *,
        trust: bool = True,
        device: int | None = None,
        **settings: Any,
    ) -> Self:
        """A model that `save` wrote. Plans for another device or library version follow `on_miss`.

        The file holds native code. With `trust=False` none of it is loaded: the plans are checked, and
        compiled again from their engines and knobs.
        """
        flag("trust", trust)
        resolved = resolve(**settings)
        with ThreadPool() as pool:
            reading = pool.submit(_read, path)
            if isinstance(path, str | os.PathLike) and is_saved_model(os.fspath(path)):
                _start_gpu(device)
        saved, graph, constants = reading.result()
        resolved = replace(resolved, limits=inherited_limits(saved.limits, resolved.limits, settings))
        model = cls.__new__(cls)
        buckets = saved.buckets or None
        model._build(graph, num_runtimes, allocator, buckets, device, resolved, saved, trust, constants)
        return model

    def _build(
        self,
        graph: Graph,
        num_runtimes: int,
        allocator: Allocator | str | None,
        buckets: Sequence[int] | None,
        device: int | None,
        settings: Settings,
        saved: SavedModel | None = None,
        trust: bool = True,
        constants: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._num_runtimes = integer("num_runtimes", num_runtimes, least=1)
        self._notes = saved.notes if saved else ()
        self._json, self._buckets = graph.to_json(), bucket_sizes(graph.batch_sizes, buckets)
        graphs = {size: graph.with_batch(size) for size in self._buckets} or {FIXED: graph}
        source = resolve_allocator(allocator)
        self._ordinal = _ordinal_of(device)

        def scheduler(fuses: Fuses) -> dict[int, Schedule]:
            return {size: schedule(each, fuses, self._version) for size, each in graphs.items()}

        with on_device(self._ordinal):
            self._version = saved.version if saved else VERSION
            if not saved and is_tuned_as_released(graphs.values(), settings, self._ordinal):
                self._version = 1
            self._parts = Parts(scheduler, settings, self._ordinal, saved, trust)
        schedules = self._parts.schedules
        self._ports = ports = Ports(graph, schedules)
        self._constants = {name: t for name, t in graph.input_tensors.items() if name not in ports.inputs}
        names, given = tuple(self._constants), by_name("constant", constants or {}, self._constants, True)
        folded = saved.folded if saved and trust else {}
        self._server = Server(
            schedules, ports, self._parts, names, self._num_runtimes, source, self._ordinal, given, folded
        )
        # At exit the driver may be gone, and the process gives everything back anyway.
        weakref.finalize(self, _close_dropped, self._server).atexit = False

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs that a run takes, which are those that are not constant."""
        return tuple(self._ports.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self._ports.outputs)

    @property
    def constant_names(self) -> tuple[str, ...]:
        return tuple(self._constants)

    @property
    def num_inputs(self) -> int:
        return len(self._ports.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self._ports.outputs)

    @property
    def input_dtypes(self) -> dict[str, str]:
        return {name: tensor.dtype for name, tensor in self._ports.inputs.items()}

    @property
    def max_input_shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._ports.inputs.items()}

    @property
    def output_dtypes(self) -> dict[str, str]:
        return {name: tensor.dtype for name, tensor in self._ports.outputs.items()}

    @property
    def max_output_shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._ports.outputs.items()}

    @property
    def num_runtimes(self) -> int:
        return self._num_runtimes

    @property
    def buckets(self) -> tuple[int, ...]:
        """The batch sizes that have plans of their own; empty where the shapes are fixed."""
        return self._buckets

    @property
    def device(self) -> int:
        return self._ordinal

    @property
    def device_bytes(self) -> int:
        """What the open model holds: its weights, and each runtime's arena and workspace."""
        return self._server.weight_bytes + self._num_runtimes * self._server.runtime_bytes

    @property
    def winners(self) -> list[tuple[str, Trial]]:
        """Each distinct problem in words, with the candidate that runs it."""
        return [(describe(problem), entry.winner) for problem, entry in self._parts.entries.items()]

    def summary(self, batch: int | None = None) -> Summary:
        """What a run does, and what runs each part: at this batch size, or else at the largest.

        Its `notes` say what runs dequantised or unfused, and why.
        """
        sizes, parts = self._ports.batch_sizes, self._parts
        if batch is not None and integer("batch", batch, least=1) not in (sizes or ()):
            way_out = f"from {sizes[0]} to {sizes[-1]}" if sizes else "left out, as the shapes are fixed"
            raise InputError(f"batch is {batch}, but must be {way_out}")
        bucket = max(parts.schedules) if batch is None else self._ports.at(batch)[0]
        planned = parts.schedules[bucket]
        return summarize(
            planned, parts.entries, (*self._notes, *(parts.untuned.notes if planned.notes else ()))
        )

    def set_constant(self, name: str, array: Any) -> None:
        """Copy a constant's value from the host or a device. Runs that have begun use the old value."""
        if not isinstance(name, str):
            raise InputError(f"name must be a constant's name, not a {type(name).__name__}")
        self.set_constants({name: array})

    def set_constants(self, arrays: Mapping[str, Any]) -> None:
        """Set several constants at once: no run sees only some of them, and a bad one changes nothing."""
        server = self._open()
        if not isinstance(arrays, Mapping):
            raise InputError(
                f"arrays must map the constants' names to arrays, not be a {type(arrays).__name__}"
            )
        named = by_name("constant", arrays, self._constants, partial=True)
        server.set_constants({name: host_copy(name, a, self._constants[name]) for name, a in named.items()})

    def run(
        self,
        inputs: Arrays,
        outputs: Arrays | None = None,
        stream: Any = None,
        sync: bool = True,
        graph_mode: bool = False,
    ) -> Run:
        """Compute the outputs.

        Args:
            inputs: Arrays by name, or in the order of `input_names`.
            outputs: Arrays to write to, which may have room for a larger batch. Those left out are made.
            stream: By default, the current stream of the first device array's library.
            sync: Return only once the outputs are ready.
            graph_mode: Replay a CUDA graph, which each runtime captures once for each bucket.
        """
        return self._open().run(self._given(inputs, outputs), stream, sync, graph_mode)

    def run_with_outputs_on_host(
        self,
        inputs: Arrays,
        outputs: Arrays | None = None,
        stream: Any = None,
        sync: bool = True,
        graph_mode: bool = False,
    ) -> Run:
        """As `run`, but the outputs that it makes are NumPy arrays in pinned memory."""
        return self._open().run(self._given(inputs, outputs), stream, sync, graph_mode, to_host=True)

    def benchmark(
        self,
        inputs: Arrays,
        count: int = 100,
        num_threads: int = 1,
        unique_stream_per_thread: bool = False,
        graph_mode: bool = False,
    ) -> Benchmark:
        """Time `count` runs on each of `num_threads` threads, after every runtime has been warmed up."""
        server, given = self._open(), self._given(inputs, None)
        count, num_threads = integer("count", count, least=1), integer("num_threads", num_threads, least=1)
        # These runs also wait for the inputs, which the threads' own streams would not.
        arrays = [given | dict(server.run(given, None, True, False)) for _ in range(num_threads)]
        with server.runtimes.all() as runtimes:
            for runtime in runtimes * 2:
                server.run(arrays[0], None, True, graph_mode, runtime=runtime)
        with on_device(self._ordinal), ExitStack() as borrowed:
            shared = leading_library(given).stream(self._ordinal)
            streams = [
                borrowed.enter_context(private_stream(self._ordinal)) if unique_stream_per_thread else shared
                for _ in arrays
            ]
            pairs = zip(arrays, streams, strict=True)
            return time_threads([partial(server.run, *pair, True, graph_mode) for pair in pairs], count)

    def save(self, path: FilePath) -> None:
        """Write the graph, the constants that are set, and the plans with their code, as one file."""
        constants, parts = self._open().constants, self._parts
        version = (
            1 if is_scheduled_as_released(Graph.from_json(self._json), parts.schedules) else self._version
        )
        saved = SavedModel(
            self._json,
            self._buckets,
            {name: array.reshape(-1).view(np.uint8).data for name, array in constants.items()},
            parts.platform,
            parts.limits,
            parts.encoded_entries(),
            parts.untuned.binaries,
            version,
            parts.untuned.unfused,
            self._notes,
            folded_weights(parts.schedules, constants) if version > 1 else {},
        )
        write_model(path, saved)

    def close(self) -> None:
        """Wait for the runs that have begun, and give the memory back. Closing again does nothing."""
        self._server.close()
        with on_device(self._ordinal):
            tidy()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._server.runtimes.closed else f"on GPU {self._ordinal}"
        return f"<Model {list(self.input_names)} -> {list(self.output_names)}, {state}>"

    def _open(self) -> Server:
        self._server.runtimes.check_open()
        return self._server

    def _given(self, inputs: Arrays, outputs: Arrays | None) -> dict[str, Any]:
        given = by_name("input", inputs, self._ports.inputs)
        if outputs is not None:
            given |= by_name("output", outputs, self._ports.outputs, partial=True)
        return given


def _read(path: FilePath) -> tuple[SavedModel, Graph, dict[str, np.ndarray]]:
    saved = read_model(path)
    graph, constants = Graph.from_json(saved.graph), {}
    declared = graph.input_tensors
    for name, data in saved.constants.items():
        if name not in declared or len(data) != declared[name].size_bytes:
            raise InputError(f"the constant {name!r} in {path} does not fit the graph; save the model again")
        tensor = declared[name]
        constants[name] = np.frombuffer(data, numpy_dtype(tensor.dtype)).reshape(tensor.shape)
    return saved, graph, constants


def _ordinal_of(device: int | None) -> int:
    return current_ordinal() if device is None else integer("device", device, least=0)


def _start_gpu(device: int | None) -> None:
    """What fails here fails again as the model is built, after any fault of the file has been reported."""
    with suppress(TunerError):
        primary_context(_ordinal_of(device))
        libraries()


def _close_dropped(server: Server) -> None:
    with suppress(TunerError):  # after a fatal CUDA error there is nothing left to free
        server.close()
