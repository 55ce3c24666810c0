"""Which engine configs may not run: the rules in deny.toml, and what the limits ask of an engine's notes."""

from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from tuner.graphs.dtypes import DTYPES
from tuner.graphs.problem import Op, Problem
from tuner.graphs.stages import Stage
from tuner.knob_spaces.engines import Engine, EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace

# cuDNN lets cuBLASLt compute float32 in TF32, and gives no numerical note of it.
_BELOW_FLOAT32 = ("TENSOR_CORE", "CUBLASLT_DEPENDENCY")
# A numerical note of our own: the whole of an FP8 sum stays in the tensor cores' short accumulator.
FAST_ACCUMULATION = "FAST_ACCUMULATION"
_IN_PLACE = ("REDUCTION_SCHEME", 1)  # a knob of cuBLASLt's


class EngineRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Denies an engine. cuDNN numbers the engines of fused graphs apart from those of plain ones."""

    id: int
    ops: tuple[Op, ...]
    reason: str
    provider: str = "cudnn"
    fused: bool = False
    cudnn_from: str = "0"
    cudnn_before: str | None = None
    architectures: tuple[int, ...] = ()

    def covers(self, stage: Stage, platform: Platform) -> bool:
        version = _version(platform.libraries.cudnn)
        return (
            stage.traits.provider == self.provider
            and stage.problem is not None
            and stage.problem.op in self.ops
            and bool(stage.problem.epilogue) == self.fused
            and version >= _version(self.cudnn_from)
            and (self.cudnn_before is None or version < _version(self.cudnn_before))
            and (not self.architectures or platform.device.architecture in self.architectures)
        )


class KnobRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Holds a knob of every runtime-compiled engine to the values that its heuristic entries set."""

    name: str
    reason: str


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    engines: tuple[EngineRule, ...]
    knobs: tuple[KnobRule, ...]


@cache
def rules() -> Rules:
    return msgspec.toml.decode(files("tuner.knob_spaces").joinpath("deny.toml").read_bytes(), type=Rules)


def held_knobs(engine: Engine) -> dict[str, str]:
    """The knobs that must stay as the heuristics set them, or be left out, each with the reason."""
    # KERNEL_CFG marks these engines too, so that safety does not hang on a note being reported.
    if engine.runtime_compiled or engine.has_knob("KERNEL_CFG"):
        return {rule.name: rule.reason for rule in rules().knobs}
    return {}


def denied_engines(stage: Stage, platform: Platform) -> dict[int, str]:
    """Those that a rule names, each with the reason."""
    covering = (rule for rule in rules().engines if rule.covers(stage, platform))
    return {rule.id: f"engine {rule.id} is denied: {rule.reason}" for rule in covering}


class Denials:
    """The reasons why configs of one stage may not run. `space` is the stage's unrestricted space."""

    def __init__(self, stage: Stage, space: KnobSpace, platform: Platform, limits: Limits) -> None:
        self.engines: dict[int, str] = {}
        self._held: dict[int, list[tuple[str, set[int | None], str]]] = {}
        for engine in space.engines:
            if reason := _note_denial(stage, engine, limits):
                self.engines[engine.id] = reason
            self._held[engine.id] = [
                (name, {None, *(config.get(name) for config in space.listed(engine.id))}, reason)
                for name, reason in held_knobs(engine).items()
            ]
        self._listed = space.heuristics + space.fallbacks if stage.traits.only_listed else None
        self.engines |= denied_engines(stage, platform)
        self._in_order = limits.deterministic

    def reason(self, config: EngineConfig) -> str | None:
        if config.engine in self.engines:
            return self.engines[config.engine]
        if config.engine not in self._held:
            return f"cuDNN does not describe engine {config.engine} here, so its notes cannot be checked"
        if self._in_order and _IN_PLACE in config.knobs:
            return "REDUCTION_SCHEME=1 adds partial sums in place, by atomics, and deterministic is set"
        if self._listed is not None and config not in self._listed:
            return f"{config} is not one that the heuristics list, and any other might never finish"
        for name, permitted, reason in self._held[config.engine]:
            if config.get(name) not in permitted:
                return f"{name}={config.get(name)} is denied: {reason}"
        return None


def never_allowed(stage: Stage, engine: Engine) -> str | None:
    """What an engine's notes admit, or it is known to do, that no setting allows."""
    if (problem := stage.problem) is None:
        return None
    rounds = any(DTYPES[out.dtype].rounds_sums for out in problem.outputs)
    grouped = isinstance(problem, Problem) and problem.conv and problem.conv.groups > 1
    for note, applies, effect in (
        ("DOWN_CONVERT_INPUTS", True, "its operands lose their range"),
        ("REDUCED_PRECISION_REDUCTION", rounds, "it rounds partial sums"),
        # Engine 4 ran for over 15 s on a depthwise data gradient that others finish in 51 us.
        ("FFT", grouped, "it takes each group by itself, for seconds"),
    ):
        if applies and note in engine.numerical_notes:
            return f"engine {engine.id} is noted {note}, so {effect}"
    if stage.traits.provider == "cudnn" and isinstance(problem, Problem) and problem.conv:
        return _wrong_in_8_bits(problem, engine)
    return None


def _wrong_in_8_bits(problem: Problem, engine: Engine) -> str | None:
    """Convolutions that cuDNN 9.19 builds and then gets wrong. An untuned plan would not find that out."""
    row = DTYPES[problem.dtype]
    if not row.is_8_bit:
        return None
    if row.is_integer and problem.out.dtype == row.sum_dtype and not engine.runtime_compiled:
        return f"engine {engine.id} writes floats into an integer result"
    if engine.runtime_compiled and any(t.shape[1] > 1 and t.strides[1] != 1 for t in (problem.a, problem.b)):
        return f"engine {engine.id} may misread 8-bit operands that are not channels-last"
    return None


def _note_denial(stage: Stage, engine: Engine, limits: Limits) -> str | None:
    if reason := never_allowed(stage, engine):
        return reason
    if limits.deterministic and "NONDETERMINISTIC" in engine.numerical_notes:
        return f"engine {engine.id} is noted NONDETERMINISTIC, and deterministic is set"
    if FAST_ACCUMULATION in engine.numerical_notes and not limits.fast_accumulation:
        return f"engine {engine.id} sums FP8 products in fewer bits, which needs fast_accumulation"
    if stage.problem and DTYPES[stage.problem.dtype].needs_tf32 and not limits.allow_tf32:
        if stage.traits.tensor_cores and not stage.traits.notes_tf32:
            return f"engine {engine.id} uses tensor cores, which float32 accepts only with allow_tf32"
        for note in _BELOW_FLOAT32:
            if note in engine.numerical_notes + engine.behavior_notes:
                return f"engine {engine.id} is noted {note}, which float32 accepts only with allow_tf32"
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split("."))
