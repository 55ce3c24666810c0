"""What the GPU worker does with a candidate: build it, hold it to the limits, verify it and time it."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import NamedTuple

import cupy
from msgspec.structs import replace

from tuner.cuda.driver import CapturedGraph, driver
from tuner.errors import CudaError, UnsupportedError
from tuner.execution.executable import Executable
from tuner.graphs.formulations.layout import as_given
from tuner.graphs.operations import conv_problem, matmul_problem
from tuner.graphs.problem import AnyProblem, Problem
from tuner.graphs.stages import Stage
from tuner.graphs.tensor import channels_last, packed
from tuner.knob_spaces.cold_weights import cold_weights
from tuner.knob_spaces.engines import EngineConfig
from tuner.knob_spaces.limits import WORKSPACE_SHARE, Limits, over_workspace
from tuner.knob_spaces.platform import optional_libraries
from tuner.knob_spaces.space import KnobSpace
from tuner.knob_spaces.trials import Candidate, Outcome, Trial
from tuner.measure.data import Data, GuardedBuffer
from tuner.measure.kinds import hard_data
from tuner.measure.launch import SOURCES, load_kernels
from tuner.measure.neighbours import Watch
from tuner.measure.rotation import Rotation
from tuner.measure.timing import FINAL_SAMPLE_US, TimedGraph, Timer, repeats_for
from tuner.measure.verify import Verifier
from tuner.program import Program
from tuner.providers.protocol import LoadedStage
from tuner.providers.registry import Providers

_TWO_SETS_SHARE = 0.1  # of the memory: a problem that takes less gets a second set of tensors
_CONTENDING = 1.1  # times the best
_SAMPLE_US = 200.0
_COLD_SAMPLES = 9  # each is a single run
_FINALS_US = 100_000.0
_SHORT_US = 30.0  # a longer run hardly notices what a kernel fetches before it starts
_REPEAT_CHECKS = 4
_NO_MEMORY = "the device has too little free memory"

# A single run carries the latency of its launch, so "clearly slow" leaves room for that.
_SLOW_FACTOR = 1.5
_SLOW_MARGIN_US = 25.0
_HICCUP_US = 500.0  # what a busy host can add to one run; within it, a second look decides


class _Verified(NamedTuple):
    """A trial whose `time_us` is that of its one verified run, and how to run it again."""

    trial: Trial
    executable: Executable
    launch: Callable[[int], None]  # on a workspace
    workspace: int
    constants: int  # `launch` keeps them alive
    single: TimedGraph


class _RejectedError(Exception):
    def __init__(self, trial: Trial, outcome: Outcome, reason: str) -> None:
        self.trial = replace(trial, outcome=outcome, reason=reason, time_us=None)


def _warm_up_problems() -> tuple[Problem, ...]:
    """Asking for their engines loads cuDNN's heuristics, its engine libraries and cuBLASLt."""
    image, matrix = packed((8, 64, 8, 8), "float16", channels_last(4)), packed((64, 64), "float16")
    return conv_problem(image, packed((64, 64, 3, 3), "float16", channels_last(4))), matmul_problem(
        matrix, matrix
    )


class Measurer:
    """Runs in the worker, on tensors of its own. A CudaError from it means that the context is lost."""

    _verifier: Verifier
    _hard: Verifier  # for hard data; the same one where memory is short

    def __init__(self, ordinal: int) -> None:
        cupy.cuda.Device(ordinal).use()
        self._ordinal = ordinal
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._stream.use()
        self._providers = Providers.for_device(ordinal)
        self._timer = Timer(self._stream.ptr)
        # Now, so that the first search's budget does not pay for loading code.
        load_kernels(ordinal, *SOURCES)
        for problem in _warm_up_problems():
            self.space(as_given(problem).stages[0])
        self._watch = Watch()
        self._built: dict[tuple[Stage, EngineConfig], LoadedStage] = {}
        self._passed: set[tuple[Candidate, Data]] = set()

    def free_bytes(self) -> int:
        return cupy.cuda.runtime.memGetInfo()[0]

    def alone(self) -> bool:
        return self._watch.alone()

    def open(self, problem: AnyProblem, limits: Limits, keep_warm: bool = False) -> int:
        """Make the inputs and the reference, and give the workspace limit in bytes.

        With `keep_warm`, even weights that a model would find cold stay in L2.
        """
        self.close()
        self._problem, self._limits = problem, limits
        if limits.cold_l2 != self._timer.cold_l2:
            self._timer = Timer(self._stream.ptr, limits.cold_l2)
        free_bytes = self.free_bytes()
        verifier = partial(
            Verifier, problem, allow_tf32=limits.allow_tf32, fast_accumulation=limits.fast_accumulation
        )
        self._verifier = self._hard = verifier()
        if free_bytes - self.free_bytes() < free_bytes * _TWO_SETS_SHARE:
            self._hard = verifier(data=Data.CANCELLING)
        cold = None if keep_warm or limits.cold_l2 else cold_weights(problem, self._providers.platform.device)
        try:
            self._rotation = Rotation(problem, self._verifier.pointers, cold, self._stream.ptr)
        except MemoryError:
            self._rotation = Rotation(problem, self._verifier.pointers, None, self._stream.ptr)
        self._max_workspace_bytes = limits.max_workspace_bytes or 0
        if limits.max_workspace_bytes is None:
            self._max_workspace_bytes = int(self.free_bytes() * WORKSPACE_SHARE)
        return self._max_workspace_bytes

    def close(self) -> None:
        self._stream.synchronize()
        self._built.clear()
        self._passed.clear()
        for name in ("_verifier", "_hard", "_rotation"):
            vars(self).pop(name, None)
        cupy.get_default_memory_pool().free_all_blocks()

    def space(self, stage: Stage) -> KnobSpace:
        return self._providers.space(stage)

    def screen(self, stage: Stage, config: EngineConfig) -> int | str:
        return self._providers.screen(stage, config)

    def run(self, program: Program, cutoff_us: float | None) -> Trial:
        try:
            verified = trial, _, _, workspace, _, single = self._verify(program)
        except _RejectedError as rejected:
            return rejected.trial
        first_us = trial.time_us or 0.0
        slow_us = inf if cutoff_us is None else _SLOW_FACTOR * cutoff_us + _SLOW_MARGIN_US
        if slow_us < first_us < slow_us + _HICCUP_US:
            first_us = min(first_us, *self._timer.samples_us([single, single]))
        if first_us > slow_us:
            return replace(trial, time_us=first_us, dropped=True)
        try:
            graph = self._capture(verified, workspace, repeats_for(cutoff_us or first_us, _SAMPLE_US))
        except _RejectedError as rejected:
            return rejected.trial
        samples = 2 if first_us >= 5 * _SAMPLE_US else _COLD_SAMPLES if self._limits.cold_l2 else 3
        timing = self._timer.time(graph, samples)
        # Rounding partial sums is fast, so a search that learnt of it only in the finals would climb there.
        if self._hard is not self._verifier and timing.time_us <= _CONTENDING * (cutoff_us or inf):
            try:
                self._check_on(Data.CANCELLING, verified)
            except _RejectedError as rejected:
                return rejected.trial
        cold = bool(self._rotation.cold)
        return replace(trial, time_us=timing.time_us, spread_us=timing.spread_us, cold_weights=cold)

    def finals(self, programs: list[Program], seed: int) -> list[Trial]:
        trials: list[Trial] = []
        sound: dict[int, _Verified] = {}
        for number, program in enumerate(programs):
            try:
                verified = self._verify(program)
                self._check_repeats(verified)
                trials.append(
                    replace(verified.trial, libraries=optional_libraries(program.formulation.stages))
                )
                sound[number] = verified
            except _RejectedError as rejected:
                trials.append(rejected.trial)
        for data in hard_data(self._problem):
            for number, verified in list(sound.items()):
                try:
                    self._check_on(data, verified)
                except _RejectedError as rejected:
                    trials[number] = rejected.trial
                    del sound[number]
        if not sound:
            return trials

        self._verifier.use(Data.USUAL)
        workspace = self._verifier.arm(max(trials[number].workspace_bytes or 0 for number in sound))
        times_us = [trials[number].time_us or 1.0 for number in sound]
        repeats = self._rotation.whole(repeats_for(min(times_us), FINAL_SAMPLE_US))
        graphs: dict[int, TimedGraph] = {}
        for number, verified in sound.items():
            try:
                graphs[number] = self._capture(verified, workspace, repeats)
            except _RejectedError as rejected:
                trials[number] = rejected.trial
        if not graphs:
            return trials
        rounds = min(11, max(3, int(_FINALS_US / (sum(times_us) * repeats))))
        alone_before = self.alone()
        timings = self._timer.compare(list(graphs.values()), rounds, seed)
        short = [n for n, timing in zip(graphs, timings, strict=True) if timing.time_us < _SHORT_US]
        colds_us = dict(
            zip(short, self._cold_times_us([sound[n] for n in short], workspace, seed), strict=False)
        )
        noisy = not (alone_before and self.alone())
        for number, (time_us, spread_us) in zip(graphs, timings, strict=True):
            trials[number] = replace(
                trials[number],
                time_us=time_us,
                spread_us=spread_us,
                noisy=noisy,
                hard_checked=True,
                cold_weights=bool(self._rotation.cold),
                cold_us=colds_us.get(number),
            )
        return trials

    def _cold_times_us(self, finalists: list[_Verified], workspace: int, seed: int) -> list[float]:
        """None at all where they would decide nothing, or there is no room to empty L2."""
        if len(finalists) < 2 or self._limits.cold_l2:
            return []
        try:
            timer = Timer(self._stream.ptr, cold_l2=True)
        except MemoryError:
            return []
        graphs = [timer.capture(partial(each.launch, workspace), 1) for each in finalists]
        return [timing.time_us for timing in timer.compare(graphs, _COLD_SAMPLES, seed)]

    def _capture(self, verified: _Verified, workspace: int, repeats: int) -> TimedGraph:
        try:
            return self._rotation.capture(
                self._timer, verified.executable, workspace, verified.constants, repeats
            )
        except MemoryError:
            raise _RejectedError(verified.trial, Outcome.OVER_WORKSPACE, _NO_MEMORY) from None

    def _verify(self, program: Program) -> _Verified:
        trial = Trial(Candidate(program.formulation.name, program.configs), Outcome.TIMED)
        self._verifier.use(Data.USUAL)
        try:
            executable = self._build(program)
            trial = replace(trial, workspace_bytes=executable.workspace_bytes + executable.constant_bytes)
            try:
                return self._run_once(trial, executable)
            except _RejectedError as rejected:
                if rejected.trial.outcome is not Outcome.WRONG or self._restore_inputs():
                    raise
            return self._run_once(trial, executable)  # an earlier candidate may have done the damage
        except (MemoryError, CudaError) as error:
            if driver().cuCtxSynchronize()[0]:
                raise
            if isinstance(error, MemoryError):
                raise _RejectedError(trial, Outcome.OVER_WORKSPACE, _NO_MEMORY) from None
            reason = error.status if isinstance(error, UnsupportedError) else str(error)
            raise _RejectedError(trial, Outcome.UNSUPPORTED, reason) from None

    def _build(self, program: Program) -> Executable:
        for stage, config, binary in program.parts:
            if (stage, config) not in self._built:
                self._built[stage, config] = self._providers.load(stage, config, binary)
        built = [self._built[stage, config] for stage, config, _ in program.parts]
        return Executable(self._problem, program, self._ordinal, built)

    def _run_once(self, trial: Trial, executable: Executable) -> _Verified:
        if reason := over_workspace(trial.workspace_bytes or 0, self._max_workspace_bytes):
            raise _RejectedError(trial, Outcome.OVER_WORKSPACE, reason)
        pointers, stream = self._verifier.pointers, self._stream.ptr
        constants = GuardedBuffer(executable.constant_bytes) if executable.constant_bytes else None
        workspace = self._verifier.arm(executable.workspace_bytes)

        def launch(workspace: int) -> None:
            executable.launch(pointers, workspace, constants.pointer if constants else 0, stream)

        # Capturing shows each kernel's shared memory before any of them runs.
        graphs = [CapturedGraph(stream, lambda: launch(workspace))]
        if constants:
            graphs.append(
                CapturedGraph(
                    stream, lambda: executable.prepare(pointers, workspace, constants.pointer, stream)
                )
            )
        trial = replace(trial, shared_memory_bytes=max(graph.shared_memory_bytes() for graph in graphs))
        self._check_shared_memory(trial)
        if constants:
            graphs[1].instantiate(stream).launch(stream)
        single = TimedGraph(graphs[0].instantiate(stream), 1)
        (first_us,) = self._timer.samples_us([single])
        trial = self._judged(replace(trial, time_us=first_us))
        return _Verified(trial, executable, launch, workspace, constants.pointer if constants else 0, single)

    def _check_on(self, data: Data, verified: _Verified) -> None:
        trial, executable, verifier = verified.trial, verified.executable, self._hard
        if (trial.candidate, data) in self._passed:
            return
        verifier.use(data)
        try:
            constants = GuardedBuffer(executable.constant_bytes)
            workspace = verifier.arm(executable.workspace_bytes)
        except MemoryError:
            raise _RejectedError(trial, Outcome.OVER_WORKSPACE, _NO_MEMORY) from None
        for step in (executable.prepare, executable.launch):
            step(verifier.pointers, workspace, constants.pointer, self._stream.ptr)
        if fault := verifier.check().fault:
            if not verifier.inputs_intact():
                verifier.restore()
            raise _RejectedError(trial, Outcome.WRONG, fault)
        self._passed.add((trial.candidate, data))

    def _check_shared_memory(self, trial: Trial) -> None:
        limit = self._providers.platform.device.shared_memory_bytes
        if self._limits.max_shared_memory_bytes is not None:
            limit = min(limit, self._limits.max_shared_memory_bytes)
        if (trial.shared_memory_bytes or 0) > limit:
            reason = f"needs {trial.shared_memory_bytes} bytes of shared memory; the limit is {limit}"
            raise _RejectedError(trial, Outcome.OVER_SHARED_MEMORY, reason)

    def _judged(self, trial: Trial) -> Trial:
        verdict = self._verifier.check()
        trial = replace(trial, error=verdict.error if verdict.error < inf else None)
        if verdict.fault:
            raise _RejectedError(trial, Outcome.WRONG, verdict.fault)
        return trial

    def _restore_inputs(self) -> bool:
        """Make the inputs again if something wrote to them, and say whether they were intact."""
        intact = self._verifier.inputs_intact()
        if not intact:
            self._verifier.restore()
        return intact

    def _check_repeats(self, verified: _Verified) -> None:
        """Run a finalist again outside a graph, on the output and workspace that its last run left."""
        digests = {self._verifier.digest()}
        for _ in range(_REPEAT_CHECKS if self._limits.deterministic else 1):
            verified.launch(verified.workspace)
            digests.add(self._verifier.digest())
        self._judged(verified.trial)
        if not self._restore_inputs():
            raise _RejectedError(verified.trial, Outcome.WRONG, "wrote to its inputs")
        if self._limits.deterministic and len(digests) > 1:
            raise _RejectedError(verified.trial, Outcome.DENIED, "its results do not repeat bit for bit")
