"""`summary`: what runs each layer of a model, with the times that decided it."""

from collections.abc import Iterator, Sequence

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from tuner import torch_compat as compat
from tuner.graphs.describe import describe
from tuner.memo import Memo
from tuner.runtime.cached_graphs import REPLAY_VARIABLE
from tuner.torch.adaptive import WAITING
from tuner.torch.comparisons import Cost
from tuner.torch.decisions import OpDecision
from tuner.torch.eager.modules import POLICIES, PRODUCT_KINDS, Tuned, check_module, why_not_routed
from tuner.torch.eager.policies import LayerPolicy

_MOST_COMPILED = 1024  # for each weight; one of them also holds the rows of the calls that have none
_TABLES = (nn.Embedding, nn.EmbeddingBag)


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


class GraphTime(Struct, frozen=True):
    """A compiled graph's measured time with Inductor alone, and as it runs now."""

    conditions: str
    before_us: float
    after_us: float
    whole_us: float  # with every layer replaced that wins by itself
    replaced: int
    layers: int

    def __str__(self) -> str:
        line = (
            f"{self.before_us / 1e3:.3f} ms with Inductor alone, {self.after_us / 1e3:.3f} ms now "
            f"({self.before_us / self.after_us:.2f}x), with {self.replaced} of {self.layers} layers replaced"
        )
        if self.whole_us != self.after_us:
            line += f"; all that win by themselves gave {self.whole_us / 1e3:.3f} ms"
        return f"{line} ({self.conditions})"


class Summary(tuple[Row, ...]):
    """Rows, which print as a table below the times of the model's compiled graphs."""

    graphs: tuple[GraphTime, ...] = ()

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
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*map(str, self.graphs), *table])


def row_of(decision: OpDecision, planned: bool, rival: Cost | None, rival_name: str, why: str = "") -> Row:
    """Without its layer's name. It holds no plan, so keeping it keeps no GPU resource."""
    runs, reason = "PyTorch", decision.reason
    times: tuple[float, ...] = ()
    if decision.comparison and rival:
        ours = decision.comparison.plan
        times = (ours.gpu_us, ours.host_us, rival.gpu_us, rival.host_us)
        if planned:
            runs, reason = "tuned plan", f"the layer measured faster than with {rival_name}"
        elif decision.comparison.ties(rival):
            reason = f"the plan ties with {rival_name} on the GPU"
        elif ours.gpu_us < rival.gpu_us:
            reason = "the plan is faster on the GPU, but the layer as a whole gains nothing"
        else:
            reason = f"{rival_name} measured faster"
    elif planned:
        runs, reason = "untuned plan", "it missed the cache; run `cudnn-tuner tune --missed`"
    op = decision.op
    return Row("", runs, why or reason, op.direction, describe(op.problem()), decision.winner, *times)


_compiled = WeakIdKeyDictionary()
_times = WeakIdKeyDictionary()


def note_compiled(weight: torch.Tensor, rows: Sequence[Row], time: GraphTime | None = None) -> None:
    """Dynamo's graphs do not hold the modules, so a layer is known by its weight.

    A row that has a layer's name already is of a call that has no weight.
    """
    noted = _compiled.setdefault(weight, Memo(_MOST_COMPILED))
    for row in rows:
        noted.keep((row.layer, row.direction, row.problem), row)
    if time:
        _times.setdefault(weight, Memo(_MOST_COMPILED)).keep(time.conditions, time)


def summary(model: nn.Module) -> Summary:
    """A row for each layer, direction and shape that has run, for an optimized or a compiled model."""
    check_module(model)
    model = compat.uncompiled(model)
    rows: list[Row] = []
    placed = {id(w) for module in model.modules() for w in _weights(module)}
    for name, module in model.named_modules():
        # A table that is also a layer's weight runs no product. If it is no layer's, its parent ran one.
        tables = [each.weight for each in module.children() if isinstance(each, _TABLES)]
        weights = [*_weights(module), *(w for w in tables if id(w) not in placed)]
        found = [row for w in weights for row in _compiled.get(w, {}).values() if not row.layer]
        if isinstance(module, Tuned) and (table := module.__dict__.get(POLICIES)) is not None:
            for policy in [*table.last_expired, *table.values()]:
                found += _eager_rows(policy)
            if table.has_waited:
                found += _eager_rows(WAITING)
        if not found and isinstance(module, PRODUCT_KINDS):
            idle = "no call has reached it that a plan could serve"
            reason = idle if isinstance(module, Tuned) else why_not_routed(module) or "it is not optimized"
            found = [Row("", "PyTorch", reason)]
        rows += [replace(row, layer=name or type(module).__name__) for row in dict.fromkeys(found)]
    rows += dict.fromkeys(
        row for w in model.parameters() for row in _compiled.get(w, {}).values() if row.layer
    )
    result = Summary(rows)
    result.graphs = tuple(
        dict.fromkeys(time for w in model.parameters() for time in _times.get(w, {}).values())
    )
    return result


def _weights(module: nn.Module) -> list[torch.Tensor]:
    """Its own parameters, with those that it computes its weight from, unless it only looks rows up."""
    if isinstance(module, (*_TABLES, parametrize.ParametrizationList)):
        return []
    sources = (
        module.get_submodule("parametrizations").parameters() if parametrize.is_parametrized(module) else ()
    )
    return [*module.parameters(recurse=False), *sources]


def _eager_rows(policy: LayerPolicy | str) -> Iterator[Row]:
    if isinstance(policy, str):
        yield Row("", "PyTorch", policy)
        return
    for decision in policy.decisions:
        direction, rival = decision.op.direction, decision.comparison.pytorch if decision.comparison else None
        planned = direction in policy.eager_directions and not policy.losing_steps_ms
        row = row_of(decision, planned, rival, "PyTorch's kernel", _eager_reason(policy, decision))
        if (layer_times := policy.comparison) and rival:
            ours = layer_times.plan if policy.abandoned else layer_times.replayed or layer_times.plan
            row = replace(row, plan_host_us=ours.host_us, pytorch_host_us=layer_times.pytorch.host_us)
        yield row


def _eager_reason(policy: LayerPolicy, decision: OpDecision) -> str:
    """Where the direction's own times do not explain what runs it."""
    direction, comparison = decision.op.direction, decision.comparison
    if policy.trouble:
        return f"the layer could not be set up or compared: {policy.trouble}"
    if policy.losing_steps_ms and direction in policy.eager_directions:
        ours_ms, theirs_ms = policy.losing_steps_ms
        return (
            f"the model's steps gained nothing clear from its plans: {ours_ms:.3g} ms with them, "
            f"{theirs_ms:.3g} ms without; CUDA graphs still use them"
        )
    if policy.abandoned and direction in policy.abandoned.plans:
        if policy.comparison and policy.comparison.replayed is None:
            return (
                f"without replays (see {REPLAY_VARIABLE}) the plan would slow a model that waits for the host"
            )
        return (
            "the plan wins only when replayed, and changing addresses or other threads prevented that; "
            "it still runs under saved-tensor hooks"
        )
    if direction in policy.eager_directions - policy.captured_directions:
        return (
            "the plan is a little slower on the GPU, but the layer as a whole wins; CUDA graphs use PyTorch"
        )
    if direction not in policy.captured_directions - policy.eager_directions:
        return ""
    if comparison and comparison.ties(comparison.pytorch):
        return (
            "the plan ties with PyTorch's kernel on the GPU, and the layer gains nothing; CUDA graphs use it"
        )
    if policy.comparison and policy.comparison.replayed is None:
        return f"the plan does not pay without replays (see {REPLAY_VARIABLE}); CUDA graphs use it"
    return "the layer measured faster in PyTorch, host time counted; CUDA graphs use the plan"
