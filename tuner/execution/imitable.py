"""A library's stage, which gives way to an imitation of it once a launch may be captured."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tuner.cuda.imitation import Launch, imitation
from tuner.cuda.nodes import UnreadableError
from tuner.errors import CudaError
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.tensor import BLOCK_ALIGNMENT_BYTES
from tuner.providers.protocol import LoadedStage

_studying = ContextVar("studying", default=False)
_log = logging.getLogger("tuner")


@contextmanager
def studying() -> Iterator[None]:
    """The stages that are launched inside are also captured, on a private stream, if they never were."""
    token = _studying.set(True)
    try:
        yield
    finally:
        _studying.reset(token)


class ImitableStage:
    def __init__(self, stage: LoadedStage, ordinal: int) -> None:
        self.workspace_bytes = stage.workspace_bytes
        self._stage, self._ordinal = stage, ordinal
        self._steps: Sequence[Launch] | None = None  # none at all if it cannot be imitated

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: Any = None) -> None:
        if steps := self._steps:
            addresses = [*pointers, workspace]
            try:
                for step in steps:
                    step(addresses, stream)
                return
            except CudaError:  # as when another plan has lowered a shared kernel's limit of shared memory
                self._steps = ()
        self._stage.launch(pointers, workspace, stream, handle)
        if steps is None and _studying.get():
            self._steps = self._imitated(pointers, workspace, handle)

    def _imitated(self, pointers: list[int], workspace: int, handle: Any) -> Sequence[Launch]:
        def launch(addresses: Sequence[int], stream: int) -> None:
            self._stage.launch(list(addresses[:-1]), addresses[-1], stream, handle)

        addresses = [*pointers, workspace if self.workspace_bytes else 0]
        alignments_bytes = [*[ALIGNMENT_BYTES] * len(pointers), BLOCK_ALIGNMENT_BYTES]
        try:
            return imitation(launch, addresses, alignments_bytes, self._ordinal)
        except (UnreadableError, CudaError) as error:
            _log.debug("a stage is launched by its library: %s", error)
            return ()
