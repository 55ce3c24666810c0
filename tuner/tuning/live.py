"""Searching on a GPU. A replay must work without the GPU's libraries, so they are imported when called."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tuner.cache import Cache, Entry, Key
from tuner.cache.vetting import NO_COMPILERS, is_partial
from tuner.errors import UnavailableError
from tuner.graphs.arguments import integer
from tuner.graphs.describe import describe
from tuner.graphs.workload import Item
from tuner.knob_spaces.platform import Platform
from tuner.measure.recording import Recorder, Tape
from tuner.program import Program
from tuner.result import TuneResult
from tuner.search.priors import priors_for
from tuner.search.request import Request, run_search
from tuner.settings import Settings
from tuner.text import label
from tuner.tuning import progress
from tuner.tuning.hints import hints_for

if TYPE_CHECKING:
    from tuner.measure.gpu_runner import GpuRunner


def ordinal_of(device: int | None) -> int:
    from tuner.providers.platform import current_ordinal

    return current_ordinal() if device is None else integer("device", device, least=0)


def platform_of(ordinal: int) -> Platform:
    from tuner.providers.platform import live_platform

    return live_platform(ordinal)


@contextmanager
def gpu_runner(ordinal: int) -> Iterator["GpuRunner"]:
    """This process's runner for one problem."""
    platform_of(ordinal)  # names what is missing, where an import would only fail
    from tuner.cuda.driver import why_not_shared
    from tuner.measure.gpu_runner import shared_runner
    from tuner.measure.worker import WorkerStartError

    # The mode alone does not decide: under MPS, or for a caller with no context, a worker starts even so.
    obstacle = why_not_shared(ordinal)
    try:
        with shared_runner(ordinal) as runner:
            try:
                with closing(runner):
                    yield runner
            finally:
                if obstacle:
                    runner.stop()  # an idle worker would keep its own caller off the GPU
    except WorkerStartError as error:
        if obstacle:
            raise UnavailableError(f"The worker process did not start: {obstacle}.") from error
        raise


@contextmanager
def claimed(cache: Cache, key: Key, settings: Settings, name: str = "") -> Iterator[None]:
    """Hold the key's lock, with the wait for it and the work under it shown as progress."""
    what = label(name, key.problem)
    with (
        progress.step(settings, f"waiting for another process or thread to tune {what}"),
        cache.lock(key),
        progress.step(settings, what),
    ):
        yield


def measure(
    ordinal: int, item: Item, request: Request, cache: Cache, tape: Tape | None = None
) -> tuple[TuneResult, Entry]:
    # A replay could not repeat a search that drew on anything outside its recording.
    if not (tape or request.space):
        key = Key(item.problem, platform_of(ordinal), request.limits)
        request = replace(request, hints=hints_for(cache, key))
    result, program = search_on(ordinal, item, request, tape)
    warn_of_flaws(result)
    return result, entry_of(result, program)


def search_on(
    ordinal: int, item: Item, request: Request, tape: Tape | None = None
) -> tuple[TuneResult, Program]:
    """`measure`, for a process that has no cache."""
    with gpu_runner(ordinal) as runner:
        from tuner.measure.compiling import why_no_compilers

        if not (tape or request.space):
            request = replace(request, priors=priors_for(runner.platform))
        runner.known_spaces = dict(request.spaces)
        if request.budget.brief:
            runner.backlog.expect(item.problem)
        recorder, complete = Recorder(runner), False
        try:
            result = run_search(recorder if tape else runner, item, request, "searched")
            complete = not (cause := why_no_compilers(ordinal))
        finally:
            if tape:
                tape.add(recorder, item, request.exhaustive and complete)
        if cause:
            result = replace(result, winner=replace(result.winner, reason=f"{NO_COMPILERS}: {cause}"))
        return result, runner.program(result.winner.candidate)


def entry_of(result: TuneResult, program: Program) -> Entry:
    return Entry(
        Key(result.problem, result.platform, result.limits),
        result.name,
        result.count,
        program,
        result.winner,
        result.baseline,
        result.trials,
        result.elapsed_s,
    )


def warn_of_flaws(result: TuneResult) -> None:
    if result.noisy:
        warnings.warn(
            f"other work was using the GPU while {result.name or describe(result.problem)} was timed, so its "
            "winner is marked noisy: it is correct, but may not be the fastest; tune again on an idle GPU",
            RuntimeWarning,
            stacklevel=2,
        )
    if is_partial(result.winner):
        warnings.warn(
            "cuDNN's runtime-compiled engines were left out of a search, so its winner is correct, but may "
            f"not be the fastest; `cudnn-tuner tune --missed` searches again ({result.winner.reason})",
            RuntimeWarning,
            stacklevel=2,
        )


def store(cache: Cache, entry: Entry) -> None:
    """The winner of a partial search serves until a full one replaces it, and is noted for that."""
    if cache.put(entry) and is_partial(entry.winner):
        cache.note_unbuildable(entry)
