"""The tables that the benchmarks' results are turned into."""

import json
import subprocess
import sys
from pathlib import Path

REPORT = Path(__file__).parents[2] / "benchmarks" / "report.py"


def row(name, family, wrong=(), **us):
    figures = {"peak_bytes": 2e6, "error": 1e-3, "first_call_s": 0.5}
    common = {"name": name, "family": family, "floor_us": 8, "us": us, "wrong": list(wrong)}
    return common | {key: dict.fromkeys(us, value) for key, value in figures.items()}


def job(ms):
    return {"busy_ms": ms, "step_ms": 10, "first_s": 1, "extra_gib": 1, "error": 0.01}


def test_speeds_are_against_the_floor_or_the_best_peer(tmp_path):
    results = {
        "suite": [
            row("a", "norm", inductor=32, fuser=8),
            row("b", "norm", inductor=8, fuser=8),
            row("c", "matmul", eager=30, inductor=20, fuser=10),
        ],
        "attention": [row("d", "forward", ["own"], own=10, flash=40, cudnn=15)],
        "cliffs": [
            row("e", "", inductor=us, fuser=10) | {"length": us, "dtype": "f"} for us in (5, 80)
        ],
        "models": {
            "f": {"inductor": job(8), "fuser": job(2)},
            "g": {"eager": job(9), "inductor": job(1), "fuser": job(1)},
            "h": {"inductor": job(1)},
        },
    }
    for part, rows in results.items():
        (tmp_path / f"{part}.json").write_text(json.dumps(rows))
    text = subprocess.check_output([sys.executable, REPORT, tmp_path], text=True)
    assert "| **mean speed** | 1 | **0.500** | **1.000** |" in text
    assert "| **mean speed** | 1 | **0.667** | **1.000** | **2.000** |" in text
    assert "| d | 8.0 | cudnn 15.0 | 10.0 (wrong) | 1.50 | 2, 2 |" in text
    assert "| 1.0, 1.0 | 0.0100, 0.0100, 0.0100 |" in text and "| h | failed |" in text
    assert "| e | 2.00 | 0.50 | 5, f |" in text
    assert "| **mean speed** |  | **2.00** |  | **1.00** |" in text
