"""Draws a token for each row of logits, with a temperature, top-k and top-p."""

import numpy as np

import fuser
from fuser import ops


@fuser.jit
def sample(logits, temperature, p, seed):
    top, tokens = ops.top_k(logits, 20)
    weights = np.exp((top - top[:, :1]) / temperature)
    before = np.cumsum(weights, 1) - weights
    weights = np.where(before < p * weights.sum(1, keepdims=True), weights, 0)
    reached = np.cumsum(weights, 1)
    drawn = ops.uniform((len(logits), 1), seed, dtype=np.float32) * reached[:, -1:]
    return np.take_along_axis(tokens, (reached < drawn).sum(1, keepdims=True), 1)[:, 0]


logits = np.random.default_rng(0).standard_normal((4, 1000), np.float32)
assert (sample(logits, 0.8, 1e-6, 1) == logits.argmax(1)).all()
print("Drawn tokens:", sample(logits, 0.8, 0.9, 1))
