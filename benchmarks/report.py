"""Turns the JSON of the benchmarks into the tables and plots of docs/performance.md.

    python report.py [FOLDER] [--suite FILE] [--cliffs FILE] [--plots FOLDER]

The first folder is one that measure.sh has filled, wholly or in part. Plots need matplotlib.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

LABELS = {"inductor": "torch.compile", "fuser": "fuser backend", "jit": "fuser.jit"}
COLOURS = {"inductor": "#9a9a9a", "fuser": "#1769aa", "jit": "#e08a00"}
OURS = ("fuser", "own", "own_symbolic", "jit", "symbolic", "fuser_graphs")


def markdown(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(head) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, rule, *lines))


def best_peer(row: dict) -> str:
    return min(row["us"].keys() - OURS, key=row["us"].get)


def time_of(row: dict, name: str) -> str:
    return f"{row['us'][name]:.1f}" + " (wrong)" * (name in row["wrong"])


def table(rows: list[dict]) -> str:
    """Times in microseconds, and the geometric mean of each contender's speed."""
    names, is_matmul = list(rows[0]["us"]), rows[0]["family"] == "matmul"

    def base(row: dict) -> float:
        return row["us"][best_peer(row)] if is_matmul else row["floor_us"]

    head = ["workload", "best peer" if is_matmul else "floor", *(LABELS.get(n, n) for n in names)]
    lines = [[row["name"], f"{base(row):.1f}", *(time_of(row, n) for n in names)] for row in rows]
    means = (geometric_mean(base(row) / row["us"][n] for row in rows) for n in names)
    return markdown(head, [*lines, ["**mean speed**", "1", *(f"**{x:.3f}**" for x in means)]])


def suite(rows: list[dict]) -> str:
    small, matmul = ([r for r in rows if r["family"] == f] for f in ("small", "matmul"))
    tables = [table(group) for group in (large(rows), small, matmul) if group]
    for name in rows[0]["us"]:
        seconds = geometric_mean(row["first_call_s"][name] for row in rows)
        tables.append(f"first call, {name}: {seconds:.2f} s")
    return "\n\n".join(tables)


def large(rows: list[dict]) -> list[dict]:
    return [row for row in rows if row["family"] not in ("small", "matmul")]


def against_peers(rows: list[dict]) -> str:
    """For workloads whose peers differ: each pair is the quickest peer's figure, then fuser's."""
    lines = []
    for row in rows:
        peer, ours = best_peer(row), [name for name in row["us"] if name in OURS]

        def pair(
            figure: str, show: Callable[[float], str], names=(peer, *ours[:1]), row=row
        ) -> str:
            return ", ".join(show(row[figure][name]) for name in names)

        lines.append(
            [
                row["name"],
                f"{row['floor_us']:.1f}",
                f"{peer} {time_of(row, peer)}",
                ", ".join(time_of(row, name) for name in ours),
                f"{row['us'][peer] / row['us'][ours[0]]:.2f}" if ours else "failed",
                pair("peak_bytes", lambda x: f"{x / 1e6:.0f}"),
                pair("error", "{:.1e}".format),
                pair("first_call_s", "{:.1f}".format),
            ]
        )
    head = "workload", "floor", "best peer", "fuser", "speed", "peak, MB", "error", "first call, s"
    return markdown(head, lines)


def cliffs(rows: list[dict]) -> str:
    """For each kernel, fuser's speed against torch.compile over all lengths and dtypes."""
    lines = []
    for kind in dict.fromkeys(row["name"] for row in rows):
        points = [row for row in rows if row["name"] == kind]
        speeds = [row["us"]["inductor"] / row["us"]["fuser"] for row in points]
        worst = points[speeds.index(min(speeds))]
        mean, place = geometric_mean(speeds), f"{worst['length']}, {worst['dtype']}"
        wrong = " (wrong)" * any("fuser" in row["wrong"] for row in points)
        lines.append([kind + wrong, f"{mean:.2f}", f"{min(speeds):.2f}", place])
    return markdown(["kernel", "mean speed", "worst speed", "at length"], lines)


def models(jobs: dict[str, dict[str, dict]]) -> str:
    """Each cell lists the contenders in order, and eager mode only for its error, at the end.

    A speed is the last contender's against the first's.
    """
    eager = {name: [job["eager"]] if "eager" in job else [] for name, job in jobs.items()}
    jobs = {name: [row for who, row in job.items() if who != "eager"] for name, job in jobs.items()}
    failed = [[name, "failed"] for name, job in jobs.items() if len(job) < 2]
    jobs = {name: job for name, job in jobs.items() if len(job) > 1}
    figures = {"busy_ms": ".2f", "step_ms": ".2f", "first_s": ".1f", "extra_gib": ".1f"}
    speeds = {
        key: {name: job[0][key] / job[-1][key] for name, job in jobs.items()}
        for key in ("busy_ms", "step_ms")
    }
    lines = []
    for name, job in jobs.items():
        lines.append([name])
        for key, form in (figures | {"error": ".4f"}).items():
            rows = job + eager[name] * (key == "error")
            lines[-1].append(", ".join(format(row[key], form) for row in rows))
            lines[-1] += [f"{speeds[key][name]:.2f}"] if key in speeds else []
    busy, step = (f"**{geometric_mean(speed.values()):.2f}**" for speed in speeds.values())
    head = "job", "GPU time", "speed", "wall time", "speed", "first step, s", "GiB", "error"
    return markdown(head, [*lines, *failed, ["**mean speed**", "", busy, "", step, "", "", ""]])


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
    grid[0][-1].legend(frameon=False, loc=(0.03, 0.68))
    figure.savefig(file, dpi=80)


PARTS = {
    "models": models,
    "more_models": models,
    "graphs": models,
    "causal": models,
    "suite": suite,
    "cliffs": cliffs,
    "other": table,
    "attention": against_peers,
    "products": against_peers,
    "ordered": against_peers,
}
"""How to show each file that measure.sh writes."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    for option in ("--suite", "--cliffs", "--plots"):
        parser.add_argument(option, type=Path)
    options = parser.parse_args()
    files = {file.stem: file for file in options.folder.glob("*.json")} if options.folder else {}
    files |= {part: file for part in ("suite", "cliffs") if (file := getattr(options, part))}
    results = {part: json.loads(files[part].read_text()) for part in PARTS if part in files}
    for part, rows in results.items():
        print(f"## {part}\n\n{PARTS[part](rows)}\n")
    if options.plots and "suite" in results:
        plot_suite(large(results["suite"]), options.plots / "suite.png")
    if options.plots and "cliffs" in results:
        plot_cliffs(results["cliffs"], options.plots / "cliffs.png")


if __name__ == "__main__":
    main()
