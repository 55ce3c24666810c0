"""Timing a whole eager layer, autograd and conversions included, with its plans and without."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tuner import memo, settings
from tuner.cache import open_cache
from tuner.knob_spaces.cold_weights import ColdWeights
from tuner.runtime.cached_graphs import will_replay
from tuner.torch.comparisons import LayerComparison, layer_file_name, read_comparison
from tuner.torch.decisions import OpDecision, measured_once
from tuner.torch.eager.autograd import TunedAutograd
from tuner.torch.eager.norms import NormAutograd, norm_rivals
from tuner.torch.measuring import Work, cold_input, measured, random_filled, rotated
from tuner.torch.norms import NormOp
from tuner.torch.ops import Signature

_layers = memo.Memo(1024)  # for a cache that cannot be written


def autograd_class(signature: Signature) -> Any:
    return NormAutograd if isinstance(signature.op, NormOp) else TunedAutograd


def compare_layer(signature: Signature, decisions: Sequence[OpDecision]) -> LayerComparison | None:
    """For a layer that takes these tuned plans. None inside a capture, unless it was measured before."""
    since, cache, replays = memo.now(), open_cache(settings.current()), will_replay()
    keys, names = zip(*(decision.stored for decision in decisions if decision.stored), strict=True)
    name = layer_file_name(keys[0], names, signature, replays)
    comparison = _layers.get(name) or read_comparison(cache, name, LayerComparison)
    if comparison or torch.cuda.is_current_stream_capturing():
        return comparison
    plans = {decision.op.direction: decision.plan for decision in decisions if decision.plan}
    # Both sides would bring unfit operands into shape in the same way.
    measure = partial(
        compare_autograd,
        partial(autograd_class(signature), signature._replace(unfit=()), plans, pooled=False),
        replays,
    )
    ordinal = next(iter(plans.values())).ordinal
    comparison = measured_once(cache, keys[0], name, LayerComparison, ordinal, measure)
    _layers.keep(name, comparison, since)
    return comparison


def compare_autograd(make_autograd: Callable[[], Any], replays: bool) -> LayerComparison:
    """With `replays`, also at the host cost that it will have once its addresses repeat."""
    autograds = {"plan": make_autograd()} | ({"replayed": make_autograd()} if replays else {})
    for name, autograd in autograds.items():
        for each in autograd.sequences:
            each.start(eager=name == "replayed", replays=name == "replayed")
    ordinal = autograds["plan"].sequences[0].ordinal
    if isinstance(autograds["plan"], NormAutograd):
        return LayerComparison(**measured(partial(norm_rivals, autograds), ordinal, benchmark=False))
    cold = cold_input(autograds["plan"].signature.op, ordinal)
    make = partial(layer_rivals, autograds, cold=cold)
    # Each copy of the weights has an address, and so a replay, of its own.
    return LayerComparison(**measured(make, ordinal, benchmark=False, first_calls=cold.copies if cold else 1))


def layer_rivals(
    autograds: dict[str, TunedAutograd], device: torch.device, cold: ColdWeights | None = None
) -> dict[str, Work]:
    """A layer's result or, if it trains, its gradients. The sides share a signature."""
    op, _, wide, needs, _ = next(iter(autograds.values())).signature
    operands = [
        (each.float() if is_wide else each).requires_grad_(needed)
        for each, is_wide, needed in zip(random_filled(op.empty_inputs(device)), wide, needs, strict=True)
    ]
    dy = random_filled(op.bare("dgrad").empty_inputs(device)[:1]) if any(needs) else []

    def step(forward: Callable[..., torch.Tensor]) -> object:
        y = forward(operands[0], operands[1], operands[2] if op.bias else None)
        return torch.autograd.grad(y, [each for each in operands if each.requires_grad], dy) if dy else y

    def theirs(*_: object) -> torch.Tensor:
        return op.in_pytorch([each.to(op.dtype) for each in operands])

    sides: dict[str, Callable[..., torch.Tensor]] = {"pytorch": theirs, **autograds}
    return rotated({name: partial(step, forward) for name, forward in sides.items()}, operands, cold)
