"""Progress on standard error: a bar on a terminal, and a line for each finished problem in a log."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from tuner.cli.output import note
from tuner.graphs.workload import Item
from tuner.text import label


class ProblemProgress:
    def __init__(self, verb: str, items: Sequence[Item]) -> None:
        self._total = len(items)
        self._done = 0
        console = Console(stderr=True)
        self._drawn = console.is_interactive and console.file.isatty()
        self._bar = Progress(
            TextColumn(verb),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=self._total)

    def __enter__(self) -> "ProblemProgress":
        if self._drawn:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._bar.stop()

    def finished(self, item: Item, outcome: str, failed: bool = False) -> None:
        self._done += 1
        text = f"{label(item.name, item.problem)}: {outcome}"
        self._bar.update(self._task, completed=self._done, description=text.split("\n")[0])
        if failed or not self._drawn:
            note(f"[{self._done}/{self._total}] {text}")
