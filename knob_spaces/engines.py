"""Engines, their knobs, and engine configs."""

from collections.abc import Mapping, Sequence
from math import prod

from msgspec import Struct

from tuner.graphs.errors import InputError


class Knob(Struct, frozen=True):
    """An advertised range (`maximum` is inclusive), and the `values` in it that a search may pick."""

    name: str
    minimum: int
    maximum: int
    stride: int
    values: tuple[int, ...] = ()

    @property
    def advertised(self) -> range:
        return range(self.minimum, self.maximum + 1, max(self.stride, 1))

    @property
    def choices(self) -> Sequence[int]:
        """The chosen values, or the whole range while none are chosen."""
        return self.values or self.advertised

    def __str__(self) -> str:
        return f"{self.name}={format_values(self.choices)}"


class Engine(Struct, frozen=True):
    """An engine that applies to a stage. Knob and note names are the frontend's, such as `TILE_SIZE`."""

    id: int
    knobs: tuple[Knob, ...] = ()
    numerical_notes: tuple[str, ...] = ()
    behavior_notes: tuple[str, ...] = ()

    @property
    def runtime_compiled(self) -> bool:
        return "RUNTIME_COMPILATION" in self.behavior_notes

    @property
    def size(self) -> int:
        """The combinations of its knobs' choices."""
        return prod(len(knob.choices) for knob in self.knobs)

    def has_knob(self, name: str) -> bool:
        return any(knob.name == name for knob in self.knobs)

    def knob(self, name: str) -> Knob:
        for knob in self.knobs:
            if knob.name == name:
                return knob
        known = ", ".join(map(str, self.knobs))
        raise InputError(f"engine {self.id} has no knob {name}; it has {known or 'no knobs'}")

    def __str__(self) -> str:
        notes = ", ".join(self.numerical_notes + self.behavior_notes)
        return " ".join([f"engine {self.id}", *map(str, self.knobs), *([f"[{notes}]"] if notes else [])])


class EngineConfig(Struct, frozen=True, order=True, array_like=True):
    """An engine with its knob choices, sorted by name. A knob that is left out keeps cuDNN's default."""

    engine: int
    knobs: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, engine: int, knobs: Mapping[str, int]) -> "EngineConfig":
        return cls(engine, tuple(sorted(knobs.items())))

    def get(self, name: str) -> int | None:
        return next((value for knob, value in self.knobs if knob == name), None)

    def changed(self, name: str, value: int) -> "EngineConfig":
        return EngineConfig.of(self.engine, {**dict(self.knobs), name: value})

    def __str__(self) -> str:
        return " ".join([f"engine {self.engine}", *(f"{name}={value}" for name, value in self.knobs)])


def format_values(values: Sequence[int]) -> str:
    """Ascending integers in short: `0..7`, `2..16 step 2` or `1,2,4..9`."""
    if isinstance(values, range) and len(values) > 2:
        return f"{values[0]}..{values[-1]}" + (f" step {values.step}" if values.step > 1 else "")
    runs: list[list[int]] = []
    for value in values:
        if runs and runs[-1][-1] == value - 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    return ",".join(f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs) or "none"
