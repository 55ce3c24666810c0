"""What runs in place of a stored winner that is known to be inaccurate."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from tuner.cache import Cache, Entry
from tuner.cache.files import warn
from tuner.cache.vetting import inaccuracy
from tuner.errors import CudaError, NoCandidateError
from tuner.execution.executable import Executable
from tuner.execution.rebuilding import rebuilt
from tuner.graphs.describe import describe
from tuner.graphs.formulations import first_formulation
from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.deny import never_allowed
from tuner.knob_spaces.trials import Candidate
from tuner.program import Program
from tuner.providers.registry import Providers
from tuner.result import time_of

Built = tuple[Entry, Executable]

_warned: set[tuple[str, str]] = set()


def why_withheld(entry: Entry, providers: Providers) -> str | None:
    """Why a stored winner may not run. Those that passed the hard checks need no word from cuDNN."""
    if (reason := inaccuracy(entry)) or entry.winner.hard_checked:
        return reason
    for stage, config in zip(entry.program.formulation.stages, entry.program.configs, strict=False):
        # Only a vendor's engines have such notes.
        engine = stage.traits.precompiled and providers.provider_for(stage).engine(stage, config.engine)
        if engine and (reason := never_allowed(stage, engine)):
            return reason
    return None


def stand_in(
    entry: Entry, reason: str, store: Cache, ordinal: int, untuned: Callable[[set[Candidate]], Built]
) -> Built:
    """The entry's baseline or another sound trial of the graph as given, else `untuned(those that are not)`.

    The next `tune` replaces the entry.
    """
    store.note_unbuildable(entry)
    if (seen := (str(store.folder), entry.key.digest)) not in _warned:
        _warned.add(seen)
        warn(
            f"the stored plan for {describe(entry.key.problem)} is not run, as {reason}; a plain cuDNN plan "
            "runs in its place until `cudnn-tuner tune --missed` has tuned it again"
        )
    problem, providers = entry.key.problem, Providers.for_device(ordinal)
    others = sorted((t for t in entry.trials if t.time_us and t.error is not None), key=time_of)
    inaccurate = {entry.winner.candidate}
    for trial in (entry.baseline, *others):
        # Another formulation may go by the same name with other stages than when it was stored.
        if trial.candidate.formulation != AS_GIVEN or len(trial.candidate.configs) != 1:
            continue
        program = Program(first_formulation(problem), trial.candidate.configs, (None,))
        plain = replace(entry, program=program, winner=trial)
        if trial.candidate in inaccurate or why_withheld(plain, providers):
            inaccurate.add(trial.candidate)
            continue
        with suppress(CudaError, NoCandidateError):
            plain = rebuilt(plain, providers)
            return plain, Executable(problem, plain.program, ordinal)
    return untuned(inaccurate)
