"""The HTML report: one file, with its styles, its scripts and plotly inside."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element

from tuner.graphs.describe import describe
from tuner.graphs.problem import AnyProblem
from tuner.graphs.stages import ALIGNMENT_BYTES
from tuner.graphs.workload import Item
from tuner.markup import Child, duration, factor, html, table, tag
from tuner.report.details import figure, panel
from tuner.report.plots import section_numbers
from tuner.report.sections import Conditions, Section, Tuned
from tuner.result import REPLAYED, TuneFailure, time_of
from tuner.text import candidate_text, counted, format_bytes, limits_text, noisy_mark, platform_text

_COLUMNS = {
    "problem": "Select a row to see its search",
    "count": "How often the workload runs it",
    "baseline": "The heuristics' first choice, one run",
    "tuned": "The winner, one run",
    "speed-up": "Baseline over tuned",
    "saved": "Baseline less tuned, times the count",
    "TFLOP/s": "Of the winner",
    "floor": "The least time that arithmetic, memory traffic and a launch allow",
    "workspace": "Of the winner, scratch buffers included",
    "winner": "Its engine, or its formulation where that is not the graph as given",
}
_NOTES = (
    "The baseline is the first choice of cuDNN's heuristics that passes verification and fits the limits. "
    "Baseline and tuned times come from the final rounds, where both are timed together; a problem's plots "
    "show the earlier timings of the search, which can differ a little. A clearly slow trial is timed "
    "only once, with its launch included, so it reads high, as does a knob's ratio that uses it. "
    "Totals add up single problems, and "
    "leave out whatever else a model runs. The floor and the roofline are estimates from the card's data "
    "sheet, and a problem whose tensors stay in L2 can beat them."
)


def page_text(sections: Sequence[Section]) -> str:
    from plotly.offline import get_plotlyjs

    numbers = json.dumps([section_numbers(section) for section in sections], separators=(",", ":"))
    scripts = [get_plotlyjs(), _asset("plots.js"), _asset("page.js")]
    # The browser itself then refuses every request, and every script but these.
    policy = (
        "default-src 'none'; base-uri 'none'; style-src 'unsafe-inline'; img-src data: blob:; script-src "
        + " ".join(f"'sha256-{_digest(script)}'" for script in scripts)
    )
    title = _title(sections)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("link", rel="icon", href="data:,"),
        _verbatim("style", _asset("page.css")),
    )
    main = tag(
        "main",
        tag("h1", title),
        _contents(sections) if len(sections) > 1 else None,
        *(_section(section, number) for number, section in enumerate(sections)),
        None if sections else tag("p", "There are no results."),
        tag("footer.muted", _NOTES),
    )
    data = _verbatim("script", numbers.replace("<", "\\u003c"), type="application/json", id="numbers")
    body = tag("body", main, data, *(_verbatim("script", script) for script in scripts))
    return f"<!doctype html>\n{html(tag('html', head, body, lang='en'))}\n"


def _asset(name: str) -> str:
    return files("tuner.report").joinpath(name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    """Of the text as a browser sees it, with its line ends made uniform."""
    text = script.replace("\r\n", "\n").replace("\r", "\n")
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _verbatim(name: str, text: str, **attributes: str) -> Element:
    element = Element(name, attributes)
    element.text = text
    return element


def _title(sections: Sequence[Section]) -> str:
    """A network's layers are named NETWORK/LAYER."""
    names = [each.result.name for section in sections for each in section.tuned]
    heads = {name.partition("/")[0] if "/" in name else "" for name in names}
    network = heads.pop() if len(heads) == 1 else ""
    replayed = any(section.conditions and section.conditions.replayed for section in sections)
    return "cudnn-tuner report" + (f": {network}" if network else "") + " (replayed)" * replayed


def _conditions_text(conditions: Conditions | None) -> str:
    if conditions is None:
        return "Problems without a result"
    words = [platform_text(conditions.platform), f"limits: {limits_text(conditions.limits)}"]
    if conditions.alignment_bytes != ALIGNMENT_BYTES:
        words.append(f"pointers aligned to {format_bytes(conditions.alignment_bytes)}")
    return "Recorded on " * conditions.replayed + "; ".join(words)


def _contents(sections: Sequence[Section]) -> Element:
    rows = (
        (
            tag("a", _conditions_text(section.conditions), href=f"#section-{number}"),
            f"{len(section.tuned):,}",
            duration(section.totals.total_baseline_us or None),
            duration(section.totals.total_tuned_us or None),
        )
        for number, section in enumerate(sections)
    )
    return tag(
        "nav.card",
        tag("p.muted", "Each card, set of libraries and set of limits has totals of its own."),
        table(("section", "problems", "baseline", "tuned"), rows, figures=range(1, 4)),
    )


def _section(section: Section, number: int) -> Element:
    conditions = section.conditions
    parts = [tag("h2", _conditions_text(conditions))]
    if conditions:
        libraries = conditions.platform.libraries
        parts[0].append(tag("span.muted", f" cuBLASLt {libraries.cublaslt}, frontend {libraries.frontend}"))
        if conditions.replayed:
            parts.append(tag("p.notice", REPLAYED))
    left_out = len(section.failed) + len(section.missing)
    if section.tuned:
        if left_out:
            text = f"The totals leave out {counted(left_out, 'problem')} with no result, listed below."
            parts.append(tag("p.notice", text))
        if noisy := sum(each.result.noisy for each in section.tuned):
            text = f"Other work was using the GPU while {counted(noisy, 'noisy problem')} ran."
            parts.append(tag("p.notice", text))
        shares = figure("shares", "Where the time goes", "The longest problems, weighted by counts.")
        roofline = figure("roofline", "Roofline", "Select a point to open its problem.")
        plots = tag("div.pair", tag("div.card", shares), tag("div.card", roofline))
        parts += [_totals(section), plots, _problems(section)]
    if left_out:
        parts.append(_left_out(section))
    return tag("section", *parts, id=f"section-{number}")


def _totals(section: Section) -> Element:
    totals, problems = section.totals, len(section.tuned)
    before, after = totals.total_baseline_us, totals.total_tuned_us
    runs = sum(each.result.count for each in section.tuned)
    trials = sum(sum(each.outcomes.values()) for each in section.tuned)
    search_s = sum(each.elapsed_s for each in section.tuned)
    tiles = (
        ("Total before", duration(before), f"{counted(problems, 'problem')}, {runs:,} counting repeats"),
        ("Total after", duration(after), f"hardware floor about {duration(section.floor_us)}"),
        ("Speed-up", factor(before / after), f"geometric mean {factor(totals.geometric_mean_speedup or 1)}"),
        ("Search", f"{search_s:,.1f} s", counted(trials, "candidate")),
    )
    shown = tiles if trials else tiles[:-1]
    cards = (tag("div.card", tag("h3", a), tag("div.total", b), tag("p.muted", c)) for a, b, c in shown)
    return tag("div.totals", *cards)


def _problems(section: Section) -> Element:
    headers = (
        tag("th" + ".figure" * (name not in ("problem", "winner")), tag("button", name, title=meaning))
        for name, meaning in _COLUMNS.items()
    )
    rows = (_rows(each, number) for number, each in enumerate(section.tuned))
    search = tag("input", type="search", placeholder="Filter", aria_label="Filter the problems")
    return tag(
        "div.card",
        tag("div.bar", tag("h3", "Problems"), tag("p.muted", "Select a row to see its search."), search),
        tag("div.scroll", tag("table.problems", tag("thead", tag("tr", *headers)), *rows)),
    )


def _rows(tuned: Tuned, number: int) -> Element:
    """A problem's row and its panel share a tbody, so that sorting moves them together."""
    result = tuned.result
    saved_us = result.count * time_of(result.baseline) - result.count * result.time_us
    workspace_bytes = result.winner.workspace_bytes
    name, description = _names(result.name, result.problem)
    winner = candidate_text(result.winner.candidate, knobs=False)
    figures = (
        (result.count, f"{result.count:,}"),
        (time_of(result.baseline), duration(result.baseline.time_us)),
        (result.time_us, duration(result.time_us)),
        (result.speedup, tag("b.gain" if result.speedup >= 1.05 else "span", factor(result.speedup))),
        (saved_us, duration(saved_us)),
        (result.tflops, f"{result.tflops:.1f}"),
        (tuned.floor_us, duration(tuned.floor_us)),
        (workspace_bytes or 0, format_bytes(workspace_bytes)),
    )
    row = tag(
        "tr.problem",
        tag(
            "td",
            tag("button.name", name + noisy_mark(result.winner), aria_expanded="false"),
            description,
            data_key=name,
        ),
        *(tag("td.figure", shown, data_key=key) for key, shown in figures),
        tag("td.winner", *_breakable(winner), data_key=winner),
    )
    details = tag("tr.details", tag("td", panel(tuned), colspan=len(_COLUMNS)), hidden="")
    return tag("tbody", row, details, data_problem=number)


def _names(name: str, problem: AnyProblem) -> tuple[str, Element | None]:
    description = describe(problem)
    return name or description, None if name in ("", description) else tag("div.muted", description)


def _left_out(section: Section) -> Element:
    reasons: list[tuple[TuneFailure | Item, str]] = [
        *((failure, f"Failed: {failure.error}") for failure in section.failed),
        *(
            (item, "Not in the cache for this card, these libraries and these limits")
            for item in section.missing
        ),
    ]
    rows = []
    for each, reason in reasons:
        name, description = _names(each.name, each.problem)
        lines = (tag("div", line) for line in reason.split("\n"))
        rows.append((tag("div", tag("b", name), description), f"{each.count:,}", tag("div", *lines)))
    listed = table(("problem", "count", "why"), rows, figures=range(1, 2))
    return tag("div.card.left-out", tag("h3", "No result"), listed)


def _breakable(formulation: str) -> list[Child]:
    """A long name wraps between its rewrites, not within a word."""
    first, *others = formulation.split("+")
    return [first, *(part for other in others for part in (tag("wbr"), f"+{other}"))]
