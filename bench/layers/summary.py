"""Tables and a plot of what bench.layers.compare measured."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.layers.problems import KINDS

Row = dict[str, Any]

OURS = ("tuned", "heuristic", "knobs_only")
RIVALS = ("pytorch", "max_autotune", "heuristic", "knobs_only")
LOSS = 0.97
_LISTED = 12


def speedup(row: Row, rival: str = "pytorch", ours: str = "tuned", timed: str = "time_us") -> float:
    return row[rival][timed] / row[ours][timed]


def _as_searched(row: Row) -> float:
    return speedup(row, timed="cold_weights_us" if "cold_weights_us" in row["tuned"] else "time_us")


def _above_floor(row: Row) -> float:
    return row["tuned"]["time_us"] / row["floor_us"]


def line(row: Row) -> str:
    if "failure" in row:
        return f"{row['problem']:58} FAILED: {row['failure']}"
    text = f"{row['problem']:58}{row['tuned']['time_us']:8.1f}{row['pytorch']['time_us']:8.1f}"
    text += f"{row['floor_us']:7.1f}{speedup(row):6.2f}x"
    text += f"{speedup(row, timed='cold_us'):6.2f}x" if "cold_us" in row["tuned"] else " " * 7
    notes = [
        row["formulation"],
        *(f"{name} {row[name]['time_us']:.1f}" for name in RIVALS[1:] if name in row),
    ]
    if "cold_weights_us" in row["tuned"]:
        notes.append(f"cold weights {_as_searched(row):.2f}x")
    if "max_autotune_failure" in row:
        notes.append(f"max_autotune FAILED: {row['max_autotune_failure'][:100]}")
    faults = {name: row[name]["fault"] for name in ("tuned", *RIVALS) if name in row}
    return "  ".join([text, *notes, *(f"{name} WRONG: {fault}" for name, fault in faults.items() if fault)])


HEADER = f"{'microseconds, warm':58}{'tuned':>8}{'pytorch':>8}{'floor':>7}{'gain':>7}{'cold':>7}"


def by_workload(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        if "failure" not in row:
            groups[row["workload"]].append(row)
    return groups


def summary(rows: list[Row]) -> str:
    lines = []
    for workload, group in by_workload(rows).items():
        lines.append(_figures(workload, group))
        for kind in KINDS:
            if 0 < len(part := [row for row in group if kind in row.get("kinds", ())]) < len(group):
                lines.append(_figures(f"  {kind}", part))
        for rival in RIVALS[1:]:
            if gains := [speedup(row, rival) for row in group if rival in row]:
                mean = geometric_mean(gains)
                lines.append(f"  against {rival}: {mean:.3f}x, worst {min(gains):.2f}x, on {len(gains)}")
        if knobs := [speedup(row, ours="knobs_only") for row in group if "knobs_only" in row]:
            lines.append(f"  knobs only: {geometric_mean(knobs):.3f}x pytorch")
        if seconds := [row["wall_s"] for row in group if "wall_s" in row]:
            lines.append(f"  {sum(seconds) / len(seconds):.2f} s a problem")
        losses = sorted((row for row in group if min(speedup(row), _as_searched(row)) < LOSS), key=speedup)
        wins = Counter(row["formulation"] for row in group)
        lines += [
            f"  winners: {', '.join(f'{name} {count}' for name, count in wins.most_common())}",
            f"  below {LOSS}x: {len(losses)}",
            *(f"    {line(row)}" for row in losses),
            *_furthest_above_floor(group),
        ]
        if "other_release" in group[0]:
            lines += _against_other_release(group)
    return "\n".join([*lines, *(line(row) for row in rows if "failure" in row)])


def _figures(title: str, rows: list[Row]) -> str:
    ways = {"warm": list(map(speedup, rows))}
    if all("cold_us" in row["tuned"] for row in rows):
        ways["cold"] = [speedup(row, timed="cold_us") for row in rows]
    if any("cold_weights_us" in row["tuned"] for row in rows):
        ways["as searched"] = list(map(_as_searched, rows))
    gains = ", ".join(
        f"{geometric_mean(each):.3f}x {way} (worst {min(each):.2f})" for way, each in ways.items()
    )
    above = list(map(_above_floor, rows))
    floor = f"{geometric_mean(above):.2f}x above the floor (worst {max(above):.1f})"
    return f"{title}, {len(rows)} problems: {gains}; {floor}"


def _furthest_above_floor(rows: list[Row]) -> list[str]:
    def excess_us(row: Row) -> float:
        return row.get("count", 1) * (row["tuned"]["time_us"] - row["floor_us"])

    total_us = sum(row.get("count", 1) * row["tuned"]["time_us"] for row in rows)
    return [
        "  furthest above the floor, as a share of the total time:",
        *(
            f"    {excess_us(row) / total_us:5.1%}{_above_floor(row):5.1f}x {line(row)}"
            for row in sorted(rows, key=excess_us, reverse=True)[:_LISTED]
        ),
    ]


def _against_other_release(rows: list[Row]) -> list[str]:
    """A winner that is known to be inaccurate is not one that this release may choose."""
    gain = partial(speedup, rival="other_release")
    accurate = [row for row in rows if not row["other_release"]["inaccuracy"]]
    mean, fair = (geometric_mean(map(gain, each or rows)) for each in (rows, accurate))
    return [
        f"  against the other release: {mean:.3f}x; {fair:.3f}x on its {len(accurate)} accurate winners",
        *(
            f"    {row['problem']:58}{gain(row):6.2f}x  {row['formulation']}; {row['other_release']}"
            for row in sorted(rows, key=gain)
            if gain(row) < LOSS
        ),
    ]


def plot(rows: list[Row], card: str, path: Path) -> None:
    """Every problem's gain over PyTorch, in rising order."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    groups = by_workload(rows)
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    widths = [len(group) ** 0.5 for group in groups.values()]
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False, width_ratios=widths)[0]
    for panel, (workload, group) in zip(panels, groups.items(), strict=True):
        group = sorted(group, key=speedup)
        gains, places = [speedup(row) for row in group], range(len(group))
        colours = ["#c8372d" if gain < LOSS else "#2a7f62" for gain in gains]
        panel.bar(places, [gain - 1 for gain in gains], 1, 1, color=colours, label="tuned (red below 0.97x)")
        if all("cold_us" in row["tuned"] for row in group):
            dots, label = [speedup(row, timed="cold_us") for row in group], "with L2 cold"
        else:
            dots, label = [speedup(row, ours="knobs_only") for row in group], "knobs only"
        panel.plot(places, dots, ".", ms=3, c="#222", label=label)
        panel.axhline(1, color="#222", linewidth=0.6)
        panel.set(yscale="log", xticks=[], xlabel=f"{len(group)} problems")
        panel.set_title(f"{workload}: {geometric_mean(gains):.2f}x", fontsize=10)
    low, high = panels[0].get_ylim()
    ticks = [tick for tick in (0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20) if low <= tick <= high]
    panels[0].set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    panels[0].yaxis.set_minor_formatter(NullFormatter())
    panels[-1].legend(loc="upper left", frameon=False)
    figure.suptitle(f"Speed against PyTorch with cudnn.benchmark=True, {card}", fontsize=11)
    figure.savefig(path, dpi=110)
