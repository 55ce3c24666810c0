"""The options that say how workload files are read, and reading with warnings on standard error."""

from collections.abc import Sequence
from typing import Annotated

import typer

from tuner.cli.output import note
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import FORMATS, Defaults, Item

_FILES = "Workload files"

Format = Annotated[
    str | None,
    typer.Option(
        "--format", help=f"One of {', '.join(FORMATS)}. Else the content tells.", rich_help_panel=_FILES
    ),
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=VALUE",
        help="A symbolic size of an ONNX model. May be repeated.",
        rich_help_panel=_FILES,
    ),
]


def read_items(
    workloads: Sequence[str],
    dtype: str,
    layout: str,
    batch: int | None,
    direction: str,
    format: str | None = None,
    dims: Sequence[str] | None = None,
) -> list[Item]:
    defaults = Defaults(dtype, layout, batch, direction, format, tuple(dims or ()))
    return read_workloads(workloads, defaults, warn=lambda text: note(f"warning: {text}"))
