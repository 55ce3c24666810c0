"""`cudnn-tuner cache export` and `cudnn-tuner cache import`."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from tuner.cache import Entry, Summary, open_cache
from tuner.cache.bundle import MOST_UNPACKED_BYTES, STATUSES, import_bundle, is_bundle, write_bundle
from tuner.cli import options
from tuner.cli.output import Status, note, say, say_json, say_table
from tuner.errors import InputError, TunerError, UnavailableError
from tuner.knob_spaces.platform import Device, Libraries
from tuner.providers.platform import libraries, live_platform
from tuner.settings import parse_bytes, resolve
from tuner.text import counted, format_bytes, label

_MOST_NAMED = 5


def export_entries(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The file to write, such as plans.zip.")],
    workloads: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WORKLOAD]...", help="Only these workloads' problems. Else every entry."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Only cards whose name holds this, or `here` for this GPU's entries."
        ),
    ] = None,
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Write cached winners to one file, for `cache import` elsewhere. Needs no GPU."""
    _check_replaceable(bundle)
    if device and re.fullmatch("[0-9]{1,2}", device):  # as text, 0 is in nearly every card's name
        raise InputError(
            f"--device takes part of a card's name, such as h100, not a GPU's number; for GPU {device}, "
            f"give --device here with CUDA_VISIBLE_DEVICES={device}"
        )
    store = open_cache(resolve(cache=cache))
    items = workload_options.read(workloads) if workloads else []
    here = live_platform() if device == "here" else None

    def wanted(summary: Summary) -> bool:
        platform = summary.key.platform
        return platform == here if here else (device or "").lower() in platform.device.name.lower()

    summaries = chain.from_iterable(store.summaries(i.problem) for i in items) if items else store.summaries()
    keys = [summary.key for summary in summaries if wanted(summary)]
    if not keys:
        asked = " for these workloads" * bool(items) + (f" on --device {device}" if device else "")
        raise TunerError(f"{store} has no entry{asked}; `cudnn-tuner cache list` shows what it holds")
    exported, noisy = set(), []

    def entries() -> Iterator[Entry]:
        for entry in filter(None, map(store.get, keys)):
            if entry.winner.noisy:
                noisy.append(label(entry.name, entry.key.problem))
            exported.add(entry.key.problem)
            yield entry

    manifest = write_bundle(bundle, entries())
    missing = [label(item.name, item.problem) for item in items if item.problem not in exported]
    size_bytes = bundle.stat().st_size
    if json:
        sizes = {"bytes": size_bytes, "unpacked_bytes": manifest.unpacked_bytes}
        say_json(
            {"bundle": str(bundle), "entries": manifest.entries, **sizes, "missing": missing, "noisy": noisy}
        )
    else:
        say(f"Wrote {counted(manifest.entries, 'entry', 'entries')} to {bundle}, {format_bytes(size_bytes)}")
    if noisy:
        note(
            f"warning: {len(noisy)} of the {manifest.entries} were timed beside other work on the GPU, and "
            f"may not be the fastest; `cudnn-tuner tune --missed` measures them again: {_some(noisy)}"
        )
    if missing:
        names = _some(missing)
        note(f"error: the bundle lacks {len(missing)} of {len(items)} problems; tune them first: {names}")
        raise typer.Exit(Status.FAILED)


def import_entries(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file from `cache export`.")],
    trust: Annotated[
        bool, typer.Option("--trust", help="Keep the bundle's native code. Else the first load rebuilds it.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the bundle's entry where the cache has the same key.")
    ] = False,
    shared_cache: options.SharedCache = False,
    max_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Refuse a bundle that unpacks to more.")
    ] = f"{MOST_UNPACKED_BYTES >> 30}GiB",
    cache: options.CacheFolder = None,
    json: options.Json = False,
) -> None:
    """Merge a bundle into the cache. Needs no GPU."""
    most_bytes = parse_bytes(max_size, "--max-size")
    store = open_cache(resolve(cache=cache, shared_cache=shared_cache or None))
    device, versions = _known_here()
    imported = import_bundle(
        bundle, store, trust=trust, replace=replace, device=device, libraries=versions, most_bytes=most_bytes
    )
    results = list(imported)
    counts = {status: sum(each.status == status for each in results) for status in STATUSES}
    if json:
        say_json(
            {"counts": counts, "trusted": trust, "device": device, "libraries": versions, "results": results}
        )
    else:
        if rows := [(r.name, r.status, r.reason) for r in results if r.status in ("unusable", "refused")]:
            say_table(("entry", "status", "why"), rows)
            say()
        say(
            f"{counts['added']} added, {counts['kept']} kept, {counts['unusable']} unusable here, "
            f"{counts['refused']} refused; the cache is {store.folder}"
        )
        if counts["added"] and not trust:
            say("Native code was dropped, and the first load of each plan rebuilds it; --trust keeps it.")
        if device is None:
            say(f"With no GPU here, {'only libraries were' if versions else 'nothing was'} compared.")
    if counts["refused"]:
        raise typer.Exit(Status.FAILED)


def _some(names: list[str]) -> str:
    return "; ".join(names[:_MOST_NAMED]) + "; ..." * (len(names) > _MOST_NAMED)


def _check_replaceable(bundle: Path) -> None:
    """`cache export model.onnx`, with the bundle forgotten, must not destroy the workload."""
    if os.path.lexists(bundle) and not (
        bundle.is_file() and (is_bundle(bundle) or not bundle.stat().st_size)
    ):
        raise InputError(
            f"{bundle} exists and is not a bundle of this release's format, so it is left untouched; "
            "name the bundle first, then the workloads"
        )


def _known_here() -> tuple[Device | None, Libraries | None]:
    device = versions = None
    with suppress(UnavailableError):
        versions = libraries()
        device = live_platform().device
    return device, versions
