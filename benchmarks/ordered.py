"""Scans, selection and scattered sums: work whose order or addresses depend on the data.

    python compare.py --workloads ordered.py --with eager,inductor,fuser

Results are chosen so that ties cannot change them.
"""

from __future__ import annotations

import torch
from torch._higher_order_ops.associative_scan import associative_scan
from workloads import F32, I64, Arg, Workload, t


def cumsum(x):
    return x.float().cumsum(-1).to(x.dtype)


def cumsum_columns(x):
    return x.float().cumsum(0).to(x.dtype)


def recurrence(decay, x):
    """h[i] = sigmoid(decay[i]) * h[i - 1] + x[i], along the middle axis."""
    pair = torch.sigmoid(decay.float()), x.float()
    combine = lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])  # noqa: E731
    return associative_scan(combine, pair, 1, combine_mode="pointwise")[1].to(x.dtype)


def recurrence_exact(decay, x):
    h = x.clone()
    for i in range(1, h.shape[1]):
        h[:, i] += torch.sigmoid(decay[:, i]) * h[:, i - 1]
    return h


def router(logits):
    top, experts = logits.topk(8)
    return torch.softmax(top, -1), experts.sum(-1)


def top_50(logits):
    return torch.softmax(logits.topk(50).values / 0.8, -1)


def sort_rows(x):
    return x.sort(-1).values


def embedding_grad(dy, tokens):
    total = torch.zeros(50257, dy.shape[1], device=dy.device).float()
    return total.index_add(0, tokens, dy.float()).to(dy.dtype)


def histogram(values):
    return torch.zeros(256, dtype=I64, device=values.device).index_add(
        0, values, torch.ones_like(values)
    )


DISTINCT = Arg(
    (131072, 256), F32, given=lambda: torch.rand(131072, 256, device="cuda").argsort(1) / 64
)
ZIPF = Arg((65536,), I64, given=lambda: (50257 ** torch.rand(65536)).long() - 1)

WORKLOADS = [
    Workload("cumsum_rows", "scan", cumsum, (t(16384, 4096),)),
    Workload("cumsum_flat", "scan", cumsum, (t(1 << 27),)),
    Workload("cumsum_columns", "scan", cumsum_columns, (t(8192, 8192),)),
    Workload("recurrence", "scan", recurrence, (t(8, 2048, 2560),) * 2, exact=recurrence_exact),
    Workload("router", "select", router, (DISTINCT,)),
    Workload("top_50", "select", top_50, (t(256, 128256, dtype=F32),)),
    Workload("sort_rows", "select", sort_rows, (t(32768, 1024, dtype=F32),)),
    Workload("embedding_grad", "scatter", embedding_grad, (t(65536, 768), ZIPF)),
    Workload("histogram", "scatter", histogram, (t(1 << 25, dtype=I64, below=256),)),
]  # fmt: skip
