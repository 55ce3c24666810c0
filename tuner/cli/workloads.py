"""The options that say how workload files are read, and reading with warnings on standard error."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from tuner.cli.output import note
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import FORMATS, Defaults, Item

_file_option = partial(typer.Option, rich_help_panel="Workload files")

Format = Annotated[
    str | None, _file_option("--format", help=f"One of {', '.join(FORMATS)}. Else the content tells.")
]
Dim = Annotated[
    list[str] | None,
    _file_option("--dim", metavar="NAME=VALUE", help="A symbolic size of an ONNX model. May be repeated."),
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
