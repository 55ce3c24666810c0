"""The arguments and options that commands share."""

from typing import Annotated

import typer

from tuner.graphs.dtypes import dtype_choices
from tuner.settings import Settings, parse_bytes, resolve

WORKLOAD_HELP = 'A built-in network such as resnet50, a file, or a problem such as "matmul m=64 n=64 k=64".'
_UNSAID = "What a workload leaves unsaid"
_LIMITS = "Limits (part of the cache key)"

Workloads = Annotated[list[str], typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Dtype = Annotated[str, typer.Option(help=f"{dtype_choices()}.", rich_help_panel=_UNSAID)]
Layout = Annotated[str, typer.Option(help="nhwc or nchw.", rich_help_panel=_UNSAID)]
Batch = Annotated[int | None, typer.Option(help="The batch size.", rich_help_panel=_UNSAID)]
Direction = Annotated[str, typer.Option(help="fprop, dgrad, wgrad or all.", rich_help_panel=_UNSAID)]

MaxWorkspace = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Such as 256MiB. Else a share of free memory.", rich_help_panel=_LIMITS
    ),
]
MaxSharedMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Such as 96KiB. Else the device's limit.", rich_help_panel=_LIMITS),
]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Results must repeat bit for bit.", rich_help_panel=_LIMITS)
]
AllowTf32 = Annotated[
    bool, typer.Option("--allow-tf32", help="float32 may be computed in TF32.", rich_help_panel=_LIMITS)
]
ColdL2 = Annotated[
    bool, typer.Option("--cold-l2", help="Time each run with L2 emptied first.", rich_help_panel=_LIMITS)
]

CacheFolder = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="The cache folder. Else CUDNN_TUNER_CACHE, else the user's cache directory."
    ),
]
SharedCache = Annotated[
    bool, typer.Option("--shared-cache", help="Let the cache folder's group read and write it, from now on.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def read_settings(
    cache: str | None,
    max_workspace: str | None,
    max_shared_memory: str | None,
    deterministic: bool,
    allow_tf32: bool,
    budget_s: float | None = None,
    *,
    cold_l2: bool = False,
) -> Settings:
    def size(text: str | None, option: str) -> int | None:
        return None if text is None else parse_bytes(text, option)

    return resolve(
        cache=cache,
        budget=budget_s,
        max_workspace=size(max_workspace, "--max-workspace"),
        max_shared_memory=size(max_shared_memory, "--max-shared-memory"),
        deterministic=deterministic,
        allow_tf32=allow_tf32,
        cold_l2=cold_l2,
    )
