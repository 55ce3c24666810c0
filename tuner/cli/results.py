"""The results of `tune` and `demo`, as a table or as JSON."""

from collections import Counter
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tuner.cache.vetting import is_cut_short
from tuner.cli.output import say, say_table, screen_width, table_width
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.platform import Platform
from tuner.report.records import Totals, result_json, status_of
from tuner.result import TuneFailure, TuneResult
from tuner.text import candidate_text, counted, format_bytes, format_time, label, noisy_mark, platform_text

_HEADER = ("problem", "baseline", "tuned", "speed-up", "TFLOP/s", "workspace", "shared memory", "winner")
_NARROW_HEADER = (*_HEADER[:-2], "shared", "winner")


class Results(Struct, frozen=True):
    """What became of the problems that were finished, out of `requested`."""

    finished: list[TuneResult | TuneFailure]
    requested: int
    platform: Platform
    limits: Limits
    replayed: bool
    elapsed_s: float

    @property
    def tuned(self) -> list[TuneResult]:
        return [result for result in self.finished if isinstance(result, TuneResult)]

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(status_of(result) for result in self.finished)
        counts = {status: found[status] for status in ("searched", "cached", "replayed", "failed")}
        return counts | {"unfinished": self.requested - len(self.finished)}

    @property
    def noisy(self) -> int:
        return sum(result.noisy for result in self.tuned)

    @property
    def cut_short(self) -> int:
        return sum(is_cut_short(result.winner) for result in self.tuned)

    @property
    def trials(self) -> int:
        return sum(len(result.trials) for result in self.tuned)


def results_json(results: Results) -> dict[str, Any]:
    return {
        "replayed": results.replayed,
        "platform": results.platform,
        "limits": asdict(results.limits),
        "results": [result_json(result) for result in results.finished],
        "counts": results.counts,
        "noisy": results.noisy,
        "cut_short": results.cut_short,
        "trials": results.trials,
        **asdict(Totals.of(results.tuned)),
        "elapsed_s": results.elapsed_s,
    }


def say_results(results: Results) -> None:
    if results.replayed:
        say("REPLAYED from a recording: these times were not measured in this run.\n")
    if results.finished:
        header, rows = _HEADER, [_row(result, knobs=True) for result in results.finished]
        if table_width(header, rows) > screen_width():
            rows = [_row(result, knobs=False) for result in results.finished]
        if table_width(header, rows) > screen_width():
            header = _NARROW_HEADER
        say_table(header, rows, figures=range(1, 7))
        say()
    if results.tuned:
        totals = Totals.of(results.tuned)
        mean = totals.geometric_mean_speedup
        say(f"Geometric mean: {mean:.2f}x over the baseline (the heuristic's first choice)")
        say(f"Total, weighted by counts: {totals}")
    counts = ", ".join(f"{count} {status}" for status, count in results.counts.items() if count)
    say(f"Problems: {counts or 'none'}; {counted(results.trials, 'trial')} in {results.elapsed_s:.1f} s")
    if results.noisy:
        say(f"Noisy: {results.noisy} timed beside other work on the GPU; tune measures those again")
    if results.cut_short:
        say(f"Cut short: {results.cut_short} by the total budget; tune goes on with those")
    say(f"{'Recorded on' if results.replayed else 'Card:'} {platform_text(results.platform)}")


def _row(result: TuneResult | TuneFailure, knobs: bool) -> tuple[str, ...]:
    name = label(result.name, result.problem, result.count)
    if isinstance(result, TuneFailure):
        return (name, *"------", "failed")
    return (
        name + (" (cached)" if result.source == "cached" else "") + noisy_mark(result.winner),
        format_time(result.baseline.time_us),
        format_time(result.time_us),
        f"{result.speedup:.2f}x",
        f"{result.tflops:.1f}",
        format_bytes(result.winner.workspace_bytes),
        format_bytes(result.winner.shared_memory_bytes),
        candidate_text(result.winner.candidate, knobs),
    )
