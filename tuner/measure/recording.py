"""Recordings: all that a runner answered, kept so that a search can run again without a GPU."""

import gzip
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tuner.cache.files import replacing
from tuner.errors import InputError
from tuner.graphs.decoding import from_json
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Formulation
from tuner.graphs.workload import Item
from tuner.knob_spaces.ladders import core
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.runner import Runner

SHIPPED_RECORDING = Path(__file__).parent.parent / "data" / "recording.json.gz"
MOST_UNPACKED_BYTES = 2**30

_CHUNK_BYTES = 2**20
_FORMAT = "cudnn-tuner recording"
_VERSION = 1


class RecordedFormulation(Struct, frozen=True):
    formulation: Formulation
    spaces: tuple[KnobSpace, ...]
    spaces_s: float = 0.0


class Compile(Struct, frozen=True, array_like=True):
    """How long a candidate took to become ready, in seconds and in calls of `Runner.ready`."""

    candidate: Candidate
    cost_s: float
    polls: int


class RecordedProblem(Struct, frozen=True, omit_defaults=True):
    """If `exhaustive`, a config that is inside the space, not denied and not listed here is unsupported."""

    item: Item
    limits: Limits
    formulations: tuple[RecordedFormulation, ...]
    trials: tuple[Trial, ...]  # from `run`
    rejections: tuple[Trial, ...] = ()  # from `screen`
    finals: tuple[Trial, ...] = ()
    compiles: tuple[Compile, ...] = ()
    exhaustive: bool = False
    open_s: float = 0.0
    screen_s: float = 0.0  # the mean


class _Header(Struct, frozen=True):
    format: str
    version: int


class Recording(Struct, frozen=True):
    platform: Platform
    problems: tuple[RecordedProblem, ...]
    compile_slots: int = 1
    format: str = _FORMAT
    version: int = _VERSION

    @property
    def items(self) -> list[Item]:
        return [recorded.item for recorded in self.problems]


def read_recording(path: str | os.PathLike[str]) -> Recording:
    try:
        text = _unpacked(path)
        header = msgspec.json.decode(text, type=_Header)
        if header == _Header(_FORMAT, _VERSION):
            return from_json(text, Recording)
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a recording ({error}); make one with tune --record") from None
    except OSError as error:
        raise InputError(f"the recording {path} cannot be read: {error.strerror}") from None
    raise InputError(
        f"{path} is a {header.format} of version {header.version}, but this release reads a {_FORMAT} of "
        f"version {_VERSION}; record it again"
    )


def _unpacked(path: str | os.PathLike[str]) -> bytearray:
    text = bytearray()
    with gzip.open(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            _check_size(path, len(text) + len(chunk))
            text += chunk
    return text


def _check_size(path: str | os.PathLike[str], unpacked_bytes: int) -> None:
    if unpacked_bytes > MOST_UNPACKED_BYTES:
        raise InputError(
            f"the recording {path} unpacks to more than the limit of {MOST_UNPACKED_BYTES} bytes; "
            "record fewer problems in each file"
        )


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fail before any GPU time is spent on a recording that could not be kept."""
    path = Path(path)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"the recording {path} cannot be written; name a file in a folder that is writable")


def write_recording(path: str | os.PathLike[str], recording: Recording) -> None:
    """Replace the file in one step, so that an interruption leaves the earlier problems readable."""
    path, text = Path(path), msgspec.json.encode(recording)
    _check_size(path, len(text))
    try:
        with replacing(path) as file:
            file.write(gzip.compress(text, compresslevel=6, mtime=0))
    except OSError as error:
        raise InputError(f"the recording {path} cannot be written: {error.strerror}") from None


class Recorder:
    """A runner that notes what another answers about one problem, and what each answer costs."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.platform, self.compile_slots = runner.platform, runner.compile_slots
        self.now_s, self.close = runner.now_s, runner.close
        self._limits = Limits()
        self._open_s = 0.0
        self._offered: tuple[Formulation, ...] = ()
        self._spaces: dict[str, tuple[tuple[KnobSpace, ...], float]] = {}
        self._screens_s: list[float] = []
        self._rejections: list[Trial] = []
        self._trials: list[Trial] = []
        self._finals: dict[Candidate, Trial] = {}
        self._polls = 0
        self._compiling_since: dict[Candidate, tuple[float, int]] = {}
        self._compiles: dict[Candidate, Compile] = {}

    def open(self, problem: AnyProblem, limits: Limits) -> tuple[Formulation, ...]:
        start_s = self.now_s()
        self._offered = self._runner.open(problem, limits)
        self._limits, self._open_s = limits, self._since(start_s)
        return self._offered

    def spaces(self, formulation: str) -> tuple[KnobSpace, ...]:
        start_s = self.now_s()
        spaces = self._runner.spaces(formulation)
        self._spaces.setdefault(formulation, (spaces, self._since(start_s)))
        return spaces

    def screen(self, candidate: Candidate) -> Trial | None:
        start_s = self.now_s()
        rejection = self._runner.screen(candidate)
        self._screens_s.append(self.now_s() - start_s)
        if rejection:
            self._rejections.append(_compact(rejection, 0.0))
        return rejection

    def ready(self, candidates: Sequence[Candidate], wait_s: float = 0.0) -> list[Candidate]:
        start_s = self.now_s()
        ready = self._runner.ready(candidates, wait_s)
        self._polls += 1
        for candidate in candidates:
            if candidate not in ready:
                self._compiling_since.setdefault(candidate, (start_s, self._polls))
            elif candidate in self._compiling_since and candidate not in self._compiles:
                self._compiles[candidate] = self._compile(candidate, self._polls)
        return ready

    def run(self, candidate: Candidate, cutoff_us: float | None = None) -> Trial:
        start_s = self.now_s()
        trial = self._runner.run(candidate, cutoff_us)
        self._trials.append(_compact(trial, self._since(start_s)))
        return trial

    def finals(self, candidates: Sequence[Candidate], seed: int) -> list[Trial]:
        start_s = self.now_s()
        trials = self._runner.finals(candidates, seed)
        share_s = round(self._since(start_s) / max(len(trials), 1), 5)
        self._finals.update((trial.candidate, _compact(trial, share_s)) for trial in trials)
        return trials

    def recorded(self, item: Item, exhaustive: bool) -> RecordedProblem | None:
        """None if the problem never got as far as its spaces. `exhaustive` says that its core was run."""
        formulations = [
            RecordedFormulation(f, *self._spaces[f.name]) for f in self._offered if f.name in self._spaces
        ]
        if not formulations:
            return None
        rejections = self._rejections
        if exhaustive:
            space = core(formulations[0].spaces[0])
            formulations[0] = replace(formulations[0], spaces=(space,))
            rejections = [
                trial
                for trial in rejections
                if trial.outcome is not Outcome.UNSUPPORTED
                or trial.candidate.formulation != self._offered[0].name
                or not space.allows(trial.candidate.configs[0])
            ]
        return RecordedProblem(
            item,
            self._limits,
            tuple(formulations),
            tuple(self._trials),
            tuple(rejections),
            tuple(self._finals.values()),
            tuple(self._compiles.get(c) or self._compile(c, self._polls + 1) for c in self._compiling_since),
            exhaustive,
            self._open_s,
            round(fmean(self._screens_s or [0.0]), 7),
        )

    def _compile(self, candidate: Candidate, ready_at_poll: int) -> Compile:
        start_s, first_poll = self._compiling_since[candidate]
        return Compile(candidate, self._since(start_s), ready_at_poll - first_poll)

    def _since(self, start_s: float) -> float:
        return round(self.now_s() - start_s, 5)


class Tape:
    """A recording in the making."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_writable(path)
        self._path = path
        self._problems: list[RecordedProblem] = []

    def add(self, recorder: Recorder, item: Item, exhaustive: bool) -> None:
        if recorded := recorder.recorded(item, exhaustive):
            self._problems.append(recorded)
            recording = Recording(recorder.platform, tuple(self._problems), recorder.compile_slots)
            write_recording(self._path, recording)


def _compact(trial: Trial, cost_s: float) -> Trial:
    """Digits beyond the fifth are noise, and would be most of the file."""
    figures = {name: getattr(trial, name) for name in ("time_us", "spread_us", "error", "cold_us")}
    rounded = {name: float(f"{value:.5g}") for name, value in figures.items() if value is not None}
    return replace(trial, cost_s=cost_s, **rounded)
