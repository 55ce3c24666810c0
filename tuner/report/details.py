"""One problem in depth, as the panel that opens in the page."""

from xml.etree.ElementTree import Element

from tuner.graphs.stages import AS_GIVEN
from tuner.knob_spaces.trials import Outcome
from tuner.markup import tag
from tuner.report.analysis import rejections, timed
from tuner.report.sections import Tuned
from tuner.report.stages import stage_texts
from tuner.result import comparison_table
from tuner.text import counted

_REASONS_SHOWN = 4
_MEANINGS = {
    Outcome.UNSUPPORTED: "The engine does not build with these knobs.",
    Outcome.OVER_WORKSPACE: "It needs more workspace than the limit allows.",
    Outcome.OVER_SHARED_MEMORY: "It needs more shared memory than the limit allows.",
    Outcome.DENIED: "A deny rule or a limit rules it out.",
    Outcome.WRONG: "It ran, and failed verification.",
    Outcome.CRASHED: "It brought down the measuring process.",
    Outcome.TIMED_OUT: "It did not finish in time.",
}
_PLOTS = {
    "progress": (
        "Best time against trials",
        "Hollow points were timed only once. Triangles are off the scale.",
    ),
    "workspace": ("Time against workspace", "The line is the best time within each workspace."),
    "engines": (
        "Which engines were fast",
        "The trials of the fastest formulations, with an engine for each stage.",
    ),
    "knobs": ("Which knobs mattered", "Slowest over fastest, among trials that differ in that knob alone."),
}


def panel(tuned: Tuned) -> Element:
    plots = [figure(kind, *words) for kind, words in _PLOTS.items()] if timed(tuned.trials) else []
    return tag(
        "div.panel",
        tag("div.pair", tag("div", *_winner(tuned)), tag("div", *_rejected(tuned))),
        tag("div.scroll", comparison_table(tuned.result)),
        tag("div.pair", *plots) if plots else tag("p.muted", "No trials of this search are at hand to plot."),
    )


def figure(kind: str, title: str, caption: str) -> Element:
    """The page's script draws into it."""
    heading = tag("figcaption", tag("h3", title), tag("p.muted", caption))
    return tag("figure", heading, tag("div.plot", data_plot=kind))


def _winner(tuned: Tuned) -> list[Element]:
    result = tuned.result
    candidate = result.winner.candidate
    texts = stage_texts(tuned.stages, result.problem) or ["A recorded stage"] * len(candidate.configs)
    stages = (
        tag("li", text, tag("br"), tag("code", str(config)))
        for text, config in zip(texts, candidate.configs, strict=True)
    )
    name = "the graph as given" if candidate.formulation == AS_GIVEN else candidate.formulation
    parts = [tag("h3", f"Winning formulation: {name}"), tag("ol", *stages)]
    if candidate == result.baseline.candidate:
        parts.append(tag("p.muted", "The search found nothing clearly faster than the baseline."))
    return parts


def _rejected(tuned: Tuned) -> list[Element]:
    items = []
    for each in rejections(tuned.trials, tuned.outcomes):
        shown = each.reasons[:_REASONS_SHOWN]
        lines = [reason if count == 1 else f"{count:,} like this: {reason}" for reason, count in shown]
        if rest := sum(count for _, count in each.reasons[_REASONS_SHOWN:]):
            lines.append(f"{rest:,} for other reasons")
        title = tag("b", f"{each.count:,} {each.outcome.replace('_', ' ')}. ")
        items.append(tag("li", title, _MEANINGS.get(each.outcome), *(tag("div.muted", x) for x in lines)))
    nothing = "None was." if tuned.outcomes else "The search is not at hand."
    parts = [tag("h3", "Why candidates were rejected"), tag("ul", *items) if items else tag("p", nothing)]
    if total := sum(tuned.outcomes.values()):
        passed = tuned.outcomes.get(Outcome.TIMED, 0)
        search = f"{passed:,} of {counted(total, 'candidate')} were verified and timed"
        parts.append(tag("p.muted", f"{search}, in {tuned.elapsed_s:.1f} s."))
    return parts
