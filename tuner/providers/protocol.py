"""What a provider of engines does. What it is like is data, in the `traits` of its stages."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from tuner.cuda.launch import load_cubin
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.space import KnobSpace
from tuner.program import Binary
from tuner.providers.platform import OnDevice


class LoadedStage(Protocol):
    """One thread launches it at a time, with its device current, and perhaps during a capture."""

    workspace_bytes: int

    def launch(self, pointers: list[int], workspace: int, stream: int, handle: Any = None) -> None:
        """Queue the work. `pointers` follows the refs. `handle` is cuDNN's, in place of the thread's own."""


class Provider(OnDevice, ABC):
    """Answers alike for stages of one `stage_key`. A config that it declines raises UnsupportedError."""

    @abstractmethod
    def space(self, stage: Any, leaders: int | None = None) -> KnobSpace:
        """It has no engines for a stage that is declined. It may stop at the first `leaders` heuristics."""

    def engine(self, stage: Any, number: int) -> Engine | None:
        """One engine of the space, if it applies. A provider may have a quicker way to it."""
        return next((engine for engine in self.space(stage).engines if engine.id == number), None)

    @abstractmethod
    def screen(self, stage: Any, config: EngineConfig) -> int:
        """The bytes of workspace that a config needs. Nothing is compiled."""

    @abstractmethod
    def compile(self, stage: Any, config: EngineConfig) -> Binary:
        """Native code to store. It is asked only for the engines that `needs_compiling` names."""

    def load(self, stage: Any, config: EngineConfig, binary: Binary | None) -> LoadedStage:
        """Without a binary, from the config alone. This default serves a provider of cubins."""
        assert self.ordinal is not None
        return load_cubin(binary or self.compile(stage, config), len(stage.refs), self.ordinal)
