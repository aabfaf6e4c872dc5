"""Turns the JSON of compare.py and cliffs.py into Markdown tables and plots.

    python report.py [--suite FILE] [--cliffs FILE] [--plots FOLDER]

Plots need matplotlib.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

LABELS = {"inductor": "torch.compile", "fuser": "fuser backend", "jit": "fuser.jit"}
COLOURS = {"inductor": "#9a9a9a", "fuser": "#1769aa", "jit": "#e08a00"}


def table(rows: list[dict]) -> str:
    """Times in microseconds, and the geometric mean of each contender's speed."""
    names, is_matmul = list(rows[0]["us"]), rows[0]["family"] == "matmul"

    def base(row: dict) -> float:
        return min(row["us"]["eager"], row["us"]["inductor"]) if is_matmul else row["floor_us"]

    head = ["workload", "best peer" if is_matmul else "floor", *(LABELS.get(n, n) for n in names)]
    lines = [head, ["---", *["--:"] * (len(head) - 1)]]
    for row in rows:
        times = (f"{row['us'][n]:.1f}" + " (wrong)" * (n in row["wrong"]) for n in names)
        lines.append([row["name"], f"{base(row):.1f}", *times])
    means = (geometric_mean(base(row) / row["us"][n] for row in rows) for n in names)
    lines.append(["**mean speed**", "1", *(f"**{mean:.3f}**" for mean in means)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot_suite(rows: list[dict], file: Path) -> None:
    from matplotlib import pyplot

    rows = sorted(rows, key=lambda row: row["floor_us"] / row["us"]["inductor"])
    figure, axes = pyplot.subplots(figsize=(10, 4), layout="constrained")
    for offset, name in ((-0.2, "inductor"), (0.2, "fuser")):
        shares = [100 * row["floor_us"] / row["us"][name] for row in rows]
        places = [at + offset for at in range(len(rows))]
        axes.bar(places, shares, 0.4, label=LABELS[name], color=COLOURS[name])
    axes.axhline(100, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), [row["name"] for row in rows], rotation=50, ha="right")
    axes.set(ylabel="% of copy speed", ylim=(0, 120))
    axes.legend(ncols=2, loc="upper left", frameon=False)
    figure.savefig(file, dpi=90)


def plot_cliffs(rows: list[dict], file: Path) -> None:
    from matplotlib import pyplot

    dtypes, kinds = (sorted({row[key] for row in rows}) for key in ("dtype", "name"))
    figure, grid = pyplot.subplots(
        len(dtypes), len(kinds), figsize=(13, 6), layout="constrained", sharey=True, squeeze=False
    )
    for dtype, line in zip(dtypes, grid, strict=True):
        line[0].set(ylabel="% of copy speed", ylim=(0, 110))
        for kind, axes in zip(kinds, line, strict=True):
            points = [row for row in rows if (row["dtype"], row["name"]) == (dtype, kind)]
            for name in points[0]["us"]:
                shares = [100 * row["floor_us"] / row["us"][name] for row in points]
                lengths = [row["length"] for row in points]
                axes.semilogx(lengths, shares, ".-", label=LABELS[name], color=COLOURS[name])
            axes.axhline(100, color="black", linewidth=0.8)
            axes.set(title=f"{kind}, {dtype}", xlabel="row length")
    grid[0][0].legend(frameon=False)
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for option in ("--suite", "--cliffs", "--plots"):
        parser.add_argument(option, type=Path)
    options = parser.parse_args()
    if options.suite:
        rows = json.loads(options.suite.read_text())
        small, matmul = ([r for r in rows if r["family"] == f] for f in ("small", "matmul"))
        large = [row for row in rows if row not in small + matmul]
        print(*(table(group) for group in (large, small, matmul) if group), sep="\n\n")
        for name in rows[0]["us"]:
            seconds = geometric_mean(row["first_call_s"][name] for row in rows)
            print(f"first call, {name}: {seconds:.2f} s")
        if options.plots:
            plot_suite(large, options.plots / "suite.png")
    if options.cliffs and options.plots:
        plot_cliffs(json.loads(options.cliffs.read_text()), options.plots / "cliffs.png")


if __name__ == "__main__":
    main()
