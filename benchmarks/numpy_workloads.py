"""The workloads of `workloads.py` as plain NumPy functions, for `fuser.jit`.

Each function has the name of its original.
"""

import ml_dtypes
import numpy as np

from fuser import ops


def f32(x):
    return x.astype(np.float32)


def gelu(z):
    return 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))


def silu(z):
    return z * ops.sigmoid(z)


def bias_gelu(x, bias):
    return gelu(f32(x) + bias).astype(x.dtype)


def swiglu(gate, up):
    return (silu(f32(gate)) * up).astype(gate.dtype)


def swiglu_bwd(dy, gate, up):
    d, g, u = f32(dy), f32(gate), f32(up)
    s = ops.sigmoid(g)
    return (d * u * s * (1 + g * (1 - s))).astype(dy.dtype), (d * g * s).astype(dy.dtype)


def scale_bias_relu(x, scale, bias):
    return np.maximum(f32(x) * scale + bias, 0).astype(x.dtype)


def rope(q, cos, sin):
    x = f32(q)
    half = x.shape[-1] // 2
    rotated = np.concatenate((-x[..., half:], x[..., :half]), axis=-1)
    return (x * cos + rotated * sin).astype(q.dtype)


def transpose_add(a, b):
    return np.maximum(f32(a) + b, 0).astype(a.dtype).T.copy()


def adamw(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p * (1 - 1e-5) - 1e-3 * m / (np.sqrt(v) + 1e-8), m, v


def sum_rows(x):
    return f32(x).sum(-1)


def sum_columns(x):
    return f32(x).sum(0)


def grad_norm(x):
    return np.sqrt((x * x).sum())


def gelu_bias_bwd(dy, x, bias):
    z = f32(x) + bias
    th = np.tanh(0.7978845608 * (z + 0.044715 * z * z * z))
    slope = 0.5 * (1 + th) + 0.5 * z * (1 - th * th) * 0.7978845608 * (1 + 0.134145 * z * z)
    dx = f32(dy) * slope
    return dx.astype(x.dtype), dx.sum(0).astype(x.dtype)


def rms(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def rmsnorm(x, weight):
    return rms(f32(x), weight).astype(x.dtype)


def add_rmsnorm(x, residual, weight):
    h = f32(x) + residual
    return rms(h, weight).astype(x.dtype), h.astype(x.dtype)


def rmsnorm_fp8(x, weight):
    y = rms(f32(x), weight)
    scale = np.maximum(np.abs(y).max(-1, keepdims=True), 1e-12) / 448
    return np.clip(y / scale, -448, 448).astype(ml_dtypes.float8_e4m3fn), scale


def standardize(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def layernorm(x, weight, bias):
    return (standardize(f32(x), -1) * weight + bias).astype(x.dtype)


def probabilities(z):
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_probabilities(z):
    shifted = z - z.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def softmax(x):
    return probabilities(f32(x)).astype(x.dtype)


def masked_softmax(scores, mask):
    return probabilities(f32(scores) * 0.125 + mask).astype(scores.dtype)


def softmax_bwd(dy, y):
    d, p = f32(dy), f32(y)
    return (p * (d - (d * p).sum(-1, keepdims=True))).astype(y.dtype)


def cross_entropy(logits, target):
    return -np.take_along_axis(log_probabilities(f32(logits)), target[:, None], -1)[:, 0]


def cross_entropy_grad(logits, target):
    logp = log_probabilities(f32(logits))
    hit = np.arange(logits.shape[-1]) == target[:, None]
    return -np.take_along_axis(logp, target[:, None], -1), (np.exp(logp) - hit).astype(logits.dtype)


def rmsnorm_bwd(dy, x, weight, rstd):
    d, xhat = f32(dy), f32(x) * rstd
    dw = d * weight
    dx = (dw - xhat * (dw * xhat).mean(-1, keepdims=True)) * rstd
    return dx.astype(x.dtype), (d * xhat).sum(0).astype(x.dtype)


def layernorm_bwd(dy, x, weight, mean, rstd):
    d, xhat = f32(dy), (f32(x) - mean) * rstd
    dw = d * weight
    dx = (dw - dw.mean(-1, keepdims=True) - xhat * (dw * xhat).mean(-1, keepdims=True)) * rstd
    return dx.astype(x.dtype), (d * xhat).sum(0).astype(x.dtype), d.sum(0).astype(x.dtype)


def groupnorm_silu(x, weight, bias):
    y = standardize(f32(x).reshape(x.shape[0], 32, -1), -1).reshape(x.shape)
    return silu(y * weight[:, None, None] + bias[:, None, None]).astype(x.dtype)


def batchnorm_nhwc_relu(x, weight, bias):
    h = f32(x)
    mean, var = h.mean((0, 1, 2)), h.var((0, 1, 2))
    y = (h - mean) / np.sqrt(var + 1e-5) * weight + bias
    return np.maximum(y, 0).astype(x.dtype), mean, var


def matmul_nt(a, b):
    return a @ b.T


def matmul_nn(a, b):
    return a @ b


def matmul_tn(a, b):
    return a.T @ b


def linear_gelu(a, b, bias):
    return gelu(f32(a @ b.T) + bias).astype(a.dtype)


def linear_residual(a, b, residual):
    return a @ b.T + residual


def gated_mlp(a, gate, up):
    return (silu(f32(a @ gate.T)) * (a @ up.T)).astype(a.dtype)
