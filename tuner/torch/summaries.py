"""`summary`: what runs each layer of a model, with the times that decided it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tuner.graphs.describe import describe
from tuner.memo import Memo
from tuner.runtime.replays import REPLAY_VARIABLE
from tuner.torch.comparisons import Cost
from tuner.torch.decisions import Choice
from tuner.torch.modules import KINDS, ROUTES, Tuned, check_module, why_not_routed
from tuner.torch.routes import Route

_MOST_COMPILED = 64  # for each weight


class Row(Struct, frozen=True):
    """One direction of a layer at one shape. The times are None where nothing was measured."""

    layer: str
    runs: str  # "tuned plan", "untuned plan" or "PyTorch"
    reason: str
    direction: str = ""
    problem: str = ""
    plan: str = ""
    plan_gpu_us: float | None = None
    plan_host_us: float | None = None
    pytorch_gpu_us: float | None = None
    pytorch_host_us: float | None = None


class Summary(tuple[Row, ...]):
    """Rows, which print as a table."""

    def __repr__(self) -> str:
        from tuner.text import column_widths  # running a model does without the report's modules

        def times(gpu_us: float | None, host_us: float | None) -> str:
            return "-" if gpu_us is None else f"{gpu_us:.1f} + {host_us:.0f}"

        lines = [("layer", "direction", "problem", "runs on", "plan us (GPU + host)", "PyTorch us", "why")]
        for row in self:
            ours, theirs = (
                times(row.plan_gpu_us, row.plan_host_us),
                times(row.pytorch_gpu_us, row.pytorch_host_us),
            )
            lines.append((row.layer, row.direction, row.problem, row.runs, ours, theirs, row.reason))
        widths = column_widths(lines)
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class Verdict(NamedTuple):
    """A row without its layer's name. It holds no plan, so keeping it keeps no GPU resource."""

    planned: bool
    fields: dict[str, Any]

    @classmethod
    def of(cls, choice: Choice, planned: bool, rival: Cost | None, rival_name: str) -> "Verdict":
        runs, reason, times = "PyTorch", choice.reason, {}
        if choice.comparison and rival:
            ours = choice.comparison.plan
            times = {"plan_gpu_us": ours.gpu_us, "plan_host_us": ours.host_us}
            times |= {"pytorch_gpu_us": rival.gpu_us, "pytorch_host_us": rival.host_us}
            if planned:
                runs, reason = "tuned plan", f"the layer measured faster than with {rival_name}"
            elif choice.plan and ours.gpu_us < rival.gpu_us:
                reason = "the plan is faster on the GPU, but by less than it costs to use"
            else:
                reason = f"{rival_name} measured as fast or faster"
        elif planned:
            runs, reason = "untuned plan", "it missed the cache; run `cudnn-tuner tune --missed`"
        fields = {"direction": choice.task.direction, "problem": describe(choice.task.problem())}
        return cls(planned, fields | times | {"runs": runs, "reason": reason, "plan": choice.winner})


_compiled = WeakIdKeyDictionary()


def note_compiled(weight: torch.Tensor, verdicts: Sequence[Verdict]) -> None:
    """Dynamo's graphs do not hold the modules, so a layer is known by its weight."""
    noted = _compiled.setdefault(weight, Memo(_MOST_COMPILED))
    for verdict in verdicts:
        noted.keep((verdict.fields["direction"], verdict.fields["problem"]), verdict)


def summary(model: nn.Module) -> Summary:
    """A row for each layer, direction and shape that has run, for an optimized or a compiled model."""
    check_module(model)
    model = getattr(model, "_orig_mod", model)
    rows: list[Row] = []
    for name, module in model.named_modules():
        layer = name or type(module).__name__
        own = [_compiled.get(weight, {}).values() for weight in module.parameters(recurse=False)]
        found = [Row(layer, **verdict.fields) for verdicts in own for verdict in verdicts]
        if isinstance(module, Tuned) and (table := module.__dict__.get(ROUTES)) is not None:
            for route in [*table.last_expired, *table.values()]:
                found += _eager_rows(layer, route)
        if not found and isinstance(module, KINDS):
            idle = "no call has reached it that a plan could serve"
            reason = idle if isinstance(module, Tuned) else why_not_routed(module) or "it is not optimized"
            found = [Row(layer, "PyTorch", reason)]
        rows += dict.fromkeys(found)
    return Summary(rows)


def _eager_rows(layer: str, route: Route | str) -> Iterator[Row]:
    if isinstance(route, str):
        yield Row(layer, "PyTorch", route)
        return
    for choice in route.choices:
        direction, rival = choice.task.direction, choice.comparison.pytorch if choice.comparison else None
        fields = Verdict.of(choice, direction in route.eager_directions, rival, "PyTorch's kernel").fields
        if (layer_times := route.comparison) and rival:
            ours = layer_times.plan if route.abandoned else layer_times.replayed or layer_times.plan
            fields |= {"plan_host_us": ours.host_us, "pytorch_host_us": layer_times.pytorch.host_us}
        fields["reason"] = _eager_reason(route, direction) or fields["reason"]
        yield Row(layer, **fields)


def _eager_reason(route: Route, direction: str) -> str:
    """Where the direction's own times do not explain what runs it."""
    if route.trouble:
        return f"the layer could not be set up or compared: {route.trouble}"
    if route.abandoned and direction in route.abandoned.plans:
        return (
            "the plan wins only when replayed, and changing addresses or other threads prevented that; "
            "it still runs under saved-tensor hooks"
        )
    if direction in route.eager_directions - route.captured_directions:
        return (
            "the plan is a little slower on the GPU, but the layer as a whole wins; CUDA graphs use PyTorch"
        )
    if direction not in route.captured_directions - route.eager_directions:
        return ""
    if route.comparison and route.comparison.replayed is None:
        return f"the plan does not pay without replays (see {REPLAY_VARIABLE}); CUDA graphs use it"
    return "the layer measured faster in PyTorch, host time counted; CUDA graphs use the plan"
