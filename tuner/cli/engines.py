"""`cudnn-tuner engines`."""

import textwrap
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from msgspec import Struct

from tuner.cli import options
from tuner.cli.gpu import require_gpu
from tuner.cli.output import Status, note, say, say_json, screen_width
from tuner.cuda.driver import driver
from tuner.errors import CudaError, NoCandidateError, UnavailableError
from tuner.graphs.describe import describe
from tuner.graphs.formulations import first_formulation
from tuner.graphs.problem import Problem
from tuner.graphs.workload import Item
from tuner.knob_spaces.deny import Denials, held_knobs
from tuner.knob_spaces.engines import Engine
from tuner.knob_spaces.limits import Limits
from tuner.knob_spaces.space import KnobSpace
from tuner.providers.platform import current_ordinal, require_dtypes
from tuner.providers.registry import Providers
from tuner.report.records import config_json, problem_json
from tuner.text import label, platform_text

_WITHOUT_A_DRIVER = (
    "With no usable NVIDIA driver, cuDNN cannot load cuBLASLt or its runtime compiler, so matmuls and fused "
    "graphs show few engines or none. A GPU offers more."
)


class _Offer(Struct, frozen=True):
    """What cuDNN offers for one problem, and why some engines may not run."""

    item: Item
    space: KnobSpace
    denied: dict[int, str] = {}
    error: str | None = None


def engines(
    workloads: options.Workloads,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="CARD|FILE",
            help="A device profile to use in place of a GPU: h100, h200, or, written from specifications, "
            "t4, a100, l40s, b200 or rtx5090.",
        ),
    ] = None,
    deterministic: options.Deterministic = False,
    allow_tf32: options.AllowTf32 = False,
    fast_accumulation: options.FastAccumulation = False,
    workload_options: options.WorkloadOptions = options.WorkloadOptions(),
    json: options.Json = False,
) -> None:
    """Show cuDNN's engines, knob ranges and heuristic list. With --device, needs no GPU."""
    items = workload_options.read(workloads)
    if device is None:
        require_gpu()
    providers = Providers.for_device(current_ordinal()) if device is None else Providers.for_profile(device)
    limits = Limits(deterministic=deterministic, allow_tf32=allow_tf32, fast_accumulation=fast_accumulation)
    offers = [_offer(item, providers, limits) for item in items]
    if json:
        results = [_offer_json(offer) for offer in offers]
        say_json({"platform": providers.platform, "from_profile": device is not None, "results": results})
    else:
        say(platform_text(providers.platform) + ("" if device is None else ", from a device profile"))
        for offer in offers:
            _say_offer(offer)
    products = (item.problem for item in items if isinstance(item.problem, Problem))
    if any(problem.op == "matmul" or problem.epilogue for problem in products) and not _has_driver():
        note(_WITHOUT_A_DRIVER)
    if any(offer.error for offer in offers):
        raise typer.Exit(Status.FAILED)


def _offer(item: Item, providers: Providers, limits: Limits) -> _Offer:
    (stage,) = first_formulation(item.problem).stages
    try:
        require_dtypes(item.problem, providers.platform.device)
        space = providers.space(stage)
    except (CudaError, NoCandidateError) as error:
        note(f"error: {label(item.name, item.problem)}: {error}")
        return _Offer(item, KnobSpace(0, ()), error=str(error))
    return _Offer(item, space, Denials(stage, space, providers.platform, limits).engines)


def _has_driver() -> bool:
    try:
        driver()
    except UnavailableError:
        return False
    return True


def _say_offer(offer: _Offer) -> None:
    item, space = offer.item, offer.space
    say("\n" + ": ".join(dict.fromkeys([label(item.name, item.problem), describe(item.problem)])))
    if offer.error:
        say("  failed")
        return
    say(
        f"  {len(space.engines)} of {space.engine_count} engines apply, with {space.size:,} knob combinations"
    )
    for engine in space.engines:
        say(f"  engine {engine.id}")
        _say_field("knobs", map(str, engine.knobs))
        _say_field("notes", engine.numerical_notes + engine.behavior_notes)
        if engine.id in offer.denied:
            _say_field("denied", [offer.denied[engine.id]])
        for name, reason in _held(engine).items():
            _say_field("held", [f"{name} stays as the heuristics set it: {reason}"])
    for title, configs in (("heuristic list, best first", space.heuristics), ("fallbacks", space.fallbacks)):
        say(f"  {title}{'' if configs else ': none'}")
        for place, config in enumerate(configs, start=1):
            _say_field(f"{place}.", [str(config)])


def _say_field(name: str, words: Iterable[str]) -> None:
    wrapper = textwrap.TextWrapper(
        max(screen_width(), 40), f"    {name:<8}", " " * 12, break_long_words=False
    )
    for line in wrapper.wrap(" ".join(words)):
        say(line)


def _held(engine: Engine) -> dict[str, str]:
    return {name: reason for name, reason in held_knobs(engine).items() if engine.has_knob(name)}


def _offer_json(offer: _Offer) -> dict[str, Any]:
    fields = problem_json(offer.item.name, offer.item.problem, offer.item.count)
    if offer.error:
        return fields | {"error": offer.error}
    return fields | {
        "engine_count": offer.space.engine_count,
        "engines": [_engine_json(engine, offer.denied.get(engine.id)) for engine in offer.space.engines],
        "heuristics": [config_json(config) for config in offer.space.heuristics],
        "fallbacks": [config_json(config) for config in offer.space.fallbacks],
    }


def _engine_json(engine: Engine, denied: str | None) -> dict[str, Any]:
    held = _held(engine)
    knobs = [
        {
            "name": k.name,
            "minimum": k.minimum,
            "maximum": k.maximum,
            "stride": k.stride,
            "held": held.get(k.name),
        }
        for k in engine.knobs
    ]
    notes = {"numerical_notes": engine.numerical_notes, "behavior_notes": engine.behavior_notes}
    return {"id": engine.id, "knobs": knobs, **notes, "denied": denied}
