"""Runtimes, each of which serves one call at a time, and the queue in which calls wait for them."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

from tuner.cuda.driver import CapturedGraph, call, private_stream
from tuner.cuda.events import Event
from tuner.errors import InputError
from tuner.model.network import Bucket
from tuner.providers.cudnn.handles import Handle
from tuner.runtime.allocators import Allocator, Block
from tuner.runtime.captures import unloading

# cuDNN's handles are never destroyed, so those of closed models serve the next ones.
_spare_handles: defaultdict[int, list[Handle]] = defaultdict(list)


class Runtime:
    """A handle, and one block for the arena and the workspace. Use it with its device current."""

    def __init__(self, allocator: Allocator, size_bytes: int, ordinal: int) -> None:
        self._ordinal = ordinal
        self.block = Block(allocator, size_bytes, ordinal)
        try:
            self.handle = _spare_handles[ordinal].pop()
        except IndexError:
            self.handle = Handle(ordinal)
        self.stream: int | None = None  # that of its last run
        self._graphs: dict[Bucket, CapturedGraph] = {}
        # The runs that may still be in flight, each with what must live until it has ended.
        self._flights: deque[tuple[Event, Sequence[object]]] = deque()

    def begin(self, stream: int) -> None:
        """Have `stream` wait for the last run, which may be using the memory on another stream."""
        while self._flights and self._flights[0][0].done():
            self._flights.popleft()
        if self._flights:
            self._flights[-1][0].hold_back(stream)
        self.stream = stream

    def end(self, stream: int, kept: Sequence[object]) -> Event:
        event = Event(stream)
        self._flights.append((event, kept))
        return event

    def replay(self, bucket: Bucket, stream: int) -> None:
        """Run a bucket on the arena's own inputs and outputs, from a CUDA graph after the first time."""
        if graph := self._graphs.get(bucket):
            graph.launch(stream)
            return
        # The first launch loads kernels, which is best kept out of a capture.
        bucket.launch(self.block.pointer, stream, self.handle)
        # Capturing on a stream of our own lets the caller's be any, the legacy one included.
        with private_stream(self._ordinal) as own:
            with unloading:
                graph = CapturedGraph(own, lambda: bucket.launch(self.block.pointer, own, self.handle))
            graph.instantiate(own)
            call("cuStreamSynchronize", own)
        self._graphs[bucket] = graph

    def drain(self) -> None:
        if self._flights:
            self._flights[-1][0].wait()
            self._flights.clear()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self._graphs.clear()
            self.block.free()
            _spare_handles[self._ordinal].append(self.handle)


class Runtimes:
    """Hands runtimes to callers in the order in which they ask."""

    def __init__(self, runtimes: Sequence[Runtime]) -> None:
        self.closed = False
        self._count = len(runtimes)
        self._idle = list(runtimes)
        self._waiting: deque[SimpleQueue[Runtime]] = deque()
        self._lock = threading.Lock()
        self._gathering = threading.Lock()

    def take(self, stream: int | None = None) -> Runtime:
        with self._lock:
            if self._idle:
                # One that last ran on this stream holds nothing up that the stream would not.
                place = next((n for n, each in enumerate(self._idle) if each.stream == stream), 0)
                return self._idle.pop(place)
            turn: SimpleQueue[Runtime] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:  # such as KeyboardInterrupt, which must not lose a runtime
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self.give(turn.get())
            raise

    def give(self, runtime: Runtime) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(runtime)
            else:
                self._idle.append(runtime)

    @contextmanager
    def all(self) -> Iterator[list[Runtime]]:
        """Every runtime, once the calls that came first have returned."""
        with self._gathering, ExitStack() as stack:
            runtimes = []
            for _ in range(self._count):
                runtimes.append(self.take())
                stack.callback(self.give, runtimes[-1])
            yield runtimes

    def check_open(self) -> None:
        if self.closed:
            raise InputError("the model is closed; build or load it again")
