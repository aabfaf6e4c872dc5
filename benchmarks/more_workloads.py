"""Other shapes and ops of the suite's kinds: `python compare.py --workloads more_workloads.py`."""

import torch
import torch.nn.functional as F
from workloads import F32, I64, Workload, t


def split_heads(qkv):
    q, k, v = qkv.view(8, 2048, 3, 32, 128).permute(2, 0, 3, 1, 4)
    return (q * 0.125).contiguous(), k.contiguous(), v.contiguous()


def to_channels_last(x, scale):
    return (x * scale[:, None, None]).permute(0, 2, 3, 1).contiguous()


def images_to_planes(x):
    return (x.float() * 0.25 - 0.5).permute(0, 3, 1, 2).contiguous()


def concat_gelu(a, b, c):
    return F.gelu(torch.cat([a, b, c], -1).float()).to(a.dtype)


def pad_relu(x):
    return F.pad(torch.relu(x), (1, 1, 1, 1))


def rope_interleaved(q, cos, sin):
    even, odd, c, s = q[..., ::2].float(), q[..., 1::2].float(), cos.float(), sin.float()
    return torch.stack([even * c - odd * s, odd * c + even * s], -1).flatten(-2).to(q.dtype)


def geglu(x):
    value, gate = x.float().chunk(2, -1)
    return (value * F.gelu(gate)).to(x.dtype)


def stencil(x):
    return x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] + x[:-2, 1:-1] - 4 * x[1:-1, 1:-1]


def average_pool(x):
    n, c, h, w = x.shape
    return x.float().view(n, c, h // 2, 2, w // 2, 2).mean((3, 5)).to(x.dtype)


def sum_middle(x):
    return x.float().sum(1)


def sum_channels(x):
    return x.float().sum((0, 2, 3))


def mix_experts(x, weight):
    return (x.float() * weight.float()[..., None]).sum(1).to(x.dtype)


def argmax_rows(x):
    return x.argmax(-1).float()


def matvec(a, v):
    return (a.float() * v.float()).sum(-1)


def mse(a, b):
    return ((a.float() - b.float()) ** 2).mean()


def cumsum_rows(x):
    return x.cumsum(-1)


def embed_layernorm(ids, table, position, weight, bias):
    h = table[ids].float() + position.float()
    return F.layer_norm(h, h.shape[-1:], weight.float(), bias.float()).to(table.dtype)


def causal_softmax(scores):
    n = torch.arange(scores.shape[-1], device=scores.device)
    masked = scores.float().masked_fill(n > n[:, None], float("-inf"))
    return torch.softmax(masked, -1).to(scores.dtype)


def softmax_channels(x):
    return torch.softmax(x.float(), 1).to(x.dtype)


def softmax_columns(x):
    return torch.softmax(x.float(), 0).to(x.dtype)


def quantize_blocks(x):
    blocks = x.float().unflatten(-1, (-1, 128))
    scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 448
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2), scale


def batchnorm_nchw(x, weight, bias):
    y = F.batch_norm(x.float(), None, None, weight.float(), bias.float(), training=True)
    return torch.relu(y).to(x.dtype)


def batchnorm_nchw_bwd(dy, x, mean, rstd):
    d, xhat = dy.float(), (x.float() - mean) * rstd
    db, dw = d.mean((0, 2, 3), keepdim=True), (d * xhat).mean((0, 2, 3), keepdim=True)
    return ((d - db - xhat * dw) * rstd).to(x.dtype), dw, db


def groupnorm_nhwc(x):
    h = x.float().unflatten(-1, (32, -1))
    var, mean = torch.var_mean(h, (1, 3), correction=0, keepdim=True)
    return F.silu((h - mean) * torch.rsqrt(var + 1e-5)).flatten(-2).to(x.dtype)


def norm_and_rope(q, weight, cos, sin):
    x = q.float()
    x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight.float()
    rotated = torch.cat((-x[..., 64:], x[..., :64]), -1)
    return (x * cos.float() + rotated * sin.float()).to(q.dtype)


def clip_by_norm(g):
    return g * (1 / (g * g).sum().sqrt()).clamp_max(1.0)


def kl_divergence(a, b):
    p, q = torch.log_softmax(a.float(), -1), torch.log_softmax(b.float(), -1)
    return (p.exp() * (p - q)).sum(-1)


def _case(family, fn, *args):
    return Workload(fn.__name__, family, fn, args)


_IMAGES = t(64, 256, 56, 56)
WORKLOADS = [
    _case("pointwise", split_heads, t(8, 2048, 12288)),
    _case("pointwise", to_channels_last, _IMAGES, t(256)),
    _case("pointwise", images_to_planes, t(256, 224, 224, 3, dtype=F32)),
    _case("pointwise", concat_gelu, t(16384, 2048), t(16384, 1000), t(16384, 1048)),
    _case("pointwise", pad_relu, _IMAGES),
    _case("pointwise", rope_interleaved, t(2, 32, 8192, 128), t(8192, 64), t(8192, 64)),
    _case("pointwise", geglu, t(8192, 16384)),
    _case("pointwise", stencil, t(8192, 8192, dtype=F32)),
    _case("reduction", average_pool, t(64, 128, 112, 112)),
    _case("reduction", sum_middle, t(64, 1024, 2048)),
    _case("reduction", sum_channels, t(256, 2048, 7, 7, dtype=F32)),
    _case("reduction", mix_experts, t(8192, 4, 4096), t(8192, 4)),
    _case("reduction", argmax_rows, t(2048, 32000, dtype=F32)),
    _case("reduction", matvec, t(14336, 8192), t(8192)),
    _case("reduction", mse, t(8192, 8192), t(8192, 8192)),
    _case("reduction", cumsum_rows, t(8192, 4096, dtype=F32)),
    _case("norm", embed_layernorm, t(128, 512, dtype=I64, below=30522), t(30522, 1024),
          t(512, 1024), t(1024), t(1024)),
    _case("norm", causal_softmax, t(64, 1024, 1024)),
    _case("norm", softmax_channels, t(16, 21, 512, 512)),
    _case("norm", softmax_columns, t(4096, 16384)),
    _case("norm", quantize_blocks, t(16384, 7168)),
    _case("norm", batchnorm_nchw, _IMAGES, t(256), t(256)),
    _case("norm", batchnorm_nchw_bwd, _IMAGES, _IMAGES, *[t(256, 1, 1, dtype=F32)] * 2),
    _case("norm", groupnorm_nhwc, t(32, 4096, 512)),
    _case("norm", norm_and_rope, t(2, 8192, 32, 128), t(128), *[t(8192, 1, 128)] * 2),
    _case("norm", clip_by_norm, t(1 << 26, dtype=F32)),
    _case("norm", kl_divergence, t(2048, 32000), t(2048, 32000)),
]  # fmt: skip
