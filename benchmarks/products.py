"""Matmuls beyond dense half precision, and matmuls with work before them or a reduction after.

python compare.py --workloads products.py --with libraries,inductor,own
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from workloads import BF16, F32, I64, Arg, Workload, t

FP8, U8 = torch.float8_e4m3fn, torch.uint8
EXPERT_ROWS = torch.tensor([1, 9, 2, 0, 4, 17, 3, 5, 1, 6, 2, 3, 4, 2, 4, 1] * 2) * 256
EXPERT_ROWS = EXPERT_ROWS + torch.tensor([37, -37, 5, 0, -5, 0, 111, -111] * 4)  # 32,768 in all


def fp8_rows(a, b, a_scale, b_scale):
    return ((a.float() @ b.float().T) * a_scale * b_scale).to(BF16)


def fp8_blocks(a, b, a_scale, b_scale):
    """A scale for each 128 of a row of `a`, and for each 128 by 128 block of `b`."""
    a = a.float() * a_scale.T.repeat_interleave(128, 1)
    b = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (a @ b.T).to(BF16)


def int4_weights(x, packed, scales):
    """Two weights to a byte, and a scale for each 128 of them."""
    weights = torch.stack((packed & 15, packed >> 4), -1).to(x.dtype) - 8
    weights = weights.view(len(packed), -1, 128) * scales[..., None]
    return F.linear(x, weights.flatten(1))


def norm_gated(x, weight, gate, up):
    h = x.float()
    h = (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)
    return F.silu(F.linear(h, gate)) * F.linear(h, up)


def experts(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


def experts_exact(x, weights, ends):
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([part @ weight.T for part, weight in zip(parts, weights, strict=True)])


def linear_cross_entropy(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).float(), labels).to(x.dtype)


def nearest(points, centres):
    """The squared distance from each point to its nearest centre."""
    squares = centres.float().square().sum(1) + points.float().square().sum(1, keepdim=True)
    return (squares - 2 * (points @ centres.T).float()).amin(1).to(points.dtype)


def matmul_f32(a, b):
    return a @ b.T


def _scaled_mm(a, b, a_scale, b_scale):
    return torch._scaled_mm(a, b.T, a_scale, b_scale, out_dtype=BF16)


def _scale(*shape: int) -> Arg:
    return t(*shape, dtype=F32, positive=True)


M, N, K = 4096, 8192, 7168
OPERANDS = t(M, K, dtype=FP8), t(N, K, dtype=FP8)
ENDS = Arg((32,), torch.int32, given=lambda: EXPERT_ROWS.cumsum(0))
EXPERTS = t(32768, 2048), t(32, 1536, 2048, scale=0.02), ENDS
EXPERT_FLOPS = 2 * 32768 * 2048 * 1536
PACKED = t(28672, 4096, dtype=U8, below=256), t(28672, 64, scale=0.01)
GATED = t(4096), *[t(14336, 4096, scale=0.02)] * 2

WORKLOADS = [
    Workload(
        "fp8_rows",
        "fp8",
        fp8_rows,
        (*OPERANDS, _scale(M, 1), _scale(1, N)),
        2 * M * N * K,
        {"scaled_mm": _scaled_mm},
    ),
    Workload(
        "fp8_blocks",
        "fp8",
        fp8_blocks,
        (*OPERANDS, _scale(K // 128, M), _scale(N // 128, K // 128)),
        2 * M * N * K,
        {"scaled_mm": lambda a, b, sa, sb: _scaled_mm(a, b, sa.T, sb.T)},
    ),
    Workload(
        "experts",
        "grouped",
        experts,
        EXPERTS,
        EXPERT_FLOPS,
        {"grouped_mm": experts},
        exact=experts_exact,
    ),
    Workload(
        "experts_train",
        "grouped",
        experts,
        (*EXPERTS, t(32768, 1536)),
        3 * EXPERT_FLOPS,
        {"grouped_mm": experts},
        2,
        experts_exact,
    ),
    Workload("int4_one_token", "prologue", int4_weights, (t(1, 8192), *PACKED)),
    Workload("int4_16_tokens", "prologue", int4_weights, (t(16, 8192), *PACKED)),
    Workload("norm_gated_one_token", "prologue", norm_gated, (t(1, 4096), *GATED)),
    Workload("norm_gated_16_tokens", "prologue", norm_gated, (t(16, 4096), *GATED)),
    Workload(
        "linear_cross_entropy",
        "reduced",
        linear_cross_entropy,
        (t(8192, 2048), t(128256, 2048, scale=0.02), t(8192, dtype=I64, below=128256), t()),
        6 * 8192 * 2048 * 128256,
        gradients=2,
    ),
    Workload("nearest", "reduced", nearest, (t(1 << 18, 128), t(4096, 128)), 2 << 37),
    Workload("matmul_f32", "float32", matmul_f32, (t(4096, 4096, dtype=F32),) * 2, 2 << 36),
]
