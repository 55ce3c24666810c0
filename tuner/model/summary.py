"""What runs how in a model."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct

from tuner.cache import Entry
from tuner.graphs.describe import describe
from tuner.graphs.model.schedule import Schedule
from tuner.graphs.model.work import Attention, Fused, Work
from tuner.graphs.pooling import MaxPooling
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import Gather
from tuner.graphs.tensor import Shape

_UNNAMED = ("load", "index", "constant")
_MOST_NAMED = 8


class Row(Struct, frozen=True):
    """Equal work, and how often one run does it. Only a tuned plan has a time: that of its search."""

    count: int
    work: str
    runs: str  # "tuned plan", "untuned plan", "fused attention" or "generated kernel"
    plan: str = ""
    time_us: float | None = None


class Summary(tuple[Row, ...]):
    """Rows in the order of their first use, which print as a table above the notes."""

    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        from tuner.text import column_widths  # running a model does without the report's modules

        lines = [("count", "work", "runs as", "us", "plan")]
        for row in self:
            time_us = "-" if row.time_us is None else f"{row.time_us:.1f}"
            lines.append((str(row.count), row.work, row.runs, time_us, row.plan))
        widths = column_widths(lines)
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*table, *self.notes])


def summarize(schedule: Schedule, entries: Mapping[AnyProblem, Entry], notes: Iterable[str] = ()) -> Summary:
    def row(work: Work, count: int) -> Row:
        if isinstance(work, AnyProblem):
            winner = entries[work].winner
            runs = "tuned plan" if entries[work].tuned else "untuned plan"
            return Row(count, describe(work), runs, winner.candidate.formulation, winner.time_us)
        runs = "fused attention" if isinstance(work, Attention) else "generated kernel"
        return Row(count, _words(work), runs)

    summary = Summary(row(*each) for each in Counter(task.work for task in schedule.tasks).items())
    summary.notes = (*schedule.notes, *notes)
    return summary


def _words(work: Fused | Attention | MaxPooling | Gather) -> str:
    if isinstance(work, Attention):
        sizes = f"{_sizes(work.q.shape)} on {work.k.shape[2]} keys"
        return f"{'causal ' * work.causal}{'masked ' * bool(work.mask)}attention {work.q.dtype} {sizes}"
    if isinstance(work, MaxPooling):
        return f"max pool {_sizes(work.window.size)} {work.source.dtype} {_sizes(work.source.shape)}"
    if isinstance(work, Gather):
        kinds = ["sum" if work.sums else "copy", *(step.kind for step in work.epilogue)]
        return f"{' '.join(kinds)} {work.target.dtype} {_sizes(work.target.shape)}"
    kinds = list(dict.fromkeys(op.kind for op in work.ops if op.kind not in _UNNAMED)) or ["copy"]
    kinds[_MOST_NAMED:] = ["..."] * (len(kinds) > _MOST_NAMED)
    return f"{' '.join(kinds)} {work.outputs[0].tensor.dtype} {_sizes(work.shape)}"


def _sizes(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "1"
