"""The checks on an entry that comes from elsewhere. None of them needs a GPU."""

from itertools import chain
from math import inf

from msgspec.structs import replace

from tuner.cache.entry import Entry
from tuner.graphs.dtypes import DTYPES
from tuner.graphs.formulations import formulations
from tuner.graphs.formulations.retired import retired
from tuner.graphs.formulations.rounding import rounding_fault
from tuner.graphs.problem import Problem
from tuner.knob_spaces.deny import denied_engines
from tuner.knob_spaces.tolerance import rounds_partial_sums
from tuner.knob_spaces.trials import Candidate, Trial

_LATEST_S = 2**35  # about the year 3000; later dates cannot be shown
_KNOB_VALUES = range(-(2**31), 2**31)

NO_COMPILERS = "no compiler process worked"  # starts the `reason` of such a search's winner
CUT_SHORT = "its search was cut short by a total budget"  # the `reason` of that winner
UNKNOWN_STAGES = "its stages are not ones that this release makes for the problem, so they run only on trust"


def objection(entry: Entry, trusted: bool) -> str | None:
    """Why the entry must not be stored or run, if there is a reason."""
    program, key = entry.program, entry.key
    stages = program.formulation.stages
    if not stages or not len(stages) == len(program.configs) == len(program.binaries):
        return "its program does not have one config for each stage"
    if entry.winner.candidate != Candidate(program.formulation.name, program.configs):
        return "its program is not its winner"
    times_us = (entry.winner.time_us, entry.baseline.time_us) if entry.tuned else ()
    if not all(time_us and 0 < time_us < inf for time_us in times_us) or not 0 <= entry.created_s < _LATEST_S:
        return "its times are not possible ones"
    if any(value not in _KNOB_VALUES for config in program.configs for _, value in config.knobs):
        return "a knob's value does not fit in 32 bits"
    if inaccuracy(entry):
        return None  # it is kept for its problem and its baseline, and its program never runs
    try:
        # Stages give raw pointers their offsets and generated kernels their bounds, so they count as code.
        # Their name does not: it depends on which other rules a release has.
        if not trusted and not any(
            replace(each, name=program.formulation.name) == program.formulation
            for each in chain(formulations(key.problem), retired(key.problem))
        ):
            return UNKNOWN_STAGES
        for stage, config in zip(stages, program.configs, strict=True):
            if reason := denied_engines(stage, key.platform).get(config.engine):
                return reason
    except (ValueError, OverflowError) as error:
        return f"its key is not valid: {error}"
    return None


def inaccuracy(entry: Entry) -> str | None:
    """How a winner that was stored without the checks on hard data is seen to fail them."""
    problem, winner = entry.key.problem, entry.winner
    if not isinstance(problem, Problem):
        return None  # nothing else was stored then
    if fault := rounding_fault(problem, entry.program.formulation):
        return fault
    if not winner.hard_checked and rounds_partial_sums(problem, winner.error or 0.0):
        return f"its error of {winner.error:.1e} shows that it rounds partial sums"
    return None


def is_partial(winner: Trial) -> bool:
    """Whether its search had to do without what compiles in a process of its own."""
    return winner.reason.startswith(NO_COMPILERS)


def is_cut_short(winner: Trial) -> bool:
    """Whether a later search should go on from the trials that are stored with it."""
    return winner.reason == CUT_SHORT


def flaws(entry: Entry) -> tuple[bool, ...]:
    """What a new search would mend, the worst first."""
    winner, key = entry.winner, entry.key
    # Only cuDNN can say whether such a winner's engine cuts its operands to 16 bits.
    unchecked = key.limits.allow_tf32 and DTYPES[key.problem.dtype].needs_tf32 and not winner.hard_checked
    return bool(inaccuracy(entry)), unchecked, is_partial(winner), is_cut_short(winner), winner.noisy


def without_code(entry: Entry) -> Entry:
    program = replace(entry.program, binaries=(None,) * len(entry.program.binaries))
    return replace(entry, program=program, needs_rebuild=True)
