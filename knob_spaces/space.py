"""The knob space of one stage, and the ways to restrict it."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tuner.graphs.errors import InputError
from tuner.graphs.stages import Stage
from tuner.knob_spaces.engines import Engine, EngineConfig, Knob, format_values


class KnobSpace(Struct, frozen=True):
    """The engines that apply, out of `engine_count`, and cuDNN's two heuristic lists, best first.

    `pin`, `narrow` and `exclude` give a new space, whose lists keep only the entries still inside it.
    """

    engine_count: int
    engines: tuple[Engine, ...]
    heuristics: tuple[EngineConfig, ...] = ()
    fallbacks: tuple[EngineConfig, ...] = ()

    @property
    def size(self) -> int:
        """The combinations of engine and knob values. Most of them do not build."""
        return sum(engine.size for engine in self.engines)

    def engine(self, id: int) -> Engine:
        id = _integer("an engine id", id)
        for engine in self.engines:
            if engine.id == id:
                return engine
        present = format_values(sorted(engine.id for engine in self.engines))
        if 0 <= id < self.engine_count:
            raise InputError(f"engine {id} is not in this space; its engines are {present}")
        raise InputError(
            f"engine {id} is outside the range 0..{self.engine_count - 1}; this space's engines are {present}"
        )

    def listed(self, engine: int) -> list[EngineConfig]:
        """An engine's entries in the heuristic list and then in the fallback list."""
        return [config for config in self.heuristics + self.fallbacks if config.engine == engine]

    def config(self, engine: int, **knobs: int) -> EngineConfig:
        """One exact config. A knob that is left out keeps cuDNN's default."""
        owner = self.engine(engine)
        values = {name: _integer(name, value) for name, value in knobs.items()}
        for name, value in values.items():
            if not self._offers(owner, name, value):
                owner.knob(name)
                raise _out_of_range(name, value, [owner])
        return EngineConfig.of(owner.id, values)

    def pin(self, engine: int | None = None, **knobs: int) -> "KnobSpace":
        """Keep one engine, or one value of each named knob, or both."""
        values = {name: _integer(name, value) for name, value in knobs.items()}
        return self.narrow(*(() if engine is None else (engine,)), **values)

    def narrow(self, *engines: int, **knobs: int | Iterable[int]) -> "KnobSpace":
        """Keep these engines (all, if none is named) and these values of each named knob.

        An engine that lacks a named knob, or can take none of its values, is dropped.
        """
        kept = [self.engine(id) for id in dict.fromkeys(engines)] or list(self.engines)
        wanted = self._checked(kept, knobs)
        for name, values in wanted.items():
            kept = [
                _with_values(engine, name, offered)
                for engine in kept
                if engine.has_knob(name) and (offered := [v for v in values if self._offers(engine, name, v)])
            ]
        return self._restricted(kept)

    def exclude(self, *engines: int, **knobs: int | Iterable[int]) -> "KnobSpace":
        """Drop these engines, and these values of each named knob from every other engine."""
        dropped = {self.engine(id).id for id in engines}
        kept = [engine for engine in self.engines if engine.id not in dropped]
        for name, values in self._checked(list(self.engines), knobs).items():
            remaining = []
            for engine in kept:
                if not engine.has_knob(name):
                    remaining.append(engine)
                elif left := self._offered(engine, name).difference(values):
                    remaining.append(_with_values(engine, name, left))
            kept = remaining
        return self._restricted(kept)

    def allows(self, config: EngineConfig) -> bool:
        """Whether the engine is here, and each knob with chosen `values` is set to one of them."""
        for engine in self.engines:
            if engine.id == config.engine:
                return all(config.get(knob.name) in knob.values for knob in engine.knobs if knob.values)
        return False

    def __str__(self) -> str:
        head = (
            f"{len(self.engines)} of {self.engine_count} engines, {self.size:,} combinations, "
            f"{len(self.heuristics)} heuristic and {len(self.fallbacks)} fallback entries"
        )
        return "\n".join([head, *(f"  {engine}" for engine in self.engines)])

    def _offers(self, engine: Engine, name: str, value: int) -> bool:
        # The heuristics set values outside the advertised ranges, and a user must be able to repeat them.
        if engine.has_knob(name) and value in engine.knob(name).choices:
            return True
        return any(config.get(name) == value for config in self.listed(engine.id))

    def _offered(self, engine: Engine, name: str) -> set[int]:
        listed = (config.get(name) for config in self.listed(engine.id))
        return {*engine.knob(name).choices, *(value for value in listed if value is not None)}

    def _checked(self, engines: list[Engine], knobs: Mapping[str, Any]) -> dict[str, list[int]]:
        """Each knob's values as a list, every one of which some engine can take."""
        checked = {}
        for name, given in knobs.items():
            values = [_integer(name, v) for v in (given if isinstance(given, Iterable) else [given])]
            if not values:
                raise InputError(f"{name} was given no values; name at least one")
            owners = [engine for engine in engines if engine.has_knob(name)]
            if not owners:
                known = sorted({knob.name for engine in engines for knob in engine.knobs})
                raise InputError(f"no engine here has a knob {name}; they have {', '.join(known) or 'none'}")
            for value in values:
                if not any(self._offers(engine, name, value) for engine in owners):
                    raise _out_of_range(name, value, owners)
            checked[name] = values
        return checked

    def _restricted(self, engines: list[Engine]) -> "KnobSpace":
        if not engines:
            raise InputError("this restriction leaves no engine; print the space to see what it offers")
        space = KnobSpace(self.engine_count, tuple(sorted(engines, key=lambda engine: engine.id)))
        return replace(
            space,
            heuristics=tuple(filter(space.allows, self.heuristics)),
            fallbacks=tuple(filter(space.allows, self.fallbacks)),
        )


def needs_compiling(stage: Stage, space: KnobSpace, config: EngineConfig) -> bool:
    if stage.traits.precompiled:
        return any(engine.id == config.engine and engine.runtime_compiled for engine in space.engines)
    return stage.traits.compiles != "nowhere"


def _integer(name: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, not {value!r}") from None


def _with_values(engine: Engine, name: str, values: Iterable[int]) -> Engine:
    chosen = tuple(sorted(set(values)))
    knobs: Iterable[Knob] = (replace(k, values=chosen) if k.name == name else k for k in engine.knobs)
    return replace(engine, knobs=tuple(knobs))


def _out_of_range(name: str, value: int, owners: list[Engine]) -> InputError:
    ranges = "; ".join(f"engine {e.id} takes {format_values(e.knob(name).choices)}" for e in owners)
    return InputError(f"{name}={value} is out of range: {ranges}")
