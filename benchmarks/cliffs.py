"""Looks for cliffs: times six kinds of kernel over many row lengths, at constant total size.

    python cliffs.py [--with inductor,fuser] [--only softmax,...] [--jobs 8] [--json FILE]

Contenders, timing and the check of results are those of compare.py.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
from pathlib import Path

import compare
from ordered import cumsum
from workloads import BF16, F32, Workload, rmsnorm, rmsnorm_bwd, softmax, sum_columns, t

ELEMENTS = 1 << 26
LENGTHS = (
    32, 50, 127, 256, 1000, 1601, 4096, 5001, 8192, 12288, 16384, 20001, 32768, 50257, 65536,
    131072, 200003, 262144,
)  # fmt: skip


def top_8(x):
    return x.topk(8).values


def workloads(only: str = "") -> list[Workload]:
    """Each is named `kernel/dtype/length`. `only` lists the kernels that are wanted, if not all."""
    found = []
    for length, dtype in itertools.product(LENGTHS, (BF16, F32)):
        rows, label = ELEMENTS // length, str(dtype).removeprefix("torch.")
        x, weight = t(rows, length, dtype=dtype), t(length, dtype=dtype)
        rstd = t(rows, 1, dtype=F32, positive=True)
        cases = {softmax: (x,), rmsnorm: (x, weight), rmsnorm_bwd: (x, x, weight, rstd)}
        for fn, args in (cases | dict.fromkeys((sum_columns, cumsum, top_8), (x,))).items():
            if not only or fn.__name__ in only.split(","):
                found.append(Workload(f"{fn.__name__}/{label}/{length}", "sweep", fn, args))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--with", dest="contenders", default="inductor,fuser")
    parser.add_argument("--only", default="")
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    find = functools.partial(workloads, options.only)
    rows = compare.measure_all(find, options.contenders.split(","), options.jobs)
    for row in rows:
        name, dtype, length = row["name"].split("/")
        row |= {"name": name, "dtype": dtype, "length": int(length)}
    rows.sort(key=lambda row: (row["name"], row["dtype"], row["length"]))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
