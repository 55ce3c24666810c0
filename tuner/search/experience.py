"""What earlier searches taught: how long engines take to compile, and which of their configs do well."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from tuner.graphs.stages import CudnnStage, Stage
from tuner.knob_spaces.engines import EngineConfig

_KERNEL_COMPILE_S = 0.2
_PLAN_COMPILE_S = 0.3  # about the least that cuDNN takes, so that an unknown engine gets its chance
_FADING = 0.95  # for each search, so that an engine that was once slow is tried again in the end
_RISE = 0.25
_FAVOURITES = 6


class Experience:
    """It belongs to one platform. It changes what is tried first, and never stands in for a trial."""

    def __init__(self) -> None:
        self._compile_s: dict[Hashable, float] = {}
        self._votes: defaultdict[Hashable, Counter[EngineConfig]] = defaultdict(Counter)
        self._warm = False

    @property
    def warm(self) -> bool:
        """Whether a cuDNN compile has ever ended. The first ones also wait for their processes to start."""
        return self._warm

    def compile_s(self, kind: Hashable, engine: int) -> float:
        return self._compile_s.get((kind, engine), _PLAN_COMPILE_S if kind else _KERNEL_COMPILE_S)

    def compiled(self, kind: Hashable, engine: int, seconds: float, started_warm: bool) -> None:
        self._warm = True
        if started_warm:
            self._note(kind, engine, seconds)

    def abandoned(self, kind: Hashable, engine: int, seconds: float) -> None:
        """None of an engine's compiles had ended after `seconds`."""
        if seconds > self.compile_s(kind, engine):
            self._note(kind, engine, seconds)

    def _note(self, kind: Hashable, engine: int, seconds: float) -> None:
        # A compile may have queued, or waited for its process to start, so a long one counts for little.
        known_s = self._compile_s.get((kind, engine), seconds)
        self._compile_s[kind, engine] = min(seconds, known_s + (seconds - known_s) * _RISE)

    def favourites(self, kind: Hashable) -> list[EngineConfig]:
        return [config for config, _ in self._votes[kind].most_common(_FAVOURITES)]

    def vote(self, kind: Hashable, configs: Sequence[EngineConfig]) -> None:
        self._votes[kind].update(configs)

    def fade(self) -> None:
        self._compile_s = {key: seconds * _FADING for key, seconds in self._compile_s.items()}


def kind_of(stage: Stage) -> Hashable:
    """Equal for cuDNN stages whose engines are numbered alike, and None for our kernels."""
    if not isinstance(stage, CudnnStage):
        return None
    return stage.problem.op, stage.problem.dtype, bool(stage.problem.epilogue)
