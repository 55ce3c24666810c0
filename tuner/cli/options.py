"""The arguments and options that commands share."""

from functools import partial
from typing import Annotated

import typer

from tuner.graphs.dtypes import dtype_choices
from tuner.settings import Settings, parse_bytes, resolve

WORKLOAD_HELP = 'A built-in network such as resnet50, a file, or a problem such as "matmul m=64 n=64 k=64".'
_default_option = partial(typer.Option, rich_help_panel="What a workload leaves unsaid")
_limit_option = partial(typer.Option, rich_help_panel="Limits (part of the cache key)")

Workloads = Annotated[list[str], typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Dtype = Annotated[str, _default_option(help=f"{dtype_choices()}.")]
Layout = Annotated[str, _default_option(help="nhwc or nchw.")]
Batch = Annotated[int | None, _default_option(help="The batch size.")]
Direction = Annotated[str, _default_option(help="fprop, dgrad, wgrad or all.")]

MaxWorkspace = Annotated[
    str | None, _limit_option(metavar="SIZE", help="Such as 256MiB. Else a share of free memory.")
]
MaxSharedMemory = Annotated[
    str | None, _limit_option(metavar="SIZE", help="Such as 96KiB. Else the device's limit.")
]
Deterministic = Annotated[bool, _limit_option("--deterministic", help="Results must repeat bit for bit.")]
AllowTf32 = Annotated[bool, _limit_option("--allow-tf32", help="float32 may be computed in TF32.")]
ColdL2 = Annotated[bool, _limit_option("--cold-l2", help="Time each run with L2 emptied first.")]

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
