"""Fuses an RMS norm, runs it on the GPU or else in the simulator, checks it, and shows the CUDA."""

import numpy as np

import fuser


def rmsnorm(x, w):
    h = x.astype(np.float32)
    return (h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


random = np.random.default_rng(0)
x = random.standard_normal((64, 4096)).astype(np.float16)
w = random.standard_normal(4096).astype(np.float16)

fused = fuser.jit(rmsnorm)
y = fused(x, w)
np.testing.assert_allclose(y, rmsnorm(x, w), rtol=2e-3, atol=1e-6)

lowered = fused.lower(x, w)
print(lowered.cuda)
print(f"rmsnorm of {list(x.shape)} ran as {len(lowered.kernels)} kernel, and matches NumPy.")
