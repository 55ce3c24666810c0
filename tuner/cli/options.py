"""The arguments and options that commands share."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from inspect import Signature, signature
from itertools import chain
from typing import Annotated, Any, NamedTuple

import typer

from tuner.cli.output import note
from tuner.graphs.dtypes import OPERAND_DTYPES, dtype_choices
from tuner.graphs.readers import read_workloads
from tuner.graphs.workload import FORMATS, Defaults, Item
from tuner.settings import Settings, parse_bytes, resolve

WORKLOAD_HELP = 'A built-in network such as resnet50, a file, or a problem such as "matmul m=64 n=64 k=64".'
_default_option = partial(typer.Option, rich_help_panel="What a workload leaves unsaid")
_file_option = partial(typer.Option, rich_help_panel="Workload files")
_limit_option = partial(typer.Option, rich_help_panel="Limits (part of the cache key)")

Workloads = Annotated[list[str], typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Deterministic = Annotated[bool, _limit_option("--deterministic", help="Results must repeat bit for bit.")]
AllowTf32 = Annotated[bool, _limit_option("--allow-tf32", help="float32 may be computed in TF32.")]
FastAccumulation = Annotated[
    bool,
    _limit_option("--fast-accumulation", help="FP8 sums may stay in the tensor cores' short accumulator."),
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


def _if_given(context: typer.Context, value: str) -> str | None:
    source = context.get_parameter_source("dtype")
    return None if source and source.name == "DEFAULT" else value


class WorkloadOptions(NamedTuple):
    # None where it was left out, as an ONNX model then keeps its own.
    dtype: Annotated[
        str | None, _default_option(help=f"{dtype_choices(OPERAND_DTYPES)}.", callback=_if_given)
    ] = "float16"
    layout: Annotated[str, _default_option(help="nhwc or nchw.")] = "nhwc"
    batch: Annotated[int | None, _default_option(help="The batch size.")] = None
    direction: Annotated[str, _default_option(help="fprop, dgrad, wgrad or all.")] = "fprop"
    format: Annotated[
        str | None, _file_option("--format", help=f"One of {', '.join(FORMATS)}. Else the content tells.")
    ] = None
    dim: Annotated[
        list[str] | None,
        _file_option(
            "--dim", metavar="NAME=VALUE", help="A symbolic size of an ONNX model. May be repeated."
        ),
    ] = None
    out_dtype: Annotated[str | None, _default_option(help="The result's dtype, if not the usual one.")] = None
    scale: Annotated[
        str | None,
        _default_option(help="For 8-bit operands: none, tensor, channel, row, or as in row+channel."),
    ] = None

    def read(self, workloads: Sequence[str], by_layer: bool = False) -> list[Item]:
        given = self._asdict()
        given.update(dtype=self.dtype or "float16", model_dtype=self.dtype, by_layer=by_layer)
        defaults = Defaults(dims=tuple(given.pop("dim") or ()), **given)
        return read_workloads(workloads, defaults, warn=lambda text: note(f"warning: {text}"))


class LimitOptions(NamedTuple):
    """Named as the arguments of `configure`."""

    max_workspace: Annotated[
        str | None, _limit_option(metavar="SIZE", help="Such as 256MiB. Else a share of free memory.")
    ] = None
    max_shared_memory: Annotated[
        str | None, _limit_option(metavar="SIZE", help="Such as 96KiB. Else the device's limit.")
    ] = None
    deterministic: Deterministic = False
    allow_tf32: AllowTf32 = False
    cold_l2: Annotated[bool, _limit_option("--cold-l2", help="Time each run with L2 emptied first.")] = False
    fast_accumulation: FastAccumulation = False

    def settings(
        self, cache: str | None, budget_s: float | None = None, total_s: float | None = None
    ) -> Settings:
        return resolve(cache=cache, budget=budget_s, total_budget=total_s, **self._parsed())

    def given(self) -> dict[str, Any]:
        """Only those that were set, so that a saved model keeps its own for the others."""
        return {
            name: value for name, value in self._parsed().items() if value is not None and value is not False
        }

    def _parsed(self) -> dict[str, Any]:
        given = self._asdict()
        for name in ("max_workspace", "max_shared_memory"):
            if given[name] is not None:  # parsed here, so that an error names the flag
                given[name] = parse_bytes(given[name], f"--{name.replace('_', '-')}")
        return given


def flattened(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer takes it: with each field of a group of options as a parameter of its own."""
    own = signature(command).parameters.values()
    groups = {
        each.name: each.annotation for each in own if each.annotation in (WorkloadOptions, LimitOptions)
    }

    @wraps(command)
    def call(**given: Any) -> None:
        grouped = {name: group(*map(given.pop, group._fields)) for name, group in groups.items()}
        command(**given, **grouped)

    parts = (
        signature(each.annotation).parameters.values() if each.name in groups else [each] for each in own
    )
    call.__signature__ = Signature(list(chain(*parts)))  # type: ignore[attr-defined]
    return call
