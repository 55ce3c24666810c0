"""Engines, their knobs, and engine configs."""

from collections.abc import Mapping

from msgspec import Struct


class Knob(Struct, frozen=True):
    """An advertised range (`maximum` is inclusive), and the `values` in it that a search may pick."""

    name: str
    minimum: int
    maximum: int
    stride: int
    values: tuple[int, ...] = ()


class Engine(Struct, frozen=True):
    """An engine that applies to a stage. Knob and note names are the frontend's, such as `TILE_SIZE`."""

    id: int
    knobs: tuple[Knob, ...] = ()
    numerical_notes: tuple[str, ...] = ()
    behavior_notes: tuple[str, ...] = ()

    @property
    def runtime_compiled(self) -> bool:
        return "RUNTIME_COMPILATION" in self.behavior_notes


class EngineConfig(Struct, frozen=True, order=True, array_like=True):
    """An engine with its knob choices, sorted by name. A knob that is left out keeps cuDNN's default."""

    engine: int
    knobs: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, engine: int, knobs: Mapping[str, int]) -> "EngineConfig":
        return cls(engine, tuple(sorted(knobs.items())))

    def __str__(self) -> str:
        return " ".join([f"engine {self.engine}", *(f"{name}={value}" for name, value in self.knobs)])
