"""Tables and a plot of what bench.layers.compare measured."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]

RIVALS = ("pytorch", "heuristic", "knobs_only")
LOSS = 0.97


def speedup(row: Row, rival: str = "pytorch", ours: str = "tuned") -> float:
    return row[rival]["time_us"] / row[ours]["time_us"]


def line(row: Row) -> str:
    if "failure" in row:
        return f"{row['problem']:58} FAILED: {row['failure']}"
    times = "".join(f"{row[name]['time_us']:9.1f}" for name in ("tuned", *RIVALS))
    faults = "".join(
        f"  {name} WRONG: {row[name]['fault']}" for name in ("tuned", *RIVALS) if row[name]["fault"]
    )
    return (
        f"{row['problem']:58}{times}{row['floor_us']:8.1f}{speedup(row):7.2f}x  {row['formulation']}{faults}"
    )


HEADER = f"{'microseconds':58}{'tuned':>9}{'pytorch':>9}{'heur.':>9}{'knobs':>9}{'floor':>8}{'gain':>8}"


def by_workload(rows: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        if "failure" not in row:
            groups[row["workload"]].append(row)
    return groups


def summary(rows: list[Row]) -> str:
    lines = []
    for workload, group in by_workload(rows).items():
        means = ", ".join(
            f"{geometric_mean(speedup(r, rival) for r in group):.3f}x {rival}" for rival in RIVALS
        )
        knobs = geometric_mean(speedup(row, ours="knobs_only") for row in group)
        above = geometric_mean(row["tuned"]["time_us"] / row["floor_us"] for row in group)
        losses = sorted((row for row in group if speedup(row) < LOSS), key=speedup)
        wins = Counter(row["formulation"] for row in group)
        lines += [
            f"{workload}, {len(group)} problems: {means}",
            f"  knobs only: {knobs:.3f}x pytorch; tuned stands {above:.2f}x above the floor",
            f"  winners: {', '.join(f'{name} {count}' for name, count in wins.most_common())}",
            f"  below {LOSS}x: {len(losses)}",
            *(f"    {line(row)}" for row in losses),
        ]
        if "other_release" in group[0]:
            lines += _against_other_release(group)
    return "\n".join([*lines, *(line(row) for row in rows if "failure" in row)])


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
        panel.plot(
            places,
            [speedup(row, ours="knobs_only") for row in group],
            ".",
            ms=3,
            c="#222",
            label="knobs only",
        )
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
