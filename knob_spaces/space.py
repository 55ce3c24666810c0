"""The knob space of one stage."""

from msgspec import Struct

from knob_spaces.engines import Engine, EngineConfig


class KnobSpace(Struct, frozen=True):
    """The engines that apply, out of `engine_count`, and cuDNN's two heuristic lists, best first."""

    engine_count: int
    engines: tuple[Engine, ...]
    heuristics: tuple[EngineConfig, ...] = ()
    fallbacks: tuple[EngineConfig, ...] = ()
