"""What earlier searches taught: how long engines take to compile, and which of their configs do well."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from tuner.knob_spaces.engines import EngineConfig
from tuner.search import policy


class Experience:
    """It belongs to one platform. It changes what is tried first, and never stands in for a trial."""

    def __init__(self) -> None:
        self.warm: set[str | None] = (
            set()
        )  # compilers whose processes have started, which the first compiles await
        self._compile_s: dict[Hashable, float] = {}
        self.votes: defaultdict[Hashable, Counter[EngineConfig]] = defaultdict(Counter)  # by family of stage

    def compile_s(self, engine: Hashable) -> float:
        return self._compile_s.get(engine, policy.COMPILE_S)

    def compiled(self, engine: Hashable, seconds: float) -> None:
        known_s = self._compile_s.get(engine, seconds)
        self._compile_s[engine] = min(seconds, known_s + (seconds - known_s) * policy.RISE)

    def favourites(self, family: Hashable) -> list[EngineConfig]:
        return [config for config, _ in self.votes.get(family, Counter()).most_common(policy.FAVOURITES)]

    def fade(self) -> None:
        self._compile_s = {engine: seconds * policy.FADING for engine, seconds in self._compile_s.items()}
