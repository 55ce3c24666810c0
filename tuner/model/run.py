"""What a run of a model gives back."""

from collections.abc import Iterator, Mapping
from typing import Any

from tuner.cuda.driver import on_device
from tuner.cuda.events import Event
from tuner.cuda.streams import resolve_stream
from tuner.errors import InputError
from tuner.graphs.tensor import Shape


class Run(Mapping[str, Any]):
    """A run's outputs by name. After `sync=False` they are ready only for later work on the run's stream."""

    def __init__(self, outputs: dict[str, Any], event: Event | None, ordinal: int) -> None:
        self._outputs, self._event, self._ordinal = outputs, event, ordinal

    def __getitem__(self, name: str) -> Any:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"<Run with outputs {self.shapes}>"

    @property
    def shapes(self) -> dict[str, Shape]:
        """The outputs' shapes at this run's batch size."""
        return {name: tuple(array.shape) for name, array in self._outputs.items()}

    def query(self) -> bool:
        """Whether the outputs are ready. It does not block."""
        with on_device(self._ordinal):
            return self._ending().done()

    def wait(self) -> "Run":
        """Block until the outputs are ready."""
        with on_device(self._ordinal):
            self._ending().wait()
        return self

    def make_stream_wait(self, stream: Any) -> None:
        """Hold back what is queued on `stream` from now on until the outputs are ready. It does not block."""
        event, number = self._ending(), resolve_stream(stream, self._ordinal)
        with on_device(self._ordinal):
            event.hold_back(number)

    def _ending(self) -> Event:
        if self._event is None:
            raise InputError(
                "this run was captured, so it has no end of its own; wait for your graph's stream"
            )
        return self._event
