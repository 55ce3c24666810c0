"""Deciding for a whole graph, by a verdict from the cache or from trials, and rewriting it."""

import gc
import hashlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from time import time as now_s
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.fx import GraphModule

import tuner
from tuner import settings
from tuner import torch_compat as compat
from tuner.cache import Cache, open_cache
from tuner.cache.locks import locked
from tuner.errors import CacheMissError
from tuner.providers.platform import live_platform
from tuner.runtime.cached_graphs import will_replay
from tuner.text import error_line
from tuner.torch import budgets, recording
from tuner.torch.comparisons import file_of, read_comparison, write_comparison
from tuner.torch.compile.effects import can_be_captured, devices_of, why_not_run, writes_a_moving_input
from tuner.torch.compile.estimates import Estimate, judge, lacking, wanted_op
from tuner.torch.compile.families import Family, Precedent
from tuner.torch.compile.forms import Forms
from tuner.torch.compile.later_shapes import Finish, LaterShapes, as_it_is
from tuner.torch.compile.matching import Pattern, find_patterns
from tuner.torch.compile.nodes import hints, name_of, value_of
from tuner.torch.compile.norms import find_norms
from tuner.torch.compile.reporting import Reporter
from tuner.torch.compile.respelling import respell
from tuner.torch.compile.rewriting import Replacement, channels_last_ranks, rewrite
from tuner.torch.compile.scaled import find_scaled
from tuner.torch.compile.switching import Compiled
from tuner.torch.compile.timing import paired_times, waits_for_the_gpu
from tuner.torch.compile.trials import copied, real_values, unseen
from tuner.torch.compile.verdicts import Choice, Layer, Pairs, Verdict, is_in_doubt, search
from tuner.torch.first_calls import show_wait
from tuner.torch.flags import read_flags
from tuner.torch.measuring import Work
from tuner.torch.summaries import GraphTime

# These change a fake tensor's shape or storage after the nodes that gave it were traced.
_RESHAPING = {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "resize_", "as_strided_", "set_"}
_CARRIED = {"conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d"}  # PyTorch has no 1-D channels-last
_DOUBT_LASTS_S = 3600  # long enough for all the ranks of a job to read one verdict
_LOST = "the plan wins by itself, but the whole graph measured no faster with it"


class Setting(NamedTuple):
    """How a graph will be compiled and run."""

    compiler: Callable[[GraphModule, dict[str, Any]], Callable[..., Any]]
    options: dict[str, Any]  # Inductor's, which the compiler takes
    graphed: bool | None  # whether as a CUDA graph, or None where Inductor will make one if it can
    frozen: bool


class Decision(NamedTuple):
    finish: Finish = as_it_is  # makes the compiled module ready to run
    compiled: Compiled | None = None  # the module, if a trial has compiled it already


def replace_patterns(module: GraphModule, inputs: Sequence[Any], setting: Setting) -> Decision:
    """Rewrite the module, as far as that makes it faster."""
    if not compat.CAN_REWRITE:
        return Decision()
    # Dual tensors look like plain ones in a graph, and our operators would drop their tangents.
    if any(
        name_of(node) in _RESHAPING or compat.starts_forward_mode(node.target) for node in module.graph.nodes
    ):
        reason = "the graph reshapes a tensor in place, or takes forward-mode gradients"
        Reporter(module.graph, real_values(module, inputs)).note_all_left(reason)
        return Decision()
    # A checkpoint counts the tensors that are saved, fake ones too.
    unhooked = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda kept: kept)
    with unhooked if compat.has_saved_tensor_hooks() else nullcontext():
        if recording.is_active():  # it takes every pattern, so as to hold all that a later run will ask for
            patterns = _patterns(module, setting.frozen)
            ops = {pattern: Replacement(wanted_op(pattern, setting.frozen)) for pattern in patterns}
            rewrite(module.graph, patterns, ops)
            module.recompile()
            return Decision()
        return _Graph(module, inputs, setting).decide()


def _patterns(module: GraphModule, frozen: bool) -> list[Pattern]:
    """The same, in the same order, for every copy of a graph."""
    respell(module.graph, frozen)
    products = find_patterns(module.graph)
    others = [*products, *find_norms(module.graph, products)]
    return [*others, *find_scaled(module.graph, others)]


class _Graph:
    def __init__(self, module: GraphModule, inputs: Sequence[Any], setting: Setting) -> None:
        self._module, self._inputs = module, inputs
        self._compiler, self._options, graphed, self._frozen = setting
        self._copy = copied(module)  # the module stays as Inductor alone would get it
        self._patterns = _patterns(self._copy, self._frozen)
        self._judged: dict[bool, list[Estimate]] = {}
        self._forms = Forms(module, inputs, self._compiler, self._options, self._frozen)
        self._tries_own_layout = settings.current().on_miss in ("tune", "adaptive")
        if graphed is None:
            graphed = not writes_a_moving_input(module)
        self._captured = graphed and can_be_captured(module)

    @property
    def _estimates(self) -> list[Estimate]:
        return self._in_layout(own=False)

    def _in_layout(self, own: bool) -> list[Estimate]:
        if own not in self._judged:
            self._judged[own] = judge(self._patterns, self._frozen, own)
        return self._judged[own]

    def decide(self) -> Decision:
        real = real_values(self._copy, self._inputs)
        reporter, family = Reporter(self._copy.graph, real), Family(self._copy, real, self._patterns)
        reporter.note_unmatched(self._patterns)
        compiler = partial(_compiled_apart, self._compiler, self._options)
        later = LaterShapes(self._copy, self._inputs, self._patterns, reporter, family, compiler)
        precedent = later.precedent()
        if precedent and later.adapts:
            if lacking(self._patterns, self._frozen, False, budgets.missing):
                return Decision(later.follow(self._module, precedent, self._rewrite))
            # A later shape waits for no search in the second layout either.
            self._tries_own_layout &= not lacking(self._patterns, self._frozen, True, budgets.missing)
        try:
            chosen, replacements = self._chosen(reporter)
        except CacheMissError:
            if not later.adapts:
                raise
            return Decision()  # as it did in the process that filled the cache
        later.set_precedent(chosen)
        finish = later.beside(self._module, replacements)
        self._rewrite(self._module, chosen, replacements)
        return Decision(finish, self._forms.take(_form_of(chosen, replacements)))

    def _chosen(self, reporter: Reporter) -> tuple[Precedent, dict[int, Replacement]]:
        if searches := lacking(self._patterns, self._frozen, False, budgets.searches_for):
            show_wait("compiling")
            with budgets.compiling_ahead(searches):
                self._compile_early(value_of(self._patterns[0].nodes[0]).device)
        choice, why_left, time = Choice(tuple(range(len(self._patterns)))), _LOST, None
        winning = [p for p, each in zip(self._patterns, self._estimates, strict=True) if each.wins]
        # Whoever runs untuned plans has asked not to wait for measurements.
        if winning and not any(each.untuned for each in self._estimates):
            verdict = self._verdict(value_of(winning[0].nodes[0]).device)
            if isinstance(verdict, str):
                choice, why_left = Choice(), f"the whole graph was not timed: {verdict}"
            else:
                choice, time = verdict.plan, self._time(verdict)
        replaced, estimates = self._replaced(choice), self._in_layout(choice.own_layout)
        for number, (pattern, estimate) in enumerate(zip(self._patterns, estimates, strict=True)):
            rows = estimate.rows("" if number in replaced else why_left)
            reporter.note(pattern.nodes[0], [pattern.w], rows, time)
        return self._spelt_out(choice)

    def _compile_early(self, device: torch.device) -> None:
        """The first of the trials needs no plan. If it fails, it is tried again with them, and reported."""
        try:
            if not why_not_run(self._module, self._inputs):
                with unseen(device, self._captured, devices_of(self._module)):
                    self._forms.compile(None, lambda module: module)
        except Exception as error:
            if compat.restarts_tracing(error):
                raise

    def _replaced(self, choice: Choice) -> list[int]:
        estimates = self._in_layout(choice.own_layout)
        winning = {self._patterns[number]: number for number in choice.layers if estimates[number].wins}
        return [
            n for pattern, n in winning.items() if not pattern.shortcut_of or pattern.shortcut_of in winning
        ]

    def _spelt_out(self, choice: Choice) -> tuple[Precedent, dict[int, Replacement]]:
        estimates = self._in_layout(choice.own_layout)
        replacements = {number: estimates[number].replacement() for number in self._replaced(choice)}
        planned = {number: each.planned for number, each in replacements.items()}
        return Precedent(choice.own_layout, choice.layers, planned), replacements

    def _rewrite(
        self, module: GraphModule, choice: Precedent, replacements: dict[int, Replacement]
    ) -> GraphModule:
        if replacements:
            patterns = _patterns(module, self._frozen)
            chosen = {patterns[number]: each for number, each in replacements.items()}
            ranks = channels_last_ranks(chosen.values())
            left = [patterns[number] for number in choice.layers if number not in replacements]
            carried = [
                node
                for pattern in left
                for node in pattern.nodes
                if not choice.own_layout and name_of(node) in _CARRIED and value_of(node).dim() in ranks
            ]
            rewrite(module.graph, list(chosen), chosen, carried)
            module.recompile()
        return module

    def _verdict(self, device: torch.device) -> Verdict | str:
        """Or why there is none. Ranks that share the cache measure once between them, and so choose alike."""
        try:
            if reason := why_not_run(self._module, self._inputs):
                return reason
            cache, digest = open_cache(settings.current()), self._digest(device)
            name = file_of(digest)
            if verdict := self._stored(cache, name):
                return verdict
            if device.type == "cuda":
                if torch.cuda.is_current_stream_capturing():
                    return "it was compiled inside a CUDA graph capture; warm it up"
                # Not under the lock: queued work may be a collective that needs a rank which waits for it.
                torch.cuda.synchronize(device)
            show_wait("timing the whole graph")
            with locked(cache.folder, digest, cache.shared):
                if (verdict := self._stored(cache, name)) is None:
                    verdict = self._measured(device)
                    if read_comparison(cache, name, Verdict):  # on some hosts every timing is in doubt
                        verdict = replace(verdict, expires_s=None)
                    write_comparison(cache, name, verdict)
            return verdict
        except Exception as error:
            if compat.restarts_tracing(error):
                raise
            reason = error_line(error)
        warnings.warn(f"a graph is left to Inductor, as it could not be timed: {reason}", RuntimeWarning, 2)
        return reason

    def _stored(self, cache: Cache, name: str) -> Verdict | None:
        verdict = read_comparison(cache, name, Verdict)
        if verdict and verdict.expires_s is not None and verdict.expires_s < now_s():
            return None
        is_stale = verdict and verdict.plan.own_layout and verdict.own_winners != self._winners(own=True)
        return None if is_stale else verdict

    def _winners(self, own: bool) -> str:
        decisions = [each for estimate in self._in_layout(own) for each in estimate.decisions]
        return _hashed([(each.op, each.winner, bool(each.alone)) for each in decisions])

    def _measured(self, device: torch.device) -> Verdict:
        layers = [
            Layer(pattern.kind, each.gain_us if each.wins else 0.0)
            for pattern, each in zip(self._patterns, self._estimates, strict=True)
        ]
        two_layouts = self._tries_own_layout and any(
            wanted_op(pattern, False, own_layout=True) != wanted_op(pattern, False)
            for pattern in self._patterns
        )
        works: dict[Choice, Work] = {}
        captured, in_doubt = self._captured, False

        def keep_only(*choices: Choice) -> None:
            losers = works.keys() - choices
            for loser in losers:
                del works[loser]
            if losers and self._frozen:  # each holds a copy of the weights, in cycles
                gc.collect()

        def race(*choices: Choice) -> Pairs:
            nonlocal captured, in_doubt
            keep_only(*choices)
            for choice in choices:
                if choice not in works:
                    works[choice] = self._work(choice)
                    trial.reset()
                    with self._forms.uncaptured():
                        captured = captured and not waits_for_the_gpu(works[choice])
            reset = trial.reset if trial.writes else None
            with self._forms.uncaptured():
                pairs = paired_times([works[each] for each in choices], reset, device, captured)
            in_doubt = in_doubt or is_in_doubt(pairs)
            return pairs

        with unseen(device, self._captured, devices_of(self._module)):
            trial = self._forms.trial
            try:
                verdict = search(layers, race, two_layouts)
            finally:
                keep_only()
        own_winners = self._winners(own=True) if verdict.plan.own_layout else ""
        expires_s = now_s() + _DOUBT_LASTS_S if in_doubt else None
        return replace(verdict, captured=captured, own_winners=own_winners, expires_s=expires_s)

    def _work(self, choice: Choice) -> Work:
        chosen, replacements = self._spelt_out(choice)
        rewritten = partial(self._rewrite, choice=chosen, replacements=replacements)
        return self._forms.work(_form_of(chosen, replacements), rewritten)

    def _digest(self, device: torch.device) -> str:
        graphs = [each for each in self._module.modules() if isinstance(each, GraphModule)]
        values = real_values(self._module, self._inputs).values()
        parts = (
            [each.graph.python_code("self").src for each in graphs],
            [str(getattr(value_of(node), "shape", "")) for node in self._module.graph.nodes],  # with symbols
            [_described(value) for value in values],
            live_platform(device.index) if device.type == "cuda" else device.type,
            (tuner.__version__, torch.__version__, compat.inductors_settings(self._options)),
            (torch.is_grad_enabled(), self._captured, self._captured or will_replay()),
            (compat.cudnn_benchmark(), read_flags(True, torch.float32), read_flags(False, torch.float32)),
            self._winners(own=False),
        )
        return _hashed(parts)

    def _time(self, verdict: Verdict) -> GraphTime:
        first = self._patterns[0]
        conditions = (
            f"from an input of {'x'.join(map(str, hints(value_of(first.x).shape)))}",
            "forward and backward" if any(pattern.trains for pattern in self._patterns) else "forward",
            "as a CUDA graph" if verdict.captured else "with no CUDA graph",
        )
        counts = len(self._replaced(verdict.plan)), len(self._patterns)
        return GraphTime(
            ", ".join(conditions), verdict.before_us, verdict.after_us, verdict.whole_us, *counts
        )


def _form_of(chosen: Precedent, replacements: dict[int, Replacement]) -> Choice | None:
    """None for Inductor's own."""
    return Choice(tuple(chosen.layers), chosen.own_layout) if replacements else None


def _compiled_apart(
    compiler: Callable[..., Compiled], options: dict[str, Any], module: GraphModule
) -> Compiled:
    with compat.apart_from_the_compile(), compat.no_donated_buffers():
        return compiler(module, options | {"freezing_discard_parameters": False})


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _described(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return hints(value.shape), hints(value.stride()), value.dtype, value.requires_grad
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value
