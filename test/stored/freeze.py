"""Writes the archive of what a release prints after each pass. Run it with that release installed:

    python test/stored/freeze.py test/stored/format_1.zip

For each program, the archive holds its passes, and `NN.mlir` for the text before pass NN wherever
that differs from the text before. An archive is never written again once its release is out.
"""

import sys
import zipfile

import numpy as np

import fuser
from fuser import MatmulSchedule
from fuser.dialects.module import to_text


def rows_through(via, specialized=False):
    def plan(s):
        ring = s.inputs[0].cache_after("shared", via=via)
        total = s.reductions[0].split(1, 32).parallelize(0, "BIDx").parallelize(2, "TIDx")
        s.transform_like(total)
        s.parallelize_like(total)
        ring.circular_buffer(3, warp_specialized=specialized)
        s.inline_at(total, 2)

    return plan


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def update(cache, rows, new):
    cache[rows % 5] = new[:1]
    return cache[rows] * 2


def linear(a, b, bias):
    return np.maximum(a @ b.T + bias, 0)


def zeros(dtype, *shapes):
    return [np.zeros(shape, dtype) for shape in shapes]


HALVES = zeros("f2", (72, 80), (16, 80), (16,))
PROGRAMS = {
    "softmax": (softmax, zeros("f4", (5, 300)), None),
    "columns": (lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1), zeros("f4", (70, 24)), None),
    "transpose": (lambda x: np.pad(x.T, 1) + 1, zeros("f2", (40, 70)), None),
    "scan": (lambda x: x.cumsum(1), zeros("i4", (3, 50)), None),
    "update": (update, [*zeros("f4", (5, 8)), *zeros("i8", (3,)), *zeros("f4", (3, 8))], None),
    "tiled_matmul": (linear, zeros("f4", (20, 40), (24, 40), (24,)), None),
    "cp_async_ring": (lambda x: x.sum(1), zeros("f4", (2, 150)), rows_through("cp.async")),
    "racing_tma_ring": (lambda x: x.sum(1), zeros("f4", (2, 160)), rows_through("tma")),
    "racing_specialized_ring": (
        lambda x: x.sum(1),
        zeros("f4", (2, 160)),
        rows_through("tma", True),
    ),
    "multicast_matmul": (linear, HALVES, MatmulSchedule((64, 16, 16), 4, cluster=(2, 1))),
    "split_matmul": (linear, HALVES, MatmulSchedule((64, 16, 16), 2, split_k=2)),
}


def freeze(archive, name, fn, args, plan):
    pipeline = fuser.Pipeline.default()
    pipeline = pipeline if plan is None else pipeline.with_schedule(plan)
    texts = [fuser.jit(fn, device="sim").lower(*args).ir("tensor")]
    pipeline.run(fuser.parse(texts[0]), after=lambda step, module: texts.append(to_text(module)))
    archive.writestr(f"{name}/passes.txt", "\n".join(str(pipeline).split(",")))
    first = pipeline.names.index("manual-schedule") + 1 if plan else 0
    for number, text in enumerate(texts):
        if number in (0, first) or (number > first and text != texts[number - 1]):
            archive.writestr(f"{name}/{number:02}.mlir", text)


if __name__ == "__main__":
    with zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_DEFLATED) as opened:
        for name, program in PROGRAMS.items():
            freeze(opened, name, *program)
