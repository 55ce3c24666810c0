"""Entries with made-up figures, for tests of how entries are stored and shown."""

import io
import random
import zipfile
from pathlib import Path

from msgspec.structs import replace

from tuner.cache import Entry, Key
from tuner.cache.format import read_entry
from tuner.graphs.formulations import formulations
from tuner.graphs.operations import conv_problem, matmul_problem
from tuner.graphs.stages import AS_GIVEN
from tuner.graphs.tensor import packed
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Device, Libraries, Platform
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.program import Program, SerializedPlan

# The first release wrote it: a winner for each kind of formulation that rounded too early.
INACCURATE_BUNDLE = Path(__file__).parent / "fixtures" / "inaccurate-v1.zip"

PLATFORM = Platform(
    Device("Test card", 90, 132, 232448, 50 * 2**20, 1980000, 2619000, 5120),
    Libraries("9.19.0", "13.1.0", "1.35.1"),
)


def matmul(m=64):
    return matmul_problem(packed((m, 32), "float16"), packed((32, 16), "float16"))


def conv(n=2):
    return conv_problem(packed((n, 8, 9, 9), "float16"), packed((4, 8, 3, 3), "float16"), 1, 1, 1, 1)


def trial(number, outcome=Outcome.TIMED):
    candidate = Candidate(AS_GIVEN, (EngineConfig.of(7, {"TILE_SIZE": number, "SPLIT_K_BUF": -1}),))
    if outcome is not Outcome.TIMED:
        return Trial(candidate, outcome, reason="a reason")
    return Trial(candidate, outcome, time_us=10.0 + number, workspace_bytes=2048, shared_memory_bytes=232448)


def entry(problem=None, name="layer", code_bytes=16, limits=None):
    problem = problem or matmul()
    trials = (trial(10), trial(1, Outcome.UNSUPPORTED), trial(2, Outcome.WRONG), trial(0))
    formulation = formulations(problem)[0]
    code = SerializedPlan(random.Random(0).randbytes(code_bytes))
    program = Program(formulation, trial(0).candidate.configs, (code,))
    return Entry(
        Key(problem, PLATFORM, limits or Limits()), name, 3, program, trial(0), trial(10), trials, 1.5
    )


def elsewhere(entry, name=PLATFORM.device.name, **libraries):
    """The entry as if tuned on another card, or with other libraries."""
    platform = Platform(replace(PLATFORM.device, name=name), replace(PLATFORM.libraries, **libraries))
    return on(platform, entry)


def on(platform, entry):
    return replace(entry, key=replace(entry.key, platform=platform))


def running(entry, formulation=None, configs=None):
    """The entry with another program, which its winner then names too."""
    formulation = formulation or entry.program.formulation
    configs = configs or entry.program.configs
    winner = replace(entry.winner, candidate=Candidate(formulation.name, configs))
    return replace(entry, program=Program(formulation, configs, (None,) * len(configs)), winner=winner)


def noisy(entry):
    return replace(entry, winner=replace(entry.winner, noisy=True))


def inaccurate_entries():
    with zipfile.ZipFile(INACCURATE_BUNDLE) as archive:
        names = [name for name in archive.namelist() if name.endswith(".entry")]
        return {each.name: each for each in (read_entry(io.BytesIO(archive.read(name))) for name in names)}
